"""Redis streams: a source on a consumer group, and a writer. Both run on redis-py."""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from aiodata import AiodataError, Dataset, arguments, write
from aiodata.integrations import brokers
from aiodata.integrations.brokers import BrokerSink, BrokerSource, Position, Readable, checked_name

try:
    from redis import VERSION, exceptions
    from redis.asyncio import Redis
except ImportError as error:
    raise ImportError("Redis streams need redis: pip install redis") from error

__all__ = ["Entry", "read_stream", "write_stream"]

T = TypeVar("T")

_LEASE_SECONDS = 60.0
_IDS_AT_ONCE = 1000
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
    consumer: str | None = None,
    *,
    position: Position = "broker",
    count: int = 256,
    claim_after: float | None = _LEASE_SECONDS,
    reconnect_for: float | None = 60.0,
    skip_deleted: bool = False,
    name: str | None = None,
) -> Dataset[Entry]:
    """The entries of `stream`, without end. Each is acknowledged once it is finished.

    A missing group is created at the start of the stream. The entries that `consumer` left
    pending come first. Those of a consumer that has been gone for `claim_after` seconds are taken
    over; None takes none. With `position="checkpoint"` there is one reader, which needs no
    `consumer`: its position is part of the checkpoint, and `group` only hears of it.

    `count` entries are fetched at a time. A lost connection is tried again for `reconnect_for`
    seconds; None means for ever. Entries that were trimmed or deleted before they were finished
    are an error, unless `skip_deleted` is set.

    >>> async def show(client):
    ...     async for entry in read_stream(client, "orders", "billing", "worker-1"):
    ...         print(entry.id, entry.fields)
    """
    claim_after = arguments.optional_seconds("claim_after", claim_after)
    kind: Callable[..., _Stream] = RedisPosition
    if not brokers.in_checkpoint(position):
        consumer = checked_name("consumer", consumer)
        kind = partial(RedisMember, consumer=consumer, claim_after=claim_after)
    make = partial(
        kind,
        client=_checked_client(client),
        stream=checked_name("stream", stream),
        group=checked_name("group", group),
        count=arguments.integer("count", count, 1),
        patience=brokers.checked_patience(reconnect_for),
        skip_deleted=arguments.flag("skip_deleted", skip_deleted),
    )
    return Dataset.from_source(make, name=name or "read_stream")


async def write_stream(
    ds: Readable,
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
    client, stream = _checked_client(client), checked_name("stream", stream)
    maxlen = arguments.optional_integer("maxlen", maxlen, 0)
    batch_size = arguments.integer("batch_size", batch_size, 1)

    async def add(rows: list[dict[Any, Any]]) -> None:
        async with client.pipeline(transaction=False) as commands:
            for fields in rows:
                commands.xadd(stream, fields, maxlen=maxlen)
            await commands.execute()

    send = partial(_reconnecting, brokers.checked_patience(reconnect_for), add)
    return await write(ds, partial(BrokerSink, _fields, send, batch_size))


def _checked_client(client: Any) -> Redis:
    if not isinstance(client, Redis):
        raise brokers.wrong_type("client", "a redis.asyncio.Redis", client)
    return client


async def _reconnecting(patience: float, command: Callable[..., Awaitable[T]], *args: Any) -> T:
    retries = brokers.Retries("redis", patience)
    while True:
        try:
            return await command(*args)
        except _LASTING:
            raise
        except _PASSING as error:
            await retries.wait_or_raise(error)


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


def _order(entry_id: bytes | str) -> tuple[int, ...]:
    return tuple(map(int, _text(entry_id).split("-")))


def _removed(stream: dict[str, Any]) -> int | None:
    """How many entries a stream has lost in all, from XINFO. Redis counts since version 7."""
    return stream["entries-added"] - stream["length"] if "entries-added" in stream else None


def _starts_after(stream: dict[str, Any], entry_id: bytes | str) -> bool:
    """Whether the stream has had later entries, and has none left up to this one."""
    first = stream["first-entry"][0] if stream["length"] else stream["last-generated-id"]
    return _order(first) > _order(entry_id)


@dataclass(kw_only=True, eq=False, repr=False)
class _Stream(BrokerSource[Entry]):
    client: Any
    stream: str
    group: str
    patience: float
    passing = (exceptions.RedisError,)

    async def _open(self) -> None:
        await _reconnecting(self.patience, self._prepare)

    async def _read(self) -> list[Entry]:
        try:
            return await _reconnecting(self.patience, self._fetch)
        except exceptions.ResponseError as error:
            if "NOGROUP" not in str(error) and "no such key" not in str(error):
                raise
            raise AiodataError(
                f"the stream {self.stream!r} or its group {self.group!r} was deleted while it "
                "was read, and with it the record of what is finished. If the server restarted, "
                "turn on its appendonly setting"
            ) from error

    async def _prepare(self) -> None:
        raise NotImplementedError

    async def _fetch(self) -> list[Entry]:
        raise NotImplementedError

    def _own_group(self, groups: list[dict[str, Any]]) -> dict[str, Any]:
        """From XINFO GROUPS. Empty if it is missing."""
        return next((each for each in groups if _text(each["name"]) == self.group), {})

    async def _group_info(self) -> dict[str, Any]:
        return self._own_group(await self.client.xinfo_groups(self.stream))

    async def _make_group(self) -> None:
        """Only if it is missing: a server that is out of memory refuses even to try."""
        if not (await self.client.exists(self.stream) and await self._group_info()):
            try:
                await self.client.xgroup_create(self.stream, self.group, "0", mkstream=True)
            except exceptions.ResponseError as error:
                if "BUSYGROUP" not in str(error):
                    raise

    async def _wait_for_news(self, after: bytes | str, seconds: float = math.inf) -> None:
        """A plain XREAD takes nothing, so it is safe to cancel."""
        timeout = self.client.get_connection_kwargs().get("socket_timeout") or math.inf
        seconds = max(min(seconds, brokers.QUIET_SECONDS, timeout / 2), 0.001)
        await self.client.xread({self.stream: after}, 1, math.ceil(1000 * seconds))


@dataclass(kw_only=True, eq=False, repr=False)
class RedisMember(_Stream):
    """A consumer of a group. A command that takes entries never blocks, so a drain can await it."""

    consumer: str
    claim_after: float | None
    _replayed_to: str | None = "0"  # None once its own pending entries are through
    _quiet_after: bytes | str | None = None  # the newest id, if there was nothing to take
    _in_work: set[str] = field(default_factory=set)
    _old: set[str] = field(default_factory=set)  # in work at the last renewal
    _acknowledged: list[str] = field(default_factory=list)
    _claimed_to = "0-0"
    _skipped = 0

    def identity(self) -> Hashable:
        settings = self.client.get_connection_kwargs()
        server = [settings.get(name) for name in ("host", "port", "path", "db")]
        return "redis", *server[:3], server[3] or 0, self.stream, self.group

    async def _open(self) -> None:
        await super()._open()
        self._next_claim = -math.inf if self.claim_after else math.inf
        self._every(min(self.claim_after or math.inf, _LEASE_SECONDS) / 4, self._renew_leases)

    async def _prepare(self) -> None:
        await self._make_group()
        self._check_unread(await self.client.xinfo_stream(self.stream), await self._group_info())

    def _check_unread(self, stream: dict[str, Any], group: dict[str, Any]) -> None:
        """Redis passes over trimmed entries without a word. `stream` must be the older answer."""
        if (removed := _removed(stream)) is None or (read := group.get("entries-read")) is None:
            return
        lost = removed - read - self._skipped
        if _starts_after(stream, group["last-delivered-id"]) and lost > 0:
            self._report_deleted(
                lost,
                f"{lost} entries were trimmed from {self.stream!r} before the group "
                f"{self.group!r} had read them",
            )
            self._skipped += lost

    def _count_lag(self, stream: dict[str, Any], group: dict[str, Any], taken: int = 0) -> None:
        lag = group.get("lag")
        self.lag = None if lag is None else max(0, min(lag, stream["length"]) - taken)

    async def _look_at_lag(self) -> None:
        self._count_lag(await self.client.xinfo_stream(self.stream), await self._group_info())

    async def _renew_leases(self) -> None:
        """Claiming its own entries makes them young again, so that nobody else claims them."""
        held = self._in_work.difference(self._acknowledged)
        ids, self._old = list(self._old & held), held
        claim = partial(self.client.xclaim, self.stream, self.group, self.consumer, 0)
        for start in range(0, len(ids), _IDS_AT_ONCE):
            await claim(ids[start : start + _IDS_AT_ONCE], justid=True)

    async def _fetch(self) -> list[Entry]:
        if (after := self._quiet_after) is not None:
            self._quiet_after = None
            await self._wait_for_news(after, self._next_claim - monotonic())
        # Redis counts what is taken as delivered, so a drain should get it.
        return await brokers.finishing(self._take())

    async def _take(self) -> list[Entry]:
        # Forgotten only between commands: an answer may still name an entry as pending.
        self._in_work.difference_update(self._acknowledged)
        self._acknowledged.clear()
        try:
            if self._replayed_to is not None:
                rows = await self._replay()
            elif monotonic() >= self._next_claim:
                rows = await self._claim()
            else:
                rows = await self._read_new()
            entries = [Entry(_text(key), fields) for key, fields in rows]
            entries = [entry for entry in entries if entry.id not in self._in_work]
            if deleted := [entry.id for entry in entries if not entry.fields]:
                self._report_deleted(
                    len(deleted),
                    f"{len(deleted)} pending entries were deleted from {self.stream!r} "
                    f"unfinished, the first of them {deleted[0]}",
                )
                await self.client.xack(self.stream, self.group, *deleted)
                entries = [entry for entry in entries if entry.fields]
        except exceptions.RedisError:
            self._replayed_to = "0"  # the entries of an answer that was lost are pending
            raise
        self._in_work.update(entry.id for entry in entries)
        return entries

    async def _replay(self) -> list[Any]:
        after = {self.stream: self._replayed_to}
        rows = _rows(await self.client.xreadgroup(self.group, self.consumer, after, self.count))
        self._replayed_to = _text(rows[-1][0]) if rows else None
        return rows

    async def _claim(self) -> list[Any]:
        assert self.claim_after is not None
        idle_ms = math.ceil(1000 * self.claim_after)
        commands = self.client.pipeline(transaction=False).xautoclaim(
            self.stream, self.group, self.consumer, idle_ms, self._claimed_to, self.count
        )
        (reply,) = await _execute_once(self.client, commands)
        self._claimed_to = _text(reply[0])
        if self._claimed_to == "0-0":
            self._next_claim = monotonic() + self.claim_after / 2
        deleted = [(key, None) for keys in reply[2:] for key in keys]  # since Redis 7
        return [row for row in reply[1] if row[0] is not None] + deleted

    async def _read_new(self) -> list[Any]:
        commands = self.client.pipeline(transaction=False)
        commands.xinfo_stream(self.stream).xinfo_groups(self.stream)
        commands.xreadgroup(self.group, self.consumer, {self.stream: ">"}, self.count)
        stream, groups, reply = await _execute_once(self.client, commands)
        self._check_unread(stream, group := self._own_group(groups))
        if len(rows := _rows(reply)) < self.count:
            self._quiet_after = rows[-1][0] if rows else stream["last-generated-id"]
        self._count_lag(stream, group, len(rows))
        return rows

    async def ack(self, elements: list[Entry]) -> None:
        ids = [entry.id for entry in elements]
        await _reconnecting(self.patience, self.client.xack, self.stream, self.group, *ids)
        self._acknowledged += ids


@dataclass(kw_only=True, eq=False, repr=False)
class RedisPosition(_Stream):
    """The one reader of a stream, with its position in the checkpoint."""

    _position: str = "0-0"  # the id of the last entry that it has passed
    _passed: int | None = None  # how many entries the stream has had up to there
    _unconfirmed: deque[tuple[str, int | None]] = field(default_factory=deque)  # both, by read
    _is_quiet = False

    def _name(self) -> str:
        return f"the Redis stream {self.stream!r}"

    def get_state(self) -> dict[str, Any]:
        return brokers.new_state(self._name(), id=self._position, passed=self._passed)

    def set_state(self, state: dict[str, Any]) -> None:
        brokers.check_state(state, self._name())
        self._position, self._passed = state["id"], state["passed"]

    async def _prepare(self) -> None:
        await self._make_group()
        if (await self._group_info()).get("consumers"):
            raise AiodataError(
                f'position="checkpoint" sets the position of its group, but {self.group!r} has '
                "consumers of its own. Name another group"
            )
        if self._position != "0-0":
            self._check_position(await self.client.xinfo_stream(self.stream))
            await self._tell_group(self._position, self._passed)

    def _check_position(self, stream: dict[str, Any]) -> None:
        removed = _removed(stream)
        if self._position == "0-0" and self._passed is None:  # a new job starts with what there is
            self._passed = removed
            return
        is_ahead = _order(self._position) > _order(stream["last-generated-id"])
        may_have_gap = removed is None or removed != self._passed
        if is_ahead or (may_have_gap and _starts_after(stream, self._position)):
            self._report_deleted(
                max(0, (removed or 0) - (self._passed or 0)),
                f"{self._name()} does not have the entries after {self._position}, where reading "
                "should go on",
            )
            self._position, self._passed = "0-0" if is_ahead else self._position, removed

    def _count_lag(self, stream: dict[str, Any]) -> None:
        if self._passed is not None and "entries-added" in stream:
            self.lag = max(0, min(stream["entries-added"] - self._passed, stream["length"]))

    async def _look_at_lag(self) -> None:
        self._count_lag(await self.client.xinfo_stream(self.stream))

    async def _fetch(self) -> list[Entry]:
        if self._is_quiet:
            await self._wait_for_news(self._position)
        commands = self.client.pipeline(transaction=False).xinfo_stream(self.stream)
        commands.xread({self.stream: self._position}, self.count)
        stream, reply = await _execute_once(self.client, commands)
        asked_after = self._position
        self._check_position(stream)
        if self._position != asked_after:
            return []
        entries = [Entry(_text(key), fields) for key, fields in _rows(reply)]
        self._is_quiet = len(entries) < self.count
        if entries:
            self._position = entries[-1].id
            self._passed = None if self._passed is None else self._passed + len(entries)
        newest = _text(stream["last-generated-id"])
        if self._is_quiet and _order(self._position) <= _order(newest):
            # Entries that XDEL took were not counted as they went by.
            self._position, self._passed = newest, stream.get("entries-added")
        if entries:
            self._unconfirmed.append((entries[-1].id, self._passed))
        self._count_lag(stream)
        return entries

    async def ack(self, elements: list[Entry]) -> None:
        finished, reached = _order(elements[-1].id), None
        while self._unconfirmed and _order(self._unconfirmed[0][0]) <= finished:
            reached = self._unconfirmed.popleft()
        if reached is not None:
            await _reconnecting(self.patience, self._tell_group, *reached)

    async def _tell_group(self, position: str, passed: int | None) -> None:
        await self.client.xgroup_setid(self.stream, self.group, position, passed)


def _fields(number: int, element: Any) -> dict[Any, Any]:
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
