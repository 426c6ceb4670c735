"""What runs inside an actor of `distribute`: one share of the pipeline, read on request."""

import math
import warnings
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import anyio

from aiodata.distribute.shares import is_replayable, share_of
from aiodata.elements.sizes import nbytes
from aiodata.engine.calls.pool.payload import Payload, pickled
from aiodata.engine.running.iterator import DatasetIterator
from aiodata.engine.running.opener import Opener
from aiodata.errors import AiodataWarning, CheckpointError, WorkerError
from aiodata.plan.node import Node
from aiodata.plan.placing import place
from aiodata.plan.seeds import fresh_entropy
from aiodata.storage.files import identity
from aiodata.workers.errors import CarriedError

_REPLY_EVERY_SECONDS = 0.1  # a reply costs each side a millisecond or two
_SWEEP_SECONDS = 0.002  # a reply that is overdue still takes what is ready
_REPLAY_SECONDS = 2.0  # the work between two checkpoints, where it can simply be done again
_WORK_PER_CHECKPOINT = 10  # times what the last checkpoint took
_OBJECT_BYTES = 64


class PickledCheckpoint:
    """No dataclass, so that only a checkpoint with `allow_pickle=True` can store or load it."""

    def __init__(self, data: bytes) -> None:
        self.data = data


Checkpoint = bytes | PickledCheckpoint | list["Checkpoint"]  # a list has those of all old actors


@dataclass
class Reply:
    elements: Payload
    checkpoint: Checkpoint | None = None  # what remains after these elements
    no_checkpoint: str | None = None  # why there will be no more of them
    ended: bool = False
    failure: CarriedError | None = None  # comes after the elements


class Server:
    """An async actor, so that the pipeline works ahead on its loop between two requests."""

    _iterator: DatasetIterator[Any]

    def __init__(self) -> None:
        self._replayable = False
        self._pickles = False
        self._no_checkpoint: str | None = None
        self._reply_due = self._checkpoint_due = 0.0

    async def open(
        self, plan: Payload, count: int, index: int, epoch: int, saved: Checkpoint | None, skip: int
    ) -> Reply:
        """Starts `skip` elements after the checkpoint `saved`, or at the beginning."""
        try:
            share = share_of(plan.open(), count, index)
            self._replayable = is_replayable(place(share).plan)
            self._iterator = _opened(share, epoch, saved)
            for _ in range(skip):
                if await anext(self._iterator, self) is self:
                    raise CheckpointError("the input is shorter than when it was first read")
            checkpoint = await self._checkpoint()
            if saved is not None and checkpoint is None:
                raise CheckpointError(self._no_checkpoint)
        except Exception as error:
            return Reply(pickled([]), failure=CarriedError(error))
        return Reply(pickled([]), checkpoint, self._no_checkpoint)

    async def fetch(self, most_bytes: int) -> Reply:
        elements: list[Any] = []
        ended, failure = False, None
        try:
            await self._gather(elements, most_bytes)
        except StopAsyncIteration:
            ended = True
        except Exception as error:
            failure = error
        shipment, unsendable = _packed(elements)
        if (failure := unsendable or failure) is not None:
            return Reply(shipment, failure=CarriedError(failure))
        if ended:
            return Reply(shipment, ended=True)
        self._reply_due = perf_counter() + _REPLY_EVERY_SECONDS
        if self._replayable and perf_counter() < self._checkpoint_due:
            return Reply(shipment)
        return Reply(shipment, await self._checkpoint(), self._no_checkpoint)

    async def close(self) -> None:
        if hasattr(self, "_iterator"):
            await self._iterator.aclose()

    async def _gather(self, elements: list[Any], room: int) -> None:
        """Replies are spaced out, so an element that follows a quiet spell goes at once."""
        with anyio.CancelScope() as scope:
            while room > 0:
                elements.append(element := await anext(self._iterator))
                room -= nbytes(element) + _OBJECT_BYTES
                if scope.deadline == math.inf:
                    left = max(self._reply_due - perf_counter(), _SWEEP_SECONDS)
                    scope.deadline = anyio.current_time() + left

    async def _checkpoint(self) -> Checkpoint | None:
        if self._no_checkpoint is not None:
            return None
        started = perf_counter()
        try:
            data = await self._iterator.checkpoint(allow_pickle=self._pickles)
        except CheckpointError as error:
            if self._pickles:
                self._no_checkpoint = str(error)
            self._pickles = True
            return await self._checkpoint()
        now = perf_counter()
        work = _WORK_PER_CHECKPOINT * (now - started)
        if self._replayable:
            self._checkpoint_due = now + max(4 * work, _REPLAY_SECONDS)
        elif self._reply_due:  # the first checkpoint also looks at every file
            self._reply_due = max(self._reply_due, now + work)
        return PickledCheckpoint(data) if self._pickles else data


def is_pickled(saved: Checkpoint | None) -> bool:
    if isinstance(saved, list):
        return any(map(is_pickled, saved))
    return isinstance(saved, PickledCheckpoint)


def _states(saved: Checkpoint) -> list[bytes]:
    if isinstance(saved, list):
        return [state for each in saved for state in _states(each)]
    return [saved.data if isinstance(saved, PickledCheckpoint) else saved]


def _opened(plan: Node, epoch: int, saved: Checkpoint | None) -> DatasetIterator[Any]:
    # Drawn now, so that the first checkpoint also fixes unseeded stages that start later.
    opener = Opener(entropy={"all": fresh_entropy()})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AiodataWarning)  # the consumer has given them, once
        if saved is None:
            return DatasetIterator(opener.open(plan, identity, epoch=epoch))
        states, pickles = _states(saved), is_pickled(saved)
        return DatasetIterator(opener.open(plan, identity, resume=states, allow_pickle=pickles))


def _packed(elements: list[Any]) -> tuple[Payload, Exception | None]:
    """The elements up to the first that cannot be pickled, and the error for that one."""
    try:
        return pickled(elements), None
    except Exception:
        for position, element in enumerate(elements):
            try:
                pickled([element])
            except Exception as error:
                unsendable = WorkerError(f"an element cannot be sent from its Ray actor: {error}")
                return pickled(elements[:position]), unsendable
        raise
