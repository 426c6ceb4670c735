"""The stages that run a user's iterator: an async one in a task, a plain one on a thread."""

import inspect
import threading
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Sequence,
)
from dataclasses import field
from time import perf_counter
from typing import Any, Self

import anyio

from aiodata.arguments import NO_EFFECT
from aiodata.elements.keys import fingerprint
from aiodata.engine.core.buffered import BufferedStage, OnDemandStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Stage, runs
from aiodata.engine.failures import blame
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.threads import ThreadReader, aclose, close
from aiodata.errors import AiodataError, CheckpointError
from aiodata.log import warn
from aiodata.plan.functions import Function, identity_of, is_awaitable
from aiodata.plan.node import Node, State, Trait, find
from aiodata.plan.nodes.passing import relayed

_USED_UP = (
    "fn reads an iterator that has already ended, so this pass would be empty. Make a new one "
    "inside fn, or add cache()"
)
_MOST_READ_AHEAD = 64


def _holds_an_iterator(make: Any) -> bool:
    held = [*make.args]
    if inspect.isfunction(fn := make.func):
        used = inspect.getclosurevars(fn)
        held += [*used.nonlocals.values(), *used.globals.values(), *(fn.__defaults__ or ())]
    return any(isinstance(each, Iterator | AsyncIterator) for each in held)


class Generated(Node):
    kind = "from_generator"
    declares = Trait.STREAMS
    make: Callable[[], Any]
    replayable: bool = field(default=False, metadata=NO_EFFECT)
    live: bool = False
    # Shared by every copy of the node: has an entry once a pass has given elements.
    passes: list[None] = field(default_factory=list, metadata=NO_EFFECT)

    def traits(self) -> Trait:
        return self.declares | Trait.LIVE if self.live else self.declares

    def cannot_resume(self) -> str | None:
        if self.replayable or self.live:
            return None
        return (
            "a generator's position cannot be saved. If it gives the same elements each time, "
            "use from_generator(..., replayable=True), which runs it again and skips"
        )

    def queue(self) -> Hashable:
        return identity_of(self.make)

    def open(self) -> Any:
        return self.make()

    def check(self, stream: object) -> None:
        if isinstance(stream, dict | str | bytes):
            raise TypeError(
                f"fn returned a {type(stream).__name__}, whose parts would become the elements. It "
                "is called once for each pass, and should yield every element"
            )
        if getattr(stream, "gi_frame", getattr(stream, "ag_frame", True)) is None:
            raise AiodataError(_USED_UP)

    def ended(self, count: int) -> None:
        """Told how many elements a pass has given."""
        if count:
            self.passes[:] = [None]
        elif self.passes and not self.live and _holds_an_iterator(self.make):
            raise AiodataError(_USED_UP)


class Iterated(Generated):
    kind = "from_iterable"


class OneShot(Iterated):
    declares = Trait.STREAMS | Trait.ONE_SHOT

    def open(self) -> Any:
        if self.passes:
            raise AiodataError(
                "this iterator has been read before, and cannot start again. For several passes "
                "give from_generator() a function that makes a new one, or add cache()"
            )
        self.passes.append(None)
        iterator = self.make()
        # A generator is closed afterwards; a file or a connection stays its owner's.
        if inspect.isgenerator(iterator) or inspect.isasyncgen(iterator):
            return iterator
        return _borrowed(iterator) if isinstance(iterator, AsyncIterable) else (x for x in iterator)


async def _borrowed(iterator: AsyncIterable[Any]) -> AsyncIterator[Any]:
    async for element in iterator:
        yield element


def not_the_same(node: Node) -> CheckpointError:
    return CheckpointError(
        f"{node.place} did not give the same elements as before the checkpoint, so a resume would "
        "lose and repeat some. Shuffle with shuffle(), and draw random numbers with random_map"
    )


def not_replayed(node: Node, found: int, saved: int) -> CheckpointError:
    return CheckpointError(
        f"{node.place} gave {saved} elements before the checkpoint, but only {found} this time"
    )


class StreamStage(OnDemandStage):
    def __init__(
        self,
        node: Node,
        context: Context,
        open_stream: Callable[[], Any],
        inputs: Sequence[Node] | None = None,
    ) -> None:
        super().__init__(node, context, inputs)
        self._open = open_stream
        self._to_skip: int = context.state(node).get("position", 0)
        self._skipped = 0
        self._last: int | None = context.state(node).get("last")  # of the last that was passed on
        self._replays = isinstance(node, Generated) and node.replayable
        self.gives_users_objects = not node.has(Trait.LIVE)  # `ack` must get the very objects
        self._is_released = False
        self._thread: ThreadReader | None = None
        self._counting = threading.Lock()

    def room(self) -> int:
        affordable = self.run.budget.elements(self.meter.element_bytes) - len(self.channel.items)
        return min(self.asked(), affordable)

    def has_room(self) -> bool:
        return self.room() > 0

    def deliver(self, element: Any) -> None:
        if self._skipped < self._to_skip:
            self._skipped += 1
            if self._skipped == self._to_skip and self._last not in (None, fingerprint(element)):
                raise not_the_same(self.node)
        else:
            self.put((element,))

    async def take(self, want: int) -> Chunk:
        if (chunk := await super().take(want)) and self._replays:
            self._last = fingerprint(chunk[-1])
        return chunk

    async def produce(self) -> None:
        stream = self._open()
        if is_awaitable(stream) and not isinstance(stream, AsyncIterable | Iterable):
            stream = await stream
        if type(self.node) is Generated:
            self.node.check(stream)
        if isinstance(stream, AsyncIterable):
            await self._read_async(aiter(stream))
        elif isinstance(stream, Iterable):
            self._thread = ThreadReader(
                lambda: self._timed(iter(stream)), self.channel, self.has_room, self._from_thread
            )
            await anyio.sleep_forever()
        else:
            raise TypeError(f"the function must return an iterable, got {stream!r}")

    def _check_end(self) -> None:
        if type(self.node) is Generated:
            self.node.ended(self._skipped + self.channel.written)
        if self._skipped < self._to_skip:
            raise not_replayed(self.node, self._skipped, self._to_skip)

    async def _read_async(self, iterator: AsyncIterator[Any]) -> None:
        # Entered first: a scope opened later would lie inside any that the generator holds.
        with anyio.CancelScope() as scope:
            try:
                await self._read_all(iterator)
            finally:
                scope.shield, scope.deadline = True, anyio.current_time() + GRACE_SECONDS
                await aclose(iterator)

    async def _read_all(self, iterator: AsyncIterator[Any]) -> None:
        run, channel, meter = self.run, self.channel, self.meter
        items, readers = channel.items, channel.readable.waiters
        while not self._is_cancelled:
            if not self.has_room():
                await self.blocked(channel.room.wait(self.has_room))
            if (started := perf_counter()) > run.next_turn:
                await run.give_turn()
                continue
            meter.waiting_since = started
            try:
                self.deliver(await iterator.__anext__())
                # The rest that was asked for goes without the other checks, until one is due.
                for _ in range(self.room() if self._skipped == self._to_skip else 0):
                    if perf_counter() > run.next_turn or run.stopping or self._is_cancelled:
                        break
                    items.append(await iterator.__anext__())
                    channel.written += 1
                    meter.elements += 1
                    if readers:
                        channel.readable.notify()
            except StopAsyncIteration:
                self._check_end()
                return
            finally:
                self._count_time(started)

    def _count_time(self, started: float) -> None:
        self.meter.waiting_since = None
        self.meter.work(max(perf_counter() - started, 0.0))

    def _timed(self, iterator: Iterator[Any]) -> Iterator[Any]:
        try:
            self.meter.waiting_since = started = perf_counter()
            for element in iterator:
                self._count_time(started)
                yield element
                del element
                self.meter.waiting_since = started = perf_counter()
            self._check_end()
        except Exception as error:
            raise blame(error, self.node)  # noqa: B904
        finally:
            self.meter.waiting_since = None
            close(iterator)

    def _from_thread(self, element: Any) -> None:
        with self._counting:
            if not (self._is_released or self.channel.closed):
                self.deliver(element)
            elif self.node.has(Trait.ONE_SHOT) and not self.run.stopping:
                warn(f"{self.node.place} gave an element after drain() had stopped it; it is lost")

    def cancel(self) -> None:
        self.meter.waiting_since = None  # a thread that is left behind may never say so
        super().cancel()
        if self._thread is not None:
            self._thread.cancel()

    async def release(self) -> None:
        if self._thread is not None:
            await self._thread.stop()
            self._thread = None
        with self._counting:
            self._is_released = True

    def state(self, snapshot: Snapshot) -> State:
        with self._counting:
            position = self._to_skip + self.channel.written - len(self.channel.items)
        return {"position": position, "last": self._last}


@runs(Generated)
def _start_generated(node: Generated, context: Context) -> Stage:
    return StreamStage(node, context, node.open)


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
