"""Kafka: a source and a writer, on aiokafka."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import attrgetter
from time import monotonic
from typing import Any

import anyio

from aiodata import AiodataError, CheckpointError, Dataset, arguments, write
from aiodata.integrations import brokers
from aiodata.integrations.brokers import BrokerSink, BrokerSource, Position, Readable, checked_name
from aiodata.log import logger

try:
    from aiokafka import (
        AIOKafkaConsumer,
        AIOKafkaProducer,
        ConsumerRebalanceListener,
        ConsumerRecord,
        TopicPartition,
        errors,
    )
    from aiokafka.admin import AIOKafkaAdminClient
except ImportError as error:
    raise ImportError("Kafka needs aiokafka: pip install aiokafka") from error

__all__ = ["read_topic", "write_topic"]

_REQUEST_SECONDS = 5.0  # aiokafka would try a request for ever, and hold up a rebalance or a close
_RETRY_SECONDS = 0.1
_REJOIN_SECONDS = 5.0  # a rebalance allows this long beyond the handover
_REBALANCE_MS = 300_000  # the default of Kafka's own client
_WORKERS = "aiodata workers="
_READ_SECONDS = 0.5  # of work in one read, since a rebalance or a drain waits for it

_partition_of = attrgetter("partition")


def read_topic(
    servers: str | Sequence[str],
    topic: str,
    group: str,
    *,
    position: Position = "broker",
    count: int = 500,
    commit_every: float = 0.1,
    handover: float | None = None,
    skip_deleted: bool = False,
    name: str | None = None,
    **settings: Any,
) -> Dataset[Any]:
    """aiokafka's records of the partitions that `group` gives to this consumer, without end.

    Each partition's offset is committed up to its first unfinished record, at most once in
    `commit_every` seconds. With `position="checkpoint"` the offsets are part of the checkpoint
    and `auto_shard` deals the partitions; `group` is not joined, and only hears of the offsets.

    A rebalance waits for the records in work. With `handover` it waits that many seconds at most,
    and a partition's new owner then gets its unfinished records too. Up to `count` records are
    read at a time. Records that were deleted unread are an error, unless `skip_deleted` is set.

    `settings` go to `AIOKafkaConsumer`. `isolation_level` is "read_committed" by default.
    `auto_offset_reset` says only where a new group or job starts, by default at "earliest".
    `max_poll_interval_ms` has no effect: a consumer stays in its group however slow its work is.

    >>> read_topic("127.0.0.1:9092", "orders", "billing").cardinality()
    -2
    """
    handover = arguments.optional_seconds("handover", handover, allow_zero=True)
    start = settings.pop("auto_offset_reset", "earliest")
    rebalance_ms = max(_REBALANCE_MS, int(1000 * ((handover or 0) + _REJOIN_SECONDS)))
    defaults = {"isolation_level": "read_committed", "rebalance_timeout_ms": rebalance_ms}
    # By itself aiokafka would jump over deleted records, and leave the group during slow calls.
    overrides = {"auto_offset_reset": "none", "max_poll_interval_ms": sys.maxsize}
    own = {"group_id": checked_name("group", group), "enable_auto_commit": False}
    make = partial(
        KafkaPosition if brokers.in_checkpoint(position) else KafkaMember,
        topic=checked_name("topic", topic),
        settings=_checked_settings(AIOKafkaConsumer, servers, defaults | settings | overrides, own),
        start=arguments.choice("auto_offset_reset", start, ("earliest", "latest", "none")),
        count=arguments.integer("count", count, 1),
        commit_every=arguments.real("commit_every", commit_every, allow_zero=True),
        handover=handover,
        skip_deleted=arguments.flag("skip_deleted", skip_deleted),
    )
    return Dataset.from_source(make, name=name or "read_topic")


async def write_topic(
    ds: Readable,
    servers: str | Sequence[str],
    topic: str,
    *,
    key: Callable[[Any], Any] | None = None,
    batch_size: int = 4096,
    **settings: Any,
) -> int:
    """Sends each element, and returns how many there were. Pass `ds.open()` to be able to drain.

    An element is a value: bytes, text, or what a `value_serializer` takes. A record from
    `read_topic` keeps its key and headers. `key(element)` gives the key. It sends what is ready,
    up to `batch_size`, and a source is acknowledged once Kafka has stored that. `settings` go to
    `AIOKafkaProducer`, which is idempotent unless they say otherwise.

    >>> async def copy(servers):
    ...     await write_topic(read_topic(servers, "in", "copy"), servers, "out")
    """
    if key is not None and not callable(key):
        raise TypeError(f"key must be a function of the element, got {key!r}")
    defaults = {"enable_idempotence": settings.get("acks", "all") in ("all", -1)}
    settings = _checked_settings(AIOKafkaProducer, servers, defaults | settings, {})
    batch_size = arguments.integer("batch_size", batch_size, 1)
    topic = checked_name("topic", topic)
    return await write(ds, partial(_Writer, topic, settings, key, batch_size))


def _checked_settings(
    client: type, servers: Any, settings: dict[str, Any], own: dict[str, Any]
) -> dict[str, Any]:
    """Checked now, since the client is only made once the pipeline runs."""
    if not isinstance(servers, list | tuple):
        servers = checked_name("servers", servers).split(",")
    if not servers:
        raise ValueError("servers must hold at least one host:port, got none")
    servers = [checked_name("servers", each).strip() for each in servers]
    if any("@" in each for each in servers):  # aiokafka would show it in its errors
        raise ValueError(
            "servers must be host:port, with no user or password. "
            "Pass those as sasl_plain_username= and sasl_plain_password="
        )
    own = {"bootstrap_servers": servers, **own}
    known = inspect.signature(client).parameters
    for name in settings:
        if name in own:
            raise TypeError(f"{name} cannot be given: aiodata sets it")
        if name not in known:
            raise TypeError(f"{name} is no argument of this function, nor of {client.__name__}")
    return settings | own


async def _start(client: Any) -> None:
    """A start that is cancelled during its first request would leave that connection open."""
    await brokers.finishing(client.start())


@dataclass(slots=True)
class _Progress:
    """Where this consumer stands in one partition. Each offset is that of the next record."""

    read: int
    finished: int
    committed: int  # -1 until the group is known to have an offset
    end: int = 0  # of the partition, when the broker was last asked
    in_work: int = 0
    obsolete: int = 0  # the oldest of those in work, read before the offset jumped


@dataclass(kw_only=True, eq=False, repr=False)
class _Topic(BrokerSource[Any]):
    """Reads the partitions that a subclass takes, and commits their offsets in the background."""

    topic: str
    settings: dict[str, Any]
    start: str
    commit_every: float
    handover: float | None
    # Also of lost partitions, which may come back.
    _progress: dict[int, _Progress] = field(default_factory=dict)
    _owned: set[int] = field(default_factory=set)
    _lags: dict[int, int] = field(default_factory=dict)
    _committing: asyncio.Lock = field(default_factory=asyncio.Lock)
    _commit_due: asyncio.Event = field(default_factory=asyncio.Event)
    _read_at: float = field(default_factory=monotonic)
    _size = 1.0  # of the next read
    _note = ""  # is committed with each offset
    ack_order = _partition_of

    async def open(self) -> None:
        self._consumer = AIOKafkaConsumer(**self.settings)
        await super().open()
        self._every(self.commit_every, self._commit_when_due)

    async def _read(self) -> list[Any]:
        pace = _READ_SECONDS / max(monotonic() - self._read_at, _READ_SECONDS / 2)
        size = max(1.0, min(self.count, self._size * pace))
        fetched = {}
        try:
            fetched = await self._consumer.getmany(
                timeout_ms=1000 * brokers.QUIET_SECONDS, max_records=int(size)
            )
        except errors.NoOffsetForPartitionError:
            pass  # the partition is new, and is about to be given its first offset
        except errors.OffsetOutOfRangeError as error:
            await self._pass_deleted(error.args[0])
        records: list[Any] = []
        for place, run in fetched.items():
            progress = self._progress[place.partition]
            progress.read = run[-1].offset + 1
            progress.in_work += len(run)
            records += run
        # It grows only on full reads: a quiet topic says nothing of how fast the work is.
        self._size = size if len(records) == int(size) else min(size, self._size)
        self._read_at = monotonic()
        self._count_lag()
        return records

    async def _pass_deleted(self, offsets: dict[TopicPartition, int]) -> None:
        for place, oldest in (await self._consumer.beginning_offsets(list(offsets))).items():
            self._report_deleted(
                max(0, oldest - offsets[place]),
                f"partition {place.partition} of {self.topic!r} does not have the offset "
                f"{offsets[place]}, where reading should go on. Its oldest is {oldest}",
            )
            if place.partition in self._owned:
                self._start_at(place.partition, oldest)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):  # each step has a time limit of its own
            try:
                await super().aclose()
                await self._commit()
            finally:
                await self._consumer.stop()
        if not self._has_raised:
            self._raise_error()

    # Offsets.

    def _place(self, partition: int) -> TopicPartition:
        return TopicPartition(self.topic, partition)

    async def _first_offsets(self, partitions: Collection[int], start: str) -> dict[int, int]:
        if partitions and start == "none":
            raise errors.NoOffsetForPartitionError([self._place(each) for each in partitions])
        ask = self._consumer.end_offsets if start == "latest" else self._consumer.beginning_offsets
        offsets = await ask([self._place(each) for each in partitions])
        return {place.partition: offset for place, offset in offsets.items()}

    def _start_at(self, partition: int, offset: int, committed: int = -1) -> None:
        """The start is committed too. Else a restart at "latest" would skip what came between."""
        in_work = old.in_work if (old := self._progress.get(partition)) else 0
        self._progress[partition] = _Progress(offset, offset, committed, 0, in_work, in_work)
        self._consumer.seek(self._place(partition), offset)
        self._commit_due.set()

    async def _look_at_lag(self) -> None:
        try:
            ends = await self._first_offsets(self._owned, "latest")
        except errors.KafkaError:
            return  # aiokafka logs it, and reads meet it too if it lasts
        for partition in self._owned & ends.keys():
            progress = self._progress[partition]
            progress.end = ends[partition]
            if progress.finished == progress.read:
                # Transactions leave offsets that are no records, and must not pass for lost ones.
                at = await self._consumer.position(self._place(partition))
                progress.finished = progress.read = at
                self._commit_due.set()
        self._count_lag()

    def _count_lag(self) -> None:
        self._lags = {}
        for place in self._consumer.assignment():
            if place.partition in self._owned:
                progress = self._progress[place.partition]
                end = max(progress.end, self._consumer.last_stable_offset(place) or 0)
                self._lags[place.partition] = max(0, end - progress.read)
        self.lag = sum(self._lags.values())

    def is_behind(self, partition: Any) -> bool:
        return self._lags.get(partition) != 0

    async def _commit_when_due(self) -> None:
        await self._commit_due.wait()
        self._commit_due.clear()
        if not await self._commit():
            self._commit_due.set()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _commit(self) -> bool:
        async with self._committing:
            owned = {self._place(each): self._progress[each] for each in self._owned}
            offsets = {at: p.finished for at, p in owned.items() if p.finished > p.committed}
            if not offsets:
                return True
            try:
                with anyio.fail_after(_REQUEST_SECONDS):
                    await self._consumer.commit({p: (at, self._note) for p, at in offsets.items()})
            except (errors.CommitFailedError, TimeoutError) as error:
                self._commit_failed(error.__cause__ or error)
                return False
            for place, offset in offsets.items():
                owned[place].committed = offset
            return True

    def _commit_failed(self, cause: BaseException) -> None:
        self.record("commit_failed")
        logger.warning("kafka: a commit for %r failed: %r", self.topic, cause)


@dataclass(kw_only=True, eq=False, repr=False)
class KafkaMember(_Topic, ConsumerRebalanceListener):  # type: ignore[misc]
    """A member of a group. aiokafka's rebalance takes all partitions away, and deals them anew."""

    _changed: asyncio.Event = field(default_factory=asyncio.Event)
    _expelled = False

    def identity(self) -> Hashable:
        return "kafka", *self.settings["bootstrap_servers"], self.topic, self.settings["group_id"]

    async def _open(self) -> None:
        self._consumer.subscribe([self.topic], listener=self)
        await _start(self._consumer)

    async def ack(self, elements: list[Any]) -> None:
        self._raise_error()
        for partition, records in groupby(elements, _partition_of):
            run, progress = list(records), self._progress[partition]
            if len(run) > progress.obsolete:
                progress.finished = run[-1].offset + 1
            progress.obsolete = max(0, progress.obsolete - len(run))
            progress.in_work -= len(run)
        self._commit_due.set()
        self._changed.set()

    async def aclose(self) -> None:
        self._closing = True
        self._changed.set()
        await super().aclose()

    def _commit_failed(self, cause: BaseException) -> None:
        super()._commit_failed(cause)
        if isinstance(cause, errors.UnknownMemberIdError | errors.IllegalGenerationError):
            self._expelled = True
            self._changed.set()

    def _in_work(self) -> int:
        return sum(self._progress[partition].in_work for partition in self._owned)

    async def _finish_work(self, seconds: float) -> bool:
        """False if the time ran out. A consumer that the group has dropped need not wait."""
        with anyio.move_on_after(seconds):
            while self._in_work() and not (self._closing or self._expelled):
                self._changed.clear()
                await self._changed.wait()
            return True
        return False

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        if not self._owned:
            return
        self.record("rebalanced")
        if (seconds := self.handover) is None:
            self.request_flush()
            allowed = self.settings["rebalance_timeout_ms"] / 1000
            seconds = max(allowed - _REJOIN_SECONDS, allowed / 2)
        if not await self._finish_work(min(seconds, _REJOIN_SECONDS)):
            logger.warning("kafka: a rebalance finds %d records still in work", self._in_work())
            await self._finish_work(seconds - _REJOIN_SECONDS)
        with self._keeping_errors():
            await self._commit()
        async with self._committing:  # a commit that is under way must not get a new generation
            self._owned = set()

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._expelled = False
        self._consumer.pause(*assigned)
        with self._keeping_errors():  # aiokafka would only log them
            while not self._closing:
                with anyio.move_on_after(_REQUEST_SECONDS):
                    await self._take(assigned)
                    break
            await self._commit()  # of what has finished since the last generation

    async def _take(self, places: Collection[TopicPartition]) -> None:
        asking = asyncio.gather(*map(self._consumer.committed, places))
        offsets = dict(zip(map(_partition_of, places), await asking, strict=True))
        self._check_nobody_has_our_work(offsets)
        new = [p for p, offset in offsets.items() if offset is None and p not in self._progress]
        starts = await self._first_offsets(new, self.start)
        for partition, committed in offsets.items():
            known = self._progress.get(partition)
            if known and (committed is None or known.committed <= committed <= known.read):
                known.committed = -1 if committed is None else committed
                self._consumer.seek(self._place(partition), known.read)  # nothing is read twice
            elif committed is None:
                self._start_at(partition, starts[partition])
            else:
                self._start_at(partition, committed, committed)
        self._owned = set(offsets)
        self._consumer.resume(*places)

    def _check_nobody_has_our_work(self, committed: dict[int, int | None]) -> None:
        shared = sorted(
            partition
            for partition, progress in self._progress.items()
            if progress.in_work
            and (partition not in committed or (committed[partition] or 0) > progress.finished)
        )
        if shared and self.handover is None and not self._closing:
            raise AiodataError(
                f"the partitions {shared} of {self.topic!r} went to another consumer while their "
                "records were in work here. If the event loop was blocked, use "
                "open(background=True). If calls take that long, raise rebalance_timeout_ms. To "
                "let two consumers have one record, pass handover="
            )


class KafkaPosition(_Topic):
    """One worker's partitions, with their offsets in the checkpoint. It joins no group."""

    _num_workers, _index = 1, 0
    _known = 0  # how many partitions the topic has

    def shard(self, num_workers: int, index: int) -> None:
        self._num_workers, self._index = num_workers, index

    def partition(self, element: Any) -> int:
        return int(element.partition)

    def partitions(self) -> list[int]:
        return sorted(self._progress)

    def _name(self) -> str:
        return f"the Kafka topic {self.topic!r} as worker {self._index} of {self._num_workers}"

    def get_state(self) -> dict[str, Any]:
        offsets = {partition: progress.read for partition, progress in self._progress.items()}
        return brokers.new_state(self._name(), offsets=offsets, partitions=self._known)

    def set_state(self, state: dict[str, Any]) -> None:
        brokers.check_state(state, self._name())
        self._progress = {p: _Progress(at, at, -1) for p, at in state["offsets"].items()}
        self._known = state["partitions"]

    async def _open(self) -> None:
        self._consumer.assign([self._place(0)])  # so that starting looks the topic up
        await _start(self._consumer)
        self._note = f"{_WORKERS}{self._num_workers}"
        if not self._known:
            await self._check_number_of_workers()
        await self._take_share()
        await self._look_at_lag()

    async def _check_number_of_workers(self) -> None:
        """An added worker has no checkpoint to tell it that others have read its partitions."""
        known = inspect.signature(AIOKafkaAdminClient).parameters
        admin = AIOKafkaAdminClient(**{k: v for k, v in self.settings.items() if k in known})
        places = list(map(self._place, self._consumer.partitions_for_topic(self.topic)))
        group = self.settings["group_id"]
        try:
            await _start(admin)
            offsets = await admin.list_consumer_group_offsets(group, partitions=places)
        finally:
            with anyio.CancelScope(shield=True):
                await admin.close()
        for note in {each.metadata or "" for each in offsets.values()} - {self._note}:
            if note.startswith(_WORKERS):
                raise CheckpointError(
                    f"the group {group!r} has read {self.topic!r} with the number of workers "
                    f"{note.removeprefix(_WORKERS)}, not {self._num_workers}, and each one's state "
                    "belongs to its partitions. Keep that number, or give a new job a new group"
                )

    async def _take_share(self) -> None:
        every = self._consumer.partitions_for_topic(self.topic)
        if len(every) < self._known:
            raise CheckpointError(
                f"{self.topic!r} had {self._known} partitions and has {len(every)}, so it is "
                "another topic. Start a new job"
            )
        own = {each for each in every if each % self._num_workers == self._index}
        start = "earliest" if self._known else self.start  # all of an added partition is new
        starts = await self._first_offsets(own - self._progress.keys(), start)
        async with self._committing:
            # aiokafka fails on an assignment that comes while it looks for the group's coordinator.
            await self._consumer.committed(self._place(0))
            # The others are assigned but paused, so that a worker with none still sees the topic.
            self._consumer.assign([self._place(each) for each in every])
            for partition in every:
                known = self._progress.get(partition)
                self._consumer.seek(self._place(partition), known.read if known else 0)
            self._consumer.pause(*map(self._place, every - own))
            for partition, offset in starts.items():
                self._start_at(partition, offset)
            self._owned, self._known = own, len(every)
        self._commit_due.set()

    async def _read(self) -> list[Any]:
        if len(self._consumer.partitions_for_topic(self.topic) or ()) > self._known:
            await self._take_share()
        return await super()._read()

    async def ack(self, elements: list[Any]) -> None:
        self._raise_error()
        for partition, last in {record.partition: record for record in elements}.items():
            progress = self._progress[partition]
            # After a resume, records that waited in the checkpoint lie before its offset.
            progress.finished = max(progress.finished, last.offset + 1)
        self._commit_due.set()


class _Writer(BrokerSink):
    def __init__(self, topic: str, settings: dict[str, Any], key: Any, batch_size: int) -> None:
        super().__init__(self._message, self._send, batch_size)
        self.topic, self.settings, self.key = topic, settings, key
        self._producer: Any = None

    async def open(self) -> None:
        self._producer = AIOKafkaProducer(**self.settings)
        await _start(self._producer)

    async def _send(self, messages: list[dict[str, Any]]) -> None:
        await asyncio.gather(*[await self._producer.send(self.topic, **each) for each in messages])

    def _message(self, number: int, element: Any) -> dict[str, Any]:
        value, key, headers = element, None, None
        if isinstance(element, ConsumerRecord):
            value, key, headers = element.value, element.key, list(element.headers)
        key = key if self.key is None else self.key(element)
        if value is None and key is None:
            raise TypeError(f"element {number} is None, which deletes a key, but it has no key")
        return {
            "value": self._encoded("value", value, number),
            "key": self._encoded("key", key, number),
            "headers": headers,
        }

    def _encoded(self, part: str, value: Any, number: int) -> Any:
        if value is None or isinstance(value, bytes) or self.settings.get(f"{part}_serializer"):
            return value
        if isinstance(value, str | bytearray | memoryview):
            return value.encode() if isinstance(value, str) else bytes(value)
        raise TypeError(
            f"the {part} of element {number} must be bytes or text, got {value!r}. "
            f"Encode it first, or pass {part}_serializer="
        )

    async def aclose(self) -> None:
        if self._producer is not None:
            await self._producer.stop()
