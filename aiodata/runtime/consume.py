"""How the library's own consumers open a dataset."""

from typing import Any, Protocol

from aiodata.runtime.iterator import ChunkIterator
from aiodata.runtime.outlet import AckMode, Outlet


class Openable(Protocol):
    def _outlet(self, *, ack: AckMode) -> Outlet: ...


def committing(dataset: Openable) -> ChunkIterator[Any]:
    """For a writer: it reads chunks to the end, commits, and then calls `ack()`."""
    if not hasattr(dataset, "_outlet"):
        raise TypeError(f"the first argument must be a Dataset, got {dataset!r}")
    return ChunkIterator(dataset._outlet(ack="commit"))
