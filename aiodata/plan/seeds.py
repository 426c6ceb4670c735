"""Seeds, and random numbers that depend on nothing but a seed and a count."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, NamedTuple

import numpy as np

from aiodata.codec import values
from aiodata.fields import NO_EFFECT
from aiodata.plan.node import Node, Pass, Trait, plan_node

_BLOCK = 512


def fresh_entropy() -> int:
    return int.from_bytes(os.urandom(8))


@plan_node
class Seeded(Node):
    """A node that draws random numbers."""

    seed: int | None = None
    reshuffle: bool = True
    # The same in every copy of one user's stage.
    token: int = field(default_factory=fresh_entropy, metadata=NO_EFFECT)

    def traits(self) -> Trait:
        return self.declares | Trait.PER_EPOCH if self.reshuffle else self.declares

    def arguments(self) -> Mapping[str, Any]:
        return {"seed": self.seed, "reshuffle_each_iteration": None if self.reshuffle else False}

    def varies(self) -> str | None:
        return (
            "has no seed, so it differs between workers; give it a seed"
            if self.seed is None
            else None
        )

    def epoch_in(self, context: Pass) -> int:
        return context.epoch

    def seed_words(self, context: Pass) -> list[int]:
        """Everything that this pass's random numbers follow from."""
        if saved := context.state(self).get("seed"):
            return list(saved)
        words = [zlib.crc32(self.kind.encode()), self.epoch_in(context) if self.reshuffle else 0]
        if self.seed is not None:
            return [*words, self.seed % 2**64]
        # A stage that occurs twice in a plan draws the same numbers in both places.
        seeded = (node for node in context.nodes.values() if isinstance(node, Seeded))
        first = min(node.key for node in seeded if node.token == self.token)
        entropy = context.entropy
        if self.reshuffle:
            return [*words, entropy["all"], first, *context.path]
        return [*words, self.token if context.path else entropy.setdefault(first, self.token)]


def raw_numbers(words: Sequence[int], count: int) -> "np.ndarray[Any, np.dtype[np.uint64]]":
    # NumPy keeps a bit generator's raw stream the same in every version; not so its distributions.
    return np.random.PCG64(list(words)).random_raw(count)


class Draws:
    """A stream of 64-bit numbers. Its whole state is how many were drawn."""

    def __init__(self, node: Seeded, context: Pass) -> None:
        self.words = node.seed_words(context)
        self.count: int = context.state(node).get("draws", 0)
        self._block = -1
        self._numbers: list[int] = []

    def take(self, count: int) -> list[int]:
        taken: list[int] = []
        while len(taken) < count:
            block, offset = divmod(self.count, _BLOCK)
            if block != self._block:
                self._block = block
                self._numbers = raw_numbers([block, *self.words], _BLOCK).tolist()
            part = self._numbers[offset : offset + count - len(taken)]
            self.count += len(part)
            taken += part
        return taken

    def uniform(self) -> float:
        return (self.take(1)[0] >> 11) / 2**53

    def state(self) -> dict[str, Any]:
        return {"seed": self.words, "draws": self.count}


class WithSeed(NamedTuple):
    """An element on its way to a random_map's function."""

    seeded_element: Any
    words: tuple[int, ...]


values.register(WithSeed, "with_seed", tuple, lambda plain: WithSeed(*plain))
