"""What following every message to its end costs, against a broker's bare client."""

import contextlib
import json
import time

from benchmarks.row import Row

TOPIC = GROUP = "orders"


def message(number):
    return json.dumps({"order": number, "customer": number % 1000, "state": "paid"}).encode()


kafka = Row(
    "kafka",
    "keyed JSON messages from 4 partitions of librdkafka's mock cluster, timed from the first",
    size=150_000,  # the mock keeps 5 MB of each partition
    expected=lambda size: sum(len(message(number)) for number in range(size)),
    noisy=True,
)
kafka.target("read_topic", "getmany loop", at_least=0.3)  # the floor for any feature


@contextlib.contextmanager
def filled_cluster(size):
    from confluent_kafka import Producer

    from tests.support.brokers import kafka_cluster

    with kafka_cluster() as servers:
        producer = Producer({"bootstrap.servers": servers, "queue.buffering.max.messages": size})
        for number in range(size):
            producer.produce(TOPIC, message(number), b"%d" % (number % 1000))
        assert producer.flush(60) == 0
        yield servers


def record_rate(trial, started):
    seconds = time.perf_counter() - started
    trial.record(seconds=seconds, rate=trial.size / seconds)


@kafka.entrant("read_topic", needs="confluent_kafka")
async def with_aiodata(trial):
    from aiodata.integrations.kafka import read_topic

    with filled_cluster(trial.size) as servers:
        async with read_topic(servers, TOPIC, GROUP).open() as records:
            total, left = len((await anext(records)).value), trial.size - 1
            started = time.perf_counter()
            async for record in records:
                total += len(record.value)
                if not (left := left - 1):
                    break
            record_rate(trial, started)
    return total


@kafka.entrant("getmany loop", "baseline", needs="confluent_kafka")
async def with_getmany(trial):
    from aiokafka import AIOKafkaConsumer

    with filled_cluster(trial.size) as servers:
        async with AIOKafkaConsumer(
            TOPIC, bootstrap_servers=servers, group_id=GROUP, auto_offset_reset="earliest"
        ) as consumer:
            total, left = len((await consumer.getone()).value), trial.size - 1
            started = time.perf_counter()
            while left:
                for records in (await consumer.getmany(timeout_ms=1000, max_records=500)).values():
                    for record in records:
                        total += len(record.value)
                    left -= len(records)
            record_rate(trial, started)
    return total
