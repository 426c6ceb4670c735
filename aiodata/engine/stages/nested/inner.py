"""One open inner dataset of a flat_map or an interleave."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from typing import Any

import numpy as np

from aiodata.arguments import AUTOTUNE
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.checkpoint.stored import refuse_unresumable
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk, Stage, build
from aiodata.engine.failures import blame
from aiodata.engine.stages.sources.lookup import Items
from aiodata.engine.stages.sources.numbers import Range
from aiodata.engine.stages.sources.selection import listed, slices_of
from aiodata.engine.stages.sources.streams import InlineIterated, Iterated
from aiodata.engine.tasks.channel import Channel
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import CheckpointError
from aiodata.plan.functions import is_awaitable
from aiodata.plan.node import Node, State, Trait
from aiodata.plan.nodes.interleave import Interleave
from aiodata.plan.nodes.passing import relayed
from aiodata.plan.text import signature
from aiodata.plan.tree import walk


class NestingStage(Stage):
    """A stage that reads inner datasets."""

    node: Interleave
    inner_context: Context
    _calls = 0

    async def pull_inner(self, stage: Stage, want: int) -> Chunk:
        return await self.pull(want, stage)

    async def call_function(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Unlike `call`, this may be running at a checkpoint, which then saves its input."""
        if self.run.pauses:
            await self.run.unpaused()
        self._calls += 1
        try:
            result = fn(*args)
            return await result if is_awaitable(result) else result
        finally:
            self._calls -= 1
            self.run.call_ended.notify()

    def is_calling(self) -> bool:
        return self._calls > 0


class Inner:
    """Calls the function on first use, and moves the result's elements into `channel`."""

    def __init__(self, owner: NestingStage, item: Any, number: int) -> None:
        self.owner = owner
        self.item = item
        self.number = number
        self.channel = Channel()
        self.stage: Stage | None = None
        self.is_free = False  # reading it ahead calls no function of the user's
        self.called: tuple[Any, Exception | None] | None = None  # what the owner's own call gave
        self._saved: State = {}
        self._nodes: dict[int, Node] = {}

    @classmethod
    def restored(cls, owner: NestingStage, saved: State) -> "Inner":
        inner = cls(owner, saved.get("element"), saved["number"])
        inner.channel.put(saved["ready"])
        inner._saved = {name: saved[name] for name in ("plan", "snapshot") if name in saved}
        if "element" not in saved:
            inner.channel.close()
        return inner

    def accept(self, result: Any) -> None:
        """Takes the result of the owner's call. A container need not be made again on resume."""
        if _is_complete(result):
            self._put_all(result)
        else:
            self.called = (result, None)

    async def fill(self, want: int) -> None:
        """Adds up to `want` elements to the channel, or closes it."""
        try:
            if self.stage is None:
                await self._open()
            elif chunk := await self.owner.pull_inner(self.stage, want):
                self._put(chunk)
            else:
                self.channel.close()
        except Exception as error:
            self.channel.close(blame(error, self.owner.node))

    def _put(self, chunk: list[Any]) -> None:
        self.channel.put(self.item.expand(chunk) if self.owner.tracked else chunk)

    async def _open(self) -> None:
        owner, node = self.owner, self.owner.node
        element = owner.value(self.item)
        try:
            if self.called is not None:
                result = await owner.call_function(self._take_result)
            elif node.calls is None or node.fn.is_async:
                result = await owner.call_function(node.fn.call, element)
            else:
                result = await owner.call_function(_on_thread, node.fn.call, element)
            plan = None if _is_complete(result) else self._plan_of(result)
        except Exception as error:
            await owner.report(element, error)
            plan, result = None, ()
        if plan is None:
            self._put_all(result)
            return
        plan, self._nodes = owner.run.prepare_inner(plan)
        if check := owner.inner_context.inner_check:
            check(plan)
        if self._saved and self._saved["plan"] != self._signatures():
            raise CheckpointError(
                f"{node.place} now gives another dataset for the same element: "
                f"{self._signatures()} instead of {self._saved['plan']}"
            )
        self.is_free = all(
            type(each) in (Range, Items) or each.has(Trait.LISTS_FILES | Trait.READS_FILES)
            for each in walk(plan)
        )
        context = owner.inner_context.resuming(self._saved.get("snapshot"))
        context = context.but(nodes=self._nodes, path=(*context.path, self.number))
        self.stage = build(relayed(plan, AUTOTUNE) if node.prefetches_inputs else plan, context)

    def _take_result(self) -> Any:
        assert self.called is not None
        (result, error), self.called = self.called, None
        if error is not None:
            raise error
        return result

    def _put_all(self, container: Iterable[Any]) -> None:
        if isinstance(container, dict):
            self.owner.run.advise_once(
                f"the function of {self.owner.node.place} returned a dict, so its keys become the "
                "elements. Use map, or return [element]; for the keys, return list(the_dict)"
            )
        self._put(listed(container))
        self.channel.close()

    def _plan_of(self, result: Any) -> Node:
        node = self.owner.node
        common: dict[str, Any] = {"name": node.label, "origin": node.origin, "internal": True}
        if isinstance(plan := getattr(result, "_node", None), Node):
            return plan
        if isinstance(result, np.ndarray) and result.ndim:
            return slices_of(result, node.label)
        if isinstance(result, range):
            return Range(numbers=result, **common)
        off_loop = node.calls is not None or node.prefetches_inputs
        if isinstance(result, AsyncIterable) or (off_loop and isinstance(result, Iterable)):
            return _InnerStream(make=lambda: result, replayable=True, **common)
        if isinstance(result, Iterable):
            return InlineIterated(iterable=result, **common)
        raise TypeError(f"map_func must return a Dataset or an iterable, got {result!r}")

    def _signatures(self) -> list[str]:
        return [signature(node) for node in self._nodes.values()]

    def state(self, snapshot: Snapshot) -> State:
        state = {"number": self.number, "ready": list(self.channel.items)}
        if self.channel.closed and self.channel.error is None:
            return state
        if self.stage is None:
            return {**state, "element": self.item, **self._saved}
        refuse_unresumable(self._nodes)
        inside = {"plan": self._signatures(), "snapshot": snapshot.nested(self.stage)}
        return {**state, "element": self.item, **inside}


def _is_complete(result: Any) -> bool:
    """Whether this is a container whose elements are all there already."""
    if isinstance(result, np.ndarray):
        return result.ndim > 0 and len(result) <= LARGEST_CHUNK
    return isinstance(result, list | tuple | set | frozenset | str | bytes | Mapping)


class _InnerStream(Iterated):
    kind = InlineIterated.kind  # a checkpoint of either resumes as the other


async def _on_thread(fn: Any, element: Any) -> Any:
    result = await in_thread(fn, element)
    return await result if is_awaitable(result) else result
