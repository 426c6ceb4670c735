"""A random permutation that is computed for each position, and so needs no memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from aiodata.engine.random.draws import raw_numbers

_LARGEST_TABLE = 4096  # a Feistel network over few bits mixes badly
_ROUNDS = 6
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
        if size <= _LARGEST_TABLE:
            self._table = np.argsort(raw_numbers(words, size), kind="stable").tolist()

    def _scramble(self, value: Any) -> Any:
        bits = self._half_bits
        mask = (1 << bits) - 1
        left, right = value >> bits, value & mask
        for key in self._keys:
            left, right = right, left ^ (mix(right ^ key) & mask)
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
        values = self._scramble(np.array(positions, np.uint64))
        while len(outside := np.flatnonzero(values >= self._size)) > 16:
            values[outside] = self._scramble(values[outside])
        return [value if value < self._size else self._one(value) for value in values.tolist()]
