"""Seeds, and the random numbers and permutations that depend on nothing but a seed."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiodata.arguments import NO_EFFECT
from aiodata.codec import values
from aiodata.plan.node import Node, Pass, Trait

_BLOCK = 512
_LARGEST_TABLE = 4096  # a Feistel network over few bits mixes badly
_ROUNDS = 6
_MOST_TABULATED_BITS = 14
_MOST_AHEAD = 16_384
_MASK_64 = 2**64 - 1


def fresh_entropy() -> int:
    return int.from_bytes(os.urandom(8))


class Seeded(Node):
    """A node that draws random numbers."""

    seed: int | None = None
    reshuffle: bool = True
    # The same in every copy of one user's stage.
    token: int = field(default_factory=fresh_entropy, metadata=NO_EFFECT)
    # Stands for a missing seed in the copies of `distribute`, which must all draw the same.
    drawn: int | None = field(default=None, metadata=NO_EFFECT)
    copy: int = 0  # of `distribute`, from 1, if the stage sees only that one's elements

    def traits(self) -> Trait:
        return self.declares | Trait.PER_EPOCH if self.reshuffle else self.declares

    def arguments(self) -> Mapping[str, Any]:
        return {"seed": self.seed, "reshuffle_each_iteration": None if self.reshuffle else False}

    def varies(self) -> str | None:
        is_seeded = self.seed is not None or self.drawn is not None
        return None if is_seeded else "has no seed, so it differs between workers; give it a seed"

    def unordered(self) -> None:
        return None

    def epoch_in(self, context: Pass) -> int:
        return context.epoch

    def seed_words(self, context: Pass) -> list[int]:
        """Everything that this pass's random numbers follow from."""
        if saved := context.state(self).get("seed"):
            return list(saved)
        words = [zlib.crc32(self.kind.encode()), self.epoch_in(context) if self.reshuffle else 0]
        words += [self.copy] * bool(self.copy)
        if self.seed is not None:
            return [*words, self.seed % 2**64]
        if self.drawn is not None:
            return [*words, self.drawn]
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


def mix(value: Any) -> Any:
    """SplitMix64's finalizer, on a Python int or on an array of uint64."""
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return value ^ (value >> 31)


class Permutation:
    """Of `range(size)`: a Feistel network over the next power of four, walked until in range."""

    def __init__(self, size: int, words: Sequence[int]) -> None:
        self._size = size
        self._half_bits = ((size - 1).bit_length() + 1) // 2
        self._keys: list[int] = raw_numbers(words, _ROUNDS).tolist()
        self._table: list[int] | None = None
        self._rounds: list[NDArray[np.intp]] = []
        self._ahead = range(0), np.empty(0, np.intp)  # positions, and their places
        if size <= _LARGEST_TABLE:
            self._table = np.argsort(raw_numbers(words, size), kind="stable").tolist()

    def _scramble(self, value: Any) -> Any:
        bits = self._half_bits
        mask = (1 << bits) - 1
        left, right = value >> bits, value & mask
        for key in self._keys:
            left, right = right, left ^ (mix(right ^ key) & mask)
        return (left << bits) | right

    def _scramble_all(self, values: NDArray[np.intp]) -> NDArray[np.intp]:
        """Where a half has few bits, looking up each round's result is several times faster."""
        bits = self._half_bits
        mask = (1 << bits) - 1
        if bits > _MOST_TABULATED_BITS:
            return self._scramble(values.astype(np.uint64)).astype(np.intp)  # type: ignore[no-any-return]
        if not self._rounds:
            halves = np.arange(mask + 1, dtype=np.uint64)
            self._rounds = [(mix(halves ^ key) & mask).astype(np.intp) for key in self._keys]
        left, right = values >> bits, values & mask
        for results in self._rounds:
            left ^= results.take(right)
            left, right = right, left
        return (left << bits) | right

    def _one(self, position: int) -> int:
        while (position := self._scramble(position)) >= self._size:
            pass
        return position

    def of(self, positions: Sequence[int]) -> list[int]:
        if self._table is not None:
            return [self._table[position] for position in positions]
        if len(positions) < 64:
            return [self._one(position) for position in positions]
        return self.of_array(np.array(positions, np.intp)).tolist()  # type: ignore[no-any-return]

    def of_range(self, positions: range) -> NDArray[np.intp]:
        """Of rising positions. It works ahead, since a walk's last steps cost the same for few."""
        count, (known, places) = len(positions), self._ahead
        if known[:count] != positions:
            ahead = max(count, min(16 * count, _MOST_AHEAD))
            known = range(positions.start, self._size, positions.step)[:ahead]
            places = self.of_array(np.arange(known.start, known.stop, known.step))
        self._ahead = known[count:], places[count:]
        return places[:count]

    def of_array(self, positions: NDArray[np.intp]) -> NDArray[np.intp]:
        if self._table is not None or len(positions) < 64:
            return np.array(self.of(positions.tolist()), np.intp)
        values = self._scramble_all(positions)
        outside = np.flatnonzero(values >= self._size)
        while len(outside) > 4:
            values[outside] = again = self._scramble_all(values[outside])
            outside = outside[again >= self._size]
        values[outside] = list(map(self._one, values[outside].tolist()))
        return values
