"""Reading a source in any order: its positions go through stages that look them up.

A shard moves up past all those stages, so a worker touches only its own elements.
"""

import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiodata.arguments import NO_EFFECT
from aiodata.log import user_line
from aiodata.options import Options
from aiodata.plan.node import INFINITE, Node, Trait, argument, rewrite
from aiodata.plan.nodes.shard import Slicing
from aiodata.plan.seeds import Seeded


def length(numbers: range) -> int:
    """Unlike `len`, also past 2**63."""
    return max(0, -((numbers.start - numbers.stop) // numbers.step))


class Range(Node):
    kind = "range"
    declares = Trait.SELF_CONTAINED
    numbers: range

    def cardinality(self) -> int:
        return length(self.numbers)

    def arguments(self) -> Mapping[str, Any]:
        step = None if self.numbers.step == 1 else self.numbers.step
        return {"start": self.numbers.start, "stop": self.numbers.stop, "step": step}


class Counter(Range):
    kind = "counter"

    def cardinality(self) -> int:
        return INFINITE

    def arguments(self) -> Mapping[str, Any]:
        return {"start": self.numbers.start, "step": self.numbers.step}


def positions(count: int, origin: str | None = None) -> tuple[Node]:
    """The input of a random-access source."""
    return (Range(numbers=range(count), internal=True, origin=origin or user_line()),)


LOOKS_UP = Trait.LOOKUP | Trait.ONE_TO_ONE | Trait.STATELESS


class Permute(Seeded):
    kind = "global_shuffle"
    declares = LOOKS_UP | Trait.SELF_CONTAINED
    numbers: range

    def arguments(self) -> dict[str, object]:
        return {**super().arguments(), "of": self.numbers}


class Draw(Seeded):
    """Turns the number of a draw into the position that is drawn."""

    kind = "weighted_sample"
    declares = LOOKS_UP | Trait.SELF_CONTAINED
    bounds: NDArray[np.float64]  # the running sum of the weights, which ends at 1
    checksum: int

    def arguments(self) -> dict[str, object]:
        return {**super().arguments(), "of": len(self.bounds), "weights": f"{self.checksum:08x}"}


class Fetching(Node):
    """A lookup for which each element costs a request, so that none is read only to be dropped."""

    declares = LOOKS_UP | Trait.SELF_CONTAINED


class Joining(Node):
    """Puts the elements of its inputs end to end or, if it goes by position, side by side."""


class Asked(Node):
    """The positions that a `Gather` wants of one of its parts."""

    kind = "positions"
    size: int = argument()

    def cardinality(self) -> int:
        return self.size


class Numbering(Node):
    """Counts its elements. In a part of a `Gather` it is told the numbers, and has no state."""

    counted: deque[int] | None = field(default=None, metadata=NO_EFFECT)
    shard: tuple[int, ...] = field(default=(), metadata=NO_EFFECT)

    def numbers_from(self, first: int, count: int) -> Sequence[int]:
        if self.counted is None:
            return range(first, first + count)
        return [self.counted.popleft() for _ in range(count)]


class Gather(Numbering):
    """Looks up the positions that its first input gives. The others are the parts of `joined`."""

    kind = "gather"
    declares = LOOKS_UP
    joined: Joining  # without its inputs

    @property
    def title(self) -> str:
        return self.joined.title

    def arguments(self) -> Mapping[str, Any]:
        return {"structure": getattr(self.joined, "layout", None)}

    def over(self, *inputs: Node) -> Self:
        """A shard or a permutation that moves past it changes only the positions."""
        return self.changed(inputs=(*inputs, *self.inputs[len(inputs) :]))

    def configured(self, options: Options) -> Node:
        parts = (rewrite(part, lambda node: node.in_step()) for part in self.inputs[1:])
        return self.over(self.input, *parts)


class Renumber(Node):
    """Turns a position among chosen elements into their position in what they were chosen from."""

    kind = "positions"
    declares = LOOKS_UP | Trait.SELF_CONTAINED
    numbers: range = argument()

    def table(self) -> Sequence[int]:
        """May take long, and so is called on a thread."""
        return self.numbers


class Choosing(Node):
    """Chooses elements by their positions alone."""

    def chosen(self, count: int) -> Sequence[int]:
        raise NotImplementedError

    def choice(self, wanted: Node, count: int, *known: Sequence[int]) -> Node:
        """Turns positions among its outputs into those among its `count` inputs."""
        by, numbers = self.over(), range(count)
        return _Chosen(inputs=(wanted,), numbers=numbers, by=by, known=[*known], origin=self.origin)


class _Chosen(Renumber):
    by: Choosing  # without its input
    known: list[Sequence[int]] = field(default_factory=list, metadata=NO_EFFECT)

    @property
    def title(self) -> str:
        return self.by.title

    def arguments(self) -> Mapping[str, Any]:
        return {**self.by.arguments(), "of": self.numbers}

    def table(self) -> Sequence[int]:
        if not self.known:
            self.known.append(self.by.chosen(length(self.numbers)))
        return self.known[0]


def global_shuffle(plan: Node, seed: int | None, reshuffle: bool, name: str | None) -> Node:
    return _permuted(plan.indexed(), partial(Permute, seed=seed, reshuffle=reshuffle, name=name))


def _permuted(plan: Node, permute: Callable[..., Permute], *slices: Slicing) -> Node:
    """Moves the one-to-one stages after the permutation, and folds slices into its range."""
    if not isinstance(plan, Range | Choosing | Joining):
        if isinstance(plan, Slicing) and plan.is_slice:
            return _permuted(plan.input, permute, plan, *slices)
        if not is_elementwise(plan):
            raise _not_random_access(plan)
        return plan.over(_permuted(plan.input, permute, *slices))
    size = plan.cardinality()
    numbers = plan.numbers if isinstance(plan, Range) else range(2**62 if size < 0 else size)
    for selection in slices:
        numbers = selection.sliced(numbers)
    wanted = permute(inputs=positions(length(numbers)), numbers=numbers)
    shuffled = wanted if isinstance(plan, Range) else looked_up(plan, wanted)
    if not 0 <= size < 2**62:
        raise _not_random_access(plan)
    return shuffled


def weighted_sample(
    plan: Node, weights: Any, count: int | None, seed: int | None, name: str | None
) -> Node:
    plan = plan.indexed()
    looked_up(plan, *positions(0))  # names the stage that has no random access
    if (size := plan.cardinality()) < 0:
        raise _not_random_access(plan)
    try:
        given = np.asarray(weights).astype(np.float64, casting="same_kind")
    except (TypeError, ValueError):
        raise TypeError(f"weights must be a sequence of numbers, got {weights!r:.80}") from None
    if given.shape != (size,):
        raise ValueError(
            f"weights must have one number for each of the {size:,} elements, "
            f"got the shape {given.shape}"
        )
    if not (np.isfinite(given).all() and (given >= 0).all() and given.any()):
        raise ValueError("weights must be finite and not negative, and one must be above 0")
    bounds = (given / given.max()).cumsum()
    bounds /= bounds[-1]
    wanted, checksum = size if count is None else count, zlib.crc32(bounds.astype("<f8").data)
    draws = Draw(inputs=positions(wanted), bounds=bounds, checksum=checksum, seed=seed, name=name)
    return looked_up(plan, draws)


def looked_up(plan: Node, wanted: Node) -> Node:
    """The plan that gives the elements of `plan` at the positions that `wanted` gives."""
    if isinstance(plan, Range):
        if plan.numbers.start == 0 and plan.numbers.step == 1:
            return wanted
        return Renumber(inputs=(wanted,), numbers=plan.numbers, internal=True)
    if is_elementwise(plan):
        return plan.over(looked_up(plan.input, wanted))
    if isinstance(plan, Joining):
        parts = [looked_up(p, Asked(size=p.cardinality(), internal=True)) for p in plan.inputs]
        if not plan.has(Trait.POSITIONAL) and plan.cardinality() < 0:
            raise _not_random_access(plan)
        return Gather(joined=plan.over(), name=plan.name, origin=plan.origin).over(wanted, *parts)
    if isinstance(plan, Choosing):
        wanted = plan.choice(wanted, plan.input.cardinality())
    elif isinstance(plan, Slicing) and plan.is_slice:
        size = plan.input.cardinality()
        numbers = plan.sliced(range(2**62 if size == INFINITE else size))
        wanted = Renumber(inputs=(wanted,), numbers=numbers, internal=True)
    else:
        raise _not_random_access(plan)
    return looked_up(plan.input, wanted)


def is_elementwise(node: Node) -> bool:
    return node.has(Trait.ONE_TO_ONE) and not node.has(Trait.POSITIONAL)


def _not_random_access(node: Node) -> ValueError:
    return ValueError(
        f"global_shuffle and weighted_sample need a finite random-access input, and {node.place} "
        "is not one. Call them after range, from_sequence, from_tensor_slices, load, read_files "
        "or read_arrow, or use shuffle(buffer_size)"
    )
