"""read_topic and write_topic, on librdkafka's mock cluster or the one in AIODATA_KAFKA."""

import asyncio
import contextlib
import json
import os
import time
import uuid
from collections import Counter, defaultdict
from itertools import pairwise
from unittest import mock

import pytest

from aiodata import AiodataError, CheckpointError, DataLossError, Dataset, Roll, write_jsonl
from support.brokers import (
    check_totals_outlive_crashes,
    eventually,
    free_port,
    kafka_cluster,
    opened,
    quick_rebalances,
    read_at_least,
    source_of,
)
from support.consumers import MESSAGES, Group, key_of
from support.ingestion import Broker, rest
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
        await eventually(lambda: self.is_committed(total))

    def source(self, state=None, shard=None, **settings):
        source = source_of(self.read, **{"position": "checkpoint", **settings})
        if shard is not None:
            source.shard(*shard)
        return opened(source, state)

    async def overflow(self):
        """Makes the mock drop the first records of partition 0: it keeps 5 MB of each."""
        if os.environ.get("AIODATA_KAFKA"):
            pytest.skip("needs the mock's retention")
        large = Dataset.range(16).map(lambda _: b"0".ljust(500_000))
        await self.write(large, partitioner=lambda *_: 0)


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


async def test_calls_that_outlast_max_poll_interval_never_share_a_key_with_another_consumer(topic):
    await topic.fill(range(2000))
    calls, hurry = defaultdict(list), []

    def consumer(name):
        async def work(record):
            started = time.monotonic()
            await asyncio.sleep(0 if hurry else 0.6)
            calls[record.key].append((started, time.monotonic(), name, int(record.value)))

        records = topic.read(max_poll_interval_ms=400, session_timeout_ms=6000)
        # On a loop of its own, since the leader blocks its loop while it waits for the other.
        return records.map(work, 16, key=lambda record: record.key).open(background=True)

    def done_by(*names):
        every = [call for each in list(calls.values()) for call in each]
        return {number for _, _, name, number in every if name in names}

    async with consumer("a") as a:
        reading = [asyncio.ensure_future(rest(a))]
        await until(lambda: len(done_by("a")) > 50)
        assert "rebalanced" not in a.stats().stages[0].counts  # it has stayed in its group
        async with consumer("b") as b:
            reading.append(asyncio.ensure_future(rest(b)))
            await until(lambda: len(done_by("b")) > 50)
            hurry.append(True)
            await until(lambda: len(done_by("a", "b")) == 2000)
            await topic.until_committed(2000)
            a.drain()
            b.drain()
            await asyncio.gather(*reading)
    for of_key in calls.values():
        in_time = sorted(of_key)
        assert all(earlier[1] <= later[0] for earlier, later in pairwise(in_time))
        for name in "ab":
            own = [number for _, _, by, number in in_time if by == name]
            assert own == sorted(set(own))


async def test_a_rebalance_waits_for_a_call_that_takes_many_seconds(topic, caplog):
    caplog.set_level("INFO", "aiokafka")
    await topic.fill(range(1))
    records = topic.read(session_timeout_ms=12_000)
    async with records.open(ack="manual") as first:
        await anext(first)
        async with records.open(background=True) as second:
            reading = asyncio.gather(rest(first), rest(second))
            await until(lambda: "1 records still in work" in caplog.text)
            with pytest.raises(TimeoutError):  # aiokafka logs when it goes on to join
                await asyncio.wait_for(
                    until(lambda: "joining" in caplog.text.split("in work")[1]), 1
                )
            first.ack()
            await topic.until_committed(1)
            first.drain()
            second.drain()
            own, others = await reading
    assert own == []
    assert len(others) <= 1  # the mock refuses commits during a rebalance


async def test_a_consumer_whose_records_went_to_another_stops_and_says_why(topic):
    await topic.fill(range(400))
    async with topic.read(rebalance_timeout_ms=1000).open(ack="manual") as first:
        for _ in range(400):
            await anext(first)
        async with topic.read().open(background=True) as second:
            await anext(second)
            with pytest.raises(AiodataError, match=r"went to another consumer.*handover="):
                await asyncio.wait_for(anext(first), 10)


async def test_records_that_expired_unread_are_an_error_until_they_are_skipped(topic):
    await topic.write(Dataset.range(2).map(str), partitioner=lambda *_: 0)
    assert len(await rest(topic.read().take(1))) == 1
    await topic.overflow()
    with pytest.raises(DataLossError, match=r"partition 0 .* the offset 1,.*skip_deleted=True"):
        await rest(topic.read().ignore_errors().take(1))
    async with topic.read(skip_deleted=True).take(1).open() as it:
        (record,) = await rest(it)
    assert it.stats().stages[0].counts["deleted"] == record.offset - 1 > 0


async def test_a_group_that_starts_at_the_latest_misses_nothing_while_it_is_down(topic):
    await topic.fill(range(10))
    async with consuming(topic.read(auto_offset_reset="latest")) as (_, received):
        await topic.until_committed(10)
    await topic.fill([77])
    (record,) = await rest(topic.read(auto_offset_reset="latest").take(1))
    assert (received, record.value) == ([], b"77")


async def test_it_asks_for_committed_transactions_only(topic, monkeypatch):
    """The mock keeps no record of aborted ones."""
    from aiokafka import AIOKafkaConsumer

    made = mock.Mock(wraps=AIOKafkaConsumer)
    await topic.fill(range(1))
    ds = topic.read()
    monkeypatch.setattr(topic.kafka, "AIOKafkaConsumer", made)
    await rest(ds.take(1))
    assert made.call_args.kwargs["isolation_level"] == "read_committed"


async def test_a_password_is_in_no_log_error_plan_or_state(topic, caplog):
    caplog.set_level("DEBUG")
    await topic.fill(range(1))
    ds = topic.read(sasl_plain_password="hunter2")
    async with topic.source(sasl_plain_password="hunter2") as source:
        await read_at_least(source, 1)
    shown = [repr(ds), ds.explain(), source.get_state(), caplog.text]
    for servers in ("me:hunter2@127.0.0.1:9", {"sasl_plain_password": "hunter2"}):
        with pytest.raises((TypeError, ValueError), match="servers must be") as refusal:
            topic.kafka.read_topic(servers, "topic", "group")
        shown.append(refusal.value)
    assert "hunter2" not in str(shown)


@pytest.mark.parametrize("position", ["broker", "checkpoint"])
async def test_the_lag_grows_while_nothing_is_read(topic, position):
    await topic.fill(range(100))
    async with topic.source(position=position) as source:
        taken = len(await read_at_least(source, 10))
        await until(lambda: source.lag == 100 - taken)
        await topic.fill(range(20))
        await until(lambda: source.lag == 120 - taken)


def places(records):
    return sorted((record.partition, record.offset) for record in records)


async def test_the_checkpoint_has_the_offsets_and_the_group_hears_of_them(topic):
    await topic.fill(range(100))
    async with topic.source(count=7) as source:
        first = await read_at_least(source, 30)
        state = source.get_state()
        later = await read_at_least(source, 100 - len(first))
        await source.ack(first)
        await topic.until_committed(len(first))
        await source.ack(later)
    assert await topic.is_committed(100)
    async with topic.source(state) as source:
        await topic.until_committed(len(first))
        assert places(await read_at_least(source, len(later))) == places(later)


@pytest.mark.parametrize("workers", [3, 5])
async def test_workers_are_dealt_the_partitions(topic, workers):
    await topic.write(Dataset.range(40).map(str), key=str, partitioner=lambda k, *_: int(k) % 4)
    for index in range(workers):
        async with topic.source(shard=(workers, index)) as source:
            own = list(range(index, 4, workers))
            records = await read_at_least(source, 10 * len(own))
            assert places(records) == [(p, offset) for p in own for offset in range(10)]
            assert source.partitions() == own == sorted(set(map(source.partition, records)))
            assert await source.read() == []
    with pytest.raises(CheckpointError, match=f"of {workers}, but this reads .* worker 0 of 2"):
        async with topic.source(source.get_state(), shard=(2, 0)):
            pass


async def test_a_job_that_starts_at_the_latest_misses_nothing_while_it_is_down(topic):
    await topic.fill(range(10))
    async with topic.source(auto_offset_reset="latest") as source:
        assert await source.read() == []
        state = source.get_state()
    await topic.fill([77])
    async with topic.source(state, auto_offset_reset="latest") as source:
        assert [record.value for record in await read_at_least(source, 1)] == [b"77"]


async def test_an_offset_that_the_topic_has_lost_is_an_error(topic):
    await topic.write(Dataset.range(1).map(str), partitioner=lambda *_: 0)
    async with topic.source() as source:
        await read_at_least(source, 1)
    await topic.overflow()
    async with topic.source(source.get_state(), auto_offset_reset="earliest") as source:
        with pytest.raises(DataLossError, match="does not have the offset 1,"):
            await read_at_least(source, 1)


async def test_each_workers_totals_outlive_crashes(topic):
    await topic.write(Dataset.range(1200).map(str), key=str, partitioner=lambda k, *_: int(k) % 4)
    for index in range(2):
        records = topic.read(position="checkpoint", count=50).auto_shard(2, index)
        own = range(index, 1200, 2)
        await check_totals_outlive_crashes(records, lambda record: int(record.value), own)
    assert await topic.is_committed(1200)


async def test_a_partition_that_was_added_since_the_checkpoint_is_read_from_its_start(topic):
    await topic.write(Dataset.range(8).map(str), key=str, partitioner=lambda k, *_: int(k) % 4)
    name = f"the Kafka topic {topic.name!r} as worker 0 of 1"
    state = {"version": 1, "source": name, "offsets": {0: 2, 1: 2, 2: 1}, "partitions": 3}
    async with topic.source(state, auto_offset_reset="latest") as source:
        assert type(source).__name__ == "KafkaPosition"
        assert places(await read_at_least(source, 3)) == [(2, 1), (3, 0), (3, 1)]


async def test_a_rebalance_flushes_a_batch_that_would_hold_it_up(topic):
    await topic.fill(range(10))
    async with consuming(topic.read().batch(1000, collate=list)) as (it, batches):
        await until(lambda: it.stats().stages[0].elements == 10)
        async with consuming(topic.read()):
            await until(lambda: batches)
    assert len(batches[0]) == 10


async def test_another_number_of_workers_is_refused_also_for_one_without_a_checkpoint(
    topic, tmp_path
):
    async def work(workers, index):
        offsets = topic.read(position="checkpoint").auto_shard(workers, index)
        it = offsets.scan(0, lambda n, _: (n + 1, n + 1), key=lambda record: record.key).open()
        roll = Roll(seconds=0.1)
        writing = asyncio.ensure_future(write_jsonl(it, tmp_path / f"{index}/part", roll=roll))
        await until(lambda: writing.done() or (workers == 2 and it.stats().stages[0].elements))
        it.drain()
        await writing

    await topic.fill(range(100))
    await asyncio.gather(work(2, 0), work(2, 1))
    for index in range(3):
        with pytest.raises(CheckpointError, match=r"(of 2, .* of 3|workers 2, not 3).*Keep th"):
            await work(3, index)
