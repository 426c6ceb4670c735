"""The source that docs/brokers.md builds, on a real RabbitMQ."""

import uuid

import pytest

from support.brokers import rabbitmq_server
from support.consumers import MESSAGES, Group, rabbitmq_guide

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with rabbitmq_server(tmp_path_factory.mktemp("rabbitmq")) as url:
        yield url


class Queue:
    def __init__(self, channel):
        self.channel, self.name = channel, uuid.uuid4().hex

    async def fill(self, count):
        from aio_pika import Message

        await self.waiting()
        for number in range(count):
            await self.channel.default_exchange.publish(Message(b"%d" % number), self.name)

    async def waiting(self):
        queue = await self.channel.declare_queue(self.name, durable=True)
        return queue.declaration_result.message_count


@pytest.fixture
async def queue(url):
    import aio_pika

    async with await aio_pika.connect(url) as connection:
        yield Queue(await connection.channel(publisher_confirms=False))


async def test_a_batch_flushes_at_the_prefetch_count_and_the_unfinished_come_again(queue, url):
    await queue.fill(8)
    ds = rabbitmq_guide().read_queue(url, queue.name, prefetch=4).map(lambda m: int(m.body))
    async with ds.batch(100, collate=list).open() as it:
        assert [await anext(it), await anext(it)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [number async for number in ds.take(4)] == [4, 5, 6, 7]


async def test_consumers_join_leave_and_are_killed(queue, url, tmp_path):
    async def is_empty():
        return not await queue.waiting()

    await queue.fill(MESSAGES)
    group = Group(tmp_path, "rabbitmq", url, queue.name)
    await group.churn()
    await group.finish(is_empty)
    assert await is_empty()  # what the last consumer had not acknowledged would be back now
