"""Checkpoints by position: the state as of the consumer, without what was only read ahead.

Above each stage that works ahead, a `Marks` stage keeps recent states of its input. A checkpoint
takes the one that matches what has been read, and a resume makes the rest again.
"""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from aiodata.elements.fingerprint import fingerprint
from aiodata.elements.structure import detach
from aiodata.engine.core.buffered import RelayStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Rewind, Snapshot
from aiodata.engine.core.stage import Chunks, Stage, runs, start
from aiodata.engine.failures import GAP
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.nodes.interleave import Interleave
from aiodata.plan.nodes.mix import Mix
from aiodata.plan.nodes.passing import PASSES_THROUGH, Prefetch, Relay
from aiodata.plan.nodes.shard import PermutesBlocks, VirtualShards
from aiodata.plan.tree import find, rewrite, walk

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


class AsOfReader(Node):
    """Follows a stage that gives one output for each input, and that reads `Marks`."""

    kind = "as_of_reader"

    def traits(self) -> Trait:
        # A checkpoint's elements must come in either after this node, or before the marks.
        is_transparent = self.input.has(Trait.TRANSPARENT)
        return PASSES_THROUGH if is_transparent else PASSES_THROUGH & ~Trait.TRANSPARENT


@runs(AsOfReader)
class _AsOfReaderStage(Stage):
    def __init__(self, node: AsOfReader, context: Context) -> None:
        super().__init__(node, context, inputs=())
        # With a gap for each ignored failure, the count of outputs is also that of inputs.
        ahead, self._hides_gaps = node.input, bool(context.handlers) and not context.gaps
        assert isinstance(ahead.input, Marks)
        ahead = ahead.over(ahead.input.changed(hides_gaps=self._hides_gaps))
        self.inputs = [start(ahead, self.input_context().but(gaps=bool(context.handlers)))]
        marks = self.upstream.upstream
        assert isinstance(marks, MarksStage)
        self._marks, self._passed = marks, 0
        marks.unread = lambda: marks.position - self._passed

    async def generate(self) -> Chunks:
        while chunk := await self.pull(self.want):
            self._passed += len(chunk)
            if chunk := [x for x in chunk if x is not GAP] if self._hides_gaps else chunk:
                yield chunk

    def save(self, snapshot: Snapshot) -> None:
        self._marks.save(snapshot)


class LastBuffer(Prefetch):
    """The buffer that the consumer reads."""

    def traits(self) -> Trait:
        return PASSES_THROUGH | Trait.STATELESS | Trait.CONCURRENT


@runs(LastBuffer)
class LastBufferStage(RelayStage):
    def __init__(self, node: LastBuffer, context: Context) -> None:
        super().__init__(node, context)
        assert isinstance(self.upstream, MarksStage)
        self.upstream.unread = self.channel.items.__len__

    def save(self, snapshot: Snapshot) -> None:
        self.upstream.save(snapshot)


class Copying(Node):
    """Follows a shuffle, whose buffer is too large to copy at each mark."""

    kind = "copying"
    declares = PASSES_THROUGH | Trait.STATELESS | Trait.SELF_CONTAINED


@runs(Copying)
class _CopyingStage(Stage):
    async def generate(self) -> Chunks:
        while chunk := await self.pull(self.want):
            yield list(map(detach, chunk))


def with_marks(plan: Node) -> Node:
    """The plan of a whole pipeline."""
    size = plan.size if type(plan) is Prefetch else None
    below = marked(plan if size is None else plan.input)
    shown = {"name": plan.name, "notes": plan.notes} if size is not None else {"internal": True}
    return LastBuffer(inputs=(below,), size=size or 0, key=plan.key, origin=plan.origin, **shown)


def marked(plan: Node) -> Node:
    """The plan of a part, such as an inner dataset. It ends in `Marks`."""
    return _marks(rewrite(plan, _prepared))


def _prepared(node: Node) -> Node | None:
    if isinstance(node, Calls) and node.is_parallel:
        return _one_to_one_parts(node)
    if isinstance(node, Relay):
        return _as_of_reader(node)
    if node.has(Trait.SHUFFLES) and not isinstance(node, PermutesBlocks):
        return _after(node, Copying)
    if isinstance(node, Mix | VirtualShards):  # so that its own marks cost little
        return node.over(*(each if _may_change(each) else _marks(each) for each in node.inputs))
    if _reads_in_a_task(node):
        return node.over(_marks(node.input))
    return None


def _one_to_one_parts(node: Calls) -> Node:
    """A filter that worked ahead could not tell which input its reader has come to."""
    if node.has(Trait.ONE_TO_ONE) and len(node.parts()) == 1:
        return _as_of_reader(node)
    plan = node.input
    for call in node.members():
        if call.is_filter:
            plan = call.changed(inputs=(plan,), calls=None)
        else:
            plan = _as_of_reader(call.changed(inputs=(plan,), **node.execution()))
    return plan


def _reads_in_a_task(node: Node) -> bool:
    """A mark must not find its input in the middle of a user's call."""
    if isinstance(node, Interleave):
        return node.calls is not None
    reads_names = node.has(Trait.READS_FILES)
    return reads_names and not all(each.has(Trait.SELF_CONTAINED) for each in walk(node))


def _as_of_reader(node: Node) -> Node:
    return _after(node.over(_marks(node.input)), AsOfReader)


def _may_change(plan: Node) -> bool:
    return find(plan, Trait.REDEALT) is not None


def _marks(node: Node) -> Node:
    return _after(node, Marks, exact=_may_change(node))


def _after(node: Node, kind: type[Node], **fields: bool) -> Node:
    return kind(inputs=(node,), key=node.key, origin=node.origin, internal=True, **fields)  # type: ignore[arg-type]
