"""read_stream and write_stream, on a real nats-server."""

import asyncio
import uuid
from collections import Counter

import pytest

from aiodata import AiodataError, Dataset
from support.brokers import NatsServer
from support.consumers import MESSAGES, Group
from support.ingestion import Broker

pytestmark = pytest.mark.heavy


@pytest.fixture
def server(tmp_path_factory):
    server = NatsServer(tmp_path_factory.mktemp("nats"))
    server.start()
    yield server
    server.stop()


class Stream:
    """A stream of one subject, and its consumer "workers"."""

    def __init__(self, js):
        from aiodata.integrations import nats

        self.nats, self.js, self.name = nats, js, uuid.uuid4().hex

    def read(self, **config):
        from nats.js.api import ConsumerConfig

        return self.nats.read_stream(self.js, self.name, "workers", config=ConsumerConfig(**config))

    async def write(self, ds, **settings):
        return await self.nats.write_stream(ds, self.js, self.name, **settings)

    async def fill(self, count):
        assert await self.write(Dataset.range(count).map(str)) == count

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
        stream = Stream(client.jetstream())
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
    await stream.js.add_stream(name=(copy := Stream(stream.js)).name, subjects=[copy.name])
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
