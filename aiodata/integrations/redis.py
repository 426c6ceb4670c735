"""Redis streams: an acknowledging source on a consumer group, and a batched writer."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import runs
from aiodata.engine.running.iterator import ChunkIterator, DatasetIterator
from aiodata.engine.stages.live.acknowledge import Acknowledge
from aiodata.integrations.publishing import check_readable, checked_name
from aiodata.log import logger
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.optimizer.rule import loses_read_ahead

try:
    from redis import VERSION, exceptions
    from redis.asyncio import Redis
except ImportError as error:
    raise ImportError("Redis streams need redis: pip install redis") from error

__all__ = ["Entry", "read_stream", "write_stream"]

T = TypeVar("T")

_LONGEST_BLOCK_SECONDS = 2.0  # below the client's default socket timeout
_FIRST_BACKOFF_SECONDS = 0.05
_LONGEST_BACKOFF_SECONDS = 1.0
_CONNECTION_ARGUMENTS = ("XREADGROUP",) if VERSION[:2] < (5, 3) else ()
_PASSING = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError)
_LASTING = (exceptions.AuthenticationError, exceptions.AuthorizationError)


class Entry(NamedTuple):
    """One entry of a stream. Its fields are bytes, unless the client has `decode_responses`."""

    id: str
    """The id that Redis gave it, such as "1700000000000-0"."""
    fields: dict[Any, Any]
    """Its values, by name."""


def read_stream(
    client: Redis,
    stream: str,
    group: str,
    consumer: str,
    *,
    count: int = 256,
    claim_after: float | None = 60.0,
    reconnect_for: float | None = 60.0,
    name: str | None = None,
) -> Dataset[Entry]:
    """The entries of `stream`, without end. Each is acknowledged once it is finished.

    A missing group is created at the start of the stream. The entries that `consumer` left
    pending come first. Those that any consumer has left pending for `claim_after` seconds are
    taken over. `count` entries are fetched at a time. A lost connection is tried again for
    `reconnect_for` seconds; None means for ever.

    >>> async def show(client):
    ...     async for entry in read_stream(client, "orders", "billing", "worker-1"):
    ...         print(entry.id, entry.fields)
    """
    source = _ReadStream(
        client=_checked_client(client),
        stream=checked_name("stream", stream),
        group=checked_name("group", group),
        consumer=checked_name("consumer", consumer),
        count=arguments.integer("count", count, 1),
        claim_after=arguments.optional_seconds("claim_after", claim_after),
        reconnect_for=arguments.optional_seconds("reconnect_for", reconnect_for, allow_zero=True),
        name=name,
    )
    return Dataset(Acknowledge(inputs=(source,), internal=True))


async def write_stream(
    ds: Dataset[Any] | DatasetIterator[Any],
    client: Redis,
    stream: str,
    *,
    batch_size: int = 512,
    maxlen: int | None = None,
    reconnect_for: float | None = 60.0,
) -> int:
    """Appends each element, a dict of fields or an `Entry`, and returns how many there were.

    One round trip sends what is ready, up to `batch_size`. A source is acknowledged after Redis
    has answered. A batch whose answer was lost is sent again. `maxlen` trims the stream to about
    that length. Pass `ds.open()` to be able to drain it.

    >>> async def copy(client):
    ...     await write_stream(read_stream(client, "in", "copy", "one"), client, "out")
    """
    _checked_client(client)
    checked_name("stream", stream)
    batch_size = arguments.integer("batch_size", batch_size, 1)
    maxlen = arguments.optional_integer("maxlen", maxlen, 0)
    patience = arguments.optional_seconds("reconnect_for", reconnect_for, allow_zero=True)
    check_readable(ds)
    if isinstance(ds, Dataset):  # the next batch gathers during a round trip
        ds = (ds if loses_read_ahead(ds._node) else ds.prefetch(batch_size)).open(ack="manual")

    async def send(batch: list[Any]) -> None:
        async with client.pipeline(transaction=False) as commands:
            for fields in batch:
                commands.xadd(stream, fields, maxlen=maxlen)
            await commands.execute()

    written = 0
    async with ChunkIterator[Any](ds._pipeline) as it:
        while chunk := await it.next_chunk():
            rows = [_fields(element, number) for number, element in enumerate(chunk, written)]
            for start in range(0, len(rows), batch_size):
                await _reconnecting(partial(send, rows[start : start + batch_size]), patience)
            written += len(rows)
            it.ack()
    return written


def _checked_client(client: Any) -> Redis:
    if not isinstance(client, Redis):
        kind = f"{type(client).__module__}.{type(client).__name__}"  # its repr may hold a password
        raise TypeError(f"client must be a redis.asyncio.Redis, got a {kind}")
    return client


def _fields(element: Any, number: int) -> dict[Any, Any]:
    fields = element.fields if isinstance(element, Entry) else element
    if not isinstance(fields, Mapping) or not fields:
        raise TypeError(f"element {number} must be a dict with at least one field, got {element!r}")
    return {key: _plain(value, key, number) for key, value in fields.items()}


def _plain(value: Any, key: Any, number: int) -> Any:
    # The client writes a number's repr, which for NumPy's float is "np.float64(1.5)".
    plain = value.item() if type(value).__module__ == "numpy" and not value.shape else value
    if isinstance(plain, bytes | bytearray | memoryview | str) or type(plain) in (int, float):
        return plain
    raise TypeError(
        f"field {key!r} of element {number} must be bytes, text or a number, got {value!r}"
    )


async def _reconnecting(
    command: Callable[[], Awaitable[T]],
    patience: float | None,
    pause: Callable[[float], Awaitable[None]] = anyio.sleep,
) -> T:
    give_up_at, backoff = None, _FIRST_BACKOFF_SECONDS
    while True:
        try:
            return await command()
        except _PASSING as error:
            now = anyio.current_time()
            if give_up_at is None:
                give_up_at = math.inf if patience is None else now + patience
            if isinstance(error, _LASTING) or now >= give_up_at:
                raise
            kind = type(error).__name__  # its repr leaves out the message
            logger.warning("redis: trying again in %.2f s after %s: %s", backoff, kind, error)
        await pause(backoff)
        backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)


async def _execute_once(client: Any, commands: Any) -> list[Any]:
    """`commands.execute()` without the client's own retries, which would hide a lost answer."""
    pool, stack = client.connection_pool, commands.command_stack
    connection = await pool.get_connection(*_CONNECTION_ARGUMENTS)
    try:
        await connection.send_packed_command(connection.pack_commands(args for args, _ in stack))
        return [await client.parse_response(connection, args[0], **kw) for args, kw in stack]
    except BaseException:
        await connection.disconnect(nowait=True)  # it may have unread answers
        raise
    finally:
        await pool.release(connection)


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _rows(reply: Any) -> list[Any]:
    """The (id, fields) pairs in a read of one stream. Its shape depends on the protocol."""
    if not reply:
        return []
    rows: list[Any] = next(iter(reply.values())) if isinstance(reply, dict) else reply[0][1]
    return rows[0] if rows and isinstance(rows[0], list) else rows


@plan_node
class _ReadStream(Node):
    kind = "read_stream"
    declares = Trait.STREAMS | Trait.LIVE
    client: Redis
    stream: str
    group: str
    consumer: str
    count: int
    claim_after: float | None
    reconnect_for: float | None

    def queue(self) -> Hashable:
        return id(self.client), self.stream, self.group

    def arguments(self) -> Mapping[str, Any]:
        return {"stream": self.stream, "group": self.group, "consumer": self.consumer}


class _Drained(Exception):
    """A drain began while the stage was fetching, and it has nothing more to deliver."""


@runs(_ReadStream)
class _ReadStreamStage(BufferedStage):
    """A command that takes entries never blocks, so a drain can wait for its answer.

    The stage waits for news with a plain XREAD, which takes nothing and is safe to cancel.
    """

    node: _ReadStream

    def __init__(self, node: _ReadStream, context: Context) -> None:
        super().__init__(node, context)
        self._client: Any = node.client
        self._found_group = False
        self._replayed_to: str | None = "0"  # None once its own pending entries are through
        self._claimed_to = "0-0"
        self._next_claim = -math.inf if node.claim_after else math.inf
        self._in_flight: set[str] = set()
        self._acknowledged: list[str] = []
        self._idle = False
        self._scope: anyio.CancelScope | None = None

    async def produce(self) -> None:
        with contextlib.suppress(_Drained), anyio.CancelScope() as self._scope:
            while not self.drained:
                await self._idly(self.wait_until_asked)
                if entries := await _reconnecting(self._fetch, self.node.reconnect_for, self._nap):
                    self._in_flight.update(entry.id for entry in entries)
                    self.put(entries)

    async def _idly(self, wait: Callable[[], Awaitable[Any]]) -> None:
        """A wait that a drain may cancel."""
        if not self.drained:
            self._idle = True
            try:
                await wait()
            finally:
                self._idle = False
        if self.drained:
            raise _Drained

    async def _nap(self, seconds: float) -> None:
        await self._idly(partial(anyio.sleep, seconds))

    def drain(self) -> None:
        if self._idle:
            self.cancel()
            self.channel.close()

    def cancel(self) -> None:
        super().cancel()
        # The client may swallow a cancellation that arrives just as it has sent a command.
        if self._scope is not None:
            self._scope.deadline = min(self._scope.deadline, anyio.current_time() + 0.05)

    async def _fetch(self) -> list[Entry]:
        # Forgotten only between commands: an answer may still name an entry as pending.
        self._in_flight.difference_update(self._acknowledged)
        self._acknowledged.clear()
        try:
            if self._replayed_to is not None:
                rows = await self._replay()
            elif anyio.current_time() >= self._next_claim:
                rows = await self._claim()
            else:
                rows = await self._read_new()
            self._found_group = True
            return await self._usable(rows)
        except exceptions.RedisError as error:
            self._replayed_to = "0"  # the entries of an answer that was lost are pending
            if "NOGROUP" not in str(error) and "UNBLOCKED" not in str(error):
                raise
        await self._create_group()
        return []

    async def _create_group(self) -> None:
        """Only once it is missed: a server that is out of memory refuses even to try."""
        node = self.node
        if self._found_group:
            logger.warning("redis: the group %r is gone, and is created again", node.group)
        try:
            await self._client.xgroup_create(node.stream, node.group, id="0", mkstream=True)
        except exceptions.ResponseError as error:
            if "BUSYGROUP" not in str(error):
                raise

    async def _replay(self) -> list[Any]:
        node = self.node
        after = {node.stream: self._replayed_to}
        rows = _rows(await self._client.xreadgroup(node.group, node.consumer, after, node.count))
        self._replayed_to = _text(rows[-1][0]) if rows else None
        return rows

    async def _claim(self) -> list[Any]:
        node = self.node
        assert node.claim_after is not None
        idle_ms = math.ceil(1000 * node.claim_after)
        commands = self._client.pipeline(transaction=False).xautoclaim(
            node.stream, node.group, node.consumer, idle_ms, self._claimed_to, node.count
        )
        (reply,) = await _execute_once(self._client, commands)
        self._claimed_to = _text(reply[0])
        if self._claimed_to == "0-0":
            self._next_claim = anyio.current_time() + node.claim_after / 2
        deleted = [(key, None) for keys in reply[2:] for key in keys]  # since Redis 7
        return [row for row in reply[1] if row[0] is not None] + deleted

    async def _read_new(self) -> list[Any]:
        node = self.node
        commands = self._client.pipeline(transaction=False)
        commands.xrevrange(node.stream, count=1)
        commands.xreadgroup(node.group, node.consumer, {node.stream: ">"}, node.count)
        newest, reply = await _execute_once(self._client, commands)
        if not (rows := _rows(reply)):
            after = {node.stream: newest[0][0] if newest else "0"}
            await self._idly(partial(self._client.xread, after, 1, self._block_ms()))
        return rows

    def _block_ms(self) -> int:
        timeout = self._client.get_connection_kwargs().get("socket_timeout") or math.inf
        until_claim = self._next_claim - anyio.current_time()
        return math.ceil(1000 * max(min(_LONGEST_BLOCK_SECONDS, timeout / 2, until_claim), 0.001))

    async def _usable(self, rows: list[Any]) -> list[Entry]:
        node = self.node
        rows = [row for row in rows if _text(row[0]) not in self._in_flight]
        if deleted := [key for key, fields in rows if not fields]:
            await self._client.xack(node.stream, node.group, *deleted)
            self.meter.count("deleted", len(deleted))
            logger.warning(
                "redis: %d pending entries were deleted from %r unfinished",
                *(len(deleted), node.stream),
            )
        return [Entry(_text(key), fields) for key, fields in rows if fields]

    async def acknowledge(self, elements: list[Entry]) -> None:
        node, ids = self.node, [entry.id for entry in elements]
        xack = partial(self._client.xack, node.stream, node.group, *ids)
        await _reconnecting(xack, node.reconnect_for)
        self._acknowledged += ids
