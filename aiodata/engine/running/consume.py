"""How the library's own consumers open a dataset."""

from typing import Any, Protocol

from aiodata.engine.running.iterator import ChunkIterator
from aiodata.engine.running.pipeline import AckMode, OpenPipeline


class Openable(Protocol):
    def _pipeline(self, *, ack: AckMode, columns: bool) -> OpenPipeline: ...


def committing(dataset: Openable, *, columns: bool = False) -> ChunkIterator[Any]:
    """For a writer: it reads chunks to the end, commits, and then calls `ack()`."""
    if not hasattr(dataset, "_pipeline"):
        raise TypeError(f"the first argument must be a Dataset, got {dataset!r}")
    return ChunkIterator(dataset._pipeline(ack="commit", columns=columns))
