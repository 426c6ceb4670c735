"""Stages that pick their next element from one of several inputs."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate, zip_longest
from time import perf_counter
from typing import Any

import anyio.lowlevel

from aiodata import arguments
from aiodata.engine.acks.tickets import Ticket
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.random.draws import Draws, Seeded
from aiodata.engine.stages.combining import JoiningStage
from aiodata.engine.tasks.channel import Channel
from aiodata.engine.tasks.signal import Signal
from aiodata.plan.node import UNKNOWN, Node, State, Trait, plan_node, total_cardinality
from aiodata.plan.nodes.passing import relayed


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


@plan_node
class Sample(Seeded):
    kind = "sample_from_datasets"
    weights: tuple[float, ...]
    stop_on_empty: bool

    def traits(self) -> Trait:
        return super().traits() | (Trait.POSITIONAL if self.stop_on_empty else Trait.NONE)

    def cardinality(self) -> int:
        return UNKNOWN if self.stop_on_empty else total_cardinality(self.inputs)

    def arguments(self) -> Mapping[str, Any]:
        return {
            "weights": self.weights,
            "seed": self.seed,
            "stop_on_empty_dataset": self.stop_on_empty,
        }


@runs(Sample)
class _SampleStage(JoiningStage):
    node: Sample

    def __init__(self, node: Sample, context: Context) -> None:
        super().__init__(node, context)
        state = context.state(node)
        self.draws = Draws(node, context)
        self.open: list[int] = list(state.get("open", range(len(node.inputs))))
        self.choice: int | None = state.get("choice")

    async def generate(self) -> Chunks:
        while self.open:
            bounds = list(accumulate(self.node.weights[number] for number in self.open))
            while True:
                if self.choice is None:
                    place = bisect_right(bounds, self.draws.uniform() * bounds[-1])
                    self.choice = self.open[min(place, len(bounds) - 1)]
                chunk = await self.pull(1, self.inputs[self.choice])
                choice, self.choice = self.choice, None
                if not chunk:
                    break
                yield chunk
            if self.node.stop_on_empty and not self.run.draining:
                return
            self.open.remove(choice)

    def state(self, snapshot: Snapshot) -> State:
        return {**self.draws.state(), "open": list(self.open), "choice": self.choice}


class Merge(Node):
    kind = "merge"

    def cardinality(self) -> int:
        return total_cardinality(self.inputs)

    def arguments(self) -> Mapping[str, Any]:
        return {"inputs": len(self.inputs)}

    def varies(self) -> str:
        return "gives whatever is ready first, which differs between workers; shard its inputs"


@runs(Merge)
class _MergeStage(Stage):
    """Each input runs in a relay, and the relays that have elements take turns."""

    def __init__(self, node: Merge, context: Context) -> None:
        super().__init__(node, context, [relayed(each) for each in node.inputs])
        self.relays = [stage for stage in self.inputs if isinstance(stage, BufferedStage)]
        self.readable = Signal()
        for relay in self.relays:
            relay.channel.readable = self.readable

    async def generate(self) -> Chunks:
        turns = list(self.relays)
        for relay in turns:
            relay.begin()
        while turns:
            share = -(-self.want // len(turns))
            await self._wait_for_any([relay.channel for relay in turns], share)
            parts: list[Chunk] = []
            room = self.want
            for relay in list(turns):
                if relay.channel.items and room:
                    part = relay.channel.pop(min(share, room))
                    room -= len(part)
                    lacks_tickets = self.tracked and not relay.tracked
                    parts.append([Ticket(x, ()) for x in part] if lacks_tickets else part)
                    turns.append(turns.pop(turns.index(relay)))
                elif relay.channel.is_spent() and not parts:
                    turns.remove(relay)
                    await self.pull(1, relay)  # closes it, or raises its error
            if parts:
                rows = zip_longest(*parts, fillvalue=self)
                yield [element for row in rows for element in row if element is not self]

    async def _wait_for_any(self, channels: list[Channel], share: int) -> None:
        idle = [each for each in channels if not each.is_ready() and each.wanted <= each.written]
        for channel in idle:
            channel.request(share)
        started = perf_counter()
        if idle:
            await anyio.lowlevel.checkpoint()  # lets an input that is ready at once have its turn
        await self.readable.wait(lambda: any(channel.is_ready() for channel in channels))
        self.meter.starved += perf_counter() - started
