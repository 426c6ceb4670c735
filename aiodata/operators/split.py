"""split: disjoint parts whose members depend only on a seed, and on a position or a key."""

from array import array
from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiodata.elements.columns import as_array, taken
from aiodata.operators.positions import Counting, reshuffles
from aiodata.plan.functions import Function, then
from aiodata.plan.node import (
    UNKNOWN,
    Node,
    Pass,
    Trait,
    argument,
    find,
    first_varying,
    of_kind,
    past_transparent,
    rewrite,
)
from aiodata.plan.nodes.calls import Filter
from aiodata.plan.nodes.operator import OperatorNode
from aiodata.plan.nodes.shard import PermutesBlocks, Slicing
from aiodata.plan.random_access import (
    Choosing,
    Draw,
    Fetching,
    Permute,
    global_shuffle,
    looked_up,
    positions,
)
from aiodata.plan.seeds import Permutation, Seeded, mix

_SCALE = 2**64
_STEP = 1 << 18


def _canonical(key: Any) -> Any:
    """Equal keys become equal text, in any process."""
    if isinstance(key, np.generic | np.ndarray):
        key = key.tolist()
    if isinstance(key, tuple | list):
        return [_canonical(part) for part in key]
    if isinstance(key, str):
        return str.encode(key, errors="surrogatepass")
    if isinstance(key, int) or (isinstance(key, float) and key.is_integer()):
        return int(key)
    if key is None or isinstance(key, bytes | float):
        return key
    raise TypeError(f"key must return numbers, text, bytes or tuples of them, got {key!r}")


def _hash(seed: int, key: Any) -> int:
    return int.from_bytes(blake2b(repr([seed, _canonical(key)]).encode(), digest_size=8).digest())


def _table(places: NDArray[np.intp]) -> Sequence[int]:
    """It gives Python's integers, and can be sent to workers."""
    return array("q", places.astype(np.int64).tobytes())


class _SplitByKey(Filter):
    kind = "split"
    share: tuple[float, float] = argument()
    seed: int = argument()


class _SplitByPosition(Choosing, OperatorNode):
    """With a known length the parts have exact sizes; else each position is hashed."""

    kind = "split"
    declares = Slicing.declares & ~Trait.KEEPS_GAPS | Trait.COUNTS_FAILURES
    reads_epoch_zero = True  # another order would mean other members
    share: tuple[float, float] = argument()
    seed: int = argument()

    def bounds(self, size: int) -> range:
        low, high = (size if part >= 1 else round(part * size) for part in self.share)
        return range(low, high)

    def cardinality(self) -> int:
        size = self.input.cardinality()
        return len(self.bounds(size)) if size >= 0 else UNKNOWN

    def chosen(self, count: int) -> Sequence[int]:
        splitting, every = _Splitting(self, count), range(count)
        found = [at + splitting.places_in(every[at : at + _STEP]) for at in every[::_STEP]]
        return _table(np.concatenate([np.empty(0, np.intp), *found]))

    def indexed(self) -> Node:
        """The members stay those of the other parts, which may never learn the length."""
        rows = self.input.indexed()
        if (size := rows.cardinality()) < 0 or self.input.cardinality() >= 0:
            return self.over(rows)
        own = _Splitting(self, UNKNOWN).places_in(range(size))
        return looked_up(rows, self.choice(*positions(len(own)), size, _table(own)))

    def operator(self, context: Pass) -> Counting:
        _check_steady(self.input)  # again, since options may have given up the order
        return _Splitting(self, self.input.cardinality())


class _Splitting(Counting):
    def __init__(self, node: _SplitByPosition, size: int) -> None:
        self.salt = _hash(node.seed, "position")
        self.permutation = Permutation(size, [self.salt]) if 0 <= size < 2**62 else None
        self.own = node.bounds(_SCALE if self.permutation is None else size)

    def places_in(self, positions: range) -> NDArray[np.intp]:
        if self.permutation is not None:
            ranks = self.permutation.of_range(positions)
        else:
            ranks = mix(as_array(positions).astype(np.uint64) ^ np.uint64(self.salt))
        return np.flatnonzero((ranks >= self.own.start) & (ranks < self.own.stop))

    def at(self, position: int, chunk: Sequence[Any]) -> Sequence[Any]:
        return taken(chunk, self.places_in(range(position, position + len(chunk))))


def split(
    plan: Node, fractions: tuple[float, ...], seed: int, key: Function | None, name: str | None
) -> list[Node]:
    if abs(sum(fractions) - 1) > 1e-6:
        raise ValueError(f"fractions must add up to 1, got {list(fractions)}")
    shares = list(pairwise([0.0, *accumulate(fractions[:-1]), 1.0]))
    if (source := find(plan, Trait.ONE_SHOT)) and source.has(Trait.LIVE):
        raise ValueError(
            f"each element of {source.place} goes to one reader, so a part would lose those that "
            "another has taken. Use aiodata.route, or filter for a single part"
        )
    if key is not None:
        by_key = partial(_SplitByKey, inputs=(plan,), seed=seed, name=name)
        return [by_key(fn=_member(key, seed, share), share=share) for share in shares]
    # Splitting first keeps the members and the shuffle's effect, and fetches only the members.
    last = past_transparent(plan)
    is_shuffle = last.has(Trait.SHUFFLES) and not isinstance(last, PermutesBlocks)
    if is_shuffle or isinstance(last, Fetching):
        return [plan.over(part) for part in split(plan.input, fractions, seed, None, name)]
    _check_steady(plan)
    above = plan
    while not reshuffles(above) and above.has(Trait.ONE_TO_ONE) and not above.has(Trait.POSITIONAL):
        above = above.input
    parts = [_SplitByPosition(share=share, seed=seed, name=name) for share in shares]
    is_shuffled = reshuffles(above) and not isinstance(above, PermutesBlocks | Draw)
    if not (is_shuffled and isinstance(above, Seeded)):
        _check_same_in_each_epoch(plan)
        return [part.over(plan) for part in parts]
    # The members are those of epoch 0's order, and they are shuffled again.
    _check_same_in_each_epoch(first_order := above.changed(reshuffle=False))

    def shuffled_again(part: Node) -> Node:
        is_global = isinstance(above, Permute)
        part = global_shuffle(part, above.seed, True, above.name) if is_global else above.over(part)
        return rewrite(plan, lambda node: part if node is above else None)

    return [shuffled_again(part.over(first_order)) for part in parts]


def _check_steady(plan: Node) -> None:
    if reason := first_varying(plan):
        raise ValueError(f"split needs key=, or an input that is the same each time: {reason}")


def _check_same_in_each_epoch(plan: Node) -> None:
    """What a cache gives is the same anyway."""
    if plan.has(Trait.UNTRACKABLE) and plan.has(Trait.SELECTS):
        return
    noise = (node for node in of_kind(plan, Seeded) if node.has(Trait.KEEPS_GAPS))
    cause: Node | None = next(noise, None) if plan.has(Trait.READS_VALUES) else None
    if cause := plan if plan.has(Trait.PER_EPOCH) else cause:
        also = "; or pass it reshuffle_each_iteration=False" if reshuffles(cause) else ""
        raise ValueError(
            f"split goes by position, and {cause.place} changes the positions in each epoch. "
            f"Split before it, or pass key={also}"
        )
    for node in plan.inputs:
        _check_same_in_each_epoch(node)


def _member(key: Function, seed: int, share: tuple[float, float]) -> Function:
    own = range(round(share[0] * _SCALE), round(share[1] * _SCALE))

    def is_member(element: Any) -> Any:
        return then(key.call(element), lambda value: _hash(seed, value) in own)

    return Function(key.given, is_member, key.name)
