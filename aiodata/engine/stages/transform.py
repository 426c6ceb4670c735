"""transform: a user's own async generator as a stage."""

from collections.abc import AsyncIterable
from time import perf_counter
from typing import Any, Self

from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Stage, runs
from aiodata.engine.stages.streams import StreamStage
from aiodata.engine.tasks.threads import close
from aiodata.plan.calls.functions import Function
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.passing import relayed
from aiodata.plan.tree import find

_MOST_READ_AHEAD = 64


@plan_node
class Transform(Node):
    kind = "transform"
    declares = Trait.POSITIONAL | Trait.UNTRACKABLE
    fn: Function

    def subject(self) -> str | None:
        return self.fn.name

    def cannot_resume(self) -> str:
        return "a generator's local variables cannot be saved. Write it with scan or flat_map"


class _Upstream:
    """What the user's generator iterates. It reads a relay, so a timeout around it is safe."""

    def __init__(self, stage: StreamStage) -> None:
        relay = stage.upstream
        assert isinstance(relay, BufferedStage)
        self._stage = stage
        self._relay = relay
        self._most = 1 if find(stage.node, Trait.ONE_SHOT | Trait.LIVE) else _MOST_READ_AHEAD

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        channel, stage = self._relay.channel, self._stage
        if not channel.is_ready():
            self._relay.begin()
            asked = stage.channel.wanted - stage.channel.written
            channel.request(max(1, min(asked, self._most)))
            started = perf_counter()
            try:
                await channel.readable.wait_in_scope(channel.is_ready)
            finally:
                stage.meter.starved += (waited := perf_counter() - started)
                stage.meter.work(-waited)
        if channel.items:
            return channel.pop(1)[0]
        raise StopAsyncIteration if channel.error is None else channel.error

    async def aclose(self) -> None:
        """Lets `aclosing(upstream)` work. The pipeline closes the stages above in any case."""


@runs(Transform)
def _start_transform(node: Transform, context: Context) -> Stage:
    def open_stream() -> Any:
        stream = node.fn.given(_Upstream(stage))
        if not isinstance(stream, AsyncIterable):
            close(stream)
            raise TypeError(f"fn must be an async generator function, but it gave {stream!r}")
        return stream

    stage = StreamStage(node, context, open_stream, [relayed(node.input)])
    return stage
