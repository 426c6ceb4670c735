"""What the sources and writers of Kafka, NATS, Redis and SQL share."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator
from time import monotonic
from typing import Any, Literal, TypeVar

import anyio

from aiodata import CheckpointError, DataLossError, Dataset, DatasetIterator, Sink, Source
from aiodata.arguments import choice
from aiodata.errors import describe
from aiodata.log import logger

T = TypeVar("T")

Readable = Dataset[Any] | DatasetIterator[Any]
Position = Literal["broker", "checkpoint"]

QUIET_SECONDS = 1.0  # how long one read waits for a message
LAG_SECONDS = 1.0  # the broker is asked this often, since a stalled pipeline does not read
_FINISH_SECONDS = 1.0
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.05, 1.0
_STATE_VERSION = 1


def checked_name(argument: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong_type(argument, "a string", value)
    if not value:
        raise ValueError(f"{argument} must not be empty")
    return value


def wrong_type(argument: str, wanted: str, value: Any) -> TypeError:
    """Names only the type, since the repr of a client or of its settings may hold a password."""
    kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    return TypeError(f"{argument} must be {wanted}, got a {kind}")


def in_checkpoint(position: Position) -> bool:
    return choice("position", position, ("broker", "checkpoint")) == "checkpoint"


def new_state(source: str, **position: Any) -> dict[str, Any]:
    return {"version": _STATE_VERSION, "source": source, **position}


def check_state(state: dict[str, Any], source: str) -> None:
    if state["version"] != _STATE_VERSION:
        raise CheckpointError(f"the position in {source} was saved by a newer aiodata: upgrade it")
    if state["source"] != source:
        raise CheckpointError(
            f"the checkpoint holds a position in {state['source']}, but this reads {source}"
        )


async def reconnecting(
    service: str,
    command: Callable[[], Awaitable[T]],
    may_pass: Callable[[Exception], bool],
    patience: float | None,
) -> T:
    """Tries again for `patience` seconds from the first fault; for ever if that is None."""
    give_up_at, backoff = None, _FIRST_BACKOFF_SECONDS
    while True:
        try:
            return await command()
        except Exception as error:
            if give_up_at is None:
                give_up_at = math.inf if patience is None else monotonic() + patience
            if not may_pass(error) or monotonic() >= give_up_at:
                raise
            logger.warning("%s: trying again in %.2f s after %s", service, backoff, describe(error))
        await anyio.sleep(backoff)
        backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)


async def finishing(work: Awaitable[T]) -> T:
    """Gives cancelled work a moment to finish. If it does, the next await is cancelled instead."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        try:
            await asyncio.wait([task], timeout=_FINISH_SECONDS)
        finally:
            is_late = task.cancel()
        if is_late or task.cancelled() or task.exception():
            raise
        _cancel_again()
        return task.result()


def _cancel_again() -> None:
    """Passes a cancellation that was swallowed on to the next await."""
    if (task := asyncio.current_task()) and task.cancelling():
        task.uncancel()
        task.cancel()


class BrokerSource(Source[T]):
    """A source with chores that run beside its reads, such as renewing leases.

    The name of a subclass that has a state is stored in checkpoints, so it must not change.
    """

    def __init__(self, skip_deleted: bool) -> None:
        self._skip_deleted = skip_deleted
        self._chores: list[asyncio.Task[None]] = []
        self._closing = False
        self._error: Exception | None = None
        self._has_raised = False

    async def open(self) -> None:
        await self._open()
        _cancel_again()  # a client may swallow one that comes together with an answer

    async def read(self) -> list[T]:
        self._raise_error()
        elements = await self._read()
        _cancel_again()
        return elements

    async def _open(self) -> None:
        raise NotImplementedError

    async def _read(self) -> list[T]:
        raise NotImplementedError

    def _every(self, seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
        async def repeat() -> None:
            with self._keeping_errors():
                while not self._closing:  # a client may swallow the cancellation
                    await asyncio.sleep(seconds)
                    await chore()

        self._chores.append(asyncio.create_task(repeat()))

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """For work in the background. Reads and acks raise its error."""
        try:
            yield
        except Exception as error:
            self._error = error

    def _raise_error(self) -> None:
        if self._error is not None:
            self._has_raised = True
            raise self._error

    def _report_deleted(self, count: int, what: str) -> None:
        """Raises, unless the user has asked to go on past messages that the broker has lost."""
        if not self._skip_deleted:
            raise DataLossError(f"{what}. To go on with what is left, pass skip_deleted=True")
        self.record("deleted", count)
        logger.warning("%s", what)

    async def aclose(self) -> None:
        self._closing = True
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)


class BrokerSink(Sink[Any]):
    """A writer whose `write` returns once the broker has stored the elements."""

    _written = 0

    def _numbered(self, elements: list[Any]) -> Iterator[tuple[int, Any]]:
        """Each with its place in the whole stream, for errors."""
        self._written += len(elements)
        return enumerate(elements, self._written - len(elements))
