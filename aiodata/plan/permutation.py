"""A random permutation that is computed for each position, and so needs no memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiodata.plan.seeds import raw_numbers

_LARGEST_TABLE = 4096  # a Feistel network over few bits mixes badly
_ROUNDS = 6
_MOST_TABULATED_BITS = 14
_MOST_AHEAD = 16_384
_MASK_64 = 2**64 - 1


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
