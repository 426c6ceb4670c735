"""The record of a rolling writer's parts. docs/stored-formats.md describes it."""

from dataclasses import dataclass, field
from typing import Any

from aiodata.codec import values
from aiodata.codec.envelope import seal, unseal

_KIND = b"manifest"
_VERSION = 1


@dataclass(frozen=True)
class PartManifest:
    format: str
    compression: str | None
    live: bool  # the source keeps its own position, so a later run adds parts
    parts: int = 0
    hidden: str | None = None  # the name of the last part before it is published
    carried: dict[str, Any] = field(default_factory=dict)  # from the encoder, for the next part
    checkpoint: bytes | None = None  # the pipeline after the last part's last row
    finished: bool = False

    def encode(self) -> bytes:
        return seal(_KIND, _VERSION, values.encode(vars(self), allow_pickle=False))

    @classmethod
    def decode(cls, data: bytes) -> "PartManifest":
        _, payload = unseal(_KIND, _VERSION, data)
        return cls(**values.decode(payload, allow_pickle=False))
