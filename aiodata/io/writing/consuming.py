"""The write loop: reads a pipeline into a sink, commits, and then acknowledges."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any

import anyio

from aiodata import arguments
from aiodata.contract import Sink
from aiodata.elements.structure import nbytes
from aiodata.engine.running.consume import (
    CommittingIterator,
    Readable,
    committing,
    is_open,
    plan_of,
    resuming,
    was_read,
)
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import AiodataError, CheckpointError, add_note
from aiodata.formats.base.encoder import Encoder
from aiodata.io.provenance.files import watching
from aiodata.io.provenance.recipe import checked_version
from aiodata.io.writing.files import ShardSet, Target
from aiodata.io.writing.job import Job
from aiodata.log import logger
from aiodata.plan.node import Node, Trait, find
from aiodata.plan.nodes.operator import is_endless

# A sink or a disk that hangs must not keep a cancelled writer for ever. Its hidden files are then
# left to its thread, or to the next writer.
_CLOSE_SECONDS = 10
_POSITION_SECONDS = 1.0
_MOST_UNCOMMITTED = 250_000  # without a Roll; a sink may keep them in memory
_WRITING_PER_COMMIT = 20  # Without a Roll, a busy stream spends this much more time on writing.


@dataclass(frozen=True)
class Roll:
    """For `roll=`: a writer commits a numbered part, or its `Sink`, at the first of these bounds.

    `bytes` counts before compression, and `seconds` from the part's first row. The source's
    elements are acknowledged after each part. If the dataset can be checkpointed, the same call
    after a kill goes on where the last part ended. `allow_pickle` is for those checkpoints.

    A finished job is refused if its data, functions or files have changed since. As in `cache`,
    `version` stands for your own code and for the files that it opens.

    >>> import aiodata, asyncio, os, tempfile
    >>> ds = aiodata.Dataset.range(5)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = asyncio.run(aiodata.write_jsonl(ds, f"{folder}/a", roll=Roll(rows=3)))
    ...     [(os.path.basename(path), list(aiodata.read_jsonl(path))) for path in paths]
    [('a-00000000', [0, 1, 2]), ('a-00000001', [3, 4])]
    """

    rows: int | None = None
    bytes: int | None = None
    seconds: float | None = None
    _: KW_ONLY
    allow_pickle: bool = False
    version: str | int | None = None

    def __post_init__(self) -> None:
        for name in ("rows", "bytes"):
            vars(self)[name] = arguments.optional_integer(name, getattr(self, name), 1)
        vars(self)["seconds"] = arguments.optional_seconds("seconds", self.seconds)
        arguments.flag("allow_pickle", self.allow_pickle)
        checked_version(self.version)
        if self.rows is None and self.bytes is None and self.seconds is None:
            raise ValueError("Roll needs at least one of rows, bytes and seconds, got none")


async def write(
    ds: Readable, make_sink: Callable[[], Sink[Any]], *, roll: Roll | None = None
) -> int:
    """Write the elements of `ds` to a new `Sink`, and return how many this call has written.

    It goes on from the sink's last commit, and acknowledges the source after each new one. A
    commit waits for no running call. With `roll` it comes at one of those bounds. Without, it
    comes as soon as the stream pauses, and on a busy one often enough to take a twentieth of the
    time. `ds` may be an open iterator, so that it can be drained; it is read to its end and closed.

    >>> import aiodata, asyncio
    >>> class Printer(aiodata.Sink[int]):
    ...     async def write(self, elements):
    ...         print(*elements, sep="\\n")
    >>> asyncio.run(aiodata.write(aiodata.Dataset.range(7, 9), Printer))
    7
    8
    2
    """
    if not isinstance(roll, Roll | None):
        raise TypeError(f"roll must be a Roll, such as Roll(rows=10_000), got {roll!r}")
    plan = await plan_of(ds)
    if not callable(make_sink) or not isinstance(sink := make_sink(), Sink):
        raise TypeError(
            f"make_sink must be a subclass of Sink, or a function that makes one, got {make_sink!r}"
        )
    try:
        stored = await sink.open()  # First, so that a refusal takes nothing from the source.
        return await _Writer(ds, plan, sink, roll).run(stored)
    finally:
        with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
            await sink.aclose()


async def write_set(ds: Readable, encoder: Encoder, target: Target) -> list[str]:
    """Writes files that appear together, at the end of the stream."""
    _refuse_positions(await plan_of(ds))
    shards = ShardSet(target, encoder)
    try:
        await shards.open()  # First, so that a refusal takes nothing from the source.
        async with committing(ds, columns=encoder.takes_columns) as it:
            while chunk := await it.next_chunk():
                await shards.write(chunk)
            await shards.commit()
            it.ack()
    finally:
        with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
            await shards.close()
    return shards.paths


def _refuse_positions(plan: Node) -> None:
    if source := find(plan, Trait.COMMITS):
        raise CheckpointError(
            f"{source.place} keeps its position in the checkpoint, and this writer stores none, so "
            "each run would start again. Use one that does: write_table with job=, files with "
            "roll=, or a Sink that commits its state"
        )


class _Writer:
    def __init__(self, ds: Readable, plan: Node, sink: Sink[Any], roll: Roll | None) -> None:
        self._ds, self._sink, self._roll = ds, sink, roll
        self._commits = type(sink).commit is not Sink.commit
        self._job: Job | None = None
        if sink.keeps_state and self._commits:
            self._job = Job(plan, roll.version if roll else None, is_open=is_open(ds))
        else:
            _refuse_positions(plan)
        self._resumes = self._job is not None and not self._job.unresumable
        self._has_position = self._resumes and bool(is_endless(plan) or find(plan, Trait.COMMITS))
        self._allow_pickle = roll is not None and roll.allow_pickle
        self._gauge = _Gauge(sink, roll)
        self._commit_seconds = 0.0
        self._has_read = self._said_why_short = False

    async def run(self, stored: bytes | None) -> int:
        ds, job, columns = self._ds, self._job, self._sink._takes_columns
        try:
            checkpoint = job.go_on_from(stored, was_read=was_read(ds)) if job else None
            if self._resumes:
                it = await resuming(ds, checkpoint, self._allow_pickle, columns=columns)
            else:
                it = committing(ds, columns=columns)
            async with aclosing(it):
                if job:
                    await in_thread(job.begin)
                with self._watching():
                    await it.__aenter__()
                while await self._write_until_due(it):
                    await self._commit(it)
                if not (job and job.was_finished):
                    await self._commit(it, at_end=True)
        except CheckpointError as error:
            if job and stored is not None and not self._has_read:
                add_note(
                    error,
                    "the output is from an earlier run. To go on from it, keep its stages and "
                    "input files; until it is finished, the code inside your functions may change. "
                    f"Or {self._sink.start_again}",
                )
            raise
        return self._gauge.written

    def _watching(self) -> AbstractContextManager[None]:
        """The files that the pipeline opens count as its inputs, and the sink's own do not."""
        watch = self._job.watch if self._job else None
        return nullcontext() if watch is None else watching(watch)

    async def _write_until_due(self, it: CommittingIterator) -> bool:
        """Returns when it is time to commit. False if the stream has ended."""
        gauge, due, deadline = self._gauge, math.inf, math.inf
        if self._has_position:  # Its source may move on for long without an output.
            deadline = anyio.current_time() + max(_POSITION_SECONDS, self._longest_wait(0))
        while True:
            if not (chunk := await self._read(it, deadline)):
                return chunk is None
            if not gauge.elements:
                due = anyio.current_time() + self._longest_wait()
            await gauge.write(chunk)
            del chunk
            now = anyio.current_time()
            deadline = due if self._roll else min(due, now + self._commit_seconds)
            if gauge.is_full() or now >= deadline:
                return True

    def _longest_wait(self, unbounded: float = math.inf) -> float:
        if self._roll is None:
            return _WRITING_PER_COMMIT * self._commit_seconds
        return self._roll.seconds or unbounded

    async def _read(self, it: CommittingIterator, deadline: float) -> list[Any] | None:
        try:
            with self._watching():
                chunk = await it.chunk_by(self._gauge.wanted(), deadline)
        except Exception:
            if self._gauge.elements and not (self._resumes or it.acknowledges):
                await self._store(it, at_end=False)  # Nothing would give these elements again.
            raise
        self._has_read = True
        is_short = chunk is None and self._roll and anyio.current_time() < deadline
        if is_short and not self._said_why_short and it.is_at_limit:
            self._said_why_short = True
            logger.warning("a writer commits early, as its source has reached Options.max_unacked")
        return chunk

    async def _commit(self, it: CommittingIterator, *, at_end: bool = False) -> None:
        try:
            # The last state counts by itself: it says that the job is finished.
            is_last = at_end and self._job is not None and (self._resumes or not self._job.live)
            if self._gauge.elements or is_last or (self._has_position and it.awaits_commit):
                await self._store(it, at_end=at_end)
            it.ack()
        except AiodataError:
            await it.raise_own_failure()
            raise

    async def _store(self, it: CommittingIterator, *, at_end: bool) -> None:
        started, state = anyio.current_time(), None
        if (job := self._job) is not None:
            checkpoint = await self._checkpoint(it, job) if self._resumes else None
            state = await job.state(checkpoint, at_end=at_end and not it.is_drained)
        if self._commits:
            await self._sink.commit(state)
            self._commit_seconds = anyio.current_time() - started
        self._gauge.reset()

    async def _checkpoint(self, it: CommittingIterator, job: Job) -> bytes | None:
        try:
            return await it.checkpoint(allow_pickle=self._allow_pickle, wait=False)
        except CheckpointError as error:
            if job.is_open and not (job.live or (it.suspends and it.is_drained)):
                return None  # It may have been drained.
            add_note(
                error,
                "a checkpoint is saved with each commit. Roll takes allow_pickle=; to write "
                "without the need for a checkpoint, pass ds.open() in place of the dataset",
            )
            raise


class _Gauge:
    """How much the sink holds uncommitted, and how many elements to read next.

    A checkpoint or an ack covers all that was read, so a chunk cannot be split between two commits.
    Reads therefore get shorter as a bound comes near, judged by the size of the last elements.
    """

    def __init__(self, sink: Sink[Any], roll: Roll | None) -> None:
        self._sink = sink
        self._batch_size = arguments.integer("batch_size", sink.batch_size, 1)
        self._most_rows = (roll.rows or math.inf) if roll else _MOST_UNCOMMITTED
        self._most_bytes = (roll and roll.bytes) or math.inf
        self._rows_each = self._bytes_each = 1.0
        # It grows, since the first elements may be unlike the others.
        self._trusted = 1 if roll else self._batch_size
        self.written = 0  # elements, with those that are committed
        self.reset()

    def reset(self) -> None:
        self.elements = self._rows = self._bytes = 0

    def is_full(self) -> bool:
        return self._rows >= self._most_rows or self._bytes >= self._most_bytes

    def wanted(self) -> int:
        by_rows = (self._most_rows - self._rows) / self._rows_each
        by_bytes = (self._most_bytes - self._bytes) / self._bytes_each / 2
        return max(1, int(min(by_rows, by_bytes, self._trusted)))

    async def write(self, chunk: list[Any]) -> None:
        count = len(chunk)
        in_memory = nbytes(chunk) if self._most_bytes < math.inf else 0
        await self._sink.write(chunk)
        self.elements += count
        self.written += count
        rows, size = self._sink.uncommitted() or (self.elements, self._bytes + in_memory)
        self._rows_each = max(1.0, (rows - self._rows) / count)
        self._bytes_each = max(1.0, (size - self._bytes) / count)
        self._rows, self._bytes = rows, size
        self._trusted = min(max(self._trusted, 2 * count), self._batch_size)
