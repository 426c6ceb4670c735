"""A map's resource, and how it is kept inside a worker."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
)
from typing import Any

from aiodata.engine.calls.pool.chunks import run_chunk
from aiodata.engine.calls.slot import Step
from aiodata.plan.functions import Function, is_awaitable
from aiodata.workers.errors import CarriedError
from aiodata.workers.messages import Payload

LEAVING_SECONDS = 10.0  # how long a resource's exit may take


@asynccontextmanager
async def entered(made: Any) -> Any:
    """Enters what a `resource` function gave, or what awaiting that gives."""
    if is_awaitable(made) and not isinstance(made, AbstractAsyncContextManager):
        made = await made
    if isinstance(made, AbstractAsyncContextManager):
        async with made as resource:
            yield resource
    elif isinstance(made, AbstractContextManager):
        with made as resource:
            yield resource
    else:
        raise TypeError(
            f"resource must return a context manager, got {made!r}. For an object that needs no "
            "closing, return contextlib.nullcontext(the_object)"
        )


class CallWithResource:
    """Calls the user's function with an element and the resource, once that is set."""

    def __init__(self, fn: Function) -> None:
        self.fn = fn.given
        self.unpacks = fn.spreads_beside_another
        self.resource: Any = None

    def __call__(self, element: Any) -> Any:
        if self.unpacks and isinstance(element, tuple):
            return self.fn(*element, self.resource)
        return self.fn(element, self.resource)


class WorkerCall:
    """A stage's function as it is sent to workers. Each process enters the resource once."""

    def __init__(self, fn: Function, make: Callable[[], Any]) -> None:
        self.token = os.urandom(16)  # the same in all copies
        self.fn = fn
        self.make = make

    def __call__(self, element: Any) -> Any:
        return _held[self.token].call(element)


class _Held:
    """An entered resource. What must be awaited runs on one loop, which lasts as long as it."""

    def __init__(self, sent: WorkerCall) -> None:
        self.name = os.urandom(16)
        self._call = CallWithResource(sent.fn)
        self._portal: Any = None
        self._starting = threading.Lock()
        self._loop_exit = ExitStack()
        self._exit = ExitStack()
        self._exit.push(self._loop_exit)
        try:
            self._call.resource = self._enter(sent)
        except BaseException:
            self.leave()
            raise

    def _enter(self, sent: WorkerCall) -> Any:
        # A plain resource of a plain function is made on the thread that uses it, as SQLite needs.
        made = self._loop().call(lambda: [sent.make()])[0] if sent.fn.is_async else sent.make()
        is_plain = isinstance(made, AbstractContextManager) and not (
            sent.fn.is_async or isinstance(made, AbstractAsyncContextManager)
        )
        manager = made if is_plain else self._loop().wrap_async_context_manager(entered(made))
        return self._exit.enter_context(manager)

    def _loop(self) -> Any:
        from anyio.from_thread import start_blocking_portal

        with self._starting:
            if self._portal is None:
                options = {"use_uvloop": os.name == "posix"}
                self._portal = self._loop_exit.enter_context(
                    start_blocking_portal("asyncio", options)
                )
        return self._portal

    def call(self, element: Any) -> Any:
        result = self._call(element)
        return self._loop().call(_awaited, result) if is_awaitable(result) else result

    def leave(self) -> None:
        self._exit.close()


async def _awaited(result: Any) -> Any:
    return await result


_held: dict[bytes, _Held] = {}
_entering: dict[bytes, threading.Lock] = {}  # a thread pool's threads share one resource

Entry = tuple[bytes | None, CarriedError | None]  # the name of this process's resource, or why not


def token_of(steps: Sequence[Step]) -> bytes | None:
    """Names the stage's resource, if it has one."""
    return call.token if isinstance(call := steps[0][0], WorkerCall) else None


def enter(steps: Sequence[Step]) -> Entry:
    if not isinstance(sent := steps[0][0], WorkerCall):
        return None, None
    with _entering.setdefault(sent.token, threading.Lock()):
        try:
            if sent.token not in _held:
                _held[sent.token] = _Held(sent)
        except Exception as error:
            return None, CarriedError(error)
        return _held[sent.token].name, None


def leave(_: object, token: bytes, linger: float = 0.0) -> Entry:
    """`linger` keeps this worker busy, so that a pool gives the next such call to another."""
    _entering.pop(token, None)
    name, failure = None, None
    if (held := _held.pop(token, None)) is not None:
        name = held.name
        try:
            held.leave()
        except Exception as error:
            failure = CarriedError(error)
    time.sleep(linger)
    return name, failure


def enter_and_run(load: Callable[[], Sequence[Step]], chunk: Payload) -> tuple[Entry, Payload]:
    """For a user's executor, where any worker may get any chunk."""
    entry = enter(steps := load())
    return entry, Payload(None if entry[1] else run_chunk(steps, *chunk.open()))
