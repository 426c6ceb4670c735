"""shard: keeps the positions that belong to one worker."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from aiodata.elements.columns import RowBuffer, as_rows, joined
from aiodata.elements.structure import detach
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshard_inputs, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, PassStage, Stage, runs
from aiodata.errors import ShardingError
from aiodata.plan.node import Node, State, Trait, find, first_varying
from aiodata.plan.nodes.shard import Shard

GUESSED_EPOCH = "guessed epoch"  # in `run.shared`, if it was counted on from an unfinished pass


def out_of_step(reshuffle: Node, epoch: int) -> ShardingError:
    return ShardingError(
        f"the last pass over this dataset was not finished, and {reshuffle.place} feeds a shard: "
        "if the other workers did not open it as often, they now draw differently. Say which "
        f"epoch this is, the same on all workers, as in open(epoch={epoch})"
    )


class _Change:
    """One change of the worker count: turns the old workers' input into what they had left.

    That is what they held (`first`), then each position that its old owner had not reached.
    """

    def __init__(self, state: State, block: int) -> None:
        self.first = list(state["first"])
        self.places: list[int | None] = state["places"]  # None: that worker had finished
        self.seen: int = state["seen"]
        self._block = block

    def is_over(self) -> bool:
        return not self.first and all(p is not None and p <= self.seen for p in self.places)

    def unread(self, chunk: Chunk) -> Chunk:
        places, block = self.places, self._block
        start, over = self.seen, self.is_over()
        self.seen += len(chunk)
        if over:
            return chunk
        return [
            element
            for position, element in enumerate(chunk, start)
            if (place := places[position // block % len(places)]) is not None and position >= place
        ]

    def state(self) -> State:
        return {"first": list(self.first), "places": self.places, "seen": self.seen}


def _others(chunk: Chunk, own: Sequence[Any]) -> Iterator[Any]:
    kept = set(map(id, own))
    yield from (item for item in chunk if id(item) not in kept)


class _ShardStage(Stage):
    node: Shard

    def setup(self, node: Shard, saved: State) -> None:
        self.position: int = saved.get("position", 0)
        # Until a block or round is whole.
        self.withheld: Sequence[Any] = list(saved.get("withheld", ()))
        self.padding: Chunk = list(saved.get("padding", ()))
        self.ended: bool = saved.get("ended", False)
        self.changes = [_Change(each, node.block) for each in saved.get("changes", ())]
        self.must_fill: bool = saved.get("must_fill", node.require_non_empty and not self.changes)
        self.ready = RowBuffer()
        self._turn = node.count * node.block
        self._round = node.round
        self._enough = self._round - node.block + node.least  # gives every worker a block
        self._takes_ranges = not self.changes and self.upstream.give_ranges()

    def input_context(self) -> Context:
        node, context = self.node, super().input_context()
        if node.count == 1:
            return context.counting_failures()
        ignores = not node.even and find(node, Trait.IGNORES_ERRORS) is not None
        return context.counting_failures(node, always=ignores).but(inner_check=self._check_inner)

    def _check_inner(self, plan: Node) -> None:
        """An inner dataset is only known now, and must be the same on all workers too."""
        if self.context.inner_check is not None:
            self.context.inner_check(plan)
        shared, node = self.run.shared, self.node
        if reason := first_varying(plan):
            raise ShardingError(f"{node.place} would lose and repeat elements: {reason}")
        if GUESSED_EPOCH in shared and (reshuffle := find(plan, Trait.PER_EPOCH)):
            raise out_of_step(reshuffle, shared[GUESSED_EPOCH])

    async def generate(self) -> Chunks:
        while True:
            while self.ready:
                rows = self.ready[: self.want]
                del self.ready[: self.want]
                yield cast("Chunk", rows) if self.node.columnar else as_rows(rows)
                del rows
            if self.ended:
                return
            try:
                chunk = await self._read(len(self.changes), self._needed())
            except Exception:
                if not len(self.withheld) % self.node.block:
                    raise
                # These may fail in a later stage, which comes first. The input will raise again.
                self.ready += self.withheld
                self.withheld = []
                continue
            if chunk:
                self._deal(chunk)
            else:
                self._end()
            del chunk

    async def _read(self, level: int, want: int) -> Chunk:
        if level == 0 and self.withheld:
            return await self.pull_holding(want, lambda: self.withheld)
        if level == 0:
            return await self.pull(want)
        change = self.changes[level - 1]
        if change.first:
            chunk, change.first = change.first[:want], change.first[want:]
            return chunk
        while chunk := await self._read(level - 1, want):
            if unread := change.unread(chunk):
                return unread
        return []

    def _needed(self) -> int:
        """How many inputs it takes to complete the block of the last wanted output."""
        block = self.node.block
        if begun := len(self.withheld) % block:
            return block - begun
        if self.withheld:
            return max(self._enough - self.position % self._round, 1)
        turns = (self.node.own_before(self.position) + self.want - 1) // block
        needed = turns * self._turn + (self.node.index + 1) * block - self.position
        if self._takes_ranges:
            return needed
        return min(
            needed, max(self.want, self.run.budget.elements(self.upstream.meter.element_bytes))
        )

    def _deal(self, chunk: Chunk) -> None:
        node, start = self.node, self.position
        self.position += len(chunk)
        first = node.index * node.block - start % self._turn
        if node.block == 1 or node.count == 1:
            parts = [chunk[first % node.count :: node.count]]
        else:
            starts = range(first, len(chunk), self._turn)
            parts = [chunk[max(at, 0) : max(at + node.block, 0)] for at in starts]
        own = joined([part for part in (self.withheld, *parts) if part] or [[]])
        self.discard(_others(chunk, own))
        if node.even == "pad" and node.count > 1:
            self.padding += map(detach, chunk[: node.block - len(self.padding)])
        rest = self.position % self._round
        unsure = node.even == "drop" or (self.must_fill and self.position < self._enough)
        # Only whole blocks go on, so that a checkpoint never finds one on both sides of the shard.
        latest = node.own_before(self.position) - node.own_before(self.position - rest)
        cut = max(len(own) - (latest if unsure and rest < self._enough else latest % node.block), 0)
        self.ready += own[:cut]
        self.withheld = own[cut:]

    def _end(self) -> None:
        node = self.node
        if self.must_fill and self.position < self._enough and not self.cut_short:
            raise node.too_few((self.position + node.block - node.least) // node.block)
        self.ended = True
        rest = self.position % self._round
        if node.pads(self.position):
            self.ready += self.padding
            self.meter.count("padded")
        elif node.even != "drop" or rest >= self._enough or node.count == 1:
            self.ready += self.withheld
        elif len(self.withheld) >= node.least:
            self.meter.count("dropped")
        self.withheld, self.padding = [], []

    def state(self, snapshot: Snapshot) -> State:
        if self.node.even or self.node.require_non_empty or self.node.block > 1:
            snapshot.check(self.upstream)
        snapshot.hold_at(self.node.key, self.ready)
        return {
            "position": self.position,
            "withheld": list(self.withheld),
            "padding": list(self.padding),
            "ended": self.ended and not (self.node.may_grow and not self.node.even),
            "must_fill": self.must_fill,
            "changes": [change.state() for change in self.changes if not change.is_over()],
        }


@runs(Shard)
def _start_shard(node: Shard, context: Context) -> Stage:
    if node.is_hint:
        raise ShardingError(
            f"{node.place} has SHARD_HINT, which only auto_shard() fills in, and only with "
            "the HINT policy. Set options.distribute.auto_shard_policy, or give numbers"
        )
    return PassStage(node, context) if node.has(Trait.NOOP) else _ShardStage(node, context)


@reshards(Shard)
def _reshard_shard(node: Shard, resharder: Resharder) -> None:
    if not node.automatic:
        reshard_inputs(node, resharder)
        return
    states = resharder.states(node)
    first = list(resharder.pooled)
    places: list[int | None] = []
    for state in states:
        withheld = state["withheld"] if state else []
        begun = len(withheld) % node.block  # a block that is not whole is read again
        first += [] if begun else withheld
        places.append(None if state is None else state.get("position", 0) - begun)
    change: State = {"first": first, "places": places, "seen": 0}
    earlier = []
    reading = [(place, i) for i, place in enumerate(places) if place is not None]
    if not reading:
        resharder.new.ended.append(node.input.key)
    else:
        place, last = min(reading)
        old, state = resharder.old[last], states[last]
        assert old is not None and state is not None
        change["seen"] = state.get("position", 0)
        if change["seen"] > place:
            first += state["withheld"]  # the rest of this block is what the input gives next
        resharder.adopt(node.input, old)
        earlier = state.get("changes", [])
    changes = [*earlier, change]
    resharder.new.states[node.key] = {"position": 0, "withheld": [], "changes": changes}
