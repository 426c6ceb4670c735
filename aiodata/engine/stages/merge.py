"""merge: takes from whichever input is ready."""

from collections.abc import Mapping
from itertools import zip_longest
from time import perf_counter
from typing import Any

import anyio.lowlevel

from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.tasks.channel import Channel
from aiodata.engine.tasks.signal import Signal
from aiodata.plan.node import Node, total_cardinality
from aiodata.plan.nodes.passing import relayed

# An input that has elements may first give the loop a turn, which must not cost it its share.
_GRACE_TURNS = 4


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
            for remaining, relay in zip(range(len(turns), 0, -1), list(turns), strict=True):
                if relay.channel.items and room:
                    size = min(share, -(-room // remaining))
                    part = relay.channel.pop(size)
                    room -= len(part)
                    parts.append(self.adopted(part))
                    if size == share:  # one with a smaller turn goes first next time
                        turns.append(turns.pop(turns.index(relay)))
                elif relay.channel.is_spent() and not parts:
                    turns.remove(relay)
                    await self.pull(1, relay)  # closes it, or raises its error
            if parts:
                rows = zip_longest(*parts, fillvalue=self)
                yield [element for row in rows for element in row if element is not self]

    async def _wait_for_any(self, channels: list[Channel], share: int) -> None:
        # An input with a few left over is asked too, or its turns would be the smaller ones.
        asked = [channel for channel in channels if channel.top_up(share)]
        started = perf_counter()
        for _ in range(_GRACE_TURNS):
            if all(channel.closed or len(channel.items) >= share for channel in asked):
                break
            await anyio.lowlevel.checkpoint()
        await self.readable.wait(lambda: any(channel.is_ready() for channel in channels))
        self.meter.starved += perf_counter() - started
