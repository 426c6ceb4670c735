"""random_map: a stage gives each element a seed, and an ordinary map turns it into a generator."""

from collections.abc import Sequence
from typing import Any

from aiodata.operators.generators import generator
from aiodata.operators.positions import Counting
from aiodata.plan.calls.functions import Function
from aiodata.plan.node import Node, Pass, State, Trait
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.operator import OperatorNode
from aiodata.plan.nodes.shard import shard_identity
from aiodata.plan.seeds import Seeded, WithSeed


class _GiveSeeds(Seeded, OperatorNode):
    kind = "random_map"
    declares = Trait.ONE_TO_ONE | Trait.KEEPS_GAPS

    def traits(self) -> Trait:
        return self.declares  # the values change with the epoch, but not their positions

    def epoch_in(self, context: Pass) -> int:
        return context.epoch + context.held_back  # new noise changes no member of a split

    def on_other_workers(self, states: list[State]) -> State:
        return {"position": max((state["position"] for state in states), default=0)}

    def operator(self, context: Pass) -> Counting:
        return _Seeding(self.seed_words(context), (*shard_identity(self), *context.path))


class _Seeding(Counting):
    def __init__(self, words: list[int], place: tuple[int, ...]) -> None:
        self.words = words
        self.common = (*words, *place)

    def at(self, position: int, chunk: Sequence[Any]) -> list[Any]:
        common, new = self.common, tuple.__new__  # the class's own takes twice as long
        return [new(WithSeed, (x, (n, *common))) for n, x in enumerate(chunk, position)]

    def get_state(self) -> Any:
        return {"position": self.position, "seed": self.words}


class _WithGenerator:
    def __init__(self, fn: Function) -> None:
        self.fn = fn.given
        self.unpacks = fn.spreads_beside_another

    def __call__(self, seeded: WithSeed) -> Any:
        element, rng = seeded.seeded_element, generator(seeded.words)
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
