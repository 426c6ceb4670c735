"""The stored form of a checkpoint."""

from typing import Any

from aiodata.codec import values
from aiodata.engine.checkpoint.file_records import digest
from aiodata.errors import CheckpointError
from aiodata.migrations.checkpoints import upgraded
from aiodata.plan.node import State

_KIND = b"checkpoint"
_VERSION = 3


def read_checkpoint(data: Any, allow_pickle: bool) -> State:
    from aiodata.codec.envelope import unseal

    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(
            f"resume must be the bytes of a checkpoint, or a list of them, got {data!r}"
        )
    try:
        version, payload = unseal(_KIND, _VERSION, bytes(data))
        state: State = values.decode(payload, allow_pickle=allow_pickle)
    except ValueError as error:
        raise CheckpointError(f"cannot read the checkpoint: {error}") from error
    return upgraded(version, state, digest)


def write_checkpoint(state: State, allow_pickle: bool) -> bytes:
    from aiodata.codec.envelope import seal

    return seal(_KIND, _VERSION, values.encode(state, allow_pickle=allow_pickle))
