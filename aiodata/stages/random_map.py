"""random_map: a stage gives each element a seed, and an ordinary map turns it into a generator."""

from typing import Any, NamedTuple

import numpy as np

from aiodata.formats import values
from aiodata.plan.functions import Function
from aiodata.plan.node import Node, State, Trait
from aiodata.runtime.context import Context
from aiodata.runtime.failures import GAP
from aiodata.runtime.redeal import Dealer
from aiodata.runtime.snapshot import Snapshot
from aiodata.runtime.stage import Chunks, Stage
from aiodata.stages.map import Map
from aiodata.stages.randomness import Seeded
from aiodata.stages.shard import shard_identity
from aiodata.stages.slicing import CountingStage


class WithSeed(NamedTuple):
    seeded_element: Any
    words: tuple[int, ...]


values.register(WithSeed, "with_seed", tuple, lambda plain: WithSeed(*plain))


class _GiveSeeds(Seeded):
    kind = "random_map"
    declares = Trait.ONE_TO_ONE | Trait.KEEPS_GAPS

    def traits(self) -> Trait:
        return self.declares  # the values change with the epoch, but not their positions

    def start(self, context: Context) -> Stage:
        return _GiveSeedsStage(self, context)

    def redeal(self, dealer: Dealer) -> None:
        reached = max(state.get("position", 0) if state else 0 for state in dealer.states(self))
        dealer.new.states[self.key] = {"position": reached}
        dealer.visit(self.input)


class _GiveSeedsStage(CountingStage):
    def __init__(self, node: _GiveSeeds, context: Context) -> None:
        super().__init__(node, context)
        self.words = node.seed_words(context)
        self._common = (*self.words, *shard_identity(node), *context.path)

    async def generate(self) -> Chunks:
        while chunk := await self.pull(self.want):
            seeded = [
                x if x is GAP else WithSeed(x, (position, *self._common))
                for position, x in enumerate(self.values(chunk), self.position)
            ]
            self.position += len(chunk)
            yield self.replaced(chunk, seeded)

    def state(self, snapshot: Snapshot) -> State:
        return {"position": self.position, "seed": self.words}


class _WithGenerator:
    def __init__(self, fn: Function) -> None:
        self.fn = fn.given
        self.unpacks = fn.spreads_beside_another

    def __call__(self, seeded: WithSeed) -> Any:
        element, rng = seeded.seeded_element, np.random.default_rng(seeded.words)
        if self.unpacks and isinstance(element, tuple):
            return self.fn(*element, rng)
        return self.fn(element, rng)


class RandomMap(Map):
    kind = "random_map"


def seeded_call(
    plan: Node, fn: Function, seed: int | None, name: str | None
) -> tuple[Node, Function]:
    """The input and the function for a `RandomMap`."""
    seeds = _GiveSeeds(inputs=(plan,), seed=seed, name=name, internal=True)
    return seeds, Function(fn.given, _WithGenerator(fn), fn.name, fn.is_async, fn.stateless)
