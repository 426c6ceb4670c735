"""NATS JetStream: an acknowledging source on a pull consumer, and a writer. Both run on nats-py."""

import asyncio
import contextlib
import copy
import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from aiodata import AiodataError, Dataset, Source, arguments
from aiodata.integrations.publishing import Readable, check_readable, checked_name, publish
from aiodata.log import logger

try:
    from nats import errors
    from nats.aio.msg import Msg
    from nats.js import JetStreamContext
    from nats.js.api import AckPolicy, ConsumerConfig
    from nats.js.errors import NoStreamResponseError, NotFoundError, ServiceUnavailableError
except ImportError as error:
    raise ImportError("NATS needs nats-py: pip install nats-py") from error

__all__ = ["read_stream", "write_stream"]


_QUIET_SECONDS = 5.0  # how long one request waits for a message
_BACKLOG_SECONDS = 0.25  # the same when messages were waiting, which others may have taken
_ANSWER_SECONDS = 2.0
_BACKOFF_SECONDS = 0.1
_MESSAGE_ID = "Nats-Msg-Id"
# While the client reconnects, or the server starts. The client itself decides when to give up.
_PASSING = (TimeoutError, errors.NoRespondersError, errors.OutboundBufferLimitError)


def read_stream(
    js: JetStreamContext,
    stream: str,
    consumer: str,
    *,
    config: ConsumerConfig | None = None,
    count: int = 256,
    name: str | None = None,
) -> Dataset[Msg]:
    """nats-py's messages from the durable pull `consumer` of `stream`, without end.

    Each is acknowledged as soon as it is finished, and until then its lease is extended. Readers
    of the same consumer share its messages. A missing consumer is created with `config`. Up to
    `count` messages are fetched at a time.

    >>> async def show(js):
    ...     async for message in read_stream(js, "ORDERS", "billing"):
    ...         print(message.subject, message.data)
    """
    if config is not None and not isinstance(config, ConsumerConfig):
        raise TypeError(f"config must be a nats.js.api.ConsumerConfig, got {config!r}")
    make = partial(
        _Stream,
        _checked_context(js),
        checked_name("stream", stream),
        checked_name("consumer", consumer),
        config or ConsumerConfig(),
        arguments.integer("count", count, 1),
    )
    return Dataset.from_source(make, name=name or "read_stream")


async def write_stream(
    ds: Readable,
    js: JetStreamContext,
    subject: str | Callable[[Any], str],
    *,
    message_id: Callable[[Any], str] | None = None,
    batch_size: int = 512,
    reconnect_for: float | None = 60.0,
) -> int:
    """Publishes each element, and returns how many there were. Pass `ds.open()` to drain it.

    An element is bytes, text, or a message, which keeps its own headers. `subject` may be a
    function of the element. It sends what is ready, up to `batch_size`, and a source is
    acknowledged once a stream has stored that. What is not answered is sent again for
    `reconnect_for` seconds, under the same `message_id(element)`, so that the server drops repeats.

    >>> async def copy(js):
    ...     await write_stream(read_stream(js, "IN", "copy"), js, "out.copied")
    """
    check_readable(ds)
    _checked_context(js)
    if not callable(subject):
        checked_name("subject", subject)
    if message_id is not None and not callable(message_id):
        raise TypeError(f"message_id must be a function of the element, got {message_id!r}")
    batch_size = arguments.integer("batch_size", batch_size, 1)
    patience = arguments.optional_seconds("reconnect_for", reconnect_for, allow_zero=True)
    writer = _Writer(js, subject, message_id, math.inf if patience is None else patience)
    return await publish(ds, writer.send, batch_size)


def _checked_context(js: Any) -> JetStreamContext:
    if not isinstance(js, JetStreamContext):
        raise TypeError(f"js must be what client.jetstream() returns, got a {type(js).__name__}")
    return js


def _number(message: Msg) -> int:
    return int(message.metadata.sequence.stream)


class _Stream(Source[Msg]):
    ack_order = "any"

    def __init__(
        self, js: JetStreamContext, stream: str, consumer: str, config: ConsumerConfig, count: int
    ) -> None:
        self._js = js
        self._stream = stream
        self._consumer = consumer
        self._config = config
        self._count = count
        self._in_work: dict[int, Msg] = {}  # by number in the stream
        self._backlog = 0  # as the last message told it
        self._most_in_work = math.inf  # past this the server sends no more

    async def open(self) -> None:
        config = copy.copy(self._config)  # the client writes to it
        if config.max_ack_pending is None:
            config.max_ack_pending = -1  # Options.max_unacked is the limit, and batches know of it
        self._subscription = await self._js.pull_subscribe(
            config.filter_subject or "", self._consumer, self._stream, config
        )
        try:
            found = (await self._subscription.consumer_info()).config
            if found.ack_policy != AckPolicy.EXPLICIT or found.deliver_subject:
                raise AiodataError(
                    f"the consumer {self._consumer!r} must be a pull consumer with the ack policy "
                    "'explicit', since its messages are acknowledged one by one"
                )
        except BaseException:
            await self._subscription.unsubscribe()
            raise
        if found.max_ack_pending and found.max_ack_pending > 0:
            self._most_in_work = found.max_ack_pending
        lease = min([found.ack_wait or 30.0, *(found.backoff or ())])
        self._renewer = asyncio.create_task(self._keep_leases(lease / 4))

    async def read(self) -> list[Msg]:
        # The client holds messages back until it has as many as were asked for.
        wanted = min(self._count, self._backlog)
        try:
            fetched = await self._subscription.fetch(
                wanted or 1, _BACKLOG_SECONDS if wanted else _QUIET_SECONDS
            )
        except (*_PASSING, ServiceUnavailableError):
            self._backlog = 0
            if not wanted:
                await self._look_for_cause()
            return []
        self._backlog = fetched[-1].metadata.num_pending
        return [message for message in fetched if self._admit(message)]

    def _admit(self, message: Msg) -> bool:
        number = _number(message)
        if (earlier := self._in_work.get(number)) is not None and not earlier.is_acked:
            self.record("duplicate")  # its lease ran out, and the first copy's ack will do
            return False
        if message.metadata.num_delivered > 1:
            self.record("redelivered")
        self._in_work[number] = message
        return True

    async def _look_for_cause(self) -> None:
        """A consumer that was deleted, or is at its limit, looks like a quiet one."""
        if len(self._in_work) >= self._most_in_work:
            logger.warning(
                "nats: %d messages are in work, which is the max_ack_pending of consumer %r, so "
                "no more come. Raise it, or set Options.max_unacked to it",
                *(len(self._in_work), self._consumer),
            )
        try:
            await self._subscription.consumer_info()
        except (*_PASSING, ServiceUnavailableError):
            await anyio.sleep(_BACKOFF_SECONDS)

    async def _keep_leases(self, interval: float) -> None:
        old: list[Msg] = []
        while True:
            await anyio.sleep(interval)
            with contextlib.suppress(errors.Error):  # `read` and `ack` meet it too, if it lasts
                for message in old:
                    if not message.is_acked:
                        await message.in_progress()
            old = list(self._in_work.values())

    async def ack(self, elements: list[Msg]) -> None:
        # The user's own ack(), nak() or term() stands.
        *others, last = [message for message in elements if not message.is_acked] or [None]
        try:
            for message in filter(None, others):
                await message.ack()
            if last is not None:
                await last.ack_sync(_ANSWER_SECONDS)
        except _PASSING as error:
            self.record("ack_failed")
            logger.warning("nats: messages may come again, as an ack failed: %r", error)
        for message in elements:
            if self._in_work.get(number := _number(message)) is message:
                del self._in_work[number]

    async def aclose(self) -> None:
        self._renewer.cancel()
        await asyncio.wait([self._renewer])
        with contextlib.suppress(errors.Error):  # the leases run out by themselves
            await self._subscription.unsubscribe()
            if self._in_work:
                # This makes the server drop our last request. It would spend a message on that.
                await self._subscription.consumer_info()
            for message in self._in_work.values():
                if not message.is_acked:
                    await message.nak()  # so that another reader gets it at once


_Outgoing = tuple[str, bytes, dict[str, str]]  # subject, data and headers


class _Writer:
    def __init__(
        self,
        js: JetStreamContext,
        subject: str | Callable[[Any], str],
        message_id: Callable[[Any], str] | None,
        patience: float,
    ) -> None:
        self._js = js
        self._subject = subject
        self._message_id = message_id
        self._patience = patience
        self._own_id = uuid.uuid4().hex

    def _outgoing(self, element: Any, number: int) -> _Outgoing:
        data, headers = element, {}
        if isinstance(element, Msg):  # the server's own headers speak of the other stream
            data = element.data
            headers = {k: v for k, v in (element.headers or {}).items() if k[:5] != "Nats-"}
        if not isinstance(data, str | bytes | bytearray | memoryview):
            raise TypeError(f"element {number} must be bytes, text or a message, got {element!r}")
        own_id = f"{self._own_id}-{number}"
        headers[_MESSAGE_ID] = str(self._message_id(element)) if self._message_id else own_id
        subject = self._subject(element) if callable(self._subject) else self._subject
        checked_name(f"the subject of element {number}", subject)
        return subject, data.encode() if isinstance(data, str) else bytes(data), headers

    async def send(self, batch: list[Any], first: int) -> None:
        unsent = [self._outgoing(element, number) for number, element in enumerate(batch, first)]
        give_up_at = None
        while True:
            try:
                await self._try(unsent)
                return
            except (*_PASSING, NoStreamResponseError) as error:
                if isinstance(error, NoStreamResponseError):
                    error.add_note(f"aiodata: no stream took the subject {unsent[0][0]!r}")
                    await self._raise_unless_starting(error, unsent[0][0])
                give_up_at = give_up_at or anyio.current_time() + self._patience
                if anyio.current_time() >= give_up_at:
                    raise
                logger.warning("nats: sending %d messages again after %r", len(unsent), error)
            await anyio.sleep(_BACKOFF_SECONDS)

    async def _raise_unless_starting(self, error: Exception, subject: str) -> None:
        """A server that is starting gives the same answer as one with no such stream."""
        try:
            await self._js.find_stream_name_by_subject(subject)
        except NotFoundError:
            raise error from None
        except (*_PASSING, ServiceUnavailableError):
            pass

    async def _try(self, unsent: list[_Outgoing]) -> None:
        """Removes from the list all up to the first that was not stored."""
        answers: list[asyncio.Future[Any]] = []
        stored = 0
        try:
            for subject, data, headers in unsent:
                answers.append(await self._js.publish_async(subject, data, headers=headers))
            for answer in answers:
                if not answer.done():
                    await asyncio.wait_for(answer, _ANSWER_SECONDS)
                answer.result()
                stored += 1
        finally:
            del unsent[:stored]
            for answer in answers[stored:]:
                if not answer.cancel() and not answer.cancelled():
                    answer.exception()  # or asyncio would log it as never retrieved
