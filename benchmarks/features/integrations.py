"""Other libraries. The servers run on loopback, and their CPU time is not counted."""

import asyncio
import contextlib
import functools
import importlib
import sqlite3

from aiodata import Dataset
from benchmarks.features.row import row
from benchmarks.features.transforms import batched


def ours(name):
    return importlib.import_module(f"aiodata.integrations.{name}")


@functools.cache
def hub_rows(d):
    import datasets

    return datasets.Dataset(d.table)


def tensors(d):
    import torch

    return ({k: torch.from_numpy(v) for k, v in batch.items()} for batch in d.batches)


@functools.cache
def packed_batches(d):
    return list(Dataset.from_sequence(d.documents).pack(256).batch(4))


def model_inputs(d):
    import torch

    for batch in packed_batches(d):
        tokens, positions = (torch.from_numpy(batch[k]).long() for k in ("tokens", "positions"))
        labels = tokens.masked_fill(positions == 0, -100)
        yield {"input_ids": tokens, "labels": labels, "position_ids": positions}


row(
    "huggingface.from_dataset",
    lambda d: ours("huggingface").from_dataset(hub_rows(d)),
    lambda d: iter(hub_rows(d)),
    size=10_000,
    needs="datasets",
)
row(
    "huggingface.to_causal_lm",
    lambda d: Dataset.from_sequence(packed_batches(d)).apply(ours("huggingface").to_causal_lm()),
    model_inputs,
    same=lambda batches: [batch["labels"].tolist() for batch in batches],
    size=10_000,
    needs="transformers",
)
row(
    "torch.to_torch",
    lambda d: Dataset.from_sequence(d.batches).apply(ours("torch").to_torch()),
    tensors,
    needs="torch",
)
row(
    "torch.TorchDataset",
    lambda d: iter(ours("torch").TorchDataset(d.ds)),
    lambda d: iter(d.items),
    needs="torch",
)
row(
    "torch.lockstep, one rank",
    lambda d: ours("torch").lockstep(iter(d.items), even="stop"),
    lambda d: iter(d.items),
    needs="torch",
)


def inserted(d):
    """The URL of a new SQLite file."""
    names, path = ", ".join(d.rows[0]), d.new_path()
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute(f"CREATE TABLE t ({names}, PRIMARY KEY (id))")
        db.executemany(f"INSERT INTO t VALUES (:{names.replace(' ', ' :')})", d.rows)
    return f"sqlite:///{path}"


def selected(url):
    with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        cursor = db.execute("SELECT * FROM t ORDER BY id")
        names = [column[0] for column in cursor.description]
        yield from (dict(zip(names, values, strict=True)) for values in cursor)


async def written(d):
    await ours("sql").write_table(d.from_rows(), url := f"sqlite:///{d.new_path()}", "t", key="id")
    return url


stored = functools.cache(inserted)
row("sql.write_table, SQLite", written, inserted, same=lambda url: list(selected(url)))
row(
    "sql.read_table, SQLite",
    lambda d: ours("sql").read_table(stored(d), "t", cursor="id"),
    lambda d: selected(stored(d)),
)


async def count_to(size, messages):
    return len([None async for _ in messages.take(size)])


def broker(reader, writer, client, needs):
    """Two rows. The plain client writes what is read, so the reader's row has that time too."""

    def run(*steps):
        async def with_client(d):
            async with client(d) as connection:
                for step in steps:
                    result = await getattr(connection, step)()
                return result

        return with_client

    row(writer, run("write"), run("plain_write"), size=5000, needs=needs)
    row(
        reader, run("plain_write", "read"), run("plain_write", "plain_read"), size=5000, needs=needs
    )


class Redis(contextlib.AsyncExitStack):
    @staticmethod
    @functools.cache
    def url(d):
        from tests.support.redis_server import RedisServer

        (server := RedisServer(d.folder)).start()
        d.callback(server.kill)
        return server.url

    def __init__(self, d):
        from redis.asyncio import from_url

        super().__init__()
        self.d, self.name, self.client = d, d.name(), from_url(self.url(d))
        self.push_async_callback(self.client.aclose)

    async def write(self):
        return await ours("redis").write_stream(self.d.from_rows(), self.client, self.name)

    async def plain_write(self):
        for rows in batched(self.d.rows, 512):
            pipeline = self.client.pipeline(transaction=False)
            for each in rows:
                pipeline.xadd(self.name, each)
            await pipeline.execute()
        return self.d.size

    async def read(self):
        entries = ours("redis").read_stream(self.client, self.name, "group", "one")
        return await count_to(self.d.size, entries)

    async def plain_read(self):
        await self.client.xgroup_create(self.name, "group", 0)
        count = 0
        while count < self.d.size:
            [(_, entries)] = await self.client.xreadgroup("group", "one", {self.name: ">"}, 256)
            count += await self.client.xack(self.name, "group", *dict(entries))
        return count


class Nats(contextlib.AsyncExitStack):
    @staticmethod
    @functools.cache
    def url(d):
        from tests.support.brokers import NatsServer

        (server := NatsServer(d.folder)).start()
        d.callback(server.stop)
        return server.url

    def __init__(self, d):
        super().__init__()
        self.d, self.name = d, d.name()

    async def __aenter__(self):
        import nats

        self.js = (await self.enter_async_context(await nats.connect(self.url(self.d)))).jetstream()
        await self.js.add_stream(name=self.name)
        return self

    async def write(self):
        blobs = Dataset.from_sequence(self.d.blobs)
        return await ours("nats").write_stream(blobs, self.js, self.name)

    async def plain_write(self):
        for blobs in batched(self.d.blobs, 512):
            await asyncio.gather(*[await self.js.publish_async(self.name, b) for b in blobs])
        return self.d.size

    async def read(self):
        return await count_to(self.d.size, ours("nats").read_stream(self.js, self.name, "one"))

    async def plain_read(self):
        reader, count = await self.js.pull_subscribe(self.name, "one"), 0
        while count < self.d.size:
            for message in await reader.fetch(min(256, self.d.size - count)):
                await message.ack()
                count += 1
        return count


class Kafka(contextlib.AsyncExitStack):
    @staticmethod
    @functools.cache
    def url(d):
        from tests.support.brokers import kafka_cluster

        return d.enter_context(kafka_cluster())

    def __init__(self, d):
        super().__init__()
        self.d, self.name, self.servers = d, d.name(), self.url(d)

    async def write(self):
        blobs = Dataset.from_sequence(self.d.blobs)
        return await ours("kafka").write_topic(blobs, self.servers, self.name)

    async def plain_write(self):
        from aiokafka import AIOKafkaProducer

        producer = AIOKafkaProducer(bootstrap_servers=self.servers, enable_idempotence=True)
        await self.enter_async_context(producer)
        sent = [await producer.send(self.name, blob) for blob in self.d.blobs]
        return len(await asyncio.gather(*sent))

    async def read(self):
        records = ours("kafka").read_topic(self.servers, self.name, self.name)
        return await count_to(self.d.size, records)

    async def plain_read(self):
        from aiokafka import AIOKafkaConsumer

        settings = {"group_id": self.name, "auto_offset_reset": "earliest"}
        consumer = AIOKafkaConsumer(self.name, bootstrap_servers=self.servers, **settings)
        await self.enter_async_context(consumer)
        count = 0
        while count < self.d.size:
            count += sum(map(len, (await consumer.getmany(timeout_ms=1000)).values()))
        return count


broker("redis.read_stream, after a write", "redis.write_stream", Redis, needs="redis")
broker("nats.read_stream, after a write", "nats.write_stream", Nats, needs="nats")
broker("kafka.read_topic, after a write", "kafka.write_topic", Kafka, needs="confluent_kafka")
