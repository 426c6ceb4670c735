"""read_stream and write_stream, on a real nats-server."""

import asyncio
import json
import uuid
from collections import Counter

import pytest

from aiodata import AiodataError, DataLossError, Dataset
from support.brokers import (
    NatsServer,
    check_totals_outlive_crashes,
    eventually,
    opened,
    read_at_least,
    source_of,
)
from support.consumers import MESSAGES, Group
from support.ingestion import Broker, rest
from support.loops import until

pytestmark = pytest.mark.heavy


@pytest.fixture
def server(tmp_path_factory):
    server = NatsServer(tmp_path_factory.mktemp("nats"))
    server.start()
    yield server
    server.stop()


class Stream:
    """A stream of one subject, and its consumer "workers"."""

    def __init__(self, client):
        from aiodata.integrations import nats

        self.nats, self.name = nats, uuid.uuid4().hex
        self.client, self.js = client, client.jetstream()

    def read(self, **config):
        from nats.js.api import ConsumerConfig

        return self.nats.read_stream(self.js, self.name, "workers", config=ConsumerConfig(**config))

    async def write(self, ds, **settings):
        return await self.nats.write_stream(ds, self.js, self.name, **settings)

    async def fill(self, count):
        assert await self.write(Dataset.range(count).map(str)) == count

    def source(self, state=None, **settings):
        settings = {"position": "checkpoint", "count": 2, **settings}
        source = source_of(self.nats.read_stream, self.js, self.name, "workers", **settings)
        return opened(source, state)

    async def change(self, **config):
        await self.js.update_stream(name=self.name, **{"subjects": [self.name], **config})

    async def add_consumer(self, **config):
        """With settings that nats-py does not know."""
        config = {"durable_name": "workers", "ack_policy": "explicit", **config}
        request = json.dumps({"stream_name": self.name, "config": config}).encode()
        subject = f"$JS.API.CONSUMER.DURABLE.CREATE.{self.name}.workers"
        assert "error" not in json.loads((await self.client.request(subject, request, 10)).data)

    async def size(self):
        return (await self.js.stream_info(self.name)).state.messages

    async def is_settled(self):
        info = await self.js.consumer_info(self.name, "workers")
        return info.num_pending == info.num_ack_pending == 0


@pytest.fixture
async def stream(server):
    import nats

    async def ignore(error):
        pass

    settings = {"reconnect_time_wait": 0.05, "max_reconnect_attempts": -1, "error_cb": ignore}
    async with await nats.connect(server.url, **settings) as client:
        stream = Stream(client)
        await stream.js.add_stream(name=stream.name, subjects=[stream.name])
        yield stream


def number_of(message):
    return int(message.data)


async def test_one_slow_message_causes_no_repeated_call(stream):
    await stream.fill(1000)
    calls = Counter()

    async def work(message):
        calls[number_of(message)] += 1
        await asyncio.sleep(5 if number_of(message) == 0 else 0.001)

    async with stream.read(ack_wait=2).map(work, 16, deterministic=False).open() as it:
        for _ in range(1000):
            await anext(it)
        it.drain()
        assert [extra async for extra in it] == []
        assert it.stats().stages[0].counts == {}  # nothing was sent again
    assert calls == Counter(range(1000))
    assert await stream.is_settled()


async def test_a_single_message_is_not_held_back_for_more(stream):
    async with stream.read().open() as it:
        for _ in range(3):
            read = asyncio.ensure_future(anext(it))
            await asyncio.sleep(0.05)
            await stream.fill(1)
            assert number_of(await asyncio.wait_for(read, 4)) == 0


async def test_closing_gives_unfinished_messages_back_at_once(stream):
    await stream.fill(5)
    async with stream.read(ack_wait=600).open() as it:
        assert [number_of(await anext(it)) for _ in range(3)] == [0, 1, 2]
    async with asyncio.timeout(20), stream.read().open() as it:
        assert {number_of(await anext(it)) for _ in range(3)} == {2, 3, 4}


async def test_a_message_that_the_user_naks_comes_again(stream):
    await stream.fill(1)
    async with stream.read().open() as it:
        await (await anext(it)).nak()
        assert (await anext(it)).metadata.num_delivered == 2


async def test_a_batch_may_be_larger_than_the_servers_default_limit(stream):
    await stream.fill(1500)
    assert [len(batch) async for batch in stream.read().batch(1500, collate=list).take(1)] == [1500]
    assert await stream.is_settled()


async def test_reader_and_writer_outlive_a_restart_of_the_server(stream, server):
    def restart():
        server.stop()
        server.start()

    async def numbers():
        for number in range(600):
            if number == 300:
                restarting.append(asyncio.ensure_future(asyncio.to_thread(restart)))
            await asyncio.sleep(0.001)
            yield str(number)

    restarting, seen = [], set()
    writing = asyncio.ensure_future(stream.write(Dataset.from_generator(numbers)))
    async with stream.read(ack_wait=1).open() as it:
        while len(seen) < 600:
            seen.add(number_of(await anext(it)))
    await restarting[0]
    assert await writing == await stream.size() == 600


async def test_messages_keep_their_headers_and_ids_drop_repeats(stream):
    await stream.js.publish(stream.name, b"7", headers={"trace": "x"})
    await stream.js.add_stream(name=(copy := Stream(stream.client)).name, subjects=[copy.name])
    twice = stream.read().take(1).flat_map(lambda message: [message, message])
    assert await copy.write(twice, message_id=number_of) == 2
    assert await copy.size() == 1
    assert (await copy.js.get_msg(copy.name, 1)).headers == {"trace": "x", "Nats-Msg-Id": "7"}


async def test_a_subject_without_a_stream_is_named_and_nothing_is_acknowledged(stream):
    from nats.js.errors import NoStreamResponseError

    broker = Broker(["a"])
    with pytest.raises(NoStreamResponseError, match="no stream took the subject 'nowhere'"):
        await stream.nats.write_stream(broker.dataset(), stream.js, lambda _: "nowhere")
    assert broker.acked == []
    with pytest.raises(TypeError, match="element 0 must be bytes, text or a message"):
        await stream.write(Dataset.range(1))


async def test_a_consumer_that_acknowledges_all_earlier_messages_is_refused(stream):
    from nats.js.api import AckPolicy

    with pytest.raises(AiodataError, match="ack policy 'explicit'"):
        await anext(aiter(stream.read(ack_policy=AckPolicy.ALL)))


async def test_a_deleted_consumer_is_an_error_and_not_a_quiet_stream(stream):
    from nats.js.errors import NotFoundError

    await stream.fill(1)
    with pytest.raises(NotFoundError):
        async for _ in stream.read():
            await stream.js.delete_consumer(stream.name, "workers")


async def test_consumers_join_leave_and_are_killed(stream, server, tmp_path):
    await stream.fill(MESSAGES)
    group = Group(tmp_path, "nats", server.url, stream.name)
    await group.churn()
    await group.finish(stream.is_settled)


@pytest.mark.parametrize(
    "limits",
    [
        {"max_batch": 10},
        {"max_batch": 1},
        {"max_expires": 10**8},
        {"max_expires": 10**7, "max_batch": 7},
    ],
)
async def test_it_fetches_within_the_consumers_limits(stream, limits):
    await stream.add_consumer(**limits)
    await stream.fill(500)
    async with asyncio.timeout(20):
        assert await rest(stream.read().map(number_of).take(500)) == list(range(500))
    assert await stream.is_settled()


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_msgs": 2, "discard": "new"}, "maximum messages exceeded"),
        ({"max_msg_size": 200}, "message size exceeds maximum"),
    ],
)
async def test_a_refused_publish_is_the_servers_error_at_once(stream, limits, message):
    from nats.js.errors import APIError

    await stream.change(**limits)
    broker = Broker(["a", "b", "c" * 500])
    with pytest.raises(APIError, match=message):
        await asyncio.wait_for(stream.write(broker.dataset(), batch_size=1), 10)
    assert broker.acked == ["a", "b"]


async def test_a_writer_keeps_the_order_also_past_the_clients_buffer(stream):
    await stream.write(Dataset.range(1500).map(lambda n: str(n).ljust(10_000)))
    assert await rest(stream.read().map(number_of).take(1500)) == list(range(1500))


@pytest.mark.parametrize("bad", [None, "", " a", "a\r\nNats-Rollup: all"])
async def test_an_id_that_could_pass_for_another_is_refused(stream, bad):
    with pytest.raises(ValueError, match="the message_id of element 0 must be one line"):
        await stream.write(Dataset.range(3).map(str), message_id=lambda _: bad)
    assert await stream.size() == 0


async def test_a_subject_stays_a_subject(stream):
    with pytest.raises(ValueError, match="the subject of element 0 has white space"):
        await stream.nats.write_stream(
            Dataset.range(1).map(str), stream.js, lambda _: f"{stream.name} other"
        )


@pytest.mark.parametrize("position", ["broker", "checkpoint"])
async def test_the_lag_grows_while_nothing_is_read(stream, position):
    await stream.fill(10)
    async with stream.source(position=position) as source:
        await read_at_least(source, 1)
        assert source.lag == 9
        await stream.fill(2)
        await until(lambda: source.lag == 11)


async def numbers(source, count):
    return list(map(number_of, await read_at_least(source, count)))


async def test_the_checkpoint_has_the_position_and_the_consumer_hears_of_it(stream):
    async def unacknowledged():
        return (await stream.js.consumer_info(stream.name, "workers")).num_ack_pending

    async def only_the_later_are_left():
        return await unacknowledged() == len(later)

    await stream.fill(10)
    async with stream.source() as source:
        first = await read_at_least(source, 3)
        state = source.get_state()
        later = await read_at_least(source, 2)
        assert await unacknowledged() == len(first + later)
        await source.ack(first)
        await eventually(only_the_later_are_left)
        await source.ack(later)
    await stream.js.purge_stream(stream.name, seq=len(first) + 1)  # just what the state has passed
    async with stream.source(state) as source:
        left = await read_at_least(source, 10 - len(first))
        assert list(map(number_of, first + left)) == list(range(10))
        await source.ack(left)
        await eventually(stream.is_settled)


async def test_deliveries_that_went_missing_are_read_again_in_order(stream):
    await stream.fill(10)
    async with stream.source(count=1) as source:
        assert await numbers(source, 2) == [0, 1]
        for taken, expected in [(3, [2, 3, 4, 5, 6, 7]), (2, [8, 9])]:
            other = await stream.js.pull_subscribe_bind("workers", stream.name)
            assert len(await other.fetch(taken)) == taken
            assert await numbers(source, len(expected)) == expected


async def test_a_position_in_the_checkpoint_outlives_a_restart_of_the_server(stream, server):
    await stream.fill(100)
    async with stream.source() as source:
        first = await numbers(source, 10)
        await asyncio.to_thread(server.stop)
        reading = asyncio.ensure_future(numbers(source, 100 - len(first)))
        await asyncio.to_thread(server.start)
        assert first + await reading == list(range(100))


@pytest.mark.parametrize("change", ["purged", "made again"])
async def test_a_position_that_the_stream_has_lost_is_an_error(stream, change):
    await stream.fill(10)
    async with stream.source(count=1) as source:
        await numbers(source, 5)
        state = source.get_state()
    if change == "purged":
        await stream.js.purge_stream(stream.name, keep=3)
    else:
        await stream.js.delete_stream(stream.name)
        await stream.js.add_stream(name=stream.name, subjects=[stream.name])
        await stream.fill(3)
    with pytest.raises(DataLossError, match=r"does not have the message 6.*skip_deleted=True"):
        async with stream.source(state):
            pass
    async with stream.source(state, skip_deleted=True) as source:
        assert await numbers(source, 3) == ([7, 8, 9] if change == "purged" else [0, 1, 2])


@pytest.mark.parametrize("left", [0, 3])
async def test_messages_dropped_ahead_of_a_running_reader_are_an_error(stream, left):
    await stream.fill(10)
    async with stream.source(count=1) as source:
        await numbers(source, 2)
        await stream.js.purge_stream(stream.name, seq=11 - left)
        with pytest.raises(DataLossError, match="does not have the message 3"):
            await numbers(source, 1)


async def test_other_subjects_messages_may_expire(stream):
    from nats.js.api import ConsumerConfig

    await stream.change(subjects=[stream.name, "other"])
    config = ConsumerConfig(filter_subject=stream.name)
    await stream.js.publish(stream.name, b"1")
    await stream.js.publish("other", b"2")
    await stream.js.publish(stream.name, b"3")
    await stream.js.publish("other", b"4")
    async with stream.source(config=config) as source:
        assert await numbers(source, 2) == [1, 3]
        assert [await source.read(), await source.read()] == [[], []]
        state = source.get_state()
    await stream.js.purge_stream(stream.name)
    await stream.js.publish(stream.name, b"5")
    async with stream.source(state, config=config) as source:
        assert await numbers(source, 1) == [5]


async def test_a_job_that_starts_with_new_messages_misses_none_while_it_is_down(stream):
    from nats.js.api import ConsumerConfig, DeliverPolicy

    await stream.fill(3)
    config = ConsumerConfig(deliver_policy=DeliverPolicy.NEW)
    async with stream.source(config=config) as source:
        assert await source.read() == []
        state = source.get_state()
    await stream.js.publish(stream.name, b"7")
    async with stream.source(state, config=config) as source:
        assert await numbers(source, 1) == [7]


async def test_a_checkpoint_refuses_another_readers_consumer_and_a_work_queue(stream):
    await stream.add_consumer()
    with pytest.raises(AiodataError, match="Name a consumer that does not exist"):
        async with stream.source():
            pass
    await stream.js.delete_stream(stream.name)
    await stream.js.add_stream(name=stream.name, retention="workqueue")
    with pytest.raises(AiodataError, match='Give it the retention "limits"'):
        async with stream.source():
            pass


async def test_totals_outlive_crashes(stream):
    await stream.fill(600)
    settings = {"position": "checkpoint", "count": 50}
    messages = stream.nats.read_stream(stream.js, stream.name, "workers", **settings)
    await check_totals_outlive_crashes(messages, number_of, range(600))
    await eventually(stream.is_settled)


async def test_a_stored_position_of_version_1_is_read(stream):
    await stream.fill(3)
    state = {"version": 1, "source": f"the NATS stream {stream.name!r}", "sequence": 2}
    async with stream.source(state) as source:
        assert type(source).__name__ == "NatsPosition"
        assert await numbers(source, 1) == [2]


async def test_batches_go_out_short_at_the_consumers_max_ack_pending(stream):
    await stream.fill(12)
    async with stream.read(max_ack_pending=4).batch(100, collate=list).open() as it:
        assert [len(await anext(it)) for _ in range(3)] == [4, 4, 4]
