"""The state that a sink stores with each commit, and whether a later run may go on from it."""

import os
from dataclasses import dataclass

from aiodata.codec import values
from aiodata.codec.envelope import seal, unseal
from aiodata.engine.running.consume import is_live
from aiodata.errors import CheckpointError
from aiodata.log import logger
from aiodata.plan.node import Node
from aiodata.plan.tree import walk

_KIND = b"sink"
_VERSION = 1


class CannotGoOn(CheckpointError):
    """A run would write the elements of an earlier one again."""


@dataclass(frozen=True)
class SinkState:
    """docs/stored-formats.md describes it."""

    live: bool  # the source gives new elements on each run, so it is never finished
    checkpoint: bytes | None  # the pipeline after the last element of the commit
    finished: bool

    def encode(self) -> bytes:
        return seal(_KIND, _VERSION, values.encode({**vars(self), "commit": os.urandom(8)}))

    @classmethod
    def decode(cls, data: object) -> "SinkState":
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"a sink's open() must give the bytes of a state or None, got {data!r}")
        try:
            fields = values.decode(unseal(_KIND, _VERSION, bytes(data))[1])
        except ValueError as error:
            raise CheckpointError(f"cannot read the sink's state: {error}") from error
        del fields["commit"]
        return cls(**fields)


class Job:
    """One run of a pipeline into a sink that keeps state."""

    def __init__(self, plan: Node, *, is_open: bool) -> None:
        self.live = is_live(plan)
        self.is_open = is_open
        reasons = ((node.place, node.cannot_resume()) for node in walk(plan))
        self.unresumable = next(
            (f"{place} cannot be resumed: {why}" for place, why in reasons if why), None
        )
        self.was_finished = False

    def go_on_from(self, stored: bytes | None) -> bytes | None:
        """The checkpoint to resume, or None to start afresh."""
        if stored is None:
            return None
        earlier = SinkState.decode(stored)
        if earlier.live != self.live:
            kinds = {True: "a live source", False: "a finite job"}
            was, now = kinds[earlier.live], kinds[self.live]
            raise CheckpointError(f"the earlier run wrote from {was}, but this one from {now}")
        if self.live and (self.unresumable or earlier.checkpoint is None):
            return None  # The source keeps its own position.
        if self.unresumable:
            reason = self.unresumable
        elif earlier.checkpoint is None:
            reason = "it was drained, or had no checkpoint"
        elif self.is_open:
            reason = "only a Dataset can be resumed, not an iterator that is already open"
        else:
            self.was_finished = earlier.finished
            logger.info("the earlier run %s", "is finished" if earlier.finished else "goes on")
            return earlier.checkpoint
        raise CannotGoOn(f"cannot go on from the earlier run: {reason}")

    def state(self, checkpoint: bytes | None, *, at_end: bool) -> bytes:
        return SinkState(self.live, checkpoint, at_end and not self.live).encode()
