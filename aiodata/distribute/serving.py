"""What runs inside a worker: some copies of the pipeline, each read on request."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from logging import LogRecord
from logging.handlers import QueueHandler
from queue import SimpleQueue
from time import perf_counter, process_time, thread_time
from typing import Any

import anyio

from aiodata.distribute import protocol
from aiodata.distribute.protocol import Check, Checkpoint, Claimed, Opening, Reply
from aiodata.elements.allocator import allocating_with
from aiodata.elements.batches import PackedRows
from aiodata.elements.keys import fingerprint
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import PassStage, runs
from aiodata.engine.failures import Failure, Handler
from aiodata.engine.running.iterator import ChunkIterator
from aiodata.engine.running.opener import Opener
from aiodata.engine.running.pipeline import OpenPipeline
from aiodata.engine.stats.meter import Meter
from aiodata.engine.tasks.channel import Channel
from aiodata.engine.tasks.signal import Signal
from aiodata.errors import AiodataWarning, CheckpointError, WorkerError
from aiodata.log import logger
from aiodata.plan.attempts import kept_elsewhere
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.passing import PASSES_THROUGH, Prefetch
from aiodata.storage.files import identity
from aiodata.workers import messages
from aiodata.workers.connection import Connection
from aiodata.workers.errors import CarriedError
from aiodata.workers.shipment import Delivery

_WORK_PER_MARK = 40  # times what the last checkpoint took
_WORK_PER_FORCED_MARK = 10
_UNMARKED_BYTES = 128 << 10
_REPLAY_SECONDS = 0.2  # the least work between two checkpoints, where it can simply be done again
_STATS_SECONDS = 0.5
_MOST_ROWS = 1 << 16
_WORTH_PACKING = 32
_OBJECT_BYTES = 64
_DIFFERS = (
    "a copy of the pipeline did not give the same elements again, so some might be lost or "
    "repeated. Draw random numbers with random_map, or keep its state small with block_shuffle "
    "or global_shuffle"
)


@dataclass(frozen=True)
class Job:
    """The same for all workers of one pass."""

    share: Callable[[int], tuple[Node, int]]  # a copy's plan, and the seed of its inner datasets
    epoch: int
    reply_seconds: float  # the work in one reply
    keeps_places: bool  # a second run puts the same inputs in the same places
    replays: bool  # so checkpoints may count on that
    only_failures_shift: bool  # it does, if the same number of failures is ignored
    marks_every_reply: bool
    marks_every_row: bool
    can_resume: bool
    checks_files: bool  # else the consumer's own checkpoint covers them
    ignoring: tuple[str, ...]  # the `ignore_errors` stages after `distribute`
    in_columns: bool


async def serve(line: Connection, delivery: Delivery, number: int) -> None:
    """Runs until `receive` raises. On Ray, `line` has only that, `send` and `allocate`."""
    server = _Server(line, cache(partial(delivery.install, number)))
    with (
        allocating_with(line.allocate),
        kept_elsewhere(server.claim),
        _logging_into(server.log),
    ):
        async with anyio.create_task_group() as group:
            with suppress(EOFError):
                while True:
                    verb, which, argument = await line.receive()
                    if verb == protocol.GRANT:
                        server.claims.discard(which)
                        server.granted.notify()
                    elif verb == protocol.OPEN:
                        group.start_soon(_Copy(server, which).run, argument)
                    else:
                        server.requests[which].put([argument])
            group.cancel_scope.cancel()


@contextmanager
def _logging_into(records: SimpleQueue[LogRecord]) -> Iterator[None]:
    """The user has set up logging in the consumer, which must hear of a skipped element."""
    logger.addHandler(handler := QueueHandler(records))
    propagates, logger.propagate = logger.propagate, False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagates


class _Server:
    def __init__(self, line: Connection, job: Callable[[], Job]) -> None:
        self._line, self.job = line, job
        # For each copy: the most bytes of a reply, or None, which asks for a mark.
        self.requests: dict[int, Channel] = defaultdict(Channel)
        self.claims: set[int] = set()
        self.log: SimpleQueue[LogRecord] = SimpleQueue()
        self.granted = Signal()
        # One copy computes at a time, so that the reply that is needed first is ready first.
        self.turn = anyio.Lock(fast_acquire=True)
        self._sending = anyio.Lock(fast_acquire=True)
        self._claim_numbers = count()

    async def send(self, message: Reply | Claimed) -> None:
        async with self._sending:
            await self._line.send(message)

    async def claim(self, costs: dict[int, float]) -> None:
        self.claims.add(number := next(self._claim_numbers))
        await self.send(Claimed(number, costs))
        await self.granted.wait(lambda: number not in self.claims)


class _Outlet(Node):
    """The end of a copy. It stands for the consumer, which keeps outputs and may ignore errors."""

    kind = "distribute"
    declares = PASSES_THROUGH | Trait.STATELESS | Trait.SELF_CONTAINED
    handler: Handler
    ignoring: tuple[str, ...]


@runs(_Outlet)
class _OutletStage(PassStage):
    node: _Outlet

    def input_context(self) -> Context:
        self.meter.refills.keeper = node = self.node
        handlers = (node.handler,) if node.ignoring else ()
        return super().input_context().but(handlers=handlers, ignoring=node.ignoring)


class _Copy:
    _job: Job
    _pipeline: OpenPipeline

    def __init__(self, server: _Server, number: int) -> None:
        self._server, self._number = server, number
        self._rows: list[Any] = []  # of the next reply
        self._marks: list[tuple[int, Checkpoint | None, Check]] = []
        self._failures: list[tuple[int, str, Any, CarriedError]] = []
        self._waiting = anyio.CancelScope()
        self._ended = False
        self._size = 1  # how many rows make a reply
        self._row_seconds = math.inf
        self._mark_seconds = 0.0
        self._mark_bytes = 0
        self._work = 0.0  # since the last checkpoint
        self._unmarked = self._failed_at_mark = 0
        self._pickles = False
        self._no_checkpoint: str | None = None
        self._opened_at = self._stats_due = 0.0

    async def run(self, opening: Opening) -> None:
        channel = self._server.requests[self._number]
        requests, asked = channel.items, channel.readable
        await asked.wait(lambda: requests)  # the copies that are needed first start first
        try:
            self._job = self._server.job()
            self._pipeline = self._open(opening)
            self._iterator = ChunkIterator[Any](self._pipeline)
            if not opening.skip and (requests[0] is None or isinstance(opening.checkpoint, list)):
                await self._mark()  # before any stage works ahead, so all ranks find the same
            async with self._iterator:
                await self._catch_up(opening)
                while True:
                    await asked.wait(lambda: requests)
                    if (most_bytes := requests.popleft()) is None and not self._is_marked():
                        await self._mark()
                    elif most_bytes is not None and not self._rows:
                        await self._gather(most_bytes)
                    if self._ended or not await self._reply(was_fetched=most_bytes is not None):
                        break
                if self._ended:
                    await self._mark()
        except Exception as error:
            await self._reply(error=error)
        else:
            if self._ended:
                await self._reply()

    def _open(self, opening: Opening) -> OpenPipeline:
        job, saved = self._job, opening.checkpoint
        plan, seed = job.share(opening.share)
        plan = _Outlet(inputs=(plan,), handler=self._forward, ignoring=job.ignoring, internal=True)
        plan = Prefetch(inputs=(plan,), size=0, internal=True)  # the consumer's requests read ahead
        settings: dict[str, Any] = {"epoch": job.epoch}
        if saved is not None:
            self._pickles = protocol.is_pickled(saved)
            settings = {"resume": protocol.states_in(saved), "allow_pickle": self._pickles}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AiodataWarning)  # the consumer has given them, once
            identify = identity if job.checks_files else lambda path, storage_options: ""
            pipeline = Opener(entropy={"all": seed}).open(plan, identify, **settings)
        # The consumer's checkpoint notices ranks that resumed from different states.
        header = pipeline.checkpointer.header
        pipeline.checkpointer.header = lambda: header() | {"deal": None}
        pipeline.run.budget.has_own_loop = True
        self._opened_at = perf_counter()
        return pipeline

    async def _catch_up(self, opening: Opening) -> None:
        """Makes again what the consumer has received since the checkpoint."""
        if opening.skip == protocol.TO_THE_END:
            self._marks.append((0, self._pipeline.checkpointer.at_end(False), (0, 0)))
            return
        left, last = opening.skip, []
        affordable = self._pipeline.affordable
        while left and (chunk := await self._iterator.next_chunk(min(left, affordable()))):
            left, last = left - len(chunk), chunk[-1:]
        self._failures.clear()
        if opening.skip:
            await self._mark()
        checked, check = opening.check or (opening.skip, None)
        if left or not await self._read(checked - opening.skip):
            self._rows.clear()
            raise CheckpointError("the input is shorter than when it was first read")
        if check is not None and not self._job.keeps_places:
            failed = _count_failures(self._pipeline.meter)
            is_same = check[0] == fingerprint((self._rows or last)[-1])
            if not (is_same or (self._job.only_failures_shift and check[1] == failed)):
                self._rows.clear()
                self._marks.clear()
                raise CheckpointError(_DIFFERS)

    async def _forward(self, failure: Failure) -> bool:
        """The consumer decides. If it does not ignore the failure, it drops all that follows."""
        place = len(self._rows) + len(self._pipeline.channel.items)
        self._failures.append((place, failure.stage, failure.element, CarriedError(failure.error)))
        self._waiting.cancel()
        return True

    # Reading.

    async def _gather(self, most_bytes: int) -> None:
        """About as much as takes `reply_seconds`, with checkpoints as often as they are cheap."""
        job, rows = self._job, self._rows
        seconds = job.reply_seconds
        if job.marks_every_reply:
            seconds = max(seconds, _WORK_PER_FORCED_MARK * self._mark_seconds)
        size = min(self._size, most_bytes // self._row_bytes() or 1)
        async with self._server.turn:
            started = perf_counter()
            while not self._has_news():
                cpu = process_time()
                with anyio.move_on_after(2 * seconds):
                    await self._read_and_mark(size)
                if process_time() - cpu < seconds / 4:  # it waits, so another copy can work
                    break
        if not self._has_news():
            with anyio.CancelScope() as self._waiting:
                await self._read_and_mark(1)
        if rows:
            self._row_seconds = (perf_counter() - started) / len(rows)
            self._size = max(1, min(int(seconds / self._row_seconds), 4 * size, _MOST_ROWS))
        is_cheap = not job.replays and self._mark_interval() <= seconds
        if (is_cheap or job.marks_every_reply) and not self._ended and not self._is_marked():
            await self._mark()

    def _has_news(self) -> bool:
        return bool(self._rows or self._failures or self._ended)

    async def _read_and_mark(self, size: int) -> None:
        while (missing := size - len(self._rows)) > 0:
            started, before = perf_counter(), len(self._rows)
            step = min(self._mark_interval() / self._row_seconds, self._most_unmarked())
            try:
                if not await self._read(before + min(int(step) + 1, missing)):
                    return
            finally:
                self._work += perf_counter() - started
                self._unmarked += len(self._rows) - before
            if self._work >= self._mark_interval() or self._unmarked > self._most_unmarked():
                await self._mark()

    async def _read(self, total: int) -> bool:
        """Until the reply has so many rows. Then no stage is in the middle of an element."""
        while len(self._rows) < total and not self._ended:
            self._rows += (chunk := await self._iterator.next_chunk(total - len(self._rows)))
            self._ended = not chunk
        return not self._ended

    def _row_bytes(self) -> int:
        root = self._pipeline.host.root
        return (root.meter.element_bytes if root else 0) + _OBJECT_BYTES

    # Checkpoints.

    def _mark_interval(self) -> float:
        if self._job.marks_every_row:
            return 0.0
        least = _REPLAY_SECONDS if self._job.replays else 0.0
        return max(_WORK_PER_MARK * self._mark_seconds, least)

    def _most_unmarked(self) -> float:
        """The consumer's checkpoint may have to hold so many rows."""
        most_bytes = max(_UNMARKED_BYTES, _WORK_PER_MARK * self._mark_bytes)
        return math.inf if self._job.replays else most_bytes // self._row_bytes()

    def _is_marked(self) -> bool:
        return bool(self._marks) and self._marks[-1][0] == len(self._rows)

    def _check(self) -> Check:
        if self._job.keeps_places or not self._rows:
            return 0, 0
        failed = _count_failures(self._pipeline.meter)
        return fingerprint(self._rows[-1]), failed - self._failed_at_mark

    async def _mark(self) -> None:
        check, started, is_first = self._check(), thread_time(), not self._mark_bytes
        checkpoint = await self._checkpoint() if self._job.can_resume else None
        self._marks.append((len(self._rows), checkpoint, check))
        self._unmarked, self._failed_at_mark = 0, self._failed_at_mark + check[1]
        # The first one also describes the pipeline.
        self._work, self._mark_seconds = 0.0, 0.0 if is_first else thread_time() - started
        if checkpoint is None:
            self._mark_seconds = self._job.reply_seconds / _WORK_PER_FORCED_MARK

    async def _checkpoint(self) -> Checkpoint | None:
        pipeline = self._pipeline
        while self._no_checkpoint is None:
            try:
                if pipeline.run.calls or pipeline.host.complete:
                    data = await self._iterator.checkpoint(allow_pickle=self._pickles, wait=False)
                else:  # nothing runs meanwhile, and threads would take several times as long
                    assert pipeline.host.root is not None
                    (snapshot := Snapshot(allow_pickle=self._pickles)).add(pipeline.host.root)
                    data = pipeline.checkpointer.encode(snapshot)
                self._mark_bytes = len(data)
                return protocol.PickledCheckpoint(data) if self._pickles else data
            except CheckpointError as error:
                self._no_checkpoint = str(error) if self._pickles else None
                self._pickles = True
        return None

    # Replying.

    async def _reply(self, *, was_fetched: bool = True, error: Exception | None = None) -> bool:
        """False if the copy has failed."""
        rows = self._rows
        if rows and not self._is_marked():
            self._marks.append((len(rows), None, self._check()))
        packs = len(rows) >= _WORTH_PACKING or (len(rows) > 1 and self._job.in_columns)
        reply = Reply(
            self._number,
            (packs and PackedRows.of(rows)) or rows,
            self._marks,
            self._failures,
            was_fetched,
            self._ended and error is None,
            None if error is None else CarriedError(error),
            self._no_checkpoint,
            self._stages(is_last=self._ended or error is not None),
            [self._server.log.get() for _ in range(self._server.log.qsize())],
        )
        self._rows, self._marks, self._failures = [], [], []
        try:
            await self._server.send(reply)
        except Exception:
            await self._server.send(reply := _sendable_part(reply._replace(rows=rows)))
        return reply.error is None

    def _stages(self, *, is_last: bool) -> tuple[Any, ...]:
        now = perf_counter()
        if not self._opened_at or (now < self._stats_due and not is_last):
            return ()
        self._stats_due = now + min((now - self._opened_at) / 2, _STATS_SECONDS)
        return self._iterator.stats().stages


def _count_failures(meter: Meter) -> int:
    return meter.counts.get("failed", 0) + sum(map(_count_failures, meter.inputs.values()))


def _sendable_part(reply: Reply) -> Reply:
    """The rows up to the first that cannot be pickled, and the error for that one."""
    failures = [
        (at, stage, element if _pickling_error(element) is None else repr(element), error)
        for at, stage, element, error in reply.failures
    ]
    rows: Sequence[Any] = reply.rows
    for at, row in enumerate(rows):
        if (cause := _pickling_error(row)) is not None:
            error = WorkerError(f"an element cannot be sent from its worker: {cause}")
            marks = [mark for mark in reply.marks if mark[0] <= at]
            reply = reply._replace(rows=rows[:at], marks=marks, ended=False)
            return reply._replace(failures=failures, error=CarriedError(error))
    return reply._replace(failures=failures)


def _pickling_error(value: Any) -> Exception | None:
    try:
        messages.Pickler().pack(value)
    except Exception as error:
        return error
    return None
