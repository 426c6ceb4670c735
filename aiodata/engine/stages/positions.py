"""Checkpoints by position: the state as of the consumer, without what was only read ahead.

Above each stage that works ahead, a `Marks` stage keeps recent states of its input. A checkpoint
takes the one that matches what has been read, and a resume makes the rest again.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NamedTuple

from aiodata.elements.batches import ArrayColumns
from aiodata.elements.keys import fingerprint
from aiodata.elements.structure import detach
from aiodata.engine.core.buffered import RelayStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Rewind, Snapshot
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk, Chunks, Saver, Stage, runs, start
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, State, Trait, find, is_self_contained, rewrite
from aiodata.plan.nodes.calls import Calls, Interleave
from aiodata.plan.nodes.mix import Mix
from aiodata.plan.nodes.passing import PASSES_THROUGH, Prefetch, Relay
from aiodata.plan.nodes.shard import PermutesBlocks, VirtualShards

_LEAST_SECONDS = 0.001  # between two marks
_CHUNK_SECONDS = 0.003
_MOST_OF_THE_TIME = 0.02  # spent on making them
_MAY_SHIFT = Trait.READS_VALUES | Trait.IGNORES_ERRORS | Trait.STREAMS


class Marks(Node):
    """A resume goes back to a mark and skips on from there. That needs the input to give the same
    again, so where a resume may change it, an `exact` one saves the input as of each element."""

    kind = "marks"
    declares = PASSES_THROUGH | Trait.STATELESS | Trait.SELF_CONTAINED
    exact: bool
    context: Context | None = None  # for its input, if not the one that its own reader gives


class _Mark(NamedTuple):
    position: int
    snapshot: Snapshot | CheckpointError

    def save(self, snapshot: Snapshot, key: int, position: int, last: int | None) -> None:
        if isinstance(self.snapshot, CheckpointError):
            raise self.snapshot
        self.snapshot.complete()
        if skip := position - self.position:
            snapshot.rewind(key, Rewind(self.snapshot.plain, skip, last))
            snapshot.blocking_steps += self.snapshot.blocking_steps
        else:
            snapshot.merge(self.snapshot)


@runs(Marks)
class MarksStage(Stage):
    """It marks only when it has got all that it asked for: the stages above then hold none."""

    node: Marks

    def setup(self, node: Marks, saved: State) -> None:
        self.position = 0
        self.unread: Callable[[], int] = lambda: 0  # how many its reader has not yet passed on
        self._savers: deque[tuple[int, Saver]] = deque()  # for each chunk, with where it ends
        self._latest: _Mark | None = None
        self._fingerprints: list[int | None] = [None]  # of the last chunk, and the element before
        self._due = 0.0
        # Otherwise the same inputs stand in the same places, whatever noise a function adds.
        self._checks = not node.exact and find(node, _MAY_SHIFT) is not None

    def input_context(self) -> Context:
        return (self.node.context or self.context).but(reader=self.meter)

    async def generate(self) -> Chunks:
        self.saver()
        singly = self.node.exact and self.upstream.saver() is None
        most, owed = 1, 0
        while True:
            is_due = singly or (started := perf_counter()) > self._due
            asked = min(self.want, most, (is_due and owed) or most)
            if not (chunk := await self.pull(asked)):
                break
            self.position += len(chunk)
            owed = max(owed, asked) - len(chunk)
            if not singly:  # a resume must not have to make many slow elements again
                is_quick = perf_counter() - started < _CHUNK_SECONDS
                most = min(2 * most, LARGEST_CHUNK) if is_quick else len(chunk) // 2 or 1
            self._note(chunk, marks=is_due and not owed)
            yield chunk

    def _note(self, chunk: Chunk, *, marks: bool) -> None:
        save = self.upstream.saver() if self.node.exact else None
        if save is None:
            before, key, end = self._latest, self.node.key, self.position
            after = self._latest = self._mark() if marks or before is None else before
            if self._checks:
                self._fingerprints = [self._fingerprints[-1], *map(fingerprint, chunk)]
            save = partial(_save_marked, key, before or after, after, end, self._fingerprints)
        self._savers.append((self.position, save))
        # Besides the elements that are on their way, a consumer may put its last one back.
        oldest = self.position - len(chunk) - self.unread() - 1
        while self._savers[0][0] < oldest:
            self._savers.popleft()

    def _mark(self) -> _Mark:
        started, snapshot = perf_counter(), Snapshot(allow_pickle=True, copies=True)
        snapshot.deferred = []
        mark = _Mark(self.position, snapshot)
        try:
            snapshot.add(self.upstream)
        except CheckpointError as error:  # it matters only if a checkpoint needs this mark
            mark = _Mark(self.position, error)
        now = perf_counter()
        self._due = now + max(_LEAST_SECONDS, (now - started) / _MOST_OF_THE_TIME)
        return mark

    def saver(self) -> Saver:
        """Its reader accounts for what it has not passed on."""
        if self.finished and not self.may_go_on():
            key = self.node.key
            return lambda snapshot, unread: snapshot.ended.append(key)
        if not self._savers:
            self._note([], marks=True)
        return self._savers[-1][1]

    def save(self, snapshot: Snapshot) -> None:
        if not self._savers:
            self._note([], marks=True)
        position = self.position - self.unread()
        end, save = next(each for each in self._savers if each[0] >= position)
        snapshot.defer(partial(save, unread=end - position))


def _save_marked(
    key: int,
    before: _Mark,
    after: _Mark,
    end: int,
    fingerprints: list[int | None],
    snapshot: Snapshot,
    unread: int,
) -> None:
    last = fingerprints[-1 - unread] if unread < len(fingerprints) else None
    (before if unread else after).save(snapshot, key, end - unread, last)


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
        # The count of outputs must be that of inputs, so ignored failures of this one stage count.
        ahead = node.input.over(node.input.input.changed(context=context))
        self.inputs = [start(ahead, self.input_context().counting_failures(always=context.gaps))]
        marks = self.upstream.upstream
        assert isinstance(marks, MarksStage)
        self._marks, self._passed = marks, 0
        marks.unread = lambda: marks.position - self._passed

    async def generate(self) -> Chunks:
        while chunk := await self.pull(self.want):
            self._passed += len(chunk)
            yield chunk

    def save(self, snapshot: Snapshot) -> None:
        self._marks.save(snapshot)


class LastBuffer(Prefetch):
    """The buffer that the consumer reads."""

    def traits(self) -> Trait:
        return PASSES_THROUGH | Trait.STATELESS | Trait.CONCURRENT


@runs(LastBuffer)
class LastBufferStage(RelayStage):
    def setup(self, node: Relay, saved: State) -> None:
        super().setup(node, saved)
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
            may_share = isinstance(chunk, list | ArrayColumns)  # other blocks make new rows
            yield list(map(detach, chunk)) if may_share else chunk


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
        # Each mark of a buffer of columns would make all its rows.
        return _after(node.changed(columnar=False) if _may_change(node) else node, Copying)
    if isinstance(node, Mix | VirtualShards):  # so that its own marks cost little
        return node.over(*map(_marks, node.inputs))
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
    return reads_names and not is_self_contained(node)


def _as_of_reader(node: Node) -> Node:
    return _after(node.over(_marks(node.input)), AsOfReader)


def _may_change(plan: Node) -> bool:
    return find(plan, Trait.REDEALT) is not None


def _marks(node: Node) -> Node:
    return _after(node, Marks, exact=_may_change(node))


def _after(node: Node, kind: type[Node], **fields: bool) -> Node:
    return kind(inputs=(node,), key=node.key, origin=node.origin, internal=True, **fields)  # type: ignore[arg-type]
