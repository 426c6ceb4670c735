"""NATS JetStream: a source on a pull consumer, and a writer. Both run on nats-py."""

import asyncio
import contextlib
import sys
import uuid
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from time import monotonic
from typing import Any

from aiodata import AiodataError, Dataset, arguments, write
from aiodata.errors import add_note
from aiodata.integrations import brokers
from aiodata.integrations.brokers import BrokerSink, BrokerSource, Position, Readable, checked_name
from aiodata.log import logger

try:
    from nats import errors
    from nats.aio.msg import Msg
    from nats.js import JetStreamContext
    from nats.js.api import AckPolicy, ConsumerConfig, ConsumerInfo, DeliverPolicy, RetentionPolicy
    from nats.js.errors import (
        APIError,
        NoStreamResponseError,
        NotFoundError,
        ServiceUnavailableError,
        TooManyStalledMsgsError,
    )
except ImportError as error:
    raise ImportError("NATS needs nats-py: pip install nats-py") from error

__all__ = ["read_stream", "write_stream"]

_BACKLOG_SECONDS = 0.25  # how long a fetch waits for messages that others may have taken
_SHORTEST_WAIT_SECONDS = 0.001  # the least max_expires that a server allows
_PROBE_SECONDS = 5.0  # how often a fetch tries to ask for more again
_ANSWER_SECONDS = 2.0
_BACKOFF_SECONDS = 0.1
_LARGEST_BATCH = 1000  # well below the client's limit on unanswered messages
_YEAR_SECONDS = 365 * 24 * 3600
_MESSAGE_ID = "Nats-Msg-Id"
_OURS = "aiodata keeps this consumer's position in a checkpoint"
_NOT_READY, _TOO_BUSY = 10008, 429  # the server's codes for a refusal that passes
# While the client reconnects, or the server starts. The client itself decides when to give up.
_PASSING = (TimeoutError, errors.NoRespondersError, errors.OutboundBufferLimitError)
_UNAVAILABLE = (*_PASSING, ServiceUnavailableError)

_Outgoing = tuple[str, bytes, dict[str, str]]  # subject, data and headers


def read_stream(
    js: JetStreamContext,
    stream: str,
    consumer: str,
    *,
    position: Position = "broker",
    config: ConsumerConfig | None = None,
    count: int = 256,
    skip_deleted: bool = False,
    name: str | None = None,
) -> Dataset[Msg]:
    """nats-py's messages from the durable pull `consumer` of `stream`, without end.

    Each is acknowledged as soon as it is finished, and until then its lease is extended. Readers
    of the same consumer share its messages. A missing consumer is created with `config`, whose
    `max_ack_pending` is unlimited by default. Up to `count` messages are fetched at a time.

    With `position="checkpoint"` there is one reader, which makes `consumer` anew at the position
    in the checkpoint. Its messages have no connection, so that a checkpoint can hold them. Those
    that the stream has dropped unread are an error, unless `skip_deleted` is set.

    >>> async def show(js):
    ...     async for message in read_stream(js, "ORDERS", "billing"):
    ...         print(message.subject, message.data)
    """
    if config is not None and not isinstance(config, ConsumerConfig):
        raise TypeError(f"config must be a nats.js.api.ConsumerConfig, got {config!r}")
    make = partial(
        NatsPosition if brokers.in_checkpoint(position) else NatsMember,
        js=_checked_context(js),
        stream=checked_name("stream", stream),
        consumer=checked_name("consumer", consumer),
        config=config or ConsumerConfig(),
        count=arguments.integer("count", count, 1),
        skip_deleted=arguments.flag("skip_deleted", skip_deleted),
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
    _checked_context(js)
    if not callable(subject):
        checked_name("subject", subject)
    if message_id is not None and not callable(message_id):
        raise TypeError(f"message_id must be a function of the element, got {message_id!r}")
    batch_size = min(arguments.integer("batch_size", batch_size, 1), _LARGEST_BATCH)
    message = partial(_outgoing, subject, message_id, uuid.uuid4().hex)
    send = partial(_publish, js, brokers.checked_patience(reconnect_for))
    return await write(ds, partial(BrokerSink, message, send, batch_size))


def _checked_context(js: Any) -> JetStreamContext:
    if not isinstance(js, JetStreamContext):
        raise brokers.wrong_type("js", "what client.jetstream() returns", js)
    return js


def _number(message: Msg) -> int:
    return int(message.metadata.sequence.stream)


@dataclass(kw_only=True, eq=False, repr=False)
class _Consumer(BrokerSource[Msg]):
    """Fetches within the consumer's max_batch and max_expires.

    nats-py shows neither limit, and makes a refused fetch look like an empty one. So a fetch that
    gets nothing while messages wait halves what the next asks for. Now and then that is doubled.
    """

    js: JetStreamContext
    stream: str
    consumer: str
    config: ConsumerConfig
    _subscription: Any = None
    _max_batch: int = sys.maxsize
    _max_wait = brokers.QUIET_SECONDS
    _probe_at = 0.0
    _backlog = 0  # as the last message told it
    passing = (errors.Error, TimeoutError)

    async def _subscribe(self, **changes: Any) -> ConsumerInfo:
        config = replace(self.config, **changes)
        self._subscription = await self.js.pull_subscribe(
            config.filter_subject or "", self.consumer, self.stream, config
        )
        return await self._info()

    async def _unsubscribe(self) -> None:
        if self._subscription is not None:
            with contextlib.suppress(errors.Error):
                await self._subscription.unsubscribe()

    async def _info(self) -> ConsumerInfo:
        info = await self.js.consumer_info(self.stream, self.consumer)
        self.lag = info.num_pending
        return info

    _look_at_lag = _info

    async def _fetch(self) -> list[Msg]:
        # The client holds messages back until it has as many as were asked for.
        wanted = max(1, min(self.count, self._max_batch, self._backlog))
        wait = self._max_wait if wanted == 1 else min(self._max_wait, _BACKLOG_SECONDS)
        with contextlib.suppress(*_UNAVAILABLE):
            if fetched := await self._subscription.fetch(wanted, wait):
                self.lag = self._backlog = fetched[-1].metadata.num_pending
                self._ask_for_more()
                return list(fetched)
        self._backlog = 0
        try:
            info = await self._info()  # a deleted consumer looks like a quiet one, until this
            if 0 < (info.config.max_ack_pending or 0) <= info.num_ack_pending:
                self.request_flush()  # other readers may have some of those
            elif info.num_pending >= wanted:
                await self._ask_for_less(wanted)
            await self._found_nothing(info)
        except _UNAVAILABLE:
            await asyncio.sleep(_BACKOFF_SECONDS)
        return []

    def _ask_for_more(self) -> None:
        if monotonic() > self._probe_at:
            self._probe_at = monotonic() + _PROBE_SECONDS
            self._max_batch = min(self.count, 2 * self._max_batch)
            self._max_wait = min(brokers.QUIET_SECONDS, 2 * self._max_wait)

    async def _ask_for_less(self, wanted: int) -> None:
        self._probe_at = monotonic() + _PROBE_SECONDS
        if wanted > 1:
            self._max_batch = wanted // 2
        elif self._max_wait > _SHORTEST_WAIT_SECONDS:
            self._max_wait /= 2
        else:
            await asyncio.sleep(_BACKOFF_SECONDS)  # no limit is the cause: it may be paused

    async def _found_nothing(self, info: ConsumerInfo) -> None:
        pass

    async def _confirm(self, messages: list[Msg]) -> None:
        """Acknowledges them. The answer to the last stands for all, since they go in order."""
        try:
            for message in messages[:-1]:
                await message.ack()
            if messages:
                await messages[-1].ack_sync(_ANSWER_SECONDS)
        except _PASSING as error:
            self.record("ack_failed")
            logger.warning("nats: an ack for %r failed: %r", self.consumer, error)

    async def aclose(self) -> None:
        await super().aclose()
        await self._unsubscribe()


@dataclass(kw_only=True, eq=False, repr=False)
class NatsMember(_Consumer):
    """A reader of a consumer that keeps the position, and may have other readers."""

    _in_work: dict[int, Msg] = field(default_factory=dict)  # by number in the stream
    _old: list[Msg] = field(default_factory=list)  # in work at the last renewal
    ack_order = "any"

    def identity(self) -> Hashable:
        return self.js, self.stream, self.consumer

    async def _open(self) -> None:
        config = (await self._subscribe(max_ack_pending=self.config.max_ack_pending or -1)).config
        if config.ack_policy != AckPolicy.EXPLICIT or config.deliver_subject:
            raise AiodataError(
                f"the consumer {self.consumer!r} must be a pull consumer with the ack policy "
                "'explicit', since its messages are acknowledged one by one"
            )
        self._most_pending = config.max_ack_pending or 0
        self._every(min([config.ack_wait or 30.0, *(config.backoff or ())]) / 4, self._renew_leases)

    async def _read(self) -> list[Msg]:
        if 0 < self._most_pending <= len(self._in_work):
            self.request_flush()
        return [message for message in await self._fetch() if self._admit(message)]

    def _admit(self, message: Msg) -> bool:
        number = _number(message)
        if (earlier := self._in_work.get(number)) is not None and not earlier.is_acked:
            self.record("duplicate")  # its lease ran out, and the first copy's ack will do
            return False
        if message.metadata.num_delivered > 1:
            self.record("redelivered")
        self._in_work[number] = message
        return True

    async def _renew_leases(self) -> None:
        old, self._old = self._old, list(self._in_work.values())
        for message in old:
            if not message.is_acked:
                await message.in_progress()

    async def ack(self, elements: list[Msg]) -> None:
        # The user's own ack(), nak() or term() stands.
        await self._confirm([message for message in elements if not message.is_acked])
        for message in elements:
            if self._in_work.get(number := _number(message)) is message:
                del self._in_work[number]

    async def aclose(self) -> None:
        await super().aclose()
        with contextlib.suppress(errors.Error):  # the leases run out by themselves
            if self._in_work:
                # This makes the server drop our last request. It would spend a message on that.
                await self._info()
            for message in self._in_work.values():
                if not message.is_acked:
                    await message.nak()  # so that another reader gets it at once


@dataclass(kw_only=True, eq=False, repr=False)
class NatsPosition(_Consumer):
    """The one reader of a consumer, which it makes anew wherever deliveries went missing."""

    _position: int | None = None  # the last number in the stream that it has passed
    _newest: int = 0  # the stream's last number, when a fetch last found nothing
    _unconfirmed: deque[Msg] = field(default_factory=deque)  # the last message of each read

    def _name(self) -> str:
        return f"the NATS stream {self.stream!r}"

    def get_state(self) -> dict[str, Any]:
        return brokers.new_state(self._name(), sequence=self._position)

    def set_state(self, state: dict[str, Any]) -> None:
        brokers.check_state(state, self._name())
        self._position = state["sequence"]

    async def _open(self) -> None:
        retention = (await self.js.stream_info(self.stream)).config.retention
        if retention != RetentionPolicy.LIMITS:
            raise AiodataError(
                f"{self._name()} drops messages by its consumers' acks, so it cannot go back to "
                'a checkpoint. Give it the retention "limits", or use position="broker"'
            )
        await self._start_over()

    def _check(self, config: ConsumerConfig) -> None:
        if config.description != _OURS:
            raise AiodataError(
                f'position="checkpoint" makes its consumer anew, but {self.consumer!r} was made '
                "by something else. Name a consumer that does not exist"
            )

    async def _start_over(self) -> None:
        await self._unsubscribe()
        if self._position is not None:
            self._position, _ = await self._going_on_from(self._position)
        with contextlib.suppress(NotFoundError):
            self._check((await self._info()).config)
            await self.js.delete_consumer(self.stream, self.consumer)
        start: dict[str, Any] = {}
        if self._position is not None:
            start = {"deliver_policy": DeliverPolicy.BY_START_SEQUENCE, "opt_start_time": None}
            start["opt_start_seq"] = self._position + 1
        leases = {"ack_wait": _YEAR_SECONDS, "backoff": None, "max_ack_pending": -1}
        info = await self._subscribe(description=_OURS, ack_policy=AckPolicy.ALL, **leases, **start)
        self._check(info.config)
        if self._position is None and self.config.deliver_policy != DeliverPolicy.ALL:
            self._position = info.delivered.stream_seq
        self._delivered, self._is_broken, self._newest = 0, False, 0
        self._unconfirmed.clear()

    async def _going_on_from(self, position: int) -> tuple[int, int]:
        """The position, checked against what the stream still has, and the stream's last number."""
        state = (await self.js.stream_info(self.stream)).state
        if state.first_seq - 1 <= position <= state.last_seq:
            return position, state.last_seq
        self._report_deleted(
            max(0, state.first_seq - 1 - position),
            f"{self._name()} does not have the message {position + 1}, where reading should go "
            f"on. Its oldest is {state.first_seq}, and its newest {state.last_seq}",
        )
        return max(0, state.first_seq - 1), state.last_seq

    async def _read(self) -> list[Msg]:
        try:
            if self._is_broken:
                await self._start_over()
            return await self._read_in_order()
        except _UNAVAILABLE as error:
            self._is_broken = True
            logger.warning("nats: making the consumer %r again after %r", self.consumer, error)
            await asyncio.sleep(_BACKOFF_SECONDS)
            return []

    async def _read_in_order(self) -> list[Msg]:
        messages: list[Msg] = []
        for message in await self._fetch():
            numbers = message.metadata.sequence
            if numbers.consumer != self._delivered + 1 or message.metadata.num_delivered > 1:
                self._is_broken = True
                break
            self._delivered += 1
            messages.append(message)
        if not messages:
            return []
        before = self._position
        for number in map(_number, messages):
            if before is not None and number > before + 1:
                await self._going_on_from(before)  # later gaps are further from the stream's start
                break
            before = number
        self._position = _number(messages[-1])
        self._unconfirmed.append(messages[-1])
        return [Msg(None, each.subject, each.reply, each.data, each.headers) for each in messages]

    async def _found_nothing(self, info: ConsumerInfo) -> None:
        if info.delivered.consumer_seq != self._delivered:
            self._is_broken = True
        elif self._position is None:
            self._position = info.delivered.stream_seq
        elif not info.num_pending:
            # It passes other subjects' messages, so that their expiry is not taken for a loss.
            position, newest = await self._going_on_from(self._position)
            self._position, self._newest = max(position, self._newest), newest

    async def ack(self, elements: list[Msg]) -> None:
        finished, last = _number(elements[-1]), []
        while self._unconfirmed and _number(self._unconfirmed[0]) <= finished:
            last = [self._unconfirmed.popleft()]
        await self._confirm(last)


def _outgoing(subject: Any, message_id: Any, own_id: str, number: int, element: Any) -> _Outgoing:
    data, headers = element, {}
    if isinstance(element, Msg):  # the server's own headers speak of the other stream
        data = element.data
        headers = {k: v for k, v in (element.headers or {}).items() if k[:5] != "Nats-"}
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise TypeError(f"element {number} must be bytes, text or a message, got {element!r}")
    given = f"{own_id}-{number}" if message_id is None else message_id(element)
    headers[_MESSAGE_ID] = text = str(given)
    # Ids that a header would change may collide, and the server would drop them as repeats.
    if given is None or text.strip().splitlines() != [text]:
        raise ValueError(
            f"the message_id of element {number} must be one line of text, with no white "
            f"space around it, got {given!r}"
        )
    subject = subject(element) if callable(subject) else subject
    if checked_name(f"the subject of element {number}", subject).split() != [subject]:
        raise ValueError(f"the subject of element {number} has white space: {subject!r}")
    return subject, data.encode() if isinstance(data, str) else bytes(data), headers


async def _publish(js: JetStreamContext, patience: float, unsent: list[_Outgoing]) -> None:
    retries = brokers.Retries("nats", patience)
    while unsent := await _publish_quickly(js, unsent):
        sends = [js.publish(to, data, _ANSWER_SECONDS, headers=head) for to, data, head in unsent]
        answers = zip(unsent, await asyncio.gather(*sends, return_exceptions=True), strict=True)
        if not (failed := [(sent, got) for sent, got in answers if isinstance(got, BaseException)]):
            return
        # The first error of each kind is enough to judge by.
        for (subject, _, _), error in {type(pair[1]): pair for pair in failed[::-1]}.values():
            add_note(error, f"no stream took the subject {subject!r}")
            if not await _may_pass(js, error, subject):
                raise error
        await retries.wait_or_raise(failed[0][1])
        unsent = [message for message, _ in failed]


async def _publish_quickly(js: JetStreamContext, unsent: list[_Outgoing]) -> list[_Outgoing]:
    """Gives those that were not stored.

    `publish_async` is twice as fast as `publish`, but some versions of nats-py hide its refusal.
    """
    answers: list[asyncio.Future[Any]] = []
    try:
        with contextlib.suppress(*_PASSING):
            for subject, data, headers in unsent:
                answers.append(await js.publish_async(subject, data, headers=headers))
            await asyncio.wait(answers, timeout=_ANSWER_SECONDS)
    except TooManyStalledMsgsError:
        raise asyncio.CancelledError from None  # which the client has turned into that
    finally:
        is_stored = [not each.cancel() and not each.exception() for each in answers]
    return [message for message, done in zip_longest(unsent, is_stored) if not done]


async def _may_pass(js: JetStreamContext, error: BaseException, subject: str) -> bool:
    if isinstance(error, APIError):
        return bool(error.err_code == _NOT_READY or error.code == _TOO_BUSY)
    if not isinstance(error, NoStreamResponseError):
        return isinstance(error, _PASSING)
    try:  # A server that is starting gives the same answer as one with no such stream.
        await js.find_stream_name_by_subject(subject)
    except NotFoundError:
        return False
    except _UNAVAILABLE:
        pass
    return True
