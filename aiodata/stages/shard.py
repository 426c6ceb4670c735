"""shard: keeps the positions that belong to one worker."""

from collections.abc import Mapping
from typing import Any, Literal

from aiodata.errors import ShardingError
from aiodata.formats.structure import detach
from aiodata.plan.node import UNKNOWN, Node, State, Trait, plan_node
from aiodata.plan.origin import warn
from aiodata.plan.tree import find, first_varying, walk
from aiodata.runtime.context import Context
from aiodata.runtime.holding import passing_the_limit
from aiodata.runtime.redeal import Dealer
from aiodata.runtime.snapshot import Snapshot
from aiodata.runtime.stage import Chunk, Chunks, Stage
from aiodata.stages.numbers import RangeStage
from aiodata.stages.passing import PassStage
from aiodata.stages.slicing import NOOP, AligningStage, Slicing

SHARD_HINT = -1
GUESSED_EPOCH = "guessed epoch"  # in `run.shared`, if it was counted on from an unfinished pass

Even = Literal["drop", "pad"] | None


@plan_node
class Shard(Slicing):
    """Deals blocks of `block` elements in turn. A last block below `least` does not count."""

    kind = "shard"
    count: int
    index: int
    require_non_empty: bool = False
    even: Even = None
    block: int = 1
    least: int = 1
    batches: int = 0  # how many it was moved above
    automatic: bool = False  # placed by auto_shard; a checkpoint may resume on another count
    of_files: bool = False

    @property
    def is_hint(self) -> bool:
        return self.count == SHARD_HINT

    @property
    def is_slice(self) -> bool:
        return not (self.is_hint or self.require_non_empty)

    def sliced(self, numbers: range) -> range:
        return numbers[self.index :: self.count]

    def traits(self) -> Trait:
        if self.automatic:
            return self.declares | Trait.WORKER_SHARD
        return NOOP if self.count == 1 and not self.require_non_empty else self.declares

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if self.is_hint or size < 0:
            return UNKNOWN if self.is_hint else size
        rounds, rest = divmod(size, self.count * self.block)
        own = min(max(rest - self.index * self.block, 0), self.block)
        if self.even == "drop" and rest < (self.count - 1) * self.block + self.least:
            own = 0
        elif self.even == "pad" and own < self.least <= rest:
            own = min(self.block, size)
        return rounds * self.block + own

    def arguments(self) -> Mapping[str, Any]:
        return {
            "block": self.block if self.block > 1 else None,
            **({} if self.automatic else self._share()),
        }

    def tuning(self) -> Mapping[str, Any]:
        return {**self._share(), "even": self.even}

    def _share(self) -> Mapping[str, Any]:
        if self.is_hint:
            return {"num_shards": "SHARD_HINT"}
        return {"num_shards": self.count, "index": self.index}

    def too_few(self, found: int) -> ShardingError:
        if self.of_files:
            return ShardingError(
                f"the FILE policy needs a file for each of {self.count} workers, but there are "
                f"only {found}. Write more files, or use the AUTO or DATA policy"
            )
        return ShardingError(
            f"require_non_empty: {found} elements are too few for {self.count} shards"
        )

    def start(self, context: Context) -> Stage:
        if self.is_hint:
            raise ShardingError(
                f"{self.place} has SHARD_HINT, which only auto_shard() fills in, and only with "
                "the HINT policy. Set options.distribute.auto_shard_policy, or give numbers"
            )
        return PassStage(self, context) if self.has(Trait.NOOP) else _ShardStage(self, context)

    def redeal(self, dealer: Dealer) -> None:
        if not self.automatic:
            super().redeal(dealer)
            return
        states = dealer.states(self)
        first = list(dealer.pooled)
        places: list[int | None] = []
        for state in states:
            withheld = state["withheld"] if state else []
            begun = len(withheld) % self.block  # a block that is not whole is read again
            first += [] if begun else withheld
            places.append(None if state is None else state.get("position", 0) - begun)
        change: State = {"first": first, "places": places, "seen": 0}
        earlier = []
        reading = [(place, i) for i, place in enumerate(places) if place is not None]
        if not reading:
            dealer.new.ended.append(self.input.key)
        else:
            place, last = min(reading)
            old, state = dealer.old[last], states[last]
            assert old is not None and state is not None
            change["seen"] = state.get("position", 0)
            if change["seen"] > place:
                first += state["withheld"]  # the rest of this block is what the input gives next
            dealer.adopt(self.input, old)
            earlier = state.get("changes", [])
        changes = [*earlier, change]
        dealer.new.states[self.key] = {"position": 0, "withheld": [], "changes": changes}


def shard_identity(plan: Node) -> tuple[int, ...]:
    """Tells apart the workers that run `plan`."""
    shards = [node for node in walk(plan) if isinstance(node, Shard) and node.count > 1]
    return tuple(number for shard in shards for number in (shard.count, shard.index))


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


class _ShardStage(AligningStage):
    node: Shard

    def __init__(self, node: Shard, context: Context) -> None:
        super().__init__(node, context)
        state = context.state(node)
        self.withheld: Chunk = list(state.get("withheld", ()))  # until a block or round is whole
        self.padding: Chunk = list(state.get("padding", ()))
        self.ended: bool = state.get("ended", False)
        self.changes = [_Change(each, node.block) for each in state.get("changes", ())]
        self.must_fill: bool = state.get("must_fill", node.require_non_empty and not self.changes)
        self.ready: Chunk = []
        self._round = node.count * node.block
        self._enough = self._round - node.block + node.least  # gives every worker a block
        if isinstance(self.upstream, RangeStage) and not self.changes:
            self.upstream.give_ranges()

    def input_context(self) -> Context:
        context = super().input_context()
        return context.but(inner_check=self._check_inner) if self.node.count > 1 else context

    def _check_inner(self, plan: Node) -> None:
        """An inner dataset is only known now, and must be the same on all workers too."""
        if self.context.inner_check is not None:
            self.context.inner_check(plan)
        shared, node = self.run.shared, self.node
        if reason := first_varying(plan):
            if node.automatic:
                raise ShardingError(f"auto_shard would lose and repeat elements: {reason}")
            if (node.origin, reason) not in shared:
                shared[node.origin, reason] = "warned"
                warn(f"{node.place} will lose and repeat elements: {reason}")
        if GUESSED_EPOCH in shared and (reshuffle := find(plan, Trait.PER_EPOCH)):
            raise out_of_step(reshuffle, shared[GUESSED_EPOCH])

    def matches_positions(self) -> bool:
        return self.node.count > 1

    async def generate(self) -> Chunks:
        while True:
            while self.ready:
                chunk = self.ready[: self.want]
                del self.ready[: self.want]
                if chunk := self.without_gaps(chunk):
                    yield chunk
            if self.ended:
                return
            try:
                chunk = await self._read(len(self.changes), self._needed())
            except Exception:
                if not len(self.withheld) % self.node.block:
                    raise
                # These may fail in a later stage, which comes first. The input will raise again.
                self.ready, self.withheld = self.withheld, []
                continue
            if chunk:
                self._deal(chunk)
            else:
                self._end()
            del chunk

    async def _read(self, level: int, want: int) -> Chunk:
        if level == 0 and self.tracked and self.withheld:
            with passing_the_limit(self.run, lambda: self.withheld):
                return await self.pull(want)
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

    def _own_before(self, position: int) -> int:
        rounds, rest = divmod(position, self._round)
        block = self.node.block
        return rounds * block + min(max(rest - self.node.index * block, 0), block)

    def _needed(self) -> int:
        """How many inputs it takes to complete the block of the last wanted output."""
        block = self.node.block
        if begun := len(self.withheld) % block:
            return block - begun
        if self.withheld:
            return max(self._enough - self.position % self._round, 1)
        rounds = (self._own_before(self.position) + self.want - 1) // block
        needed = rounds * self._round + (self.node.index + 1) * block - self.position
        if isinstance(self.upstream, RangeStage):
            return needed
        return min(
            needed, max(self.want, self.run.budget.elements(self.upstream.meter.element_bytes))
        )

    def _deal(self, chunk: Chunk) -> None:
        node, start = self.node, self.position
        self.position += len(chunk)
        first = node.index * node.block - start % self._round
        if node.block == 1 or node.count == 1:
            own = list(chunk[first % node.count :: node.count])
        else:
            own = []
            for at in range(first, len(chunk), self._round):
                own += chunk[max(at, 0) : max(at + node.block, 0)]
        if self.tracked:
            kept = set(map(id, own))
            self.discard([ticket for ticket in chunk if id(ticket) not in kept])
        if node.even == "pad" and node.count > 1:
            self.padding += map(detach, chunk[: node.block - len(self.padding)])
        own = self.withheld + own if self.withheld else own
        rest = self.position % self._round
        unsure = node.even == "drop" or (self.must_fill and self.position < self._enough)
        # Only whole blocks go on, so that a checkpoint never finds one on both sides of the shard.
        latest = self._own_before(rest)
        cut = max(len(own) - (latest if unsure and rest < self._enough else latest % node.block), 0)
        self.ready, self.withheld = own[:cut], own[cut:]

    def _end(self) -> None:
        node = self.node
        if self.must_fill and self.position < self._enough and not self.run.draining:
            raise node.too_few((self.position + node.block - node.least) // node.block)
        self.ended = True
        rest = self.position % self._round
        if node.even == "pad" and self._own_before(rest) < node.least <= rest:
            self.ready = self.padding
            self.meter.count("padded")
        elif node.even != "drop" or rest >= self._enough or node.count == 1:
            self.ready = self.withheld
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
            "ended": self.ended,
            "must_fill": self.must_fill,
            "changes": [change.state() for change in self.changes if not change.is_over()],
        }
