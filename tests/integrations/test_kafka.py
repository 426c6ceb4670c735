"""read_topic and write_topic, on librdkafka's mock cluster or the one in AIODATA_KAFKA."""

import asyncio
import contextlib
import json
import struct
import uuid
from collections import Counter

import pytest

from aiodata import Dataset
from support.brokers import free_port, kafka_cluster, quick_rebalances
from support.consumers import MESSAGES, Group, key_of
from support.ingestion import Broker
from support.loops import until

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def servers():
    with kafka_cluster() as address:
        yield address


class Topic:
    """A new topic, and the group of the same name."""

    def __init__(self, servers):
        from aiodata.integrations import kafka

        self.kafka, self.servers, self.name = kafka, servers, uuid.uuid4().hex

    def read(self, **settings):
        settings = quick_rebalances() | settings
        return self.kafka.read_topic(self.servers, self.name, self.name, **settings)

    async def write(self, ds, **settings):
        return await self.kafka.write_topic(ds, self.servers, self.name, **settings)

    async def fill(self, numbers):
        await self.write(Dataset.from_iterable(numbers).map(str), key=lambda n: str(key_of(int(n))))

    async def committed(self):
        from aiokafka import AIOKafkaConsumer, TopicPartition

        async with AIOKafkaConsumer(bootstrap_servers=self.servers, group_id=self.name) as reader:
            return [await reader.committed(TopicPartition(self.name, p)) or 0 for p in range(4)]

    async def is_committed(self, total):
        return sum(await self.committed()) == total

    async def until_committed(self, total):
        async with asyncio.timeout(30):
            while not await self.is_committed(total):
                await asyncio.sleep(0.05)


@pytest.fixture
def topic(servers):
    return Topic(servers)


@contextlib.asynccontextmanager
async def consuming(ds):
    """Reads in the background, and drains at the end."""
    received = []

    async def consume():
        async for element in it:
            received.append(element)

    async with ds.open() as it, asyncio.TaskGroup() as tasks:
        tasks.create_task(consume())
        yield it, received
        it.drain()


async def test_records_are_copied_with_their_keys_and_committed_after_a_drain(topic, servers):
    await topic.write(
        Dataset.range(100).map(lambda n: {"n": n}),
        key=lambda row: f"é{row['n'] % 7}",
        value_serializer=lambda row: json.dumps(row).encode(),
    )
    copy, seen = Topic(servers), []

    def drain_at_the_last(record):
        if seen.append(record) or len(seen) == 100:
            it.drain()
        return record

    it = topic.read().map(drain_at_the_last).open()
    assert await copy.write(it) == 100
    assert await topic.is_committed(100)
    copied = [(each.key.decode(), json.loads(each.value)) async for each in copy.read().take(100)]
    assert sorted(copied, key=lambda pair: pair[0]) == [
        (f"é{key}", {"n": n}) for key in range(7) for n in range(key, 100, 7)
    ]


@pytest.mark.parametrize("settings", [{}, {"value_deserializer": repr}])
async def test_records_are_those_that_aiokafka_gives(topic, servers, settings):
    from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

    for compression in (None, "gzip"):
        async with AIOKafkaProducer(
            bootstrap_servers=servers, compression_type=compression, linger_ms=50
        ) as producer:
            for value, key in [(b"a", None), (None, b"key"), (b"", b""), (b"long" * 99, b"k")] * 5:
                await producer.send(topic.name, value, key, 1, headers=[("h", key)])
    async with AIOKafkaConsumer(
        topic.name, bootstrap_servers=servers, auto_offset_reset="earliest", **settings
    ) as consumer:
        expected = [await consumer.getone() for _ in range(40)]
    assert [record async for record in topic.read(count=3, **settings).take(40)] == expected


def stored_batch(base, count, *, span=None, control=False):
    """The bytes of a batch as a broker keeps it. `span` counts what compaction has removed too."""
    from aiokafka.record.default_records import DefaultRecordBatchBuilder
    from aiokafka.record.util import calc_crc32c

    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1 << 16)
    for number in range(count):
        builder.append(number, 1, None, b"value", [])
    batch = bytearray(builder.build())
    struct.pack_into(">q", batch, 0, base)
    struct.pack_into(">hi", batch, 21, 0x20 * control, (span or count) - 1)
    struct.pack_into(">I", batch, 17, calc_crc32c(bytes(batch[21:])))
    return bytes(batch)


def unpacking(stored, offset):
    from aiokafka import TopicPartition
    from aiokafka.consumer.fetcher import READ_UNCOMMITTED, PartitionRecords
    from aiokafka.record.memory_records import MemoryRecords

    from aiodata.integrations.kafka.unpacking import _Records

    place, batches = TopicPartition("topic", 0), MemoryRecords(stored)
    unread = PartitionRecords(place, batches, [], offset, None, None, True, READ_UNCOMMITTED)
    return _Records(place, unread)


def test_unpacking_skips_markers_and_earlier_records_and_passes_compacted_ones():
    stored = stored_batch(0, 4) + stored_batch(4, 1, control=True) + stored_batch(5, 2, span=9)
    records = unpacking(stored, 2)
    seen = [(record.offset, records.next_fetch_offset) for record in records]
    assert seen == [(2, 3), (3, 4), (5, 6), (6, 7)]
    assert records.next_fetch_offset == 14


def test_unpacking_refuses_a_damaged_batch():
    from aiokafka.errors import CorruptRecordException

    with pytest.raises(CorruptRecordException):
        list(unpacking(stored_batch(0, 2).replace(b"value", b"valve"), 0))


async def test_a_slow_record_holds_back_only_its_own_partition(topic, no_leaks):
    await topic.fill(range(400))
    release = asyncio.Event()

    async def work(record):
        if (record.partition, record.offset) == (2, 5):
            await release.wait()
        return record.partition

    async with consuming(topic.read().map(work, 8, False, window=400)) as (_, received):
        await until(lambda: len(received) == 399)
        expected = [5 if p == 2 else received.count(p) for p in range(4)]
        await topic.until_committed(sum(expected))
        assert await topic.committed() == expected
        release.set()
    assert await topic.is_committed(400)


async def test_a_rebalance_loses_nothing_and_commits_no_lost_partition(topic):
    """The first consumer finishes its records only after the second has taken two partitions."""
    await topic.fill(range(400))
    release, started = asyncio.Event(), []

    async def stuck(record):
        started.append(record)
        await release.wait()
        return record

    first = topic.read(handover=0.1).map(stuck, 500)
    async with consuming(first) as (_, received), contextlib.AsyncExitStack() as stack:
        await until(lambda: len(started) == 400)
        sizes, taken = Counter(record.partition for record in started), Counter()
        # On a loop of its own, since the leader blocks its loop while it waits for the other.
        second = topic.read().open(ack="manual", background=True)
        await stack.enter_async_context(second)
        while len(taken) < 2 or any(taken[p] < sizes[p] for p in taken):
            taken[(await anext(second)).partition] += 1
        release.set()
        kept = [0 if p in taken else sizes[p] for p in range(4)]
        await topic.until_committed(sum(kept))
        assert await topic.committed() == kept
        second.ack()
        await topic.until_committed(400)
        assert len(received) == 400  # it did not read again the partitions that it kept


async def test_a_partition_that_comes_back_with_an_earlier_offset_is_read_again(topic):
    from aiokafka import AIOKafkaConsumer

    async def set_back():
        settings = {"group_id": topic.name, "enable_auto_commit": False, **quick_rebalances()}
        async with AIOKafkaConsumer(topic.name, bootstrap_servers=topic.servers, **settings) as own:
            await own.commit(dict.fromkeys(own.assignment(), 3))
            return {place.partition for place in own.assignment()}

    await topic.fill(range(100))
    async with consuming(topic.read()) as (_, received):
        await topic.until_committed(100)
        moved = await asyncio.to_thread(asyncio.run, set_back())
        again = {(r.partition, r.offset) for r in received[:100] if r.partition in moved}
        again = {place for place in again if place[1] >= 3}
        await until(lambda: len(received) == 100 + len(again))
        assert {(record.partition, record.offset) for record in received[100:]} == again != set()
    assert await topic.is_committed(100)


async def test_closing_while_it_joins_leaves_nothing(topic, no_leaks):
    await topic.fill(range(4))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.3), topic.read().filter(lambda _: False).open() as it:
            await anext(it)


async def test_consumers_join_leave_and_are_killed(topic, tmp_path):
    await topic.fill(range(MESSAGES))
    group = Group(tmp_path, "kafka", topic.servers, topic.name)
    await group.churn()
    await group.finish(lambda: topic.is_committed(MESSAGES))
    group.assert_keys_in_order()


async def test_an_element_that_cannot_be_sent_is_named_and_not_acknowledged(topic, no_leaks):
    broker = Broker(["a", {"b": 1}])
    with pytest.raises(TypeError, match=r"value of element 1 must be bytes or text.*serializer="):
        await topic.write(broker.dataset(), batch_size=1)
    assert broker.acked == ["a"]


async def test_a_cluster_that_is_down_is_an_error(no_leaks):
    from aiokafka.errors import KafkaConnectionError

    topic = Topic(f"127.0.0.1:{free_port()}")
    with pytest.raises(KafkaConnectionError):
        await anext(aiter(topic.read()))
    with pytest.raises(KafkaConnectionError):
        await topic.fill(range(1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_auto_commit": True}, "enable_auto_commit cannot be given"),
        ({"sesion_timeout_ms": 1}, "sesion_timeout_ms is no argument"),
        ({"handover": "5"}, "handover must be a number"),
    ],
)
def test_bad_settings_are_refused_at_once(topic, settings, message):
    with pytest.raises(TypeError, match=message):
        topic.read(**settings)
