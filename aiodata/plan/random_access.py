"""Reading a source in any order: its positions go through stages that look them up.

A shard moves up past all those stages, so a worker touches only its own elements.
"""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any

from aiodata.arguments import NO_EFFECT
from aiodata.plan.node import INFINITE, Node, Trait, argument, plan_node
from aiodata.plan.nodes.numbers import Range, length, positions
from aiodata.plan.nodes.shard import Slicing
from aiodata.plan.seeds import Seeded

LOOKS_UP = Trait.LOOKUP | Trait.ONE_TO_ONE | Trait.STATELESS


@plan_node
class Permute(Seeded):
    kind = "global_shuffle"
    declares = LOOKS_UP | Trait.SELF_CONTAINED
    numbers: range

    def arguments(self) -> dict[str, object]:
        return {**super().arguments(), "of": self.numbers}


@plan_node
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


@plan_node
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
    """Moves the one-to-one stages after the permutation, and folds slices into its range."""
    later: list[Node] = []
    slices: list[Slicing] = []
    while not isinstance(plan, Range | Choosing):
        if isinstance(plan, Slicing) and plan.is_slice:
            slices.append(plan)
        elif _is_elementwise(plan):
            later.append(plan)
        else:
            raise _not_random_access(plan)
        plan = plan.input
    numbers = plan.numbers if isinstance(plan, Range) else range(plan.cardinality())
    if not 0 <= plan.cardinality() < 2**62:
        raise _not_random_access(plan)
    for selection in reversed(slices):
        numbers = selection.sliced(numbers)
    shuffled: Node = Permute(
        inputs=positions(length(numbers)),
        numbers=numbers,
        seed=seed,
        reshuffle=reshuffle,
        name=name,
    )
    if isinstance(plan, Choosing):
        shuffled = looked_up(plan, shuffled)
    for node in reversed(later):
        shuffled = node.over(shuffled)
    return shuffled


def looked_up(plan: Node, wanted: Node) -> Node:
    """The plan that gives the elements of `plan` at the positions that `wanted` gives."""
    if isinstance(plan, Range):
        is_plain = plan.numbers.start == 0 and plan.numbers.step == 1
        return (
            wanted if is_plain else Renumber(inputs=(wanted,), numbers=plan.numbers, internal=True)
        )
    if _is_elementwise(plan):
        return plan.over(looked_up(plan.input, wanted))
    if isinstance(plan, Choosing):
        numbers = range(plan.input.cardinality())
        wanted = _Chosen(inputs=(wanted,), numbers=numbers, by=plan.over(), origin=plan.origin)
    elif isinstance(plan, Slicing) and plan.is_slice:
        size = plan.input.cardinality()
        numbers = plan.sliced(range(2**62 if size == INFINITE else size))
        wanted = Renumber(inputs=(wanted,), numbers=numbers, internal=True)
    else:
        raise _not_random_access(plan)
    return looked_up(plan.input, wanted)


def _is_elementwise(node: Node) -> bool:
    return node.has(Trait.ONE_TO_ONE) and not node.has(Trait.POSITIONAL)


def _not_random_access(node: Node) -> ValueError:
    return ValueError(
        f"global_shuffle needs a finite random-access input, and {node.place} is not one. Call it "
        "straight after range, from_sequence or from_tensor_slices, or use shuffle(buffer_size)"
    )
