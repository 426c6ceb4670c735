"""Deals the elements of one open pipeline to branches, and runs those to their end."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from typing import Any

import anyio

from aiodata.engine.running.draining import LinkedDrains
from aiodata.engine.running.iterator import ChunkIterator
from aiodata.engine.running.pipeline import OpenPipeline
from aiodata.engine.stages.branch import Branch, Junction
from aiodata.errors import AiodataError, add_note
from aiodata.log import logger
from aiodata.plan.functions import Function, is_awaitable

_MOST_WAITING = 256  # for each branch

Consumer = Callable[[Branch], Awaitable[Any]]


class Router:
    def __init__(
        self, source: OpenPipeline, consumers: Mapping[Any, Consumer], key: Function | None
    ) -> None:
        self._source = source
        self._consumers = consumers
        self._key = key
        self._linked = LinkedDrains(source.run)
        self._junction = Junction(source.run, source.receipts, self._linked.join)
        self._branches = {name: Branch(name, self._junction) for name in consumers}
        self._results: dict[Hashable, Any] = {}
        self._stream_error: Exception | None = None  # reaches each branch after earlier elements
        self._fatal: Exception | None = None  # cancels all
        self._warned_of: set[Branch] = set()

    async def run(self) -> dict[Any, Any]:
        source, junction = self._source, self._junction
        async with ChunkIterator[Any](source) as elements:
            source.run.acks.stall_listeners.add(junction.changed)
            try:
                await self._run_all(elements)
            finally:
                source.run.acks.stall_listeners.discard(junction.changed)
                self._linked.close()
            if self._fatal is not None:
                raise self._fatal
            # An error that was only read ahead, past a `take` in every branch, is nobody's.
            if self._stream_error is not None and (
                source.run.error or any(each.reached_end for each in self._branches.values())
            ):
                raise self._stream_error
        return {name: self._results[name] for name in self._branches}

    async def _run_all(self, elements: ChunkIterator[Any]) -> None:
        async with anyio.create_task_group() as helpers:
            self._scope = helpers.cancel_scope
            helpers.start_soon(self._feed, elements)
            if self._junction.acknowledges:
                helpers.start_soon(self._watch_for_deadlock)
            async with anyio.create_task_group() as consumers:
                for branch in self._branches.values():
                    consumers.start_soon(self._consume, branch, name=f"branch {branch.name!r}")
            self._scope.cancel()

    def _fail(self, error: Exception) -> None:
        if self._fatal is None:
            self._fatal = error
            self._scope.cancel()
        else:
            logger.warning("route: another branch failed too: %r", error)

    async def _consume(self, branch: Branch) -> None:
        try:
            self._results[branch.name] = await self._consumers[branch.name](branch)
        except Exception as error:
            if error is not self._stream_error:
                add_note(error, f"raised in branch {branch.name!r} of route")
                self._fail(error)
        finally:
            if branch.reader is not None:  # a bare `break` has left it open
                branch.reader.stop()
            with anyio.CancelScope(shield=True):
                await self._junction.changed.wait(lambda: not branch.is_running)
            branch.has_returned = True
            branch.take_no_more()

    # Feeding.

    def _room(self) -> int:
        source = self._source
        if not (waiting := [len(b.channel.items) for b in self._branches.values() if b.wants_more]):
            return 0
        return min(_MOST_WAITING, source.affordable()) - max(waiting)

    async def _feed(self, elements: ChunkIterator[Any]) -> None:
        source = self._source
        try:
            while True:
                await self._junction.changed.wait(lambda: self._room() > 0)
                if not (chunk := await elements.next_chunk(max(1, self._room()))):
                    break
                await self._deal(chunk, source.receipts.take_back(chunk, lends=True))
                del chunk
            if source.closed:
                raise AiodataError("the iterator was closed while route was reading it")
        except Exception as error:
            self._stream_error = error
        for branch in self._branches.values():
            branch.channel.close(self._stream_error)

    async def _deal(self, values: list[Any], items: list[Any]) -> None:
        if self._key is None:
            self._give(items, list(self._branches.values()))
            return
        for value, item in zip(values, items, strict=True):
            try:
                names = self._key.call(value)
                branches = self._named(await names if is_awaitable(names) else names)
            except Exception as error:
                add_note(error, "raised by the key function of route")
                raise
            self._give([item], branches)

    def _named(self, names: Any) -> list[Branch]:
        if isinstance(names, Hashable) and (branch := self._branches.get(names)) is not None:
            return [branch]
        several: Iterable[Any] = (
            names if isinstance(names, list | tuple | set | frozenset) else [names]
        )
        for name in several:
            if not isinstance(name, Hashable) or name not in self._branches:
                raise ValueError(
                    f"key returned {name!r}, but the branches are {list(self._branches)}. "
                    "To drop an element, return []"
                )
        return [self._branches[name] for name in dict.fromkeys(several)]

    def _give(self, items: list[Any], branches: list[Branch]) -> None:
        self._junction.give(items, branches)
        for branch in branches:
            if branch.has_returned and self._junction.acknowledges:
                self._note_unread(branch)

    def _note_unread(self, branch: Branch) -> None:
        if branch not in self._warned_of:
            self._warned_of.add(branch)
            logger.warning(
                "route: branch %r has returned, so its elements stay unacknowledged", branch.name
            )
        self._junction.changed.notify()

    def _blocking_branch(self) -> Branch | None:
        """One that has returned, while the source waits for it and another waits for the source."""
        branches, acks = self._branches.values(), self._source.run.acks
        if any(each.wants_more and not each.channel.is_ready() for each in branches):
            for branch in branches:
                if branch.has_returned and acks.is_blocked_by(branch.unfinished.copy):
                    return branch
        return None

    async def _watch_for_deadlock(self) -> None:
        while (branch := self._blocking_branch()) is None:
            await self._junction.changed.wait(self._blocking_branch)
        self._fail(
            AiodataError(
                f"branch {branch.name!r} has returned without finishing its elements, and the "
                "source has reached Options.max_unacked. Read each branch to its end, and stop "
                "them all with drain()"
            )
        )
