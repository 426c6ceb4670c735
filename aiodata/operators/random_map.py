"""random_map: a stage gives each element a seed, and an ordinary map turns it into a generator."""

import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence, SeedSequence
from numpy.typing import NDArray

from aiodata.operators.positions import Counting
from aiodata.plan.functions import Function
from aiodata.plan.node import Node, Pass, State, Trait
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.operator import OperatorNode
from aiodata.plan.nodes.shard import shard_identity
from aiodata.plan.random_access import Numbering
from aiodata.plan.seeds import Seeded, WithSeed
from aiodata.workers.generators import call_seeded

_AT_ONCE = 1024
_FEWEST = 64  # a shorter pass is not worth the arrays
_POOL = 4
_MASK = 2**32 - 1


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
        return _Seeding(self, context)


class _Seeding(Counting):
    def __init__(self, node: _GiveSeeds, context: Pass) -> None:
        self.numbers_from, self.words = node.numbers_from, node.seed_words(context)
        self.common = (*self.words, *(node.shard or shard_identity(node)), *context.path)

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
    plan: Node, fn: Function, seed: int | None, global_rng: bool, name: str | None, **settings: Any
) -> Node:
    seeds = _GiveSeeds(inputs=(plan,), seed=seed, name=name, internal=True)
    if not global_rng:
        call = replace(fn, call=_WithGenerator(fn))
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


def generator(words: tuple[int, ...]) -> np.random.Generator:
    """`np.random.default_rng(words)`. Five sixths of its time go to `SeedSequence`, whose hash
    NumPy keeps the same in every version. Here that is computed for many positions at once."""
    if not _FEWEST <= words[0] <= _MASK:
        return np.random.default_rng(words)
    block, place = divmod(words[0], _AT_ONCE)
    seed: Any = _Seed(words, _states(block, words[1:])[place])
    return np.random.Generator(np.random.PCG64(seed))


class _Seed(ISpawnableSeedSequence):
    """The `SeedSequence` of `entropy`, which already has the state that PCG64 asks for."""

    def __init__(self, entropy: tuple[int, ...], state: NDArray[np.uint64]) -> None:
        self.entropy, self._state = entropy, state

    @functools.cached_property
    def _whole(self) -> SeedSequence:
        return SeedSequence(self.entropy)

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        is_known = n_words == len(self._state) and dtype is np.uint64
        return self._state if is_known else self._whole.generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._whole.spawn(n_children)


def _factors(first: int, step: int) -> Iterator[tuple[np.uint32, np.uint32]]:
    while True:
        yield np.uint32(first), np.uint32(first := first * step & _MASK)


def _hashed(values: Any, factors: Iterator[tuple[np.uint32, np.uint32]]) -> Any:
    flipped, factor = next(factors)
    values = (values ^ flipped) * factor
    return values ^ values >> 16


@functools.lru_cache(maxsize=128)
def _states(block: int, words: tuple[int, ...]) -> NDArray[np.uint64]:
    halves = [word >> at & _MASK for word in words for at in range(0, word.bit_length() or 1, 32)]
    entropy = np.zeros((max(1 + len(halves), _POOL), _AT_ONCE), np.uint32)
    entropy[0] = np.arange(block * _AT_ONCE, (block + 1) * _AT_ONCE)
    entropy[1 : 1 + len(halves)] = np.array(halves, np.uint32)[:, None]
    factors = _factors(0x43B0D7E5, 0x931E8875)
    rows = [_hashed(row, factors) for row in entropy[:_POOL]] + list(entropy[_POOL:])
    for source in range(len(rows)):
        for target in (each for each in range(_POOL) if each != source):
            added = _hashed(rows[source], factors)
            mixed = rows[target] * np.uint32(0xCA01F9DD) - added * np.uint32(0x4973F715)
            rows[target] = mixed ^ mixed >> 16
    factors = _factors(0x8B51F9DD, 0x58F38DED)
    state = np.stack([_hashed(rows[at % _POOL], factors) for at in range(8)], 1).astype(np.uint64)
    return state[:, ::2] | state[:, 1::2] << np.uint64(32)
