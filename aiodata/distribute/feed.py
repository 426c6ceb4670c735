"""The consumer's end of one actor of `distribute`: fetches ahead, and replaces a lost actor."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from itertools import islice
from typing import Any

from aiodata.distribute.serving import Checkpoint, Reply, Server
from aiodata.engine.calls.pool.payload import Payload
from aiodata.engine.calls.pool.ray import Actor, RayExecutor
from aiodata.engine.tasks.signal import Signal
from aiodata.engine.tasks.threads import in_thread, settled
from aiodata.errors import CheckpointError, WorkerError
from aiodata.log import logger
from aiodata.plan.node import State

Opening = tuple[Payload, int, int, int]  # the plan, the number of actors, an index and the epoch

_MOST_DEATHS = 3  # in a row, without an element between them


class Feed:
    """Holds at most two replies. Its attributes change in one step for each, with no await."""

    def __init__(
        self,
        index: int,
        saved: State,
        changed: Signal,
        *,
        replayable: bool,
        by_position: bool = False,
    ) -> None:
        self.index = index
        self.elements: deque[Any] = deque(saved.get("elements", ()))
        self.ended: bool = saved.get("ended", False)
        self.error: Exception | None = None  # comes after `elements`
        self.refill_at = len(self.elements)
        self.room = Signal()
        self.actor: Actor | None = None
        self._checkpoint: Checkpoint | None = saved.get("checkpoint")
        self._since_checkpoint: int = saved.get("skip", 0)
        self._no_checkpoint = "its pipeline has failed since its last checkpoint"
        self._replayable = replayable
        # By position: the checkpoints that the consumer may not have passed, and their places.
        self._marks = deque([(self._checkpoint, -self._since_checkpoint)] if by_position else ())
        self._received = 0
        self._changed = changed
        self._deaths = 0

    @property
    def is_over(self) -> bool:
        return self.ended or self.error is not None

    def state(self) -> State:
        """Where a new actor goes on, and the unread elements that it will not make again."""
        if self._marks and (taken := self._received - len(self.elements)) >= 0:
            checkpoint, place = next(mark for mark in reversed(self._marks) if mark[1] <= taken)
            return {"checkpoint": checkpoint, "skip": taken - place}
        return self._state_with_elements()

    def _state_with_elements(self) -> State:
        if self.ended:
            return {"elements": list(self.elements), "ended": True}
        kept = len(self.elements) - self._since_checkpoint
        if kept < 0 and not (self._replayable and self._checkpoint is not None):
            raise CheckpointError(
                f"worker {self.index} of distribute cannot be resumed: {self._no_checkpoint}"
            ) from self.error
        return {
            "elements": list(islice(self.elements, max(kept, 0))),
            "checkpoint": self._checkpoint,
            "skip": max(-kept, 0),
        }

    async def fill(
        self,
        executor: RayExecutor,
        opening: Opening,
        most_bytes: Callable[[], int],
        on_restart: Callable[[], None],
    ) -> None:
        while not self.is_over:
            self.actor = actor = executor._actor(Server)
            try:
                try:
                    await in_thread(actor.start)
                    await self._ask("open", *opening, self._checkpoint, self._since_checkpoint)
                    while not self.is_over:
                        await self.room.wait(lambda: len(self.elements) <= self.refill_at)
                        await self._ask("fetch", most_bytes())
                except BrokenExecutor as loss:
                    self._rewind(loss)
                    on_restart()
            except Exception as error:
                self.error = error
                self._changed.notify()
            await in_thread(actor.kill)

    async def _ask(self, method: str, *args: Any) -> None:
        assert self.actor is not None
        await settled(call := self.actor.call(method, *args))
        reply: Reply = call.result()
        shipment = reply.elements
        elements = await in_thread(shipment.open) if shipment.is_large else shipment.open()
        self.elements += elements
        self._received += len(elements)
        self._since_checkpoint += len(elements)
        if elements:
            self.refill_at, self._deaths = len(elements), 0
        if reply.checkpoint is not None:
            self._checkpoint, self._since_checkpoint = reply.checkpoint, 0
            self._mark()
        self._no_checkpoint = reply.no_checkpoint or self._no_checkpoint
        self.ended = reply.ended
        self.error = reply.failure.error if reply.failure else None
        self._changed.notify()

    def _mark(self) -> None:
        if marks := self._marks:
            marks.append((self._checkpoint, self._received))
            while len(marks) > 1 and marks[1][1] <= self._received - len(self.elements):
                marks.popleft()

    async def catch_up(self, executor: RayExecutor, opening: Opening) -> Checkpoint:
        """A checkpoint with nothing left to skip, which other workers can take over."""
        self.actor = actor = executor._actor(Server)
        await in_thread(actor.start)
        await self._ask("open", *opening, self._checkpoint, self._since_checkpoint)
        await in_thread(actor.kill)
        if self.error is not None or self._checkpoint is None:
            raise self.error or CheckpointError(self._no_checkpoint)
        return self._checkpoint

    def _rewind(self, loss: BrokenExecutor) -> None:
        self._deaths += 1
        if self._deaths == _MOST_DEATHS:
            raise WorkerError(
                f"{self._deaths} Ray actors in a row were lost before worker {self.index} of "
                f"distribute gave another element. The last: {loss}"
            ) from loss
        if not (self._replayable and self._checkpoint is not None):
            try:
                kept = self._state_with_elements()["elements"]
            except CheckpointError as error:
                raise WorkerError(f"a Ray actor was lost, and {error}") from loss
            self._received -= len(self.elements) - len(kept)
            self.elements, self._since_checkpoint = deque(kept), 0
        logger.warning("worker %d of distribute was lost, and resumes on a new actor", self.index)
