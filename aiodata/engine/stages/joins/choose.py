"""choose_from_datasets: a dataset of numbers says which input comes next."""

from collections.abc import Mapping
from typing import Any

from aiodata import arguments
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, runs
from aiodata.engine.stages.joins.joining import JoiningStage
from aiodata.plan.node import Node, State, Trait, plan_node


@plan_node
class Choose(Node):
    """The last input gives the choices."""

    kind = "choose_from_datasets"
    declares = Trait.POSITIONAL
    stop_on_empty: bool

    def arguments(self) -> Mapping[str, Any]:
        return {"datasets": len(self.inputs) - 1, "stop_on_empty_dataset": self.stop_on_empty}


@runs(Choose)
class _ChooseStage(JoiningStage):
    node: Choose
    in_step = True

    def __init__(self, node: Choose, context: Context) -> None:
        super().__init__(node, context)
        self.choice: Chunk = []
        self.exhausted: set[int] = set(context.state(node).get("exhausted", ()))

    async def generate(self) -> Chunks:
        *datasets, choices = self.inputs
        while len(self.exhausted) < len(datasets):
            self.choice = await self.pull(1, choices)
            if not self.choice:
                return
            number = arguments.integer("a choice", self.value(self.choice[0]), 0)
            if number >= len(datasets):
                raise ValueError(f"a choice must be below {len(datasets)}, got {number}")
            chunk = await self.pull(1, datasets[number])
            choice, self.choice = self.choice, []
            if chunk:
                yield [self.combined(self.value(chunk[0]), chunk + choice)]
            elif self.node.stop_on_empty:
                return
            else:
                self.exhausted.add(number)
                self.discard(choice)

    def state(self, snapshot: Snapshot) -> State:
        snapshot.hold(self.inputs[-1], self.choice)
        return {"exhausted": sorted(self.exhausted)}
