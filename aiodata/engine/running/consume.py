"""How the library's own consumers read a dataset, or an iterator that the user has opened."""

from typing import Any, Protocol, runtime_checkable

from aiodata.engine.core.stage import LARGEST_CHUNK
from aiodata.engine.running.deferred import DeferredIterator
from aiodata.engine.running.iterator import ChunkIterator, DatasetIterator
from aiodata.engine.running.pipeline import OpenPipeline
from aiodata.errors import AiodataError
from aiodata.plan.node import Node


@runtime_checkable
class Openable(Protocol):
    _node: Node

    def _pipeline(self, **settings: Any) -> OpenPipeline: ...


Readable = Openable | DatasetIterator[Any]


async def plan_of(source: Readable) -> Node:
    """Await it before `committing`: it waits for an iterator that is still being restored."""
    if isinstance(source, DeferredIterator):
        await source._opened()
    if isinstance(source, DatasetIterator):
        return source._pipeline.plan
    if not isinstance(source, Openable):
        raise TypeError(
            f"the first argument must be a Dataset, or what its open() returns, got {source!r}"
        )
    return source._node


class CommittingIterator(ChunkIterator[Any]):
    async def next_chunk(self, most: int = LARGEST_CHUNK) -> list[Any]:
        chunk = await super().next_chunk(most)
        if not chunk and self._pipeline.closed:  # which must not pass for the stream's end
            raise AiodataError(
                "the iterator was closed before the writer had read it to its end. To stop "
                "early and keep what was read, call drain()"
            )
        return chunk


def committing(source: Readable, **settings: Any) -> CommittingIterator:
    """For a writer: it reads chunks, commits, and then calls `ack()`. `settings` open a dataset."""
    if isinstance(source, DatasetIterator):
        pipeline = source._pipeline
    else:
        pipeline = source._pipeline(ack="manual", **settings)
    pipeline.ack_after_commits()
    return CommittingIterator(pipeline)
