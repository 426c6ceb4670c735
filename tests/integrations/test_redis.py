import asyncio
import contextlib
import subprocess
import sys

import numpy as np
import pytest

from aiodata import AiodataError, CheckpointError, DataLossError, Dataset, Options, ShardingError
from support.brokers import (
    check_totals_outlive_crashes,
    eventually,
    opened,
    read_at_least,
    source_of,
)
from support.ingestion import Broker, rest
from support.loops import until
from support.redis_server import redis_server  # noqa: F401

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("no_leaks")]


@pytest.fixture
def streams():
    from aiodata.integrations import redis

    return redis


@pytest.fixture
async def client(server):
    import redis.asyncio

    async with redis.asyncio.from_url(server.url) as client:
        yield client


@pytest.fixture
def numbers(streams, client):
    def read(consumer="one", **settings):
        entries = streams.read_stream(client, "in", "group", consumer, **settings)
        return entries.map(lambda entry: int(entry.fields[b"n"]))

    return read


async def add(client, *numbers):
    return [await client.xadd("in", {"n": n}) for n in numbers]


async def pending(client):
    return (await client.xpending("in", "group"))["pending"]


async def is_waiting(client):
    return (await client.info("clients"))["blocked_clients"] == 1


async def abandon(client, consumer, count):
    await client.xgroup_create("in", "group", "0")
    await client.xreadgroup("group", consumer, {"in": ">"}, count)


KILLED = """
import asyncio, os, signal, sys
import redis.asyncio
from aiodata.integrations.redis import read_stream

async def main():
    client = redis.asyncio.from_url(sys.argv[1])
    it = read_stream(client, "in", "group", "one", count=6).open(ack="manual")
    for count in range(1, 7):
        await anext(it)
        if count == 4:
            it.ack()
    while (await client.xpending("in", "group"))["min"].decode() != sys.argv[2]:
        await asyncio.sleep(0.005)
    os.kill(os.getpid(), signal.SIGKILL)

asyncio.run(main())
"""


async def test_a_restart_gives_what_was_not_acknowledged_and_then_the_rest(server, client, numbers):
    ids = await add(client, *range(10))
    assert subprocess.call([sys.executable, "-c", KILLED, server.url, ids[4]], timeout=60) == -9
    assert await rest(numbers().take(6)) == [4, 5, 6, 7, 8, 9]
    assert await pending(client) == 0


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"protocol": 2}, {"protocol": 3}, {"legacy_responses": False}]
)
async def test_every_shape_of_reply_gives_the_same_entries(
    streams, server, client, settings, decode
):
    import redis.asyncio

    ids = await add(client, 0, 1, 2)
    await abandon(client, "one", 1)
    await client.xreadgroup("group", "dead", {"in": ">"}, 1)
    await asyncio.sleep(0.02)
    async with redis.asyncio.from_url(server.url, decode_responses=decode, **settings) as other:
        entries = await rest(
            streams.read_stream(other, "in", "group", "one", claim_after=0.01).take(3)
        )
    as_sent = str if decode else str.encode
    assert entries == [(ids[n].decode(), {as_sent("n"): as_sent(str(n))}) for n in range(3)]


async def test_it_creates_the_stream_and_wakes_for_a_new_entry(client, numbers):
    async with numbers().open() as it:
        reading = asyncio.ensure_future(anext(it))
        await eventually(lambda: is_waiting(client))
        await add(client, 7)
        assert await reading == 7


@pytest.mark.parametrize("max_unacked", [3, 1000])
async def test_a_drain_delivers_every_entry_that_was_fetched(client, numbers, max_unacked):
    await add(client, *range(100))
    async with numbers(count=30).with_options(Options(max_unacked=max_unacked)).open() as it:
        received = [await anext(it)]
        it.drain()
        received += await rest(it)
    assert received == list(range(30 if len(received) < 60 else 60))
    assert await pending(client) == 0
    assert (await client.xinfo_groups("in"))[0]["entries-read"] == len(received)


async def test_a_drain_at_any_turn_of_the_loop_leaves_nothing_pending(client, numbers):
    await client.xgroup_create("in", "group", "0", mkstream=True)
    received = []
    for turns in range(80):
        await add(client, turns)
        async with numbers().batch(50, collate=list).open() as it:
            reading = asyncio.ensure_future(rest(it))
            for _ in range(turns):
                await asyncio.sleep(0)
            it.drain()
            received += [n for batch in await reading for n in batch]
        assert await pending(client) == 0
    received += await rest(numbers().take(80 - len(received)))
    assert received == list(range(80))


async def test_a_drain_does_not_wait_for_a_quiet_stream(client, numbers, monkeypatch):
    monkeypatch.setattr("aiodata.integrations.brokers.QUIET_SECONDS", 600)
    await add(client, 1, 2)
    async with numbers().batch(5, collate=list).open() as it:
        reading = asyncio.ensure_future(rest(it))
        await eventually(lambda: is_waiting(client))
        it.drain()
        assert await asyncio.wait_for(reading, 4) == [[1, 2]]
    assert await pending(client) == 0


async def test_a_dead_consumers_entries_are_claimed_but_its_own_do_not_come_twice(client, numbers):
    ids = await add(client, *range(5))
    await abandon(client, "dead", 3)
    async with numbers(claim_after=0.2, count=2).open(ack="manual") as it:
        assert sorted([await anext(it) for _ in range(5)]) == [0, 1, 2, 3, 4]
        reading = asyncio.ensure_future(rest(it))

        async def claimed_again():
            await client.xclaim("in", "group", "one", 0, ids, idle=10**7, justid=True)
            entries = await client.xpending_range("in", "group", "-", "+", 5)
            return min(entry["times_delivered"] for entry in entries) >= 3

        await eventually(claimed_again)
        it.drain()
        assert await reading == []


async def test_an_entry_that_takes_longer_than_claim_after_stays_with_its_consumer(client, numbers):
    async def has_tried_to_claim_often():
        return (await client.info("commandstats"))["cmdstat_xautoclaim"]["calls"] > 6

    await add(client, 0)
    async with numbers(claim_after=1).with_options(Options(max_unacked=1)).open() as slow:
        assert await anext(slow) == 0
        async with numbers("two", claim_after=1).open() as other:
            reading = asyncio.ensure_future(rest(other))
            await eventually(has_tried_to_claim_often)
            other.drain()
            assert await reading == []


@pytest.mark.parametrize("claim_after", [None, 60])
async def test_a_live_consumers_entries_are_left_alone(client, numbers, claim_after):
    await add(client, *range(5))
    await abandon(client, "other", 3)
    assert await rest(numbers(claim_after=claim_after).take(2)) == [3, 4]
    assert await pending(client) == 3


async def test_a_pending_entry_that_was_deleted_is_an_error_until_it_is_skipped(client, numbers):
    ids = await add(client, 0, 1)
    await abandon(client, "one", 2)
    await client.xdel("in", ids[0])
    with pytest.raises(DataLossError, match=r"1 pending entries were deleted.*skip_deleted=True"):
        await rest(numbers().ignore_errors().take(1))
    assert await rest(numbers(skip_deleted=True).take(1)) == [1]
    assert await pending(client) == 0


async def trim(client, length):
    await client.xtrim("in", maxlen=length, approximate=False)


@pytest.mark.parametrize("left", [0, 3])
async def test_entries_that_were_trimmed_unread_are_an_error_at_each_start(client, numbers, left):
    await add(client, *range(10))
    assert await rest(numbers(count=2).take(2)) == [0, 1]
    await trim(client, left)
    for _ in range(2):
        with pytest.raises(DataLossError, match=f"{8 - left} entries were trimmed from 'in'"):
            await asyncio.wait_for(rest(numbers().take(1)), 10)
    await add(client, 10)
    async with numbers(skip_deleted=True, count=1).take(left + 1).open() as it:
        assert await rest(it) == list(range(10 - left, 11))
    assert deleted(it) == 8 - left


async def test_a_writer_that_trims_past_a_running_reader_is_an_error(client, numbers):
    await add(client, *range(10))
    async with numbers(count=2).open() as it:
        assert [await anext(it), await anext(it)] == [0, 1]
        await trim(client, 3)
        with pytest.raises(DataLossError, match="5 entries were trimmed"):
            await anext(it)


@pytest.mark.parametrize("how", ["trim", "delete"])
async def test_entries_may_be_removed_before_the_group_starts_and_once_read(client, numbers, how):
    await add(client, -2, -1)
    await trim(client, 0)
    for start in range(0, 9, 3):
        ids = await add(client, *range(start, start + 3))
        assert await rest(numbers(count=1).take(3)) == list(range(start, start + 3))
        await (trim(client, 0) if how == "trim" else client.xdel("in", *ids))


async def test_it_reads_and_acknowledges_across_a_restart(server, client, numbers, caplog):
    await client.config_set("appendfsync", "always")  # on a busy disk Redis puts its writes off
    await add(client, 0, 1)
    async with numbers().open() as it:
        assert [await anext(it), await anext(it)] == [0, 1]
        server.kill()
        reading = asyncio.ensure_future(anext(it))
        while "trying again" not in caplog.text:
            await asyncio.sleep(0.005)
        server.start()
        with server.client() as other:
            other.xadd("in", {"n": 2})
        assert await reading == 2
        it.drain()
        assert await rest(it) == []
    with server.client() as other:
        assert other.xpending("in", "group")["pending"] == 0


@pytest.mark.parametrize("command", ["DEL in", "XGROUP DESTROY in group"])
async def test_a_group_that_is_gone_is_an_error_and_not_made_again(client, numbers, command):
    await add(client, 4)
    async with numbers().open() as it:
        assert await anext(it) == 4
        await client.execute_command(*command.split())
        await add(client, 5)
        with pytest.raises(AiodataError, match="group 'group' was deleted"):
            await anext(it)
    assert await client.xinfo_groups("in") == []


async def test_a_quiet_stream_is_named_as_what_the_pipeline_waits_for(client, numbers):
    await add(client, 1)
    async with numbers().open() as it:
        assert await anext(it) == 1
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(it), 1.5)
        assert "waiting for input from 'read_stream'" in it.stats().advice


async def test_a_server_that_stays_away_is_an_error(server, numbers):
    import redis

    server.kill()
    with pytest.raises(redis.ConnectionError):
        await rest(numbers(reconnect_for=0.1).ignore_errors())


async def test_a_drain_ends_the_wait_for_a_server(server, numbers, caplog):
    server.kill()
    async with numbers(reconnect_for=None).open() as it:
        reading = asyncio.ensure_future(rest(it))
        while "trying again" not in caplog.text:
            await asyncio.sleep(0.005)
        it.drain()
        assert await reading == []


async def test_lasting_errors_are_not_tried_again(streams, server, client, numbers):
    import redis.asyncio

    await client.set("in", "not a stream")
    with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
        await rest(numbers(reconnect_for=None))
    await client.config_set("requirepass", "dummy")
    async with redis.asyncio.from_url(server.url) as stranger:
        with pytest.raises(redis.AuthenticationError):
            await rest(streams.read_stream(stranger, "s", "g", "c", reconnect_for=None))


async def test_it_is_refused_where_any_acknowledging_source_is(numbers):
    with pytest.raises(ShardingError, match="live source"):
        numbers().auto_shard(2, 0).open()
    with pytest.raises(AiodataError, match="read_stream"):
        await numbers().to_list()


async def test_bad_arguments_are_named(streams, server, client):
    with server.client() as blocking, pytest.raises(TypeError, match=r"redis\.asyncio\.Redis"):
        streams.read_stream(blocking, "s", "g", "c")
    with pytest.raises(ValueError, match="consumer must not be empty"):
        streams.read_stream(client, "s", "g", "")
    with pytest.raises(TypeError, match="must be a Dataset"):
        await streams.write_stream([{"n": 1}], client, "out")


async def test_the_writer_acknowledges_only_what_redis_has(streams, client):
    broker, behind = Broker(1000), []

    async def ack(elements):
        behind.append(await client.xlen("out") <= elements[-1])
        broker.ack(elements)

    ds = Dataset.from_generator(broker.generate, ack=ack).with_options(Options(max_unacked=300))
    rows = ds.map(lambda n: {"n": n, "half": np.float64(n) / 2})
    assert await streams.write_stream(rows, client, "out", batch_size=64) == 1000
    assert [fields for _, fields in await client.xrange("out")] == [
        {b"n": b"%d" % n, b"half": str(n / 2).encode()} for n in range(1000)
    ]
    assert broker.acked == list(range(1000))
    assert not any(behind)


@pytest.mark.parametrize("bad", [{}, "text", {"n": None}, {"n": True}, {"n": np.zeros(2)}])
async def test_the_writer_names_a_bad_element_and_does_not_acknowledge_it(streams, client, bad):
    broker = Broker([{"n": 0}, bad])
    with pytest.raises(TypeError, match="element 1 must be"):
        await streams.write_stream(broker.dataset(), client, "out")
    assert len(broker.acked) == await client.xlen("out") <= 1


async def test_the_writer_sends_at_once_and_can_be_drained(streams, client):
    await add(client, 1, 2, 3)
    it = streams.read_stream(client, "in", "group", "one").open()
    writing = asyncio.ensure_future(streams.write_stream(it, client, "out"))

    async def copied():
        return await client.xlen("out") == 3

    await eventually(copied)
    it.drain()
    assert await writing == 3
    assert await pending(client) == 0


@pytest.mark.parametrize(("opened", "most_trips"), [(False, 12), (True, 40)])
async def test_the_writer_fills_its_round_trips(streams, client, monkeypatch, opened, most_trips):
    trips, pipeline = [], client.pipeline
    monkeypatch.setattr(client, "pipeline", lambda **kw: trips.append(kw) or pipeline(**kw))
    rows = Dataset.from_sequence([{"n": 1}] * 1000)
    await streams.write_stream(rows.open() if opened else rows, client, "out", batch_size=250)
    assert 4 <= len(trips) <= most_trips


async def test_the_writer_trims_the_stream(streams, client):
    rows = Dataset.range(1000).map(lambda n: {"n": n})
    await streams.write_stream(rows, client, "out", maxlen=100)
    assert 100 <= await client.xlen("out") < 300


@contextlib.asynccontextmanager
async def losing_one_answer(server, marker):
    """The port of a proxy that hangs up in place of the first answer that holds `marker`."""
    lost, pumps = [], []

    async def pump(reader, writer, may_lose):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                if may_lose and marker in data and not lost:
                    lost.append(data)
                    return
                writer.write(data)

    async def serve(from_client, to_client):
        pumps.append(asyncio.current_task())
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(pump(from_client, to_redis, False), pump(from_redis, to_client, True))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as proxy:
        yield proxy.sockets[0].getsockname()[1]
        await asyncio.gather(*pumps)
    assert lost


@pytest.mark.parametrize("command", ["XREADGROUP", "XAUTOCLAIM"])
async def test_a_lost_answer_loses_nothing_though_the_client_retries(
    streams, server, client, command
):
    import redis.asyncio

    ids = await add(client, *range(10))
    if command == "XAUTOCLAIM":
        await abandon(client, "dead", 10)
        await client.xclaim("in", "group", "dead", 0, ids, idle=10**7)
    async with (
        losing_one_answer(server, ids[0]) as port,
        redis.asyncio.Redis(host="127.0.0.1", port=port) as retrying,
    ):
        entries = streams.read_stream(retrying, "in", "group", "one", count=5, claim_after=600)
        async with asyncio.timeout(10):
            received = await rest(entries.take(10))
    assert [entry.id.encode() for entry in received] == ids
    assert await pending(client) == 0


def deleted(it):
    return sum(stage.counts.get("deleted", 0) for stage in it.stats().stages)


async def test_entries_that_were_trimmed_before_a_claim_are_counted(client, numbers):
    ids = await add(client, *range(5))
    await abandon(client, "dead", 5)
    await client.xclaim("in", "group", "dead", 0, ids, idle=10**7)
    await trim(client, 2)
    async with numbers(skip_deleted=True).take(2).open() as it:
        assert await rest(it) == [3, 4]
    assert deleted(it) == 3


async def test_a_trimmed_entry_that_is_being_worked_on_is_not_called_lost(client, numbers):
    async def forgotten():
        return await pending(client) == 0

    await add(client, 1)
    async with numbers(claim_after=0.02).prefetch(2).open(ack="manual") as it:
        assert await anext(it) == 1
        await client.xtrim("in", maxlen=0, approximate=False)
        await eventually(forgotten)
        await add(client, 2)
        assert await anext(it) == 2
        it.ack()
    assert deleted(it) == 0


async def test_an_existing_group_is_read_on_a_server_that_is_out_of_memory(client, numbers):
    await add(client, *range(5))
    await abandon(client, "one", 2)
    await client.config_set("maxmemory", 1)
    assert await rest(numbers().take(5)) == list(range(5))
    assert await pending(client) == 0


async def test_a_password_is_in_no_log_error_or_plan(streams, server, caplog):
    import redis.asyncio

    server.kill()
    async with redis.asyncio.from_url(server.url.replace("//", "//:hunter2@")) as client:
        ds = streams.read_stream(client, "in", "group", "one", reconnect_for=0.05)
        with pytest.raises(redis.ConnectionError) as lost:
            await rest(ds)
        with pytest.raises(TypeError) as swapped:
            await streams.write_stream(client, client, "out")
        with pytest.raises(TypeError) as misplaced:
            streams.read_stream(client, client, "group", "one")
    errors = [f"{each.value} {vars(each.value)}" for each in (lost, swapped, misplaced)]
    assert "trying again" in caplog.text
    assert "hunter2" not in f"{errors} {caplog.text} {ds!r} {ds.explain()}"


@pytest.mark.parametrize("position", ["broker", "checkpoint"])
async def test_the_lag_grows_while_nothing_is_read(streams, client, position):
    await add(client, *range(10))
    source = source_of(streams.read_stream, client, "in", "g", "one", count=4, position=position)
    async with opened(source):
        await read_at_least(source, 4)
        assert source.lag == 6
        await add(client, 10, 11)
        await until(lambda: source.lag == 8)


@pytest.fixture
def ordered(streams, client):
    def start(state=None, stream="in", **settings):
        settings = {"position": "checkpoint", "count": 2, **settings}
        return opened(source_of(streams.read_stream, client, stream, "group", **settings), state)

    return start


def numbers_in(entries):
    return [int(entry.fields[b"n"]) for entry in entries]


async def state_after(ordered, count):
    async with ordered() as source:
        await read_at_least(source, count)
        return source.get_state()


async def test_the_checkpoint_has_the_position_and_the_group_hears_of_it(client, ordered):
    async def group_lag():
        return (await client.xinfo_groups("in"))[0]["lag"]

    await add(client, *range(10))
    async with ordered() as source:
        await source.ack(await read_at_least(source, 4))
        state = source.get_state()
        later = await read_at_least(source, 2)
        assert await group_lag() == 6
        await source.ack(later)
        assert await group_lag() == 4
    await trim(client, 6)  # just what the state has passed
    async with ordered(state) as source:
        assert await group_lag() == 6
        assert numbers_in(await read_at_least(source, 6)) == [4, 5, 6, 7, 8, 9]
        await add(client, 10)
        assert numbers_in(await read_at_least(source, 1)) == [10]


@pytest.mark.parametrize("change", ["trimmed", "emptied", "deleted", "made again"])
async def test_a_position_that_the_stream_has_lost_is_an_error(client, ordered, change):
    await add(client, *range(10))
    state = await state_after(ordered, 4)
    if change in ("trimmed", "emptied"):
        await trim(client, 5 if change == "trimmed" else 0)
    else:
        await client.delete("in")
        await add(client, *range(20 if change == "made again" else 0))
    with pytest.raises(DataLossError, match="does not have the entries after"):
        async with ordered(state):
            pass
    await add(client, 99)
    left = [int(fields[b"n"]) for _, fields in await client.xrange("in")]
    async with ordered(state, skip_deleted=True) as source:
        assert numbers_in(await read_at_least(source, len(left))) == left


async def test_a_position_is_not_upset_by_entries_deleted_on_purpose(client, ordered):
    ids = await add(client, *range(6))
    async with ordered() as source:
        await read_at_least(source, 2)
        await client.xdel("in", ids[3])
        assert numbers_in(await read_at_least(source, 3)) == [2, 4, 5]
        await trim(client, 0)
        await add(client, 6)
        assert numbers_in(await read_at_least(source, 1)) == [6]


async def test_another_streams_position_and_another_readers_group_are_refused(client, ordered):
    await add(client, 0, 1)
    with pytest.raises(CheckpointError, match="position in the Redis stream 'in', but this reads"):
        async with ordered(await state_after(ordered, 2), stream="other"):
            pass
    await client.xreadgroup("group", "someone", {"in": ">"}, 1)
    with pytest.raises(AiodataError, match="Name another group"):
        async with ordered():
            pass


async def test_totals_outlive_crashes(streams, client):
    await add(client, *range(600))
    entries = streams.read_stream(client, "in", "group", position="checkpoint", count=50)
    await check_totals_outlive_crashes(entries, lambda entry: int(entry.fields[b"n"]), range(600))
    assert (await client.xinfo_groups("in"))[0]["lag"] == 0


async def test_a_stored_position_of_version_1_is_read(client, ordered):
    for n in range(1, 4):
        await client.xadd("in", {"n": n}, id=f"{n}-0")
    state = {"version": 1, "source": "the Redis stream 'in'", "id": "2-0", "passed": 2}
    async with ordered(state) as source:
        assert type(source).__name__ == "RedisPosition"
        assert numbers_in(await read_at_least(source, 1)) == [3]


async def test_two_readers_of_one_group_with_other_filters_are_refused(numbers):
    with pytest.raises(AiodataError, match="read twice, with other filters"):
        Dataset.merge(numbers("one").filter(bool), numbers("two").filter(abs)).open()
