"""Several inputs as one: concatenate, zip and merge."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, repeat, zip_longest
from time import perf_counter
from typing import Any, cast

import anyio.lowlevel

from aiodata.elements.structure import map_leaves
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, Stage, build, runs
from aiodata.engine.tasks.channel import Channel, pop_many
from aiodata.engine.tasks.signal import Signal
from aiodata.plan.node import (
    INFINITE,
    UNKNOWN,
    Node,
    State,
    Trait,
    find,
    is_self_contained,
    total_cardinality,
    walk,
)
from aiodata.plan.nodes.passing import relayed
from aiodata.plan.nodes.shard import shard_identity
from aiodata.plan.random_access import Asked, Gather, Joining, Numbering

_LONG_CHAIN = 16
_ASKED_AHEAD = 512
# An input that has elements may first give the loop a turn, which must not cost it its share.
_GRACE_TURNS = 4


class JoiningStage(Stage):
    in_step = False  # an element of one input is only delivered with the help of the others

    def build_inputs(self, nodes: Sequence[Node]) -> list[Stage]:
        context = self.input_context()
        return list(map(build, nodes, context.in_step(nodes) if self.in_step else repeat(context)))

    async def pull(self, want: int, stage: Stage | None = None) -> Chunk:
        return self.adopted(await super().pull(want, stage))


class Concatenate(Joining):
    kind = "concatenate"
    declares = Trait.SELECTS | Trait.KEEPS_GAPS | Trait.PASSES_COLUMNS

    def cardinality(self) -> int:
        return total_cardinality(self.inputs)


def concatenate(first: Node, second: Node, name: str | None) -> Node:
    """A long chain of calls becomes one flat stage, which cannot overflow the stack.

    A short one stays as it was written, so that adding a prefetch leaves its checkpoints valid.
    """
    flat = [first, second]
    while isinstance(flat[0], Concatenate) and not flat[0].name:
        flat[:1] = flat[0].inputs
    return Concatenate(
        inputs=tuple(flat) if len(flat) > _LONG_CHAIN else (first, second), name=name
    )


@runs(Concatenate)
class _ConcatenateStage(JoiningStage):
    async def generate(self) -> Chunks:
        for stage in self.inputs:
            while chunk := await self.pull(self.want, stage):
                yield chunk


class Zip(Joining):
    kind = "zip"
    declares = Trait.POSITIONAL | Trait.KEEPS_GAPS
    layout: Any = None  # None for a flat tuple; else the structure, with input numbers as leaves

    def cardinality(self) -> int:
        sizes = [node.cardinality() for node in self.inputs]
        if UNKNOWN in sizes:
            return 0 if 0 in sizes else UNKNOWN
        return min((size for size in sizes if size != INFINITE), default=INFINITE)

    def arguments(self) -> Mapping[str, Any]:
        return {"inputs": len(self.inputs), "structure": self.layout}

    def elements(self, parts: Iterable[Chunk]) -> Chunk:
        rows = zip(*parts, strict=True)
        if self.layout is None:
            return list(rows)
        return [map_leaves(row.__getitem__, self.layout) for row in rows]


def _zipped(stage: Stage, node: Zip, parts: list[Chunk]) -> Chunk:
    return stage.combined(node.elements(map(stage.values, parts)), zip(*parts, strict=True))


@runs(Zip)
class _ZipStage(JoiningStage):
    node: Zip
    in_step = True

    def setup(self, node: Zip, saved: State) -> None:
        self.held: list[Chunk] = [[] for _ in self.inputs]
        if find(node, Trait.ONE_SHOT | Trait.LIVE):
            self.largest_chunk = 1  # what is read past the end of a shorter input would be lost

    def input_context(self) -> Context:
        return super().input_context().counting_failures(self.node)

    async def generate(self) -> Chunks:
        held = self.held
        while True:
            count = self.want
            for number, stage in enumerate(self.inputs):
                held[number] = held[number] or await self.pull(count, stage)
                if not (count := min(count, len(held[number]))):
                    return
            rows = _zipped(self, self.node, [each[:count] for each in held])
            held[:] = [each[count:] for each in held]
            yield rows

    def state(self, snapshot: Snapshot) -> dict[str, Any]:
        for stage, held in zip(self.inputs, self.held, strict=True):
            snapshot.hold(stage, held)
        return {}


class _Fed(Asked):
    channel: Channel


@runs(_Fed)
class _FedStage(Stage):
    def setup(self, node: _Fed, saved: State) -> None:
        self.is_source, self._channel = False, node.channel

    async def generate(self) -> Chunks:
        channel = self._channel
        while True:
            await channel.readable.wait(lambda: channel.items)
            yield channel.pop(self.want)


@runs(Gather)
class _GatherStage(Stage):
    """A checkpoint has only the positions that are still to be given. So it is small, and other
    workers can share it out; a resume asks the parts for those again."""

    node: Gather

    def __init__(self, node: Gather, context: Context) -> None:
        super().__init__(node, context, node.inputs[:1])
        parts = node.inputs[1:]
        self.wanted: deque[int] = deque()
        self.given: int = context.state(node).get("given", 0)
        self._asked = [Channel() for _ in parts]
        self._counted: list[list[deque[int]]] = [[] for _ in parts]
        self._answers: list[deque[Any]] = [deque() for _ in parts]
        self._is_zip = isinstance(node.joined, Zip)
        self._starts = [0, *accumulate(_source_of(part).cardinality() for part in parts)]
        self._owners: deque[int] = deque()  # the part of each wanted position, if it has one
        fresh = self.input_context().but(saved=None)
        self.inputs += [build(self._fed(n, part), fresh) for n, part in enumerate(parts)]

    def input_context(self) -> Context:
        return super().input_context().counting_failures(self.node)

    def _fed(self, number: int, node: Node) -> Node:
        if isinstance(node, Asked):
            return _Fed(**vars(node), channel=self._asked[number])
        if isinstance(node, Numbering):
            self._counted[number].append(counted := deque[int]())
            node = node.changed(counted=counted, shard=self.node.shard or shard_identity(self.node))
        return node.over(self._fed(number, node.input))

    def _ask(self, positions: Chunk) -> None:
        numbers = self.node.numbers_from(self.given + len(self.wanted), len(positions))
        self.wanted += positions
        asked: list[Any] = [(positions, numbers) if self._is_zip else ([], []) for _ in self._asked]
        if not self._is_zip:
            for position, number in zip(positions, numbers, strict=True):
                self._owners.append(owner := bisect_right(self._starts, position) - 1)
                asked[owner][0].append(position - self._starts[owner])
                asked[owner][1].append(number)
        for channel, counted, own in zip(self._asked, self._counted, asked, strict=True):
            for each in counted:
                each.extend(own[1])
            channel.put(own[0])

    async def generate(self) -> Chunks:
        wanted, answers, owners = self.wanted, self._answers, self._owners
        fewest = _ASKED_AHEAD // 2 if is_self_contained(self.node.input) else 0
        while True:
            if len(wanted) <= fewest:
                self._ask(await self.pull(_ASKED_AHEAD - len(wanted)))
            if not wanted:
                return
            for number in range(len(answers)) if self._is_zip else (owners[0],):
                if not answers[number]:
                    answers[number] += await self.pull(self.want, self.inputs[number + 1])
            chunk = self._pairs() if self._is_zip else self._in_turn()
            self.given += len(pop_many(wanted, len(chunk)))
            yield chunk

    def _pairs(self) -> Chunk:
        count = min(self.want, *map(len, self._answers))
        parts = [pop_many(each, count) for each in self._answers]
        return _zipped(self, cast("Zip", self.node.joined), parts)

    def _in_turn(self) -> Chunk:
        chunk: Chunk = []
        owners, answers = self._owners, self._answers
        while owners and len(chunk) < self.want and answers[owners[0]]:
            chunk.append(answers[owners.popleft()].popleft())
        return chunk

    def save(self, snapshot: Snapshot) -> None:
        snapshot.states[self.node.key] = {"given": self.given}
        snapshot.hold_at(self.node.input.key, self.wanted)
        snapshot.add(self.upstream)


def _source_of(part: Node) -> Node:
    return next(node for node in walk(part) if not node.inputs)


@reshards(Gather)
def _reshard_gather(node: Gather, resharder: Resharder) -> None:
    counts = [state["given"] for state in resharder.states(node) if state]
    resharder.new.states[node.key] = {"given": max(counts, default=0)}
    resharder.visit(node.input)


class Merge(Node):
    kind = "merge"

    def cardinality(self) -> int:
        return total_cardinality(self.inputs)

    def arguments(self) -> Mapping[str, Any]:
        return {"inputs": len(self.inputs)}

    def varies(self) -> str:
        return "gives whatever is ready first, which differs between workers; shard its inputs"


@runs(Merge)
class _MergeStage(Stage):
    """Each input runs in a relay, and the relays that have elements take turns."""

    def __init__(self, node: Merge, context: Context) -> None:
        super().__init__(node, context, [relayed(each) for each in node.inputs])
        self.relays = [stage for stage in self.inputs if isinstance(stage, BufferedStage)]
        self.readable = Signal()
        for relay in self.relays:
            relay.channel.readable = self.readable

    async def generate(self) -> Chunks:
        turns = list(self.relays)
        for relay in turns:
            relay.begin()
        while turns:
            share = -(-self.want // len(turns))
            await self._wait_for_any([relay.channel for relay in turns], share)
            parts: list[Chunk] = []
            room = self.want
            for remaining, relay in zip(range(len(turns), 0, -1), list(turns), strict=True):
                if relay.channel.items and room:
                    size = min(share, -(-room // remaining))
                    part = relay.channel.pop(size)
                    room -= len(part)
                    parts.append(self.adopted(part))
                    if size == share:  # one with a smaller turn goes first next time
                        turns.append(turns.pop(turns.index(relay)))
                elif relay.channel.is_spent() and not parts:
                    turns.remove(relay)
                    await self.pull(1, relay)  # closes it, or raises its error
            if parts:
                rows = zip_longest(*parts, fillvalue=self)
                yield [element for row in rows for element in row if element is not self]

    async def _wait_for_any(self, channels: list[Channel], share: int) -> None:
        # An input with a few left over is asked too, or its turns would be the smaller ones.
        asked = [channel for channel in channels if channel.top_up(share)]
        started = perf_counter()
        for _ in range(_GRACE_TURNS):
            if all(channel.closed or len(channel.items) >= share for channel in asked):
                break
            await anyio.lowlevel.checkpoint()
        await self.readable.wait(lambda: any(channel.is_ready() for channel in channels))
        self.meter.starved += perf_counter() - started
