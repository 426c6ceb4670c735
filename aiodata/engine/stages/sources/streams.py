"""Sources that run a user's iterator: an async one in a task, a plain one on a thread."""

import inspect
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from dataclasses import field
from time import perf_counter
from typing import Any

import anyio

from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunks, Stage, runs
from aiodata.engine.failures import blame
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.threads import ThreadReader
from aiodata.errors import AiodataError, CheckpointError
from aiodata.fields import NO_EFFECT
from aiodata.plan.functions import is_awaitable
from aiodata.plan.node import Node, State, Trait, plan_node
from aiodata.plan.origin import warn


@plan_node
class Generated(Node):
    kind = "from_generator"
    declares = Trait.STREAMS
    make: Callable[[], Any]
    replayable: bool = field(default=False, metadata=NO_EFFECT)
    live: bool = False

    def traits(self) -> Trait:
        return self.declares | Trait.LIVE if self.live else self.declares

    def cannot_resume(self) -> str | None:
        if self.replayable or self.live:
            return None
        return (
            "a generator's position cannot be saved. If it gives the same elements each time, "
            "use from_generator(..., replayable=True), which runs it again and skips"
        )

    def open(self) -> Any:
        return self.make()


class Iterated(Generated):
    kind = "from_iterable"


@plan_node
class OneShot(Iterated):
    declares = Trait.STREAMS | Trait.ONE_SHOT
    # Shared by every copy of the node.
    passes: list[None] = field(default_factory=list, metadata=NO_EFFECT)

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


async def _close(iterator: AsyncIterator[Any]) -> None:
    try:
        if close := getattr(iterator, "aclose", None):
            await close()
    except BaseExceptionGroup as group:  # a task group in the generator wraps the GeneratorExit
        if (others := group.split(GeneratorExit)[1]) is not None:
            raise others from None


def _doubt_about(stream: object) -> str | None:
    if isinstance(stream, dict | str | bytes):
        return (
            f"a {type(stream).__name__}, whose parts become the elements. "
            "It is called once for each pass, and should yield every element"
        )
    if getattr(stream, "gi_frame", True) is None or getattr(stream, "ag_frame", True) is None:
        return "a generator that has already ended, so this pass is empty. Make a new one inside it"
    return None


def not_replayed(node: Node, found: int, saved: int) -> CheckpointError:
    return CheckpointError(
        f"{node.place} gave {saved} elements before the checkpoint, but only {found} this time"
    )


class StreamStage(BufferedStage):
    """Reads as many elements as its reader has asked for, and no more."""

    gives_users_objects = True

    def __init__(
        self, node: Node, context: Context, open_stream: Callable[[], Any], inputs: Any = None
    ):
        super().__init__(node, context, inputs)
        self._open = open_stream
        self._to_skip: int = context.state(node).get("position", 0)
        self._skipped = 0
        self._thread: ThreadReader | None = None
        self._counting = threading.Lock()

    def room(self) -> int:
        channel = self.channel
        if self.drained and not self.inputs:
            return 0
        affordable = self.run.budget.elements(self.meter.element_bytes) - len(channel.items)
        return min(channel.wanted - channel.written, affordable)

    def has_room(self) -> bool:
        return self.room() > 0

    def deliver(self, element: Any) -> None:
        if self._skipped < self._to_skip:
            self._skipped += 1
        else:
            self.put((element,))

    async def produce(self) -> None:
        if self.drained and not self.inputs:
            return
        stream = self._open()
        if is_awaitable(stream) and not isinstance(stream, AsyncIterable | Iterable):
            stream = await stream
        if self.node.kind == Generated.kind and (doubt := _doubt_about(stream)):
            self.run.advise_once(f"the function of {self.node.place} returned {doubt}")
        if isinstance(stream, AsyncIterable):
            await self._read_async(aiter(stream))
        elif isinstance(stream, Iterable):
            self._thread = ThreadReader(
                lambda: self._timed(iter(stream)), self.channel, self.has_room, self._from_thread
            )
            await anyio.sleep_forever()
        else:
            raise TypeError(f"the function must return an iterable, got {stream!r}")

    def _check_replay(self) -> None:
        if self._skipped < self._to_skip:
            raise not_replayed(self.node, self._skipped, self._to_skip)

    async def _read_async(self, iterator: AsyncIterator[Any]) -> None:
        # Entered first: a scope opened later would lie inside any that the generator holds.
        with anyio.CancelScope() as scope:
            try:
                await self._read_all(iterator)
            finally:
                scope.shield, scope.deadline = True, anyio.current_time() + GRACE_SECONDS
                await _close(iterator)

    async def _read_all(self, iterator: AsyncIterator[Any]) -> None:
        while not (self.tasks and self.tasks.cancelled):
            if not self.has_room():
                await self.blocked(self.channel.room.wait(self.has_room))
            if (started := perf_counter()) > self.run.next_turn:
                await self.run.give_turn()
                continue
            try:
                self.deliver(await iterator.__anext__())
                if self._skipped == self._to_skip:
                    await self._read_burst(iterator)
            except StopAsyncIteration:
                self._check_replay()
                return
            finally:
                self.meter.work(perf_counter() - started)

    async def _read_burst(self, iterator: AsyncIterator[Any]) -> None:
        """`deliver` without its checks, until the next of them is due."""
        run, channel, meter = self.run, self.channel, self.meter
        items, readers = channel.items, channel.readable.waiters
        until = min(run.next_turn, meter.next_sample)
        for _ in range(self.room()):
            if perf_counter() > until or run.draining or run.stopping:
                return
            items.append(await iterator.__anext__())
            channel.written += 1
            meter.elements += 1
            if readers:
                channel.readable.notify()

    def _timed(self, iterator: Iterator[Any]) -> Iterator[Any]:
        try:
            started = perf_counter()
            for element in iterator:
                self.meter.work(perf_counter() - started)
                yield element
                del element
                started = perf_counter()
            self._check_replay()
        except Exception as error:
            raise blame(error, self.node)  # noqa: B904
        finally:
            if close := getattr(iterator, "close", None):
                close()

    def _from_thread(self, element: Any) -> None:
        with self._counting:
            if not self.channel.closed:
                self.deliver(element)
            elif self.node.has(Trait.ONE_SHOT) and not self.run.stopping:
                warn(f"{self.node.place} gave an element after drain() had stopped it; it is lost")

    def drain(self) -> None:
        if self.drained and not self.inputs:
            self.cancel()
            self.run.group.start_soon(self._end_drain)

    async def _end_drain(self) -> None:
        if self.tasks is not None:
            await self.tasks.stop()
        await self.release()
        with self._counting:
            self.channel.close()

    def cancel(self) -> None:
        super().cancel()
        if self._thread is not None:
            self._thread.cancel()

    async def release(self) -> None:
        if self._thread is not None:
            await self._thread.stop()
            self._thread = None

    def state(self, snapshot: Snapshot) -> State:
        with self._counting:
            return {"position": self._to_skip + self.channel.written - len(self.channel.items)}


@plan_node
class InlineIterated(Node):
    """An iterator that a flat_map's function returned. It is the same on resume, and is skipped."""

    kind = "iterable"
    iterable: Iterable[Any]


@runs(InlineIterated)
class _InlineIteratorStage(Stage):
    gives_users_objects = True

    def __init__(self, node: InlineIterated, context: Context) -> None:
        super().__init__(node, context)
        self.iterator = iter(node.iterable)
        self.position: int = context.state(node).get("position", 0)

    async def generate(self) -> Chunks:
        run, read = self.run, 0
        while not self.drained:
            if perf_counter() > run.next_turn:
                await run.give_turn()
            if run.pauses:
                await run.unpaused()
            chunk: list[Any] = []
            failure: Exception | None = None
            deadline = perf_counter() + 0.001
            try:
                for element in self.iterator:
                    if (read := read + 1) > self.position:
                        chunk.append(element)
                    if len(chunk) >= self.want or perf_counter() > deadline:
                        break
                else:
                    failure = StopIteration()
            except Exception as error:
                failure = error
            if chunk:
                self.position += len(chunk)
                yield chunk
            if isinstance(failure, StopIteration):
                if read < self.position:
                    raise not_replayed(self.node, read, self.position)
                return
            if failure is not None:
                raise failure

    def state(self, snapshot: Snapshot) -> State:
        return {"position": self.position}

    async def release(self) -> None:
        if close := getattr(self.iterator, "close", None):
            close()


@runs(Generated)
def _start_generated(node: Generated, context: Context) -> Stage:
    return StreamStage(node, context, node.open)
