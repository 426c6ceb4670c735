"""The state that a sink stores with each commit, and whether a later run may go on from it."""

import os
from dataclasses import dataclass, replace
from typing import Any

from aiodata.codec import values
from aiodata.codec.envelope import seal, unseal
from aiodata.engine.running.consume import is_live
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import CheckpointError
from aiodata.io.provenance.files import Watch
from aiodata.io.provenance.recipe import Provenance, Recipe, Version
from aiodata.log import logger
from aiodata.plan.node import Node, walk
from aiodata.plan.nodes.shard import shard_identity
from aiodata.plan.placing import place
from aiodata.plan.sharding import requests

_KIND = b"sink"
_VERSION = 1
_MOST_FILES = 1000  # that each commit lists; the last one lists all
_QUICK_BYTES = 1 << 20
_UNKNOWN = "what it was made from is not known, as for an open iterator"
_TOO_MANY = "it was resumed after it had opened more files than a commit lists"


class CannotGoOn(CheckpointError):
    """A run would write the elements of an earlier one again."""


@dataclass(frozen=True)
class SinkState:
    """docs/stored-formats.md describes it."""

    live: bool  # the source gives new elements on each run, so it is never finished
    checkpoint: bytes | None  # the pipeline after the last element of the commit
    finished: bool
    made_from: dict[str, Any] | None = None
    share: tuple[int, ...] = ()  # the number of workers and this one's index, for each shard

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


def share_of(plan: Node) -> tuple[int, ...]:
    """An open iterator's plan has its shards in place already."""
    return shard_identity(place(plan).plan if any(requests(plan)) else plan)


def other_workers(was: tuple[int, ...], now: tuple[int, ...]) -> CheckpointError:
    old, new = ("worker {1} of {0}".format(*share or (1, 0)) for share in (was, now))
    return CheckpointError(
        f"the job was run as {old}, and cannot go on as {new}: each worker's state belongs to "
        "its share of the source. Keep the number of workers, or start a new job"
    )


class Job:
    """One run of a pipeline into a sink that keeps state."""

    def __init__(self, plan: Node, version: Version, *, is_open: bool) -> None:
        self._plan = plan
        self._version = version
        self.live = is_live(plan)
        self.is_open = is_open
        self._share = share_of(plan) if self.live else ()
        reasons = ((node.place, node.cannot_resume()) for node in walk(plan))
        self.unresumable = next(
            (f"{stage} cannot be resumed: {why}" for stage, why in reasons if why), None
        )
        self.was_finished = False
        self.watch: Watch | None = None
        self._recipe: Recipe | None = None
        self._earlier: Provenance | None = None
        self._made_from = Provenance([], [], [], _UNKNOWN)
        self._watched = 0

    def go_on_from(self, stored: bytes | None, *, was_read: bool) -> bytes | None:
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
        if earlier.share != self._share:
            raise other_workers(earlier.share, self._share)
        if self.unresumable:
            reason = self.unresumable
        elif earlier.checkpoint is None:
            reason = "it was drained, or had no checkpoint"
        elif was_read:
            reason = "the iterator has already been read"
        elif self.is_open and earlier.finished:
            reason = "only a Dataset can show that a finished job is the same, not an open iterator"
        else:
            self.was_finished = earlier.finished
            self._earlier = Provenance.of(earlier.made_from) if earlier.made_from else None
            logger.info("the earlier run %s", "is finished" if earlier.finished else "goes on")
            return earlier.checkpoint
        raise CannotGoOn(f"cannot go on from the earlier run: {reason}")

    def begin(self) -> None:
        """Blocks. Refuses to answer for, or to add to, what was made from something else."""
        if self.live or self.is_open or self.unresumable:
            return
        try:
            recipe = Recipe(self._plan, self._version)
        except Exception:  # It looks into any object. An unfinished job can do without it.
            if self.was_finished:
                raise
            return
        earlier = self._earlier  # A manifest of version 1 has only what its checkpoint has.
        if self.was_finished:
            if earlier and (change := recipe.change_since(earlier)):
                raise CheckpointError(
                    f"the job is finished, but {change}. If a job's code may change without "
                    "changing its results, run it with Roll(version=) from its start"
                )
            return
        earlier = earlier or Provenance([], [], [])
        # A large file that was copied has another time, which must not stop a resume.
        names = recipe.names
        exact = [mark for mark in earlier.inputs if mark.is_exact and mark.path in names]
        if change := recipe.changed_file(Provenance([], exact, [])):
            raise CheckpointError(f"{change} since the earlier run")
        begun, self.watch = recipe.begin()
        kept = {mark.path: mark for mark in earlier.inputs}
        inputs = [kept.get(mark.path, mark) for mark in begun.inputs]
        doubt = earlier.doubt if earlier.doubt == _TOO_MANY else None
        self._recipe = recipe
        self._made_from = Provenance(begun.stages, inputs, earlier.opened, doubt)

    async def state(self, checkpoint: bytes | None, *, at_end: bool) -> bytes:
        finished = at_end and not self.live
        watched = self.watch.count if self.watch else 0
        has_many = watched > _MOST_FILES + len(self._made_from.inputs)
        if finished or (watched > self._watched and not has_many):
            self._watched = watched
            await in_thread(self._look, finished)
        made_from = self._made_from
        if not finished and len(made_from.inputs) > _MOST_FILES:
            made_from = replace(made_from, inputs=[])
        if not finished and (has_many or len(made_from.opened) > _MOST_FILES):
            made_from = replace(made_from, opened=[], doubt=_TOO_MANY)
        state = SinkState(self.live, checkpoint, finished, made_from.plain(), self._share)
        is_large = len(checkpoint or b"") > _QUICK_BYTES
        return await in_thread(state.encode) if is_large else state.encode()

    def _look(self, finished: bool) -> None:
        if (recipe := self._recipe) is None:
            return
        before = self._made_from
        try:
            if finished:
                now = recipe.finish(before, self.watch)
            else:
                now = replace(before, opened=recipe.opened(self.watch))
        except Exception:  # The rows matter more than the record.
            now = replace(before, doubt=_UNKNOWN)
        opened = {mark.path: mark for mark in (*before.opened, *now.opened)}
        self._made_from = replace(now, opened=list(opened.values()))
