"""How the library's own consumers read a dataset, or an iterator that the user has opened."""

import math
from functools import partial
from typing import Any, Protocol, runtime_checkable

import anyio

from aiodata.engine.core.stage import LARGEST_CHUNK
from aiodata.engine.driver.sources import SourceStage
from aiodata.engine.running.iterator import ChunkIterator, DatasetIterator
from aiodata.engine.running.pipeline import OpenPipeline
from aiodata.engine.stages.branch import BranchSource
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import AiodataError
from aiodata.plan.node import Node, Trait, find, walk
from aiodata.plan.nodes.operator import is_endless


@runtime_checkable
class Openable(Protocol):
    _node: Node

    def _pipeline(self, **settings: Any) -> OpenPipeline: ...


Readable = Openable | DatasetIterator[Any]


async def plan_of(source: Readable) -> Node:
    """Await it before `committing`: it waits for an iterator that is still being restored."""
    if isinstance(source, DatasetIterator):
        return (await source._restored()).plan
    if not isinstance(source, Openable):
        raise TypeError(
            "the first argument must be a Dataset, or what its open() returns, "
            f"got a {type(source).__name__}"
        )
    return source._node


def is_open(source: Readable) -> bool:
    return isinstance(source, DatasetIterator)


def was_read(source: Readable) -> bool:
    return isinstance(source, DatasetIterator) and source._pipeline.was_read


def is_live(plan: Node) -> bool:
    """Whether it gives new elements on each run, as a broker or an Inbox does."""
    return is_endless(plan) or any(
        node.has(Trait.LIVE) or (isinstance(node, BranchSource) and node.branch.junction.is_live)
        for node in walk(plan)
    )


class CommittingIterator(ChunkIterator[Any]):
    @property
    def acknowledges(self) -> bool:
        return self._pipeline.receipts.acknowledges

    @property
    def awaits_commit(self) -> bool:
        """Whether a source has moved on from the position of the last commit."""
        root = self._pipeline.host.root
        return bool(self._pipeline.run.acks.uncommitted) or any(
            isinstance(stage, SourceStage) and stage.has_moved
            for stage in (root.tree() if root else ())
        )

    @property
    def is_at_limit(self) -> bool:
        return self._pipeline.receipts.is_at_limit()

    @property
    def suspends(self) -> bool:
        return self._pipeline.run.suspends

    @property
    def is_drained(self) -> bool:
        return self._pipeline.run.draining

    async def next_chunk(self, most: int = LARGEST_CHUNK) -> list[Any]:
        chunk = await super().next_chunk(most)
        if not chunk and self._pipeline.closed:  # which must not pass for the stream's end
            raise AiodataError(
                "the iterator was closed before the writer had read it to its end. To stop "
                "early and keep what was read, call drain()"
            )
        return chunk

    async def chunk_by(self, most: int, deadline: float = math.inf) -> list[Any] | None:
        """None at the deadline, or if the source gives no more until `ack()` is called."""
        with anyio.CancelScope(deadline=deadline) as scope:
            if self.acknowledges or self._pipeline.receipts.commits:
                self._pipeline.receipts.on_stall = scope.cancel
            return await self.next_chunk(most)
        # A pipeline that is cleaning up has no checkpoint, and its error is still to come.
        return await self.next_chunk(most) if self._pipeline.run.stopping else None

    async def raise_own_failure(self) -> None:
        """After `checkpoint` or `ack` was refused: if the pipeline has failed, raises its error."""
        while self._pipeline.run.stopping and await self.next_chunk():
            pass


def committing(source: Readable, **settings: Any) -> CommittingIterator:
    """For a writer: it reads chunks, commits, and then calls `ack()`. `settings` open a dataset."""
    if isinstance(source, DatasetIterator):
        pipeline = source._pipeline
    else:
        pipeline = source._pipeline(ack="manual", **settings)
    pipeline.receipts.wait_for_commits()
    return CommittingIterator(pipeline)


async def resuming(
    source: Readable, checkpoint: bytes | None, allow_pickle: bool, **settings: Any
) -> CommittingIterator:
    """The same for a writer that stores checkpoints. A drain then suspends a stream."""
    if isinstance(source, DatasetIterator) and not (run := source._pipeline.run).suspends:
        plan = source._pipeline.plan
        if not run.draining:
            run.suspends = find(plan, Trait.STREAMS) is not None
        elif is_endless(plan) and not was_read(source):  # its stages may have flushed already
            run.suspends = True
            await source._restart(epoch=source.epoch)
    if checkpoint is None:
        return committing(source, **settings)
    position = {"resume": checkpoint, "allow_pickle": allow_pickle}
    if isinstance(source, DatasetIterator):
        await source._restart(**position)
    return await in_thread(partial(committing, source, **position, **settings))
