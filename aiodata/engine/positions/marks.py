"""The stage that remembers where its input has been."""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from aiodata.elements.fingerprint import fingerprint
from aiodata.engine.checkpoint.snapshot import Rewind, Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunks, Stage, runs
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.passing import PASSES_THROUGH
from aiodata.plan.tree import find

_LEAST_SECONDS = 0.001  # between two marks
_MOST_OF_THE_TIME = 0.02  # spent on making them
_MAY_SHIFT = Trait.READS_VALUES | Trait.IGNORES_ERRORS | Trait.STREAMS


@plan_node
class Marks(Node):
    """A resume goes back to a mark and skips on from there. That needs the input to give the same
    again, so where a resume may change it, an `exact` one marks every element instead."""

    kind = "marks"
    declares = PASSES_THROUGH | Trait.STATELESS | Trait.SELF_CONTAINED
    exact: bool
    hides_gaps: bool = False  # the reader is made to leave gaps, which the input need not


class _Mark(NamedTuple):
    position: int
    snapshot: Snapshot | CheckpointError


@runs(Marks)
class MarksStage(Stage):
    """It reads one element at a time, so that the stages above hold none when it marks."""

    node: Marks

    def __init__(self, node: Marks, context: Context) -> None:
        super().__init__(node, context)
        self.position = 0
        self.unread: Callable[[], int] = lambda: 0  # how many its reader has not yet passed on
        self._marks: deque[_Mark] = deque()
        self._fingerprints: deque[int] = deque()  # of the latest elements
        self._due = 0.0
        # Otherwise the same inputs stand in the same places, whatever noise a function adds.
        self._checks = not node.exact and find(node, _MAY_SHIFT) is not None

    def input_context(self) -> Context:
        context = super().input_context()
        return context.but(gaps=False) if self.node.hides_gaps else context

    async def generate(self) -> Chunks:
        exact = self.node.exact
        self._mark()
        while chunk := await self.pull(1):
            self.position += 1
            if self._checks:
                self._fingerprints.append(fingerprint(chunk[0]))
            if exact or perf_counter() > self._due:
                self._mark()
            self._forget()
            yield chunk

    def _mark(self) -> None:
        started, snapshot = perf_counter(), Snapshot(allow_pickle=True, copies=True)
        try:
            snapshot.add(self.upstream)
            self._marks.append(_Mark(self.position, snapshot))
        except CheckpointError as error:  # it matters only if a checkpoint needs this mark
            self._marks.append(_Mark(self.position, error))
        now = perf_counter()
        self._due = now + max(_LEAST_SECONDS, (now - started) / _MOST_OF_THE_TIME)

    def _forget(self) -> None:
        # Besides the element that is on its way, a consumer may put its last one back.
        needed, marks = self.unread() + 2, self._marks
        while len(marks) > 1 and marks[1].position < self.position - needed:
            marks.popleft()
        while len(self._fingerprints) > needed + 1:
            self._fingerprints.popleft()

    def save(self, snapshot: Snapshot) -> None:
        if not self._marks:
            self._mark()
        unread = self.unread()
        position = self.position - unread
        mark = next(each for each in reversed(self._marks) if each.position <= position)
        if isinstance(mark.snapshot, CheckpointError):
            raise mark.snapshot
        if skip := position - mark.position:
            last = self._fingerprints[-unread - 1] if self._checks else None
            snapshot.rewind(self.node.key, Rewind(mark.snapshot.plain, skip, last))
            snapshot.blocking_steps += mark.snapshot.blocking_steps
        else:
            snapshot.merge(mark.snapshot)
