"""The one stage that drives any operator."""

import inspect
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from time import perf_counter
from types import GeneratorType, NoneType
from typing import Any

from aiodata.contract import defines
from aiodata.elements.columns.block import as_rows
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.holding import HoldingStage
from aiodata.engine.core.stage import Chunk, Chunks, PassStage, Stage, runs
from aiodata.engine.driver.builtin import Builtin, ByPosition, OperatorNode, Vectorized
from aiodata.engine.driver.tickets import OperatorTickets
from aiodata.engine.failures import GAP
from aiodata.plan.calls.functions import is_awaitable
from aiodata.plan.node import Trait
from aiodata.plan.tree import find

_READY_RESULTS = frozenset({list, tuple, GeneratorType, NoneType})
_LONGEST_SECONDS = 0.003  # after this long, the outputs that are ready go on
_MOST_GUESSED_INPUTS = 256
_FEWEST_AT_ONCE = 8


@runs(OperatorNode)
def _start(node: OperatorNode, context: Context) -> Stage:
    return (PassStage if node.has(Trait.NOOP) else OperatorStage)(node, context)


class OperatorStage(HoldingStage):
    """An element goes from `_unread` through the operator to `_ready`, and from there out."""

    node: OperatorNode

    def __init__(self, node: OperatorNode, context: Context) -> None:
        self.operator = operator = node.operator(context)
        flushes_early = isinstance(operator, Builtin) and operator.flushes_early
        super().__init__(node, context, can_flush=flushes_early)
        operator._events = self.meter.counts
        if saved := context.state(node):
            operator.set_state(saved if isinstance(operator, Builtin) else saved["operator"])
        self._holds = defines(type(operator), "held")
        self._one_to_one = node.has(Trait.ONE_TO_ONE)
        self._tickets = OperatorTickets(operator)
        self._unread: deque[Any] = deque()
        self._ready: Chunk = []
        self._delivered = 0  # of those that are ready
        self._unfinished: tuple[Any, Any] | None = None  # an input, and its error or awaitable
        self._is_finishing = self._awaits_aside = False  # who is dealing with `_unfinished`
        self._flushed = False
        self._inputs_read = self._outputs_made = 0
        self._loses_unread = find(node, Trait.ONE_SHOT) is not None
        self._takes_ranges = (
            isinstance(operator, ByPosition)
            and operator.only_slices
            and self.upstream.give_ranges()
        )
        self.gives_users_objects = not isinstance(operator, Builtin) or (
            self._one_to_one and not isinstance(operator, ByPosition)
        )

    def input_context(self) -> Context:
        return self.node.input_context(super().input_context())

    def holdings(self) -> Iterable[Any]:
        return self._tickets.held()

    async def generate(self) -> Chunks:
        operator = self.operator
        while True:
            while self._ready:
                yield self._next_ready()
            if self._unfinished is not None and (self.run.pauses or self._awaits_aside):
                await self.run.unpaused()
                await self.run.call_ended.wait(lambda: not self._awaits_aside)
            elif self._unfinished is not None:
                self._is_finishing = True
                await self._finish(*self._unfinished)
                self._is_finishing = False
            elif self._flushed:
                return
            elif self._unread and not operator._stopped:
                await self.run.before_calls()
                self._process_unread()
            elif not (chunk := [] if operator._stopped else await self._read()):
                await self._flush()
                self._flushed = chunk is not None
            elif isinstance(operator, ByPosition) and self._is_plain(chunk):
                if outputs := operator.process_chunk(chunk):
                    yield outputs if self.node.columnar else as_rows(outputs)
                del chunk, outputs
            elif self._process_at_once(chunk):
                del chunk
            else:
                self._unread += chunk
                del chunk

    def _next_ready(self) -> Chunk:
        start, self._delivered = self._delivered, self._delivered + self.want
        chunk = self._ready[start : self._delivered]
        if self._delivered >= len(self._ready):
            self._ready, self._delivered = [], 0
        self._outputs_made += len(chunk)
        return chunk

    async def _read(self) -> Chunk | None:
        """Empty at the end, and None if the operator should flush and then go on."""
        if not (wanted := self._wanted()):
            return []
        chunk = await (self.more(wanted) if self._holds else self.pull(wanted))
        self._inputs_read += len(chunk or ())
        return chunk

    def _wanted(self) -> int:
        operator, meter = self.operator, self.upstream.meter
        if isinstance(operator, Builtin):
            wanted = operator.wanted(self.want)
        elif self._one_to_one:
            wanted = self.want
        else:
            # Half of what it has needed so far: what is read and not needed is wasted work.
            usual = self.want * self._inputs_read // (2 * self._outputs_made + 2)
            wanted = 1 if self._loses_unread else min(usual or 1, _MOST_GUESSED_INPUTS)
        if meter.foreign_type and not isinstance(operator, ByPosition):
            return min(wanted, 1)  # keeps objects that need pickle out of checkpoints
        if self._takes_ranges or wanted <= self.want:
            return wanted
        return min(wanted, self.run.budget.elements(meter.element_bytes))

    def _is_plain(self, chunk: Chunk) -> bool:
        if self.tracked:
            return False
        may_have_gaps = self.upstream.context.gaps and isinstance(chunk, list)
        return not may_have_gaps or not any(element is GAP for element in chunk)

    def _process_at_once(self, chunk: Chunk) -> bool:
        if len(chunk) < _FEWEST_AT_ONCE or not isinstance(self.operator, Vectorized):
            return False
        outputs = self.operator.process_all(chunk) if self._is_plain(chunk) else None
        self._ready = outputs or []
        return outputs is not None

    def _process_unread(self) -> None:
        """Stops at a call that fails or has to be awaited, so that earlier outputs go first."""
        operator, unread, ready = self.operator, self._unread, self._ready
        tracked, one_to_one, want = self.tracked, self._one_to_one, self.want
        started = perf_counter()
        while unread and len(ready) < want and not operator._stopped:
            item, count = unread.popleft(), len(ready)
            element = item.value if tracked else item
            try:
                result: Any = self._past_gap() if element is GAP else operator.process(element)
                if type(result) not in _READY_RESULTS:
                    self._unfinished = (item, result)
                    break
                ready += result or ()
                if one_to_one and len(ready) != count + 1 and element is not GAP:
                    raise self._miscounted(len(ready) - count)
            except Exception as error:
                del ready[count:]
                self._unfinished = (item, error)
                break
            if tracked:
                ready[count:] = self._with_tickets(item, ready[count:])
            if (seconds := perf_counter() - started) > _LONGEST_SECONDS:
                self.meter.longest_block = max(self.meter.longest_block, seconds)
                break

    def _past_gap(self) -> Chunk:
        """An ignored failure keeps its position, and no function of the user's sees it."""
        count = len(self.operator.process(GAP)) if isinstance(self.operator, ByPosition) else 1
        return [GAP] * count if self.context.gaps else []

    def _miscounted(self, count: int) -> ValueError:
        name = type(self.operator).__name__
        return ValueError(f"{name} is one_to_one, but process() gave {count} outputs")

    def _with_tickets(self, item: Any, outputs: Chunk) -> Chunk:
        if not self.tracked:
            return outputs
        if self.operator._stopped and not outputs and not self._holds:
            return []  # the element that ended the stream was not used, so it is not finished
        return self._tickets.after_call(item, outputs)

    async def _finish(self, item: Any, result: Any) -> None:
        try:
            if isinstance(result, Exception):
                raise result
            outputs = await self.call(self._outputs_of, result)
            if self._one_to_one and len(outputs) != 1:
                raise self._miscounted(len(outputs))
        except Exception as error:
            leaves_gap = self.context.gaps and self._one_to_one
            await self.report(self.value(item), error, leaves_gap=leaves_gap, items=[item])
            if leaves_gap:
                self._ready = self.replaced([item], [GAP])
            elif self.tracked:
                self._tickets.after_failure(item)
        else:
            self._ready = self._with_tickets(item, outputs)
        self._unfinished = None

    def finish_begun_call(self) -> None:
        if self._unfinished is None or self._is_finishing or self._awaits_aside:
            return
        item, result = self._unfinished
        if not isinstance(result, Exception):
            self._awaits_aside = True
            self.spawn(lambda: self._await_aside(item, result))

    async def _await_aside(self, item: Any, result: Any) -> None:
        try:
            outputs = await self._outputs_of(result)
            if self._one_to_one and len(outputs) != 1:
                raise self._miscounted(len(outputs))
        except Exception as error:
            self._unfinished = (item, error)
        else:
            self._ready += outputs
            self._unfinished = None
        finally:
            self._awaits_aside = False
            self.run.call_ended.notify()

    def is_calling(self) -> bool:
        return self._awaits_aside and not (self.tasks and self.tasks.cancelled)

    async def _flush(self) -> None:
        if not defines(type(self.operator), "flush"):
            return
        await self.run.before_calls()
        held = list(self.operator.held())
        try:
            outputs = await self.run.calling(self._outputs_of(self.operator.flush()))
        except Exception as error:
            await self.report(held, error, items=self.holdings())
            outputs = []
        self._ready = self._with_tickets(None, outputs)

    async def _outputs_of(self, result: Any) -> Chunk:
        while is_awaitable(result):
            result = await result
        if isinstance(result, AsyncIterator):
            return [output async for output in result]
        if result is None or isinstance(result, list | tuple | Iterator):
            return list(result or ())
        raise TypeError(
            f"{type(self.operator).__name__} must yield its outputs or return a list of them, "
            f"but it returned a {type(result).__name__}"
        )

    def save(self, snapshot: Snapshot) -> None:
        node, operator = self.node, self.operator
        if self._holds:
            snapshot.check(self.upstream)
        elif not node.has(Trait.ONE_TO_ONE | Trait.SELECTS):
            snapshot.check(self)
        ready = self._ready[self._delivered :]
        if ready and not self.tracked and (smaller := node.state_that_flushes(ready)) is not None:
            snapshot.hold_shared(node.key, [node.flushing({"operator": smaller})])
        else:
            snapshot.hold_at(node.key, ready)
        if self._flushed:
            snapshot.ended.append(node.key)
            return
        if not isinstance(operator, Builtin):
            snapshot.states[node.key] = {"operator": snapshot.kept(operator.get_state())}
        else:
            snapshot.hold_at(node.input.key, operator.as_input())
            if (state := operator.get_state()) is not None:
                snapshot.states[node.key] = snapshot.kept(state)
        if operator._stopped:
            snapshot.ended.append(node.input.key)
            return
        unfinished = self._unfinished[:1] if self._unfinished else ()
        snapshot.hold_at(node.input.key, [*unfinished, *self._unread])
        snapshot.add(self.upstream)

    async def release(self) -> None:
        if self._unfinished is not None and inspect.iscoroutine(call := self._unfinished[1]):
            call.close()
        self._unread.clear()
        self._ready, self._unfinished = [], None
        await super().release()
