"""Feeds a pipeline to a set of parts: when to commit, and where a later run goes on."""

import errno
import math
from functools import partial
from typing import Any

import anyio

from aiodata.engine.core.stage import LARGEST_CHUNK
from aiodata.engine.running.consume import CommittingIterator, Readable, committing, plan_of
from aiodata.engine.running.iterator import DatasetIterator
from aiodata.engine.stages.live.branch import BranchSource
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import CheckpointError, add_note
from aiodata.formats.base.encoder import PartEncoder
from aiodata.io.writing.files import Target
from aiodata.io.writing.part_set import START_AGAIN, PartSet
from aiodata.io.writing.roll import Roll
from aiodata.log import logger
from aiodata.plan.node import Node, Trait
from aiodata.plan.tree import walk


async def write_parts(
    source: Readable, file_format: str, encoder: PartEncoder, target: Target, roll: Roll
) -> list[str]:
    if not isinstance(roll, Roll):
        raise TypeError(f"roll must be a Roll, such as Roll(rows=10_000), got {roll!r}")
    if target.num_shards not in (None, 1):
        raise ValueError(
            f"roll= writes one part after another, so leave out num_shards, got {target.num_shards}"
        )
    nodes = list(walk(await plan_of(source)))
    async with PartSet(target, file_format, encoder, live=any(map(_is_live, nodes))) as parts:
        # First, so that a refusal takes nothing from the source.
        await parts.open([path for node in nodes for path in node.files()[0]])
        await _Roller(source, nodes, parts, roll).run(columns=encoder.takes_columns)
    return parts.paths


def _is_live(node: Node) -> bool:
    """Whether it gives new elements on each run, as a broker or an Inbox does."""
    return node.has(Trait.LIVE) or (isinstance(node, BranchSource) and node.branch.junction.tracked)


class _Roller:
    def __init__(self, source: Readable, nodes: list[Node], parts: PartSet, roll: Roll) -> None:
        self._source = source
        self._parts = parts
        self._roll = roll
        self._gauge = _Gauge(roll)
        self._was_open = isinstance(source, DatasetIterator)
        reasons = (
            f"{n.place} cannot be resumed: {why}" for n in nodes if (why := n.cannot_resume())
        )
        self._unresumable = next(reasons, None)
        self._restoring = False
        self._said_why_short = False

    async def run(self, *, columns: bool) -> None:
        opening = partial(committing, self._source, columns=columns)
        try:
            if (state := self._state_to_resume()) is not None:
                self._restoring = True
                resuming = partial(opening, resume=state, allow_pickle=self._roll.allow_pickle)
            async with opening() if state is None else await in_thread(resuming) as it:
                while await self._fill_part(it):
                    await self._commit(it, finished=False)
                if not self._parts.manifest.finished:
                    await self._commit(it, finished=not self._parts.manifest.live)
        except CheckpointError as error:
            if self._restoring:
                add_note(
                    error,
                    f"{self._parts.shown} is from an earlier run. To go on from it, keep its "
                    "stages and input files; the code inside your functions may change. Or pass "
                    f"{START_AGAIN}",
                )
            raise

    def _state_to_resume(self) -> bytes | None:
        """Refuses a run that would write the rows of the earlier parts again."""
        manifest, shown = self._parts.manifest, self._parts.shown
        if manifest.live or not (manifest.parts or manifest.finished):
            return None
        if self._unresumable is not None:
            reason = self._unresumable
        elif manifest.checkpoint is None:
            reason = "it was drained, or had no checkpoint"
        elif self._was_open:
            reason = "only a Dataset can be resumed, not an iterator that is already open"
        else:
            news = "is finished" if manifest.finished else "goes on"
            logger.info("%s %s after %d parts", shown, news, manifest.parts)
            return manifest.checkpoint
        message = f"Cannot go on from the earlier run: {reason}. Pass {START_AGAIN}"
        raise FileExistsError(errno.EEXIST, message, shown)

    async def _fill_part(self, it: CommittingIterator) -> bool:
        """Returns when the part is due. False if the stream has ended."""
        gauge, deadline = self._gauge, math.inf
        gauge.begin_part()
        while not gauge.is_full() and anyio.current_time() < deadline:
            if not (chunk := await self._read(it, deadline)):
                return chunk is None
            if self._roll.seconds is not None and not self._parts.has_open_part:
                deadline = anyio.current_time() + self._roll.seconds
            gauge.add(len(chunk), *await self._parts.write(chunk))
            del chunk
        return True

    async def _read(self, it: CommittingIterator, deadline: float) -> list[Any] | None:
        """None at the deadline, or if the source gives no more until this part is acknowledged."""
        pipeline = it._pipeline
        try:
            with anyio.CancelScope(deadline=deadline) as scope:
                if pipeline.acknowledges:
                    pipeline.on_stall = scope.cancel
                chunk = await it.next_chunk(self._gauge.wanted())
                self._restoring = False
                return chunk
        except Exception:
            if self._unresumable and not pipeline.acknowledges and self._parts.has_open_part:
                await self._commit(it, finished=False)  # Nothing would give these rows again.
            raise
        if anyio.current_time() < deadline and not self._said_why_short:
            self._said_why_short = True
            logger.warning(
                "a part of %s ends early, as the source has reached Options.max_unacked",
                self._parts.shown,
            )
        return None

    async def _commit(self, it: CommittingIterator, *, finished: bool) -> None:
        if self._parts.has_open_part or finished:
            await self._parts.seal()
            # As late as can be, so that it saves the results of calls that have ended meanwhile.
            await self._parts.commit(await self._checkpoint(it), finished=finished)
        it.ack()

    async def _checkpoint(self, it: CommittingIterator) -> bytes | None:
        if self._unresumable is not None:
            return None
        try:
            return await it.checkpoint(allow_pickle=self._roll.allow_pickle, wait=False)
        except CheckpointError as error:
            if self._was_open:  # It may have been drained.
                return None
            add_note(
                error,
                "a rolling writer saves a checkpoint with each part. Roll takes allow_pickle=; to "
                "write without the need for a checkpoint, pass ds.open() in place of the dataset",
            )
            raise


class _Gauge:
    """How full the open part is, and how many elements to read next.

    A checkpoint or an ack covers all that was read, so a chunk cannot be split between two parts.
    Reads therefore get shorter as the part fills, judged by the size of the last elements.
    """

    def __init__(self, roll: Roll) -> None:
        self._most_rows = roll.rows or math.inf
        self._most_bytes = roll.bytes or math.inf
        self._rows = self._bytes = 0
        self._rows_each = self._bytes_each = 1.0
        self._trusted = 1  # elements; it grows, since the first may be unlike the others

    def begin_part(self) -> None:
        self._rows = self._bytes = 0

    def is_full(self) -> bool:
        return self._rows >= self._most_rows or self._bytes >= self._most_bytes

    def wanted(self) -> int:
        by_rows = (self._most_rows - self._rows) / self._rows_each
        by_bytes = (self._most_bytes - self._bytes) / self._bytes_each / 2
        return max(1, int(min(by_rows, by_bytes, self._trusted)))

    def add(self, elements: int, rows: int, size: int) -> None:
        """`rows` and `size` are those of the whole part."""
        self._rows_each = max(1.0, (rows - self._rows) / elements)
        self._bytes_each = max(1.0, (size - self._bytes) / elements)
        self._rows, self._bytes = rows, size
        self._trusted = min(max(self._trusted, 2 * elements), LARGEST_CHUNK)
