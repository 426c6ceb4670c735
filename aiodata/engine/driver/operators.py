"""The one stage that drives any operator."""

import inspect
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import repeat
from operator import attrgetter, length_hint
from time import perf_counter
from types import GeneratorType, NoneType
from typing import Any, cast

import anyio

from aiodata.codec.registry import UnsupportedValue
from aiodata.contract import LargeState, defines
from aiodata.elements.columns import as_rows
from aiodata.engine.acks.tickets import OperatorTickets, partition_of
from aiodata.engine.core.buffered import HoldingStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshard_inputs, reshards
from aiodata.engine.core.snapshot import Snapshot, Unfinished, needs_pickle
from aiodata.engine.core.stage import GAP, Chunk, Chunks, PassStage, Stage, runs
from aiodata.engine.stages.batch import SlicingStage
from aiodata.engine.tasks.channel import pop_many
from aiodata.plan.functions import is_awaitable
from aiodata.plan.node import State, Trait, find
from aiodata.plan.nodes.operator import OperatorNode, WholeStates
from aiodata.plan.nodes.shard import Slicing

_READY_RESULTS = frozenset({list, tuple, GeneratorType, NoneType})
_LONGEST_SECONDS = 0.003  # after this long, the outputs that are ready go on
_MOST_GUESSED_INPUTS = 256
_MOST_AT_ONCE = 2048  # for `process_each`

_value, _partition = attrgetter("value"), attrgetter("partition")


@runs(OperatorNode)
def _start(node: OperatorNode, context: Context) -> Stage:
    if node.columnar and node.has(Trait.MAKES_COLUMNS):
        return SlicingStage(node, context)
    return (PassStage if node.has(Trait.NOOP) else OperatorStage)(node, context)


class OperatorStage(HoldingStage):
    """An element goes from `_unread` through the operator to `_ready`, and from there out."""

    node: OperatorNode

    def __init__(self, node: OperatorNode, context: Context) -> None:
        self.operator = operator = node.operator(context)
        kind = type(operator)
        self._timed = defines(kind, "on_timer")
        super().__init__(node, context, timed=self._timed, can_flush=operator.flushes_early)
        self.gives_users_objects = node.gives_users_objects
        operator._events = self.meter.counts
        if self.tracked:
            self._tickets = OperatorTickets(operator, resumed=context.saved is not None)
            operator._partition = lambda: partition_of(self._given)
        operator._partitions = self._source_partitions
        self._known_partitions: dict[Any, bool] | None = None  # as of the last chunk or timer
        if saved := context.state(node):
            operator.set_state(node.restored(saved))
        self._holds = operator.names_inputs or defines(kind, "held")
        self._takes_chunks = defines(kind, "process_many")
        self._takes_each = defines(kind, "process_each") and not self._gets_gaps
        self._at_once = 1  # as many as `process_each` gets through in time
        self._takes_ranges = isinstance(node, Slicing) and self.upstream.give_ranges()
        self._one_to_one = node.has(Trait.ONE_TO_ONE)
        self._loses_unread = find(node, Trait.ONE_SHOT) is not None
        self._unread: deque[Any] = deque()
        self._given: Any = None  # the input of the latest call
        self._ready: Chunk = []
        self._delivered = 0  # of those that are ready
        self._unfinished: tuple[Any, Any] | None = None  # an input, and its error or awaitable
        self._is_finishing = self._awaits_aside = False  # who is dealing with `_unfinished`
        self._flushed = False
        self._deadline = math.inf
        self._inputs_read = self._outputs_made = 0

    def input_context(self) -> Context:
        context = super().input_context()
        if self.node.reads_epoch_zero:
            context.epoch, context.held_back = 0, context.held_back + context.epoch
        return context

    def holdings(self) -> Iterable[Any]:
        return self._tickets.held() if self.tracked else ()

    def partitions(self) -> Iterable[Any]:
        found = super().partitions()
        if not (self.node.joins_partitions and self.tracked):
            return found
        return [((self.node.key, None), bool(self._ready) or any(dict(found).values()))]

    def _source_partitions(self) -> dict[Any, bool]:
        if self._known_partitions is None:
            self._known_partitions = dict(super().partitions()) or {
                None: any(stage.is_calling() for stage in self.upstream.tree())
            }
        return self._known_partitions

    async def generate(self) -> Chunks:
        operator = self.operator
        while True:
            while self._ready:
                yield self._next_ready()
            if self._unfinished is not None and (self.run.pauses or self._awaits_aside):
                await self.run.unpaused()
                await self.run.call_ended.wait(lambda: not self._awaits_aside)
            elif self._timed and self._is_due() and self._may_interrupt():
                self._deadline = math.inf
                await self._call_without_input(operator.on_timer)
            elif self._unfinished is not None:
                self._is_finishing = True
                await self._finish(*self._unfinished)
                self._is_finishing = False
            elif self._flushed:
                return
            elif self._unread and not operator._stopped:
                await self.run.before_calls()
                self._process_each() if self._takes_each else self._process_unread()
            elif chunk := [] if operator._stopped else await self._read():
                self._known_partitions = None
                self._accept(chunk)
                del chunk
            elif chunk is not None or not self._is_due():
                operator.was_drained = self.cut_short
                if defines(type(operator), "flush"):
                    await self._call_without_input(operator.flush)
                if operator._timer == 0:
                    operator._timer = None
                else:
                    self._flushed = chunk is not None

    def _may_interrupt(self) -> bool:
        """A timer's outputs go before the failure of a later input, but not into a begun call."""
        if self._unfinished is not None:
            return isinstance(self._unfinished[1], Exception)
        return not (self._flushed or self._unread)

    def _is_due(self) -> bool:
        now, operator = anyio.current_time(), self.operator
        if operator._timer is not None:
            self._deadline, operator._timer = now + operator._timer, None
        return self._deadline <= now + 1e-9

    def _next_ready(self) -> Chunk:
        start, self._delivered = self._delivered, self._delivered + self.want
        chunk = self._ready
        if self._delivered >= len(chunk):
            self._ready, self._delivered = [], 0
        if start or self._ready:
            chunk = chunk[start : start + self.want]
        self._outputs_made += len(chunk)
        return chunk if self.node.columnar else as_rows(chunk)

    async def _read(self) -> Chunk | None:
        """Empty at the end. None if the timer is due, or the operator should flush and go on."""
        if not (wanted := self._wanted()):
            return []
        chunk = await (
            self.more(wanted, self._deadline) if self._holds or self._timed else self.pull(wanted)
        )
        self._inputs_read += len(chunk or ())
        return chunk

    def _wanted(self) -> int:
        meter, wanted = self.upstream.meter, self.operator.inputs_needed(self.want)
        if wanted is None and (self._one_to_one or self.node.has(Trait.SELECTS)):
            wanted = self.want
        elif wanted is None:
            # Half of what it has needed so far: what is read and not needed is wasted work.
            usual = self.want * self._inputs_read // (2 * self._outputs_made + 2)
            most = _MOST_AT_ONCE if self._takes_each else _MOST_GUESSED_INPUTS
            wanted = 1 if self._loses_unread else min(usual or 1, most)
        if meter.foreign_type and (self._holds or not self._takes_chunks):
            return min(wanted, 1)  # keeps objects that need pickle out of checkpoints
        if self._takes_ranges or wanted <= self.want:
            return wanted
        return min(wanted, self.run.budget.elements(meter.element_bytes))

    def _accept(self, chunk: Chunk) -> None:
        outputs = None
        is_being_saved = self.run.pauses and self.gives_users_objects
        # Tickets and gaps are dealt with one by one.
        if self._takes_chunks and not is_being_saved and self.real_values(chunk) is chunk:
            outputs = self.operator.process_many(chunk)
        if outputs is None:
            self._unread += chunk
        elif outputs:
            self._ready = cast("Chunk", outputs)

    def _process_unread(self) -> None:
        """Stops at a call that fails or has to be awaited, so that earlier outputs go first."""
        operator, unread, ready = self.operator, self._unread, self._ready
        tracked, one_to_one, want = self.tracked, self._one_to_one, self.want
        started = perf_counter()
        while unread and len(ready) < want and not operator._stopped:
            element = item = unread.popleft()
            count = len(ready)
            if tracked:
                self._given, element = item, item.value
            if element is GAP:  # an ignored failure keeps its position, unseen by `process`
                if operator.on_ignored():
                    ready.append(item)
                else:
                    self.discard([item])
                continue
            try:
                result: Any = operator.process(element)
                if type(result) not in _READY_RESULTS:
                    self._unfinished = (item, result)
                    break
                ready += result or ()
                if one_to_one and len(ready) != count + 1:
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

    def _process_each(self) -> None:
        chunk, started = pop_many(self._unread, self._at_once), perf_counter()
        partitions: Iterable[Any] = repeat(None)
        if self.tracked:
            try:
                partitions = list(map(_partition, chunk))
            except AttributeError:
                partitions = map(partition_of, chunk)
        values = iter(list(map(_value, chunk)) if self.tracked else chunk)
        result: Any
        try:
            result = self.operator.process_each(zip(partitions, values, strict=False))
        except Exception as error:
            result = error
        taken = len(chunk) - length_hint(values)
        self._unread.extendleft(reversed(chunk[taken:]))
        if result is not None:
            self._unfinished = (chunk[taken := taken - 1], result)
        self.discard(chunk[:taken])
        fitting = int(taken * _LONGEST_SECONDS / (perf_counter() - started + 1e-9))
        self._at_once = max(1, min(fitting, 2 * taken, _MOST_AT_ONCE))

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
            await self.call(self._complete, item, result)
        except Exception as error:
            if self.tracked and self._tickets.searches and not self._one_to_one:
                await self.report(item.value, error, items=[item], keeps_items=True)
                self._tickets.after_call(item, [])
            else:
                element, had_place = self.value(item), self._one_to_one
                self._ready += await self.report(element, error, items=[item], had_place=had_place)
            self._unfinished = None

    async def _complete(self, item: Any, result: Any) -> None:
        outputs = await self._outputs_of(result)
        if self._one_to_one and len(outputs) != 1:
            raise self._miscounted(len(outputs))
        self._ready += self._with_tickets(item, outputs)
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
            await self._complete(item, result)
        except Exception as error:
            self._unfinished = (item, error)
        finally:
            self._awaits_aside = False
            self.run.call_ended.notify()

    def is_calling(self) -> bool:
        return self._awaits_aside and not (self.tasks and self.tasks.cancelled)

    async def _call_without_input(self, method: Callable[[], Any]) -> None:
        await self.run.before_calls()
        operator, self._known_partitions = self.operator, None
        held = [] if self._timed else list(operator.held())
        try:
            outputs = await self.run.calling(self._outputs_of(method()))
        except Exception as error:
            culprit, operator._culprit = operator._culprit, ()
            element, items = culprit[0] if culprit else held, list(self.holdings())
            await self.report(element, error, items=items, keeps_items=True)
            outputs = []
        self._ready = self._with_tickets(None, outputs)
        for ticket in self._ready if self.node.joins_partitions and self.tracked else ():
            ticket.partition = self.node.key, None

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
        ready = list(self._ready[self._delivered :])
        if ready and not self.tracked and (smaller := node.state_that_flushes(ready)) is not None:
            snapshot.hold_shared(node.key, [_flushing(node, node.stored(smaller))])
        else:
            snapshot.hold_at(node.key, ready)
        # What a flush leaves in a user's operator might be given a second time.
        if self._flushed and ((self._holds and node.gives_users_objects) or not self.may_go_on()):
            snapshot.ended.append(node.key)
            return
        held = operator.held_as_input()
        snapshot.hold_at(node.input.key, self.adopted(list(held)))
        if defines(type(operator), "get_state"):
            self._save_state(snapshot)
        if operator._stopped:
            snapshot.ended.append(node.input.key)
            return
        unfinished = self._unfinished[:1] if self._unfinished else ()
        snapshot.hold_at(node.input.key, [*unfinished, *self._unread])
        snapshot.add(self.upstream)

    def _save_state(self, snapshot: Snapshot) -> None:
        node, state = self.node, self.operator.get_state()
        if type(state) is not LargeState:
            snapshot.states[node.key] = node.stored(snapshot.kept(state))
            return
        stored = snapshot.states[node.key] = {}
        allow_pickle = snapshot.allow_pickle

        def make() -> None:
            try:
                stored.update(node.stored(state.make(allow_pickle)))
            except UnsupportedValue as error:
                raise needs_pickle(node, error.type_name) from error

        if snapshot.copies:
            make()
        else:
            snapshot.blocking_steps.append(make)

    async def release(self) -> None:
        if self._unfinished is not None and inspect.iscoroutine(call := self._unfinished[1]):
            call.close()
        self._unread.clear()
        self._ready, self._unfinished, self._given = [], None, None
        self.operator._partition = self.operator._partitions = None
        await super().release()


def _flushing(node: OperatorNode, state: State | None) -> Unfinished:
    """Stands in a checkpoint for the outputs that are left in this state of the node."""
    return Unfinished({"states": {node.key: state}, "waiting": {}, "ended": [node.input.key]})


@reshards(OperatorNode)
def _reshard(node: OperatorNode, resharder: Resharder) -> None:
    if (state := node.on_other_workers([*filter(None, resharder.states(node))])) is not None:
        resharder.new.states[node.key] = state
    reshard_inputs(node, resharder)


@reshards(WholeStates)
def _hand_over_states(node: WholeStates, resharder: Resharder) -> None:
    """Each old state goes whole to one new worker, which goes on from one and flushes any more."""
    states = resharder.share_held(node, lambda state: [state])
    if states:
        resharder.new.states[node.key] = states[0]
    resharder.new.hold_at(node.key, [_flushing(node, state) for state in states[1:]])
    reshard_inputs(node, resharder)
