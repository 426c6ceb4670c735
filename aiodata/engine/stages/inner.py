"""One open inner dataset of a flat_map or an interleave, or a plain iterator in its place."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from aiodata.arguments import AUTOTUNE
from aiodata.elements.copies import Original, are_immutable
from aiodata.elements.keys import fingerprint
from aiodata.engine.core.context import Context
from aiodata.engine.core.originals import Originals, changed_input
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk, Stage, build
from aiodata.engine.failures import blame
from aiodata.engine.stages.positions import Marks, MarksStage
from aiodata.engine.stages.read_twice import check_live_sources
from aiodata.engine.stages.signing import may_hold_signatures, unsigned
from aiodata.engine.stages.sources import all_at_once, listed, slices_of
from aiodata.engine.stages.streams import Iterated, not_replayed, not_the_same
from aiodata.engine.tasks.channel import Channel
from aiodata.engine.tasks.threads import close, in_thread
from aiodata.errors import CheckpointError
from aiodata.plan.functions import is_awaitable
from aiodata.plan.node import (
    HasPlan,
    Node,
    State,
    Trait,
    find,
    is_self_contained,
    make_room,
    refuse_unresumable,
)
from aiodata.plan.nodes.calls import Interleave
from aiodata.plan.nodes.passing import relayed
from aiodata.plan.random_access import Range
from aiodata.plan.text import signature

ROUND_SECONDS = 0.001  # after this long, the outputs that are ready go on


class InnerStream(Iterated):
    """An iterator that needs a task or a thread. A checkpoint of it resumes as an `Iteration`."""

    kind = "iterable"


class Iteration:
    """Needs no stage of its own, which would cost far more than a short generator does."""

    PLAN = (f"{InnerStream.kind}()",)

    def __init__(self, owner: Stage, iterator: Iterator[Any], position: int = 0) -> None:
        self._owner = owner
        self._iterator = iterator
        self._read = self._position = position
        self.last: int | None = None  # the fingerprint of the element before `position`
        self.ended = False
        self.error: Exception | None = None

    def resume(self, saved: Snapshot) -> Chunk:
        """Gives what was waiting. The iterator is a new one, so what it gave before is skipped."""
        self._position = saved.states.get(0, {}).get("position", 0)
        self.last = saved.states.get(0, {}).get("last")
        self.ended = 0 in saved.ended
        return saved.waiting.get(0, [])

    def read(self, want: int) -> Chunk:
        chunk: Chunk = []
        if self.ended:
            return chunk
        singly = self._owner.meter.refills.is_watching
        want, deadline = 1 if singly else want, perf_counter() + ROUND_SECONDS
        read, position = self._read, self._position
        try:
            for element in self._iterator:
                if (read := read + 1) > position:
                    chunk.append(element)
                elif read == position and self.last not in (None, fingerprint(element)):
                    raise not_the_same(self._owner.node)
                if len(chunk) >= want or perf_counter() > deadline:
                    break
            else:
                self.ended = True
                if read < position:
                    raise not_replayed(self._owner.node, read, position)
        except Exception as error:
            self.ended, self.error = True, error
        self._read, self._position = read, position + len(chunk)
        if chunk:
            self.last = fingerprint(chunk[-1])
            if singly:
                chunk[0] = self._owner.meter.refills.passed(chunk[0])
        return chunk

    def state(self) -> State:
        snapshot = Snapshot()
        snapshot.states[0] = {"position": self._position, "last": self.last}
        return {"plan": list(self.PLAN), "snapshot": snapshot.plain}

    def close(self) -> None:
        iterator, self._iterator = self._iterator, iter(())
        close(iterator)


def begin(
    owner: Stage, iterator: Iterator[Any], outputs: Chunk, deadline: float
) -> Iteration | None:
    """Adds to `outputs` what the owner's reader wants. None if the iterator has then ended.

    A generator of three would take eight times as long as an `Iteration`.
    """
    before, want, failure = len(outputs), owner.want, None
    try:
        for element in iterator:
            outputs.append(element)
            if len(outputs) >= want or perf_counter() > deadline:
                break
        else:
            return None
    except Exception as error:
        failure = error
    rest = Iteration(owner, iterator, len(outputs) - before)
    rest.last = fingerprint(outputs[-1]) if len(outputs) > before else None
    rest.ended, rest.error = failure is not None, failure
    return rest


class NestingStage(Stage):
    """A stage that reads inner datasets."""

    node: Interleave
    inner_context: Context
    originals: Originals
    reads_files = False  # an inner dataset has, so the inputs may be file names
    _calls = 0

    def as_list(self, result: Any) -> Any:
        """A short dataset as the list of its elements. By position, those must not be saved."""
        if not isinstance(result, HasPlan) or self.run.by_position:
            return result
        self.originals.needed = True  # the next one may be long
        return result if (elements := all_at_once(result._node)) is None else elements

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
        self.iteration: Iteration | None = None  # stands in for the stage
        self.original: Original | None = None  # the item before the call, if it can change
        self.was_called = False
        self.is_free = False  # reading it ahead calls no function of the user's
        self.called: tuple[Any, Exception | None] | None = None  # what the owner's own call gave
        self._saved: State = {}
        self._nodes: dict[int, Node] = {}

    @classmethod
    def restored(cls, owner: NestingStage, saved: State) -> "Inner":
        item = saved.get("element", owner.adopted([None])[0])
        inner = cls(owner, item, saved["number"])
        inner.channel.put(saved["ready"])
        inner._saved = {name: saved[name] for name in ("plan", "snapshot") if name in saved}
        if "element" not in saved:
            inner.channel.close()
        return inner

    def accept(self, result: Any) -> None:
        """Takes the result of the owner's call. A container need not be made again on resume."""
        if _is_complete(result) and not isinstance(result, dict):
            self._put_all(result)
        else:
            self.called = (result, None)
            self._keep_original()

    def _keep_original(self) -> None:
        """A function that gives lists is never called again, so copies begin with a lazy result."""
        self.owner.originals.needed = True

    async def fill(self, want: int) -> None:
        """Adds up to `want` elements to the channel, or closes it."""
        try:
            if self.iteration is not None:
                await self._iterate(self.iteration, want)
            elif self.stage is None:
                await self._open()
            elif chunk := await self.owner.pull_inner(self.stage, want):
                self._put(chunk)
            else:
                self.channel.close()
        except Exception as error:
            self.channel.close(blame(error, self.owner.node))

    async def _iterate(self, iteration: Iteration, want: int) -> None:
        run = self.owner.run
        if perf_counter() > run.next_turn or run.pauses:
            await run.before_calls()
        if not (is_drained := self.owner.inner_context.drained):
            self._put(iteration.read(want))
        if iteration.error is not None:
            raise iteration.error
        self._end_if(iteration, is_drained or iteration.ended)

    def _end_if(self, iteration: Iteration, is_over: bool) -> None:
        if is_over:
            iteration.close()
            self.channel.close()

    def _put(self, chunk: list[Any]) -> None:
        self.channel.put(self.owner.expanded(self.item, chunk))

    async def _open(self) -> None:
        owner = self.owner
        element = owner.value(self.item)
        try:
            result = await self._call(element)
            result = result if self._saved else owner.as_list(result)
            plan = None if _is_complete(result) else self._plan_of(result)
        except Exception as error:
            await owner.report(element, error, items=[self.item], keeps_items=True)
            plan, result = None, ()
        if isinstance(result, dict):  # a slip in the program, and no fault of one element
            raise TypeError(
                "map_func returned a dict, whose keys would become the elements. Use map, or "
                "return [element]; for the keys, return list(the_dict)"
            )
        if plan is None and _is_complete(result):
            self._put_all(result)
            return
        self._keep_original()
        if plan is not None:
            self._build(plan)
            return
        self._check_same(list(Iteration.PLAN))
        self.iteration = Iteration(owner, iter(result))
        if self._saved:
            self._put(self.iteration.resume(Snapshot(self._saved["snapshot"])))
            self._end_if(self.iteration, self.iteration.ended)

    def _call(self, element: Any) -> Awaitable[Any]:
        owner, node = self.owner, self.owner.node
        if self.called is not None:
            return owner.call_function(self._take_result)
        owner.originals.needed |= bool(self._saved) or node.fn.is_async
        self.original = owner.originals.of_one(element)
        self.was_called = True
        if node.calls is None or node.fn.is_async:
            return owner.call_function(node.fn.call, element)
        return owner.call_function(_on_thread, node.fn.call, element)

    def _check_same(self, signatures: list[str]) -> None:
        if self._saved and self._saved["plan"] != signatures:
            raise CheckpointError(
                f"{self.owner.node.place} now gives another dataset for the same element: "
                f"{signatures} instead of {self._saved['plan']}"
            )

    def _build(self, given: Node) -> None:
        owner, node = self.owner, self.owner.node
        depth = owner.context.depth + node.depth + 1
        make_room(depth + given.depth)
        plan, self._nodes = owner.run.prepare_inner(given)
        if check := owner.inner_context.inner_check:
            check(plan)
        if self._saved:
            self._check_same(self._signatures())
        if any(each.has(Trait.LIVE) for each in self._nodes.values()):
            check_live_sources(given, owner.run)
        owner.reads_files = owner.reads_files or find(plan, Trait.READS_FILES) is not None
        self.is_free = is_self_contained(plan)
        context = owner.inner_context.resuming(self._saved.get("snapshot"))
        context = context.but(nodes=self._nodes, path=(*context.path, self.number), depth=depth)
        context.sources = owner.sources([self.item])
        prefetches = node.prefetches_inputs and not isinstance(plan, Marks)
        self.stage = stage = build(relayed(plan, AUTOTUNE) if prefetches else plan, context)
        if isinstance(stage, MarksStage):
            stage.unread = lambda: min(len(self.channel.items), stage.position)

    def _take_result(self) -> Any:
        assert self.called is not None
        (result, error), self.called = self.called, None
        if error is not None:
            raise error
        return result

    def _put_all(self, container: Iterable[Any]) -> None:
        items, refills = listed(container), self.owner.meter.refills
        may_refill = refills.is_watching and not are_immutable(map(type, items))
        self._put(refills.passed(items) if may_refill else items)
        self.channel.close()

    def _plan_of(self, result: Any) -> Node | None:
        """None for a plain iterable that can be read on the loop."""
        node = self.owner.node
        common: dict[str, Any] = {"name": node.label, "origin": node.origin, "internal": True}
        if isinstance(result, HasPlan):
            return result._node
        if isinstance(result, np.ndarray) and result.ndim:
            return slices_of(result, node.label)
        if isinstance(result, range):
            return Range(numbers=result, **common)
        off_loop = node.calls is not None or node.prefetches_inputs
        if isinstance(result, AsyncIterable) or (off_loop and isinstance(result, Iterable)):
            return InnerStream(make=lambda: result, replayable=True, **common)
        if isinstance(result, Iterable):
            return None
        raise TypeError(f"map_func must return a Dataset or an iterable, got {result!r}")

    def _signatures(self) -> list[str]:
        return [signature(node) for node in self._nodes.values()]

    def state(self, snapshot: Snapshot) -> State:
        ready, stage = list(self.channel.items), self.stage
        made_again = stage.unread() if isinstance(stage, MarksStage) else 0
        state = {"number": self.number, "ready": snapshot.kept(ready[: len(ready) - made_again])}
        if self.channel.closed and self.channel.error is None and not made_again:
            return state
        state["element"] = snapshot.kept(self._input_to_save())
        if self.owner.reads_files and may_hold_signatures(self.owner):
            state["element"] = unsigned(self.owner, state["element"], snapshot)
        if self.iteration is not None:
            return {**state, **self.iteration.state()}
        if stage is None:
            return {**state, **self._saved}
        refuse_unresumable(self._nodes)
        inside = snapshot.nested(stage, even_if_finished=bool(made_again))
        return {**state, "plan": self._signatures(), "snapshot": inside}

    def _input_to_save(self) -> Any:
        original, element = self.original, self.owner.value(self.item)
        if not self.was_called or are_immutable([type(element)]):
            return self.item
        if original is None or not original.is_intact():
            raise changed_input(self.owner.node)
        return self.owner.for_snapshot(self.item, original.value)

    def close(self) -> None:
        """Lets go of what the function returned."""
        if self.iteration is not None:
            self.iteration.close()
        elif self.called is not None and inspect.iscoroutine(self.called[0]):
            self.called[0].close()


def _is_complete(result: Any) -> bool:
    """Whether this is a container whose elements are all there already."""
    if isinstance(result, np.ndarray):
        return result.ndim > 0 and len(result) <= LARGEST_CHUNK
    return isinstance(result, list | tuple | set | frozenset | str | bytes | Mapping)


async def _on_thread(fn: Any, element: Any) -> Any:
    result = await in_thread(fn, element)
    return await result if is_awaitable(result) else result
