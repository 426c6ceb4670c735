"""random_map: a stage gives each element a seed, and an ordinary map turns it into a generator."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiodata.operators.generators import generator
from aiodata.operators.positions import Counting
from aiodata.plan.calls.functions import Function
from aiodata.plan.node import Node, Pass, State, Trait, plan_node
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.operator import OperatorNode
from aiodata.plan.nodes.shard import shard_identity
from aiodata.plan.random_access import Numbering
from aiodata.plan.seeds import Seeded, WithSeed
from aiodata.workers.generators import call_seeded


@plan_node
class _GiveSeeds(Seeded, Numbering, OperatorNode):
    kind = "random_map"
    declares = Trait.ONE_TO_ONE | Trait.KEEPS_GAPS

    def traits(self) -> Trait:
        return self.declares  # the values change with the epoch, but not their positions

    def epoch_in(self, context: Pass) -> int:
        return context.epoch + context.held_back  # new noise changes no member of a split

    def on_other_workers(self, states: list[State]) -> State:
        return {"position": max((state["position"] for state in states), default=0)}

    def operator(self, context: Pass) -> Counting:
        shard = self.shard or shard_identity(self)
        return _Seeding(self, self.seed_words(context), (*shard, *context.path))


class _Seeding(Counting):
    def __init__(self, node: Numbering, words: list[int], place: tuple[int, ...]) -> None:
        self.numbers_from = node.numbers_from
        self.words = words
        self.common = (*words, *place)

    def at(self, position: int, chunk: Sequence[Any]) -> list[Any]:
        common, new = self.common, tuple.__new__  # the class's own takes twice as long
        numbered = zip(self.numbers_from(position, len(chunk)), chunk, strict=True)
        return [new(WithSeed, (x, (n, *common))) for n, x in numbered]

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


class _WithGlobalGenerators:
    def __init__(self, fn: Function) -> None:
        self.fn = fn.call

    def __call__(self, seeded: WithSeed) -> Any:
        seeds = generator(seeded.words).bit_generator.random_raw(3).tolist()
        return call_seeded(self.fn, seeded.seeded_element, seeds)


class RandomMap(Map):
    kind = "random_map"


class _InOwnProcess(RandomMap):
    """It was given a process only to keep it away from the trainer's generators."""

    def in_worker(self) -> Node:
        return RandomMap(**vars(self.changed(executor=None, calls=None)))


def random_map(
    plan: Node,
    fn: Function,
    seed: int | None,
    global_rng: bool,
    settings: dict[str, Any],
    name: str | None,
) -> Node:
    seeds = _GiveSeeds(inputs=(plan,), seed=seed, name=name, internal=True)
    if not global_rng:
        call = Function(fn.given, _WithGenerator(fn), fn.name, fn.is_async, fn.stateless)
        return RandomMap(inputs=(seeds,), fn=call, name=name, **settings)

    from aiodata.engine.calls.pool.processes import Processes

    executor = settings["executor"]
    on_threads = isinstance(getattr(executor, "executor", None), ThreadPoolExecutor)
    if fn.is_async:
        raise ValueError(
            "global_rng=True needs a plain function, since other code would draw from the "
            "generators while it awaits. Await in a map before it"
        )
    if on_threads or executor == "thread" or (not executor and settings["calls"] not in (None, 1)):
        raise ValueError(
            "global_rng=True cannot run on threads, which share the generators. Pass "
            'executor="process", or leave out num_parallel_calls and call distribute() after it'
        )
    # Not marked stateless, or the optimizer would put it on threads.
    call = Function(fn.given, _WithGlobalGenerators(fn), fn.name)
    kind = RandomMap
    if executor is None:
        kind = RandomMap if settings["calls"] or settings["timeout"] else _InOwnProcess
        settings = {**settings, "executor": Processes(), "calls": 1}
    return kind(inputs=(seeds,), fn=call, name=name, **settings)
