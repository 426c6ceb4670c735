"""The contract that every stage keeps."""

from collections.abc import AsyncGenerator, Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import aclosing
from enum import Enum
from functools import cached_property, partial, singledispatch
from itertools import filterfalse
from time import perf_counter
from typing import Any, Protocol, TypeVar, cast

from aiodata.codec import values as codec
from aiodata.engine.acks.tickets import Ticket, copied, joined, sources_of
from aiodata.engine.core.context import Context, Suspended
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.failures import Failure, blame, note_origin, refuse_shift
from aiodata.engine.tasks.group import HostedTaskGroup, Job
from aiodata.errors import AiodataError
from aiodata.plan.functions import is_awaitable
from aiodata.plan.node import Node, State, Trait, find, is_self_contained

Chunk = list[Any]
Chunks = AsyncGenerator[Chunk, None]


class Saver(Protocol):
    def __call__(self, snapshot: Snapshot, unread: int) -> None: ...


LARGEST_CHUNK = 4096
_EARLY_BYTES = 256 << 10


class Gap(Enum):
    """Stands in for an ignored failure, on the way to a stage that counts positions.

    Without it `zip` would pair the wrong elements from there on, and workers would disagree
    about whose element comes next.
    """

    GAP = 0


GAP = Gap.GAP
codec.register(Gap, "gap", lambda _: None, lambda _: GAP)


class Stage:
    """An async generator of chunks, with its state beside it.

    `generate` yields non-empty lists of at most `self.want` elements: whatever is ready, never
    waiting for more. It asks its input only for what that takes, so chunks cost no laziness.
    At every await, each element that it has received is in an attribute that `save` writes.
    """

    counts_own_output = False
    largest_chunk = LARGEST_CHUNK
    was_cut_off = False  # the timeout of a drain has cancelled it, or a stage above
    _is_closed = False
    gives_users_objects = False  # its outputs come straight from a function of the user's

    def __init__(self, node: Node, context: Context, inputs: Sequence[Node] | None = None) -> None:
        self.node = node
        self.context = context
        self.run = context.run
        self.meter = context.reader.input(node, inner=bool(context.path))
        self.want = 1
        self.offer: Callable[[Any], bool] | None = None
        self.finished = False
        self.error: BaseException | None = None
        self.tasks: HostedTaskGroup | None = None
        self._chunks: Chunks | None = None
        self.is_source = not node.inputs  # if so, a drain ends it
        # A tracked stage passes Tickets instead of bare elements.
        self.tracked = context.tracking and find(node, Trait.LIVE) is not None
        self.inputs = self.build_inputs(node.inputs if inputs is None else inputs)
        self.setup(node, context.state(node))

    # What most stages define.

    def setup(self, node: Any, saved: State) -> None:
        """Sets its attributes, once its inputs are built. On a resume, `saved` is its `state`."""

    def generate(self) -> Chunks:
        raise NotImplementedError

    def state(self, snapshot: Snapshot) -> State | None:
        """Gives held elements to `snapshot.hold`, and returns a copy of any other progress."""
        return None

    # What only a few stages define.

    def saver(self) -> Saver | None:
        """What saves the stage as it is now, but for the last `unread` outputs of its last chunk.

        It works however the stage goes on. Without one, exact marks read single elements.
        """
        return None

    def input_context(self) -> Context:
        gaps = self.context.gaps and self.node.has(Trait.KEEPS_GAPS)
        context = self.context.but(reader=self.meter, gaps=gaps)
        return context.counting_failures() if self.node.has(Trait.COUNTS_FAILURES) else context

    def build_inputs(self, nodes: Sequence[Node]) -> list["Stage"]:
        return [build(node, self.input_context()) for node in nodes]

    def children(self) -> Iterable["Stage"]:
        """The inputs, and any other stage that this one has started."""
        return self.inputs

    def is_calling(self) -> bool:
        """Whether a call that `run.calling` does not cover is running."""
        return False

    def in_work(self) -> int:
        """How many inputs it has taken, and has made nothing of yet."""
        return 0

    def finish_begun_call(self) -> None:
        """Awaits, in a task, what a function has returned while the stage rests at a yield.

        For a checkpoint, which cannot save that call by its input: the function may have used it.
        """

    def origin_of(self, element: Any) -> str | None:
        """For a reader: the file or row that a failed element is, if it can still tell."""
        return None

    def partitions(self) -> Iterable[Any]:
        """Those that its sources are reading."""
        return [each for stage in self.children() for each in stage.partitions()]

    def drain(self) -> None:
        """Called on the loop when a drain begins. A source that may be waiting wakes up here."""

    async def release(self) -> None:
        """Frees what the stage holds besides tasks and children. May be called again."""

    # What a reader may tell its input. A stage that ignores these loses only speed.
    # A reader that sets `offer` takes single outputs without waking, until it returns False.

    def feeds_batches(self, size: int, missing: int) -> None:
        """The reader can do nothing until `missing` more outputs, and then each `size`."""

    def give_ranges(self) -> bool:
        """The reader only slices its chunks. True if they will be `range` objects of any length."""
        return False

    # What a stage uses.

    @property
    def upstream(self) -> "Stage":
        return self.inputs[0]

    @property
    def sharing_key(self) -> Hashable:
        """The same in all passes and virtual shards, and in a resume's second go at a call."""
        return self.meter if self.context.path else self.node.key

    @property
    def drained(self) -> bool:
        """Whether the sources of this stage should end now."""
        return self.run.draining and (self.context.drained or bool(find(self.node, Trait.LIVE)))

    @property
    def cut_short(self) -> bool:
        """Whether its end, if it comes, is not the end of the data."""
        if not self.run.draining:
            return False
        return self.was_cut_off or any(stage.drained for stage in self.tree())

    @cached_property
    def _gets_gaps(self) -> bool:
        return any(stage.context.gaps for stage in self.inputs)

    @cached_property
    def _is_self_contained(self) -> bool:
        return is_self_contained(self.node)

    def early_inputs(self, stage: "Stage | None" = None) -> int:
        """How many inputs may be fetched at once by a stage that deals with them one by one.

        A user's code above might refill a buffer, or share a connection with this stage's calls,
        and a failure would reach `ignore_errors` out of turn.
        """
        stage = stage or self.inputs[0]
        if stage.meter.foreign_type or self.context.handlers or not stage._is_self_contained:
            return 1
        return _EARLY_BYTES // (stage.meter.element_bytes or _EARLY_BYTES) or 1

    async def pull(self, want: int, stage: "Stage | None" = None) -> Chunk:
        """Up to `want` elements of an input; empty at its end."""
        if not self.run.measuring:
            return await (stage or self.inputs[0]).take(want)
        started = perf_counter()
        try:
            return await (stage or self.inputs[0]).take(want)
        finally:
            self.meter.starved += perf_counter() - started

    async def pull_holding(self, want: int, held: Callable[[], Iterable[Any]]) -> Chunk:
        """`pull`, for a stage that cannot let go of the `held` inputs until it has more.

        A source that waits for them at `max_unacked` then goes past that limit.
        """
        if not self.tracked:
            return await self.pull(want)
        with self.run.acks.exceeding_limit(held):
            return await self.pull(want)

    def spawn(self, job: Job) -> None:
        if self.tasks is None:
            self.tasks = HostedTaskGroup(self.run, self.node.place)
            if self.run.stopping:
                self.tasks.cancel()
        self.tasks.spawn(job)

    async def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Calls a plain or async function of the user's, in step with checkpoints."""
        if self.run.pauses:
            await self.run.unpaused()
        result = fn(*args)
        return await self.run.calling(result) if is_awaitable(result) else result

    async def report(
        self,
        element: Any,
        error: Exception,
        node: Node | None = None,
        *,
        items: Chunk | None = None,
        had_place: bool = False,
        keeps_items: bool = False,
    ) -> Chunk:
        """Raises a failure, unless a later `ignore_errors` takes it. Gives what to yield instead.

        `items` are the inputs that failed, as they were received. They are used up, unless the
        stage `keeps_items`. With `had_place`, the element would have been exactly one output.
        """
        node, context = node or self.node, self.context
        blamed = blame(error, node)
        places = (stage.origin_of(element) for stage in self.tree())
        note_origin(blamed, element, next(filter(None, places), None))
        sources = self.sources(items or ())
        for handler in context.handlers:
            if await handler(Failure(node.label, element, error, sources)):
                break
        else:
            raise blamed
        self.meter.count("failed")
        leaves_gap = context.gaps and had_place
        for matcher in context.matchers[context.reached if leaves_gap else 0 :]:
            refuse_shift(node, matcher, error)
        if leaves_gap:
            return self.replaced(items, [GAP]) if items else [GAP]
        if items and not keeps_items:
            self.discard(items)
        return []

    # Inputs and outputs, whether they are tickets or bare elements.

    def value(self, item: Any) -> Any:
        return item.value if self.tracked else item

    def values(self, chunk: Chunk) -> Chunk:
        return [ticket.value for ticket in chunk] if self.tracked else chunk

    def real_values(self, chunk: Chunk) -> Chunk:
        """`values`, without those that only keep the place of an ignored failure."""
        return self.values(_without_gaps(chunk) if self._gets_gaps else chunk)

    def sources(self, items: Iterable[Any]) -> tuple[Any, ...]:
        """The elements of live sources that these inputs were made from."""
        return sources_of(items) if self.tracked else self.context.sources

    def replaced(self, chunk: Chunk, values: Chunk) -> Chunk:
        """The outputs that stand, one for one, for the inputs in `chunk`."""
        if not self.tracked:
            return values
        for ticket, value in zip(chunk, values, strict=True):
            ticket.value = value
        return chunk

    def combined(self, values: Chunk, groups: Iterable[Sequence[Any]]) -> Chunk:
        """The outputs that each stand for a group of inputs. If one is a gap, so is the output."""
        if self._gets_gaps:
            groups = list(groups)
            pairs = zip(values, groups, strict=True)
            values = [GAP if any(map(_is_gap, parts)) else value for value, parts in pairs]
        return list(map(joined, values, groups)) if self.tracked else values

    def expanded(self, item: Any, values: Chunk) -> Chunk:
        """Outputs that were made from `item`, which stays unfinished until it is discarded."""
        return cast("Chunk", item.expand(values)) if self.tracked else values

    def adopted(self, chunk: Chunk) -> Chunk:
        """Inputs that may come from elsewhere than a live source, in the form of the others."""
        if not self.tracked:
            return chunk
        return [item if type(item) is Ticket else Ticket(item, ()) for item in chunk]

    def for_snapshot(self, item: Any, value: Any) -> Any:
        """What a checkpoint holds of an input that has become `value`."""
        return copied(item, value) if self.tracked else value

    def discard(self, items: Iterable[Any]) -> None:
        """Marks inputs as finished: nothing more will be made from them."""
        if self.tracked:
            for ticket in items:
                ticket.finish()

    # What the stage's reader and the runtime use.

    async def take(self, want: int) -> Chunk:
        if self.finished:
            return []
        if self.error is not None:
            raise self.error
        run = self.run
        started = perf_counter()
        if started > run.next_turn:
            await run.give_turn()
            started = perf_counter()
        if self._chunks is None:
            self._chunks = self._start_generating()
        meter = self.meter
        singly = self.gives_users_objects and meter.refills.is_watching
        self.want = 1 if singly else min(self.largest_chunk, want)
        try:
            if run.draining and self.is_source and self.drained:
                raise StopAsyncIteration
            chunk = await self._chunks.__anext__()
            if singly:
                chunk = self.replaced(chunk, [meter.refills.passed(self.value(chunk[0]))])
        except StopAsyncIteration:
            meter.seconds += perf_counter() - started
            if run.suspends and self.drained:
                self.error = Suspended()
                raise self.error from None
            self.finished = True
        except Exception as error:
            self.error = blame(error, self.node)
            raise
        except BaseException:  # the generator is dead now, which must not pass for its end
            self.error = AiodataError(f"{self.node.place} was interrupted")
            raise
        else:
            if not self.counts_own_output:
                meter.elements += len(chunk)
                if run.measuring:
                    meter.seconds += perf_counter() - started
                if started > meter.next_sample:
                    meter.sample(self.value(chunk[0]), started)
            return chunk
        if self.tasks is None and all(stage._is_closed for stage in self.children()):
            self.cancel()  # the usual end, which each inner dataset and pass pays for
            await self._let_go()
        else:
            await self.close()
        return []

    def _start_generating(self) -> Chunks:
        if self.run.draining:
            self.drain()
        hides_gaps = not self.context.gaps and self._gets_gaps
        return self._hiding_gaps() if hides_gaps else self.generate()

    async def _hiding_gaps(self) -> Chunks:
        async with aclosing(self.generate()) as chunks:
            async for chunk in chunks:
                if (kept := _without_gaps(chunk)) is not chunk:
                    self.discard(filter(_is_gap, chunk))
                del chunk
                if kept:
                    yield kept
                del kept

    def save(self, snapshot: Snapshot) -> None:
        if (save := self.saver()) is not None:
            snapshot.defer(partial(save, unread=0))
            return
        if (state := self.state(snapshot)) is not None:
            snapshot.states[self.node.key] = state
        for stage in self.inputs:
            snapshot.add(stage)

    def may_go_on(self) -> bool:
        """Whether it has ended only for want of input, of which a resume may bring more."""
        return self.node.may_grow and all(stage.finished for stage in self.children())

    def tree(self) -> Iterator["Stage"]:
        """This stage and all above it, sources first."""
        stages, stack = [], [self]
        while stack:
            stages.append(stage := stack.pop())
            stack += stage.children()
        return reversed(stages)

    def cancel(self) -> None:
        if self.tasks is not None:
            self.tasks.cancel()

    async def close(self) -> None:
        """Ends this stage and all above it. Their tasks are cancelled together, then awaited."""
        stages = list(self.tree())
        for stage in stages:
            stage.cancel()
        for stage in reversed(stages):
            if stage.tasks is not None:
                await stage.tasks.stop()
        for stage in reversed(list(self.tree())):  # a task may have started one while it ended
            if stage.tasks is not None:
                await stage.tasks.stop()
            await stage._let_go()

    async def _let_go(self) -> None:
        if (chunks := self._chunks) is not None:
            self._chunks = None
            await chunks.aclose()
        await self.release()
        self.offer, self._is_closed = None, True


def _is_gap(item: Any) -> bool:
    return item is GAP or (type(item) is Ticket and item.value is GAP)


def _without_gaps(chunk: Chunk) -> Chunk:
    """The chunk itself if it has none, as a block of columns or a range never does."""
    may_have = isinstance(chunk, list) and not {Gap, Ticket}.isdisjoint(map(type, chunk))
    has_any = may_have and any(map(_is_gap, chunk))
    return list(filterfalse(_is_gap, chunk)) if has_any else chunk


_Starter = TypeVar("_Starter", bound=Callable[[Any, Context], Stage])


@singledispatch
def start(node: Node, context: Context) -> Stage:
    """The stage that runs this node. Making it does no work and needs no event loop."""
    raise NotImplementedError(f"no stage runs {type(node).__name__}")


def runs(kind: type[Node]) -> Callable[[_Starter], _Starter]:
    """Registers a stage class, or a function that chooses one, for the nodes of this kind."""

    def register(starter: _Starter) -> _Starter:
        start.register(kind, starter)
        return starter

    return register


class Restored(Node):
    """Stands for its input, of which a checkpoint has waiting outputs or the end."""

    waiting: Chunk


def build(node: Node, context: Context) -> Stage:
    """The stage for `node`, where the saved state left it."""
    saved = context.saved
    if saved is None or not saved.mentions(node.key) or node.has(Trait.TRANSPARENT):
        return start(node, context)
    waiting = saved.waiting.get(node.key, [])
    if not context.gaps:  # a stage hides its gaps only as it yields
        waiting = _without_gaps(waiting)
    if context.tracking and not find(node, Trait.LIVE):  # a later stage had adopted these
        waiting = [item.value if type(item) is Ticket else item for item in waiting]
    return start(Restored(inputs=(node,), origin=node.origin, waiting=waiting), context)


class PassStage(Stage):
    """Runs a node that changes nothing, where the optimizer has not dropped it."""

    async def generate(self) -> Chunks:
        while chunk := await self.pull(self.want):
            yield chunk
