"""What the sources and writers of Kafka, NATS, Redis and SQL share."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, ClassVar, Literal, TypeVar

import anyio

from aiodata import CheckpointError, DataLossError, Dataset, DatasetIterator, Sink, Source
from aiodata.arguments import choice, optional_seconds
from aiodata.errors import describe
from aiodata.log import logger

T = TypeVar("T")

Readable = Dataset[Any] | DatasetIterator[Any]
Position = Literal["broker", "checkpoint"]

QUIET_SECONDS = 1.0  # how long one read waits for a message
_LAG_SECONDS = 1.0  # the broker is asked this often, since a stalled pipeline does not read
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


def checked_patience(reconnect_for: float | None) -> float:
    seconds = optional_seconds("reconnect_for", reconnect_for, allow_zero=True)
    return math.inf if seconds is None else seconds


@dataclass
class Retries:
    """Paces the tries of one command, for `patience` seconds from its first fault."""

    service: str
    patience: float
    _give_up_at: float = math.inf
    _backoff: float = _FIRST_BACKOFF_SECONDS

    async def wait_or_raise(self, error: BaseException) -> None:
        self._give_up_at = min(self._give_up_at, monotonic() + self.patience)
        if monotonic() >= self._give_up_at:
            raise error
        cause = describe(error)
        logger.warning("%s: trying again in %.2f s after %s", self.service, self._backoff, cause)
        await anyio.sleep(self._backoff)
        self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF_SECONDS)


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


@dataclass(kw_only=True, eq=False, repr=False)
class BrokerSource(Source[T]):
    """A source with chores that run beside its reads, such as renewing leases.

    The name of a subclass that has a state is stored in checkpoints, so it must not change.
    """

    # A chore goes on after these errors. Reads meet them too, if they last.
    passing: ClassVar[tuple[type[Exception], ...]] = ()

    count: int
    skip_deleted: bool
    _chores: list[asyncio.Task[None]] = field(default_factory=list)
    _error: Exception | None = None
    _has_read = _has_raised = _closing = False

    async def _open(self) -> None:
        """If this fails, `aclose` follows."""
        raise NotImplementedError

    async def _read(self) -> list[T]:
        raise NotImplementedError

    async def _look_at_lag(self) -> object:
        raise NotImplementedError

    async def open(self) -> None:
        try:
            await self._open()
        except BaseException:
            with anyio.CancelScope(shield=True):
                await self.aclose()
            raise
        self._every(_LAG_SECONDS, self._look_at_lag)
        _cancel_again()  # a client may swallow one that comes together with an answer

    async def read(self) -> list[T]:
        self._raise_error()
        # The first is empty, so that a checkpoint of a quiet source has the position of its start.
        elements = await self._read() if self._has_read else []
        self._has_read = True
        _cancel_again()
        return elements

    def _every(self, seconds: float, chore: Callable[[], Awaitable[object]]) -> None:
        async def repeat() -> None:
            with self._keeping_errors():
                while not self._closing:  # a client may swallow the cancellation
                    await asyncio.sleep(seconds)
                    with contextlib.suppress(*self.passing):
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
        if not self.skip_deleted:
            raise DataLossError(f"{what}. To go on with what is left, pass skip_deleted=True")
        self.record("deleted", count)
        logger.warning("%s", what)

    async def aclose(self) -> None:
        self._closing = True
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)


@dataclass(repr=False)
class BrokerSink(Sink[Any]):
    message: Callable[[int, Any], Any]  # of an element, whose number in the stream is for errors
    send: Callable[[list[Any]], Awaitable[None]]  # returns once the broker has stored them
    batch_size: int
    _written = 0

    async def write(self, elements: list[Any]) -> None:
        await self.send([self.message(*each) for each in enumerate(elements, self._written)])
        self._written += len(elements)
