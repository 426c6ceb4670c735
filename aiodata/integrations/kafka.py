"""Kafka: an acknowledging source in a consumer group, and a writer. Both run on aiokafka."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import anyio

from aiodata import Dataset, Source, arguments
from aiodata.integrations.publishing import Readable, check_readable, checked_name, publish

try:
    from aiokafka import (
        AIOKafkaConsumer,
        AIOKafkaProducer,
        ConsumerRebalanceListener,
        ConsumerRecord,
        TopicPartition,
    )
    from aiokafka.errors import CommitFailedError
except ImportError as error:
    raise ImportError("Kafka needs aiokafka: pip install aiokafka") from error

__all__ = ["read_topic", "write_topic"]

logger = logging.getLogger("aiodata")

_POLL_MS = 1000  # a quiet read looks this often for an error of the commits
_REQUEST_SECONDS = 5.0  # aiokafka would try a commit for ever, and hold up a rebalance or a close
_RETRY_SECONDS = 0.1
_REJOIN_SECONDS = 5.0  # a rebalance allows this long beyond the handover
_SESSION_MS = 10_000  # aiokafka's default

_partition_of = attrgetter("partition")


def read_topic(
    servers: str | Sequence[str],
    topic: str,
    group: str,
    *,
    count: int = 256,
    commit_every: float = 0.1,
    handover: float = 5.0,
    name: str | None = None,
    **settings: Any,
) -> Dataset[Any]:
    """aiokafka's records of the partitions that `group` gives to this consumer, without end.

    Each partition's offset is committed up to its first unfinished record, at most once in
    `commit_every` seconds. In a rebalance, records that are in work get `handover` seconds to
    finish before their partition moves. `count` records are read at a time. `settings` go to
    `AIOKafkaConsumer`; a new group starts at the earliest offset.

    >>> read_topic("127.0.0.1:9092", "orders", "billing").cardinality()
    -2
    """
    handover = arguments.real("handover", handover, allow_zero=True)
    rebalance_ms = int(1000 * (handover + _REJOIN_SECONDS))
    own = {"group_id": checked_name("group", group), "enable_auto_commit": False}
    defaults = {
        "auto_offset_reset": "earliest",
        "rebalance_timeout_ms": max(rebalance_ms, settings.get("session_timeout_ms", _SESSION_MS)),
    }
    make = partial(
        _Topic,
        checked_name("topic", topic),
        _settings(AIOKafkaConsumer, servers, defaults | settings, own),
        arguments.integer("count", count, 1),
        arguments.real("commit_every", commit_every, allow_zero=True),
        handover,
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
    check_readable(ds)
    checked_name("topic", topic)
    batch_size = arguments.integer("batch_size", batch_size, 1)
    if key is not None and not callable(key):
        raise TypeError(f"key must be a function of the element, got {key!r}")
    defaults = {"enable_idempotence": settings.get("acks", "all") in ("all", -1)}
    settings = _settings(AIOKafkaProducer, servers, defaults | settings, {})

    def encoded(part: str, value: Any, number: int) -> Any:
        if value is None or isinstance(value, bytes) or settings.get(f"{part}_serializer"):
            return value
        if isinstance(value, str | bytearray | memoryview):
            return value.encode() if isinstance(value, str) else bytes(value)
        raise TypeError(
            f"the {part} of element {number} must be bytes or text, got {value!r}. "
            f"Encode it first, or pass {part}_serializer="
        )

    def message(element: Any, number: int) -> dict[str, Any]:
        value, own_key, headers = element, None, None
        if isinstance(element, ConsumerRecord):
            value, own_key, headers = element.value, element.key, list(element.headers)
        own_key = own_key if key is None else key(element)
        if value is None and own_key is None:
            raise TypeError(f"element {number} is None, which deletes a key, but it has no key")
        return {
            "value": encoded("value", value, number),
            "key": encoded("key", own_key, number),
            "headers": headers,
        }

    async def send(batch: list[Any], first: int) -> None:
        messages = [message(element, number) for number, element in enumerate(batch, first)]
        await asyncio.gather(*[await producer.send(topic, **each) for each in messages])

    producer = AIOKafkaProducer(**settings)
    try:
        await producer.start()
        return await publish(ds, send, batch_size)
    finally:
        with anyio.move_on_after(_REQUEST_SECONDS, shield=True):
            await producer.stop()


def _settings(
    client: type, servers: Any, settings: dict[str, Any], own: dict[str, Any]
) -> dict[str, Any]:
    """Checked now, since the client is only made once the pipeline runs."""
    if not isinstance(servers, list | tuple):
        servers = checked_name("servers", servers).split(",")
    if not servers:
        raise ValueError("servers must hold at least one host:port, got none")
    own = {"bootstrap_servers": [checked_name("servers", each).strip() for each in servers], **own}
    known = inspect.signature(client).parameters
    for name in settings:
        if name in own:
            raise TypeError(f"{name} cannot be given: aiodata sets it")
        if name not in known:
            raise TypeError(f"{name} is no argument of this function, nor of {client.__name__}")
    return settings | own


@dataclass(slots=True)
class _Progress:
    """Where this consumer stands in one partition. Each offset is that of the next record."""

    committed: int
    finished: int
    read: int
    in_work: int = 0
    obsolete: int = 0  # the oldest of those in work, read before someone set the offset back
    was_committed: bool = False


class _Topic(Source[Any]):
    """Remembers its progress also in partitions that it has lost, since they may come back."""

    ack_order = _partition_of

    def __init__(
        self, topic: str, settings: dict[str, Any], count: int, commit_every: float, handover: float
    ) -> None:
        self._topic = topic
        self._settings = settings
        self._count = count
        self._commit_every = commit_every
        self._handover = handover
        self._progress: dict[int, _Progress] = {}
        self._owned: set[int] = set()
        self._committing = asyncio.Lock()
        self._changed = asyncio.Event()
        self._closing = asyncio.Event()
        self._error: Exception | None = None  # of work in the background

    async def open(self) -> None:
        self._consumer = AIOKafkaConsumer(**self._settings)
        self._consumer.subscribe([self._topic], listener=_Listener(self))
        try:
            await self._consumer.start()
        except BaseException:
            with anyio.CancelScope(shield=True):
                await self._consumer.stop()
            raise
        self._committer = asyncio.create_task(self._keep_committing())

    async def read(self) -> list[Any]:
        self._raise_error()
        fetched = await self._consumer.getmany(timeout_ms=_POLL_MS, max_records=self._count)
        records: list[Any] = []
        for place, run in fetched.items():
            first, progress = run[0].offset, self._progress.get(place.partition)
            if progress is None or first < progress.read:
                progress = self._start_over(place.partition, first)
            progress.read = run[-1].offset + 1
            progress.in_work += len(run)
            records += run
        return records

    def _start_over(self, partition: int, offset: int) -> _Progress:
        in_work = old.in_work if (old := self._progress.get(partition)) else 0
        self._progress[partition] = progress = _Progress(offset, offset, offset, in_work, in_work)
        return progress

    async def ack(self, elements: list[Any]) -> None:
        self._raise_error()
        for partition, group in groupby(elements, _partition_of):
            run, progress = list(group), self._progress[partition]
            if len(run) > progress.obsolete:
                progress.finished = run[-1].offset + 1
            progress.obsolete = max(0, progress.obsolete - len(run))
            progress.in_work -= len(run)
        self._changed.set()

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):  # each step has a time limit of its own
            self._closing.set()
            self._changed.set()
            try:
                await self._committer
                await self._commit()
            finally:
                await self._consumer.stop()
        if behind := self._uncommitted(self._owned):
            logger.warning(
                "kafka: the last offsets of %r, partitions %s, could not be committed, so their "
                "records will be delivered again",
                *(self._topic, sorted(behind)),
            )
        self._raise_error()

    async def _until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Also returns when the source closes."""
        with anyio.move_on_after(seconds):
            while not (self._closing.is_set() or condition()):
                self._changed.clear()
                await self._changed.wait()

    def _raise_error(self) -> None:
        if (error := self._error) is not None:
            self._error = None
            raise error

    # Commits.

    def _uncommitted(self, partitions: Collection[int]) -> dict[int, int]:
        return {
            partition: progress.finished
            for partition, progress in self._progress.items()
            if partition in partitions and progress.finished > progress.committed
        }

    async def _keep_committing(self) -> None:
        while not self._closing.is_set():
            await self._until(lambda: self._uncommitted(self._owned))
            succeeded = await self._commit()
            with anyio.move_on_after(max(self._commit_every, 0 if succeeded else _RETRY_SECONDS)):
                await self._closing.wait()

    async def _commit(self) -> bool:
        async with self._committing:
            return await self._commit_owned()

    async def _commit_owned(self) -> bool:
        if not (offsets := self._uncommitted(self._owned)):
            return True
        progress = {partition: self._progress[partition] for partition in offsets}
        try:
            with anyio.fail_after(_REQUEST_SECONDS):
                await self._consumer.commit({self._place(p): at for p, at in offsets.items()})
        except (CommitFailedError, TimeoutError) as error:
            self.record("commit_failed")
            logger.warning("kafka: a commit for %r failed: %r", self._topic, error)
            return False
        except Exception as error:
            self._error = error
            return False
        for partition, offset in offsets.items():
            progress[partition].committed, progress[partition].was_committed = offset, True
        return True

    def _place(self, partition: int) -> TopicPartition:
        return TopicPartition(self._topic, partition)

    # Rebalances. aiokafka takes all partitions away, gives no records meanwhile, and deals anew.

    async def give_up_partitions(self) -> None:
        def is_idle() -> bool:
            return not any(self._progress[p].in_work for p in self._owned & self._progress.keys())

        if not self._owned:
            return
        self.record("rebalanced")
        await self._until(is_idle, self._handover)
        if not is_idle() and not self._closing.is_set():
            logger.warning(
                "kafka: records of %r were still in work after handover=%g s, so another consumer "
                "may get them too",
                *(self._topic, self._handover),
            )
        # Under the lock, since a commit that is still under way would get the next generation.
        async with self._committing:
            await self._commit_owned()
            self._owned = set()

    async def take_partitions(self, places: Collection[TopicPartition]) -> None:
        known = [place for place in places if place.partition in self._progress]
        self._consumer.pause(*known)
        try:
            await asyncio.gather(*map(self._go_on_with, known))
        except Exception as error:  # aiokafka would only log it
            self._error = error
            return
        self._consumer.resume(*known)
        self._owned = {place.partition for place in places}
        await self._commit()  # of what has finished since the last generation
        self._changed.set()

    async def _go_on_with(self, place: TopicPartition) -> None:
        """Reads nothing again that this consumer has read, unless the offset was set back."""
        progress, committed = self._progress[place.partition], None
        with anyio.move_on_after(_REQUEST_SECONDS):
            committed = await self._consumer.committed(place)
            if committed is None and not progress.was_committed:
                committed = progress.committed
        if committed is None or committed < progress.committed:
            # It reads from the group's offset, and `read` starts over if that is an earlier one.
            progress.committed = progress.read
            return
        progress.committed = committed
        if progress.read > committed:
            self._consumer.seek(place, progress.read)


class _Listener(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, source: _Topic) -> None:
        self._source = source

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        await self._source.give_up_partitions()

    async def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        await self._source.take_partitions(assigned)
