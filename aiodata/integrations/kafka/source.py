"""An acknowledging source in a consumer group."""

import asyncio
import logging
from bisect import bisect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import anyio
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import CommitFailedError

from aiodata import Dataset, Source, arguments
from aiodata.integrations.kafka.clients import REQUEST_SECONDS, checked_settings
from aiodata.integrations.kafka.unpacking import unpack_faster
from aiodata.integrations.publishing import checked_name

logger = logging.getLogger("aiodata")

_POLL_MS = 1000  # a quiet read looks this often for an error of the commits
_RETRY_SECONDS = 0.1
_REJOIN_SECONDS = 5.0  # a rebalance allows this long beyond the handover
_SESSION_MS = 10_000  # aiokafka's default


def read_topic(
    servers: str | Sequence[str],
    topic: str,
    group: str,
    *,
    count: int = 500,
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
        checked_settings(AIOKafkaConsumer, servers, defaults | settings, own),
        arguments.integer("count", count, 1),
        arguments.real("commit_every", commit_every, allow_zero=True),
        handover,
    )
    return Dataset.from_source(make, name=name or "read_topic")


@dataclass(slots=True)
class _Progress:
    """Where this consumer stands in one partition. Each offset is that of the next record."""

    committed: int
    finished: int
    read: int
    in_work: list[Any]
    obsolete: int  # the oldest of those in work, read before someone set the offset back
    was_committed: bool = False

    def finish_run(self, records: list[Any], start: int) -> int:
        """Finishes the records from `start` up to the next of another partition, and counts them.

        A partition's records are acknowledged in order. So the two lists agree up to that one and
        nowhere after it, and it can be found without looking at each.
        """
        in_work = self.in_work
        places = range(min(len(in_work), len(records) - start))
        assert records[start] is in_work[0]
        count = bisect(places, False, key=lambda at: records[start + at] is not in_work[at])
        if count > self.obsolete:
            self.finished = in_work[count - 1].offset + 1
        self.obsolete = max(0, self.obsolete - count)
        del in_work[:count]
        return count


class _Topic(Source[Any]):
    """Remembers its progress also in partitions that it has lost, since they may come back."""

    ack_order = attrgetter("partition")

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
        unpack_faster(self._consumer)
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
            progress.in_work += run
            records += run
        return records

    def _start_over(self, partition: int, offset: int) -> _Progress:
        in_work = old.in_work if (old := self._progress.get(partition)) else []
        self._progress[partition] = _Progress(offset, offset, offset, in_work, len(in_work))
        return self._progress[partition]

    async def ack(self, elements: list[Any]) -> None:
        self._raise_error()
        start = 0
        while start < len(elements):
            start += self._progress[elements[start].partition].finish_run(elements, start)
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
            with anyio.fail_after(REQUEST_SECONDS):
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
        with anyio.move_on_after(REQUEST_SECONDS):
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
