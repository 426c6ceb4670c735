"""Makes NumPy generators quickly, one for each element."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence, SeedSequence
from numpy.typing import NDArray

_AT_ONCE = 1024
_FEWEST = 64  # a shorter pass is not worth the arrays
_POOL = 4
_MASK = 2**32 - 1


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
