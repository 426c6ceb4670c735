"""global_shuffle: a permutation of a random-access source's positions."""

from collections.abc import Sequence

from aiodata.elements.columns.block import as_array, as_positions
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import runs
from aiodata.engine.stages.sources.lookup import LOOKS_UP, GatherStage, positions
from aiodata.engine.stages.sources.numbers import Range, length
from aiodata.plan.node import INFINITE, Node, State, Trait, plan_node
from aiodata.plan.nodes.slicing import Slicing
from aiodata.plan.permutation import Permutation
from aiodata.plan.seeds import Seeded


@plan_node
class Permute(Seeded):
    kind = "global_shuffle"
    declares = LOOKS_UP
    numbers: range

    def arguments(self) -> dict[str, object]:
        return {**super().arguments(), "of": self.numbers}


@runs(Permute)
class _PermuteStage(GatherStage):
    def __init__(self, node: Permute, context: Context) -> None:
        self.words = node.seed_words(context)
        self._numbers = numbers = node.numbers
        self._permutation = permutation = Permutation(length(numbers), self.words)
        super().__init__(node, context, lambda wanted: [numbers[i] for i in permutation.of(wanted)])

    def give_buffers(self) -> None:
        self.upstream.give_ranges()
        self.get = self._buffer_of

    def _buffer_of(self, wanted: Sequence[int]) -> Sequence[int]:
        if isinstance(wanted, range) and wanted.step > 0:
            places = self._permutation.of_range(wanted)
        else:
            places = self._permutation.of_array(as_array(as_positions(wanted)))
        return memoryview(places * self._numbers.step + self._numbers.start)  # type: ignore[arg-type]

    def state(self, snapshot: Snapshot) -> State:
        return {"seed": self.words}


def global_shuffle(plan: Node, seed: int | None, reshuffle: bool, name: str | None) -> Node:
    """Moves the one-to-one stages after the permutation, and folds slices into its range."""
    later: list[Node] = []
    slices: list[Slicing] = []
    while not isinstance(plan, Range):
        if isinstance(plan, Slicing) and plan.is_slice:
            slices.append(plan)
        elif plan.has(Trait.ONE_TO_ONE) and not plan.has(Trait.POSITIONAL):
            later.append(plan)
        else:
            raise _not_random_access(plan)
        plan = plan.input
    if plan.cardinality() == INFINITE or plan.cardinality() >= 2**62:
        raise _not_random_access(plan)
    numbers = plan.numbers
    for selection in reversed(slices):
        numbers = selection.sliced(numbers)
    shuffled: Node = Permute(
        inputs=positions(length(numbers)),
        numbers=numbers,
        seed=seed,
        reshuffle=reshuffle,
        name=name,
    )
    for node in reversed(later):
        shuffled = node.over(shuffled)
    return shuffled


def _not_random_access(node: Node) -> ValueError:
    return ValueError(
        f"global_shuffle needs a finite random-access input, and {node.place} is not one. Call it "
        "straight after range, from_sequence or from_tensor_slices, or use shuffle(buffer_size)"
    )
