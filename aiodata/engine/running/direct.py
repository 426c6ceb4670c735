"""A bare `async for` over an async iterator, through plain maps and filters, or over an Inbox.

Such a stream must not be read ahead, so each element would cost four task switches, ten times
what aiostream takes. Here it runs in the reader's own task instead, as a chain of generators does.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from time import perf_counter
from typing import Any, Self, cast

import anyio.lowlevel

from aiodata.engine.core.context import TURN_SECONDS, Run
from aiodata.engine.failures import blame
from aiodata.engine.stages.inbox import InboxSource
from aiodata.engine.stages.read_twice import check_live_sources
from aiodata.engine.stages.streams import OneShot
from aiodata.engine.tasks.backend import spawn_detached
from aiodata.engine.tasks.threads import aclose
from aiodata.errors import AiodataError
from aiodata.plan.node import Node
from aiodata.plan.nodes.calls import Call


def direct_iterator(plan: Node) -> AsyncIterator[Any] | None:
    """None if the plan needs the engine."""
    if isinstance(plan, InboxSource):
        return _InboxIterator(plan)
    calls: list[Call] = []
    while isinstance(plan, Call) and not (plan.is_parallel or plan.stands_alone):
        calls.insert(0, plan)
        plan = plan.input
    if isinstance(plan, OneShot) and isinstance(plan.make(), AsyncIterator):
        return _DirectIterator(plan, calls)
    return None


class _InboxIterator:
    """It takes an element only to return it at once, so a cancelled read loses nothing."""

    def __init__(self, source: InboxSource) -> None:
        check_live_sources(source, cast("Run", self))  # which asks only whether it is stopping
        self._mailbox = source.mailbox
        self._next_turn = 0.0
        self.stopping = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        mailbox = self._mailbox
        while not self.stopping:
            if not mailbox.items or perf_counter() > self._next_turn:
                await anyio.lowlevel.checkpoint()
                await mailbox.readable.wait(lambda: self.stopping or mailbox.is_ready())
                self._next_turn = perf_counter() + TURN_SECONDS
            if chunk := None if self.stopping else mailbox.take(1):
                return chunk[0]
            self.stopping = chunk is None
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.stopping = True
        self._mailbox.readable.notify()


class _DirectIterator:
    def __init__(self, source: OneShot, calls: list[Call]) -> None:
        self._source = source
        self._steps = [(call, call.fn.call, call.is_filter) for call in calls]
        self._stream: AsyncGenerator[Any, None] | None = None
        self._outcome: BaseException | None = None  # what every further read raises
        self._next_turn = 0.0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._outcome is not None:
            raise self._outcome
        node: Node = self._source
        try:
            stream = self._stream = self._stream or self._source.open()
            while True:
                if perf_counter() > self._next_turn:
                    await anyio.lowlevel.checkpoint()
                    self._next_turn = perf_counter() + TURN_SECONDS
                node = self._source
                element = await stream.__anext__()
                for node, fn, is_filter in self._steps:  # noqa: B007
                    output = fn(element)
                    if hasattr(type(output), "__await__"):
                        output = await output
                    if not is_filter:
                        element = output
                    elif not output:
                        break
                else:
                    return element
        except Exception as error:
            ended = node is self._source and isinstance(error, StopAsyncIteration)
            outcome = self._outcome = error if ended else blame(error, node)
        except BaseException:
            self._outcome = AiodataError(
                "a read of this stream was cancelled, and its element is lost. For reads that are "
                "safe to cancel, use `async with ds.open() as it`"
            )
            raise
        await self.aclose()
        raise outcome

    async def aclose(self) -> None:
        self._outcome = self._outcome or StopAsyncIteration()
        stream, self._stream = self._stream, None
        await aclose(stream)

    def __del__(self) -> None:
        if (stream := self._stream) is not None:  # after a `break`
            try:
                spawn_detached(lambda: aclose(stream))
            except (RuntimeError, KeyError):  # the loop has ended, and has closed it
                pass
