"""Writes numbered files one after another, so that each appears whole and a kill loses no commit.

A part grows under a hidden name. Storing the manifest that counts it is the commit, and the part is
renamed after that. So the next run finishes one rename at most, and removes what else is hidden.
"""

import errno
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from aiodata.codec import values
from aiodata.codec.envelope import seal, unseal
from aiodata.contract import Sink
from aiodata.engine.running.consume import is_live
from aiodata.errors import CheckpointError, DataLossError, another_writer
from aiodata.formats.base.encoder import PartEncoder
from aiodata.formats.base.encoder import Sink as Output
from aiodata.io.writing.files import FileSet, GrowingFile, Target
from aiodata.io.writing.job import SinkState
from aiodata.migrations.checkpoints import manifest_from_version_1
from aiodata.plan.node import Node, walk
from aiodata.urls import is_url, redacted

_BUFFER_BYTES = 1 << 20
_KIND = b"manifest"
_VERSION = 2


@dataclass(frozen=True)
class PartManifest:
    """docs/stored-formats.md describes it."""

    format: str
    compression: str | None
    parts: int = 0
    hidden: str | None = None  # the name of the last part before it is published
    carried: dict[str, Any] = field(default_factory=dict)  # from the encoder, for the next part
    state: bytes | None = None

    def encode(self) -> bytes:
        return seal(_KIND, _VERSION, values.encode(vars(self)))

    @classmethod
    def decode(cls, data: bytes) -> "PartManifest":
        version, payload = unseal(_KIND, _VERSION, data)
        fields = values.decode(payload)
        if version == 1:
            fields = manifest_from_version_1(fields, lambda **state: SinkState(**state).encode())
        return cls(**fields)

    def describe(self) -> str:
        return f"{self.format} with {self.compression}" if self.compression else self.format


class PartSet(FileSet, Sink[Any]):
    """The sink of the rolling writers. Each commit makes one part."""

    _encoder: PartEncoder

    def __init__(self, target: Target, file_format: str, encoder: PartEncoder, plan: Node) -> None:
        super().__init__(target, encoder)
        self.manifest = PartManifest(file_format, target.codec_for(self._path(0)))
        self.shown = redacted(f"{self._basename}-*{self._suffix}")  # the parts, for a message
        self.start_again = f"pass overwrite=True to remove {self.shown} and start again"
        self._takes_columns = encoder.takes_columns
        self._plan = plan
        self._manifest_name = f".{self._stem}{self._suffix}.aiodata-manifest"
        self._hidden = f".{self._stem}{self._suffix}.aiodata-part-"
        self._stored: bytes | None = None  # the manifest as this writer last saw it
        self._records = 0
        self.paths: list[str] = []

    def _path(self, number: int) -> str:
        return f"{self._basename}-{number:08d}{self._suffix}"

    def _name(self, number: int) -> str:
        return f"{self._stem}-{number:08d}{self._suffix}"

    # Opening.

    async def open(self) -> bytes | None:
        await self._folder.open(f"{self._hidden}lock")
        await self._to_the_end(self._recover)
        return self.manifest.state

    async def _recover(self) -> None:
        names = await self._folder.names()
        part = re.compile(rf"{re.escape(self._stem)}-([0-9]{{8}}){re.escape(self._suffix)}")
        numbers = {int(match[1]) for match in map(part.fullmatch, names) if match}
        await self._folder.keep_permissions(list(map(self._name, sorted(numbers)[-1:])))
        if self._overwrite:
            await self._remove_earlier_run(numbers)
            numbers = set()
        elif (stored := await self._folder.get(self._manifest_name)) is not None:
            self._adopt(stored)
            if (hidden := self.manifest.hidden) in names and hidden is not None:
                await self._folder.rename(hidden, self._name(self.manifest.parts - 1))
                await self._folder.sync()
                numbers.add(self.manifest.parts - 1)
        self._check_parts(numbers)
        self.paths = list(map(self._path, sorted(numbers)))
        hidden_part = rf"{re.escape(self._hidden)}\w{{8}}\.tmp"
        unstored_manifest = rf"\.{re.escape(self._manifest_name)}\.\w{{12}}\.tmp"
        for name in filter(re.compile(f"{hidden_part}|{unstored_manifest}").fullmatch, names):
            await self._folder.remove(name)
        if _widens(self._encoder, self.manifest.carried):
            self.manifest = replace(self.manifest, carried={})
        self._encoder.begin_part(self.manifest.carried)

    async def _remove_earlier_run(self, numbers: set[int]) -> None:
        inputs = [path for node in walk(self._plan) for path in node.files()[0]]
        if read := set(map(_located, map(self._path, numbers))) & set(map(_located, inputs)):
            raise ValueError(
                f"overwrite=True would remove {redacted(min(read))}, which this pipeline reads; "
                "write to another basename"
            )
        await self._folder.keep_permissions([self._name(number) for number in numbers])
        await self._folder.remove(self._manifest_name)  # First, so that no run goes on from it.
        await self._folder.sync()
        for number in sorted(numbers):
            await self._folder.remove(self._name(number))

    def _adopt(self, stored: bytes) -> None:
        try:
            earlier = PartManifest.decode(stored)
        except ValueError as error:
            raise DataLossError(
                f"cannot read {self._manifest_name}, beside {self.shown}: {error}"
            ) from error
        was, now = earlier.describe(), self.manifest.describe()
        if was != now:
            raise CheckpointError(
                f"{self.shown} holds {was}, but this call writes {now}. Write to another "
                f"basename, or {self.start_again}"
            )
        self.manifest, self._stored = earlier, stored

    def _check_parts(self, numbers: set[int]) -> None:
        manifest = self.manifest
        if unlisted := [number for number in numbers if number >= manifest.parts]:
            message = f"A part that no manifest lists is in the way; {self.start_again}"
            raise FileExistsError(errno.EEXIST, message, redacted(self._path(min(unlisted))))
        # A service's parts may be taken away as they come. A job's are its result.
        if len(numbers) < manifest.parts and not is_live(self._plan):
            missing = self._path(min(set(range(manifest.parts)) - numbers))
            message = f"A part of the earlier run is missing; put it back, or {self.start_again}"
            raise FileNotFoundError(errno.ENOENT, message, redacted(missing))

    # Writing.

    async def write(self, elements: list[Any]) -> None:
        if not self._growing:
            name = f"{self._hidden}{os.urandom(4).hex()}.tmp"
            self._growing = [GrowingFile(name, self.manifest.compression, _BUFFER_BYTES)]
        await self._encode(self._add, elements)

    def uncommitted(self) -> tuple[int, int]:
        return self._encoder.extent(self._records, self._growing[0].size)

    def _add(self, records: list[Any], sinks: Sequence[Output]) -> None:
        if not self._records:
            self._encoder.begin_part(self.manifest.carried)
        self._encoder.write(records, sinks)
        self._records += len(records)

    async def commit(self, state: bytes | None) -> None:
        await self.seal()
        await self._to_the_end(self._commit, replace(self.manifest, state=state))

    async def aclose(self) -> None:
        await self.close()

    async def _commit(self, manifest: PartManifest) -> None:
        # From here on the part is not cleaned up: a `swap` that fails may yet have been made.
        file = self._growing.pop() if self._growing else None
        self._records = 0
        if file is not None:
            parts, carried = manifest.parts + 1, self._encoder.carry()
            manifest = replace(manifest, parts=parts, hidden=file.name, carried=carried)
        # A writer that has stalled may have lost its lock, and must not commit after the new one.
        stored = manifest.encode()
        if not await self._folder.swap(self._manifest_name, self._stored, stored):
            raise another_writer(self.shown)
        self.manifest, self._stored = manifest, stored
        if file is not None:
            await self._folder.rename(file.name, self._name(manifest.parts - 1))
            await self._folder.sync()
            self.paths.append(self._path(manifest.parts - 1))


def _widens(encoder: Any, carried: dict[str, Any]) -> bool:
    """Whether a Parquet writer was given a `schema=` that also holds the earlier parts' rows."""
    if "schema" not in carried:
        return False
    import pyarrow as pa

    earlier = pa.ipc.read_schema(pa.py_buffer(carried["schema"]))
    if encoder.builder.template is not None or not (given := encoder.builder.batch([]).schema):
        return False
    try:
        both = pa.unify_schemas([given, earlier], promote_options="permissive")
    except pa.ArrowException:
        return False
    return bool(both == given != earlier)


def _located(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)
