"""Totals, windows and sessions of one stream, as three jobs. Usage: SOURCE ADDRESS OUTPUT"""

import asyncio
import json
import signal
import sys
from operator import itemgetter

import aiodata
from aiodata.integrations.sql import write_table

LATENESS, SIZE, GAP = 40, 600, 25


async def events_of(source, address, name):
    if source == "log":
        return aiodata.read_jsonl(address, follow=True)
    if source == "kafka":
        from aiodata.integrations.kafka import read_topic

        records = read_topic(address, "events", name, position="checkpoint")
        return records.auto_shard(1, 0).map(lambda record: json.loads(record.value))
    if source == "nats":
        import nats

        from aiodata.integrations.nats import read_stream

        js = (await nats.connect(address)).jetstream()
        messages = read_stream(js, "events", name, position="checkpoint")
        return messages.map(lambda message: json.loads(message.data))
    import redis.asyncio

    from aiodata.integrations.redis import read_stream

    entries = read_stream(redis.asyncio.from_url(address), "events", name, position="checkpoint")
    return entries.map(lambda entry: json.loads(entry.fields[b"event"]))


async def enrich(event):
    await asyncio.sleep(0.1 if event["n"] % 500 == 0 else event["n"] % 7 / 400)
    return event


def total(before, event):
    return before + event["n"], {"key": event["key"], "n": event["n"], "total": before + event["n"]}


def digest(value, event):
    """It depends on the order of the events."""
    return (31 * value + event["n"]) % 1_000_003


def jobs():
    key = itemgetter("key")
    by_time = {"time": itemgetter("time"), "key": key, "lateness": LATENESS}
    return {
        "totals": lambda ds: ds.scan(0, total, key=key),
        "windows": lambda ds: ds.reduce_by_time(0, digest, size=SIZE, **by_time),
        "sessions": lambda ds: ds.reduce_by_time(0, digest, gap=GAP, **by_time),
    }


def write(it, output, name):
    if "://" in output:
        return write_table(it, output, name, job="service")
    return aiodata.write_jsonl(it, f"{output}/{name}/part", roll=aiodata.Roll(seconds=0.1))


async def main(source, address, output):
    opened = {}
    for name, job in jobs().items():
        results = job((await events_of(source, address, name)).map(enrich, 32))
        opened[name] = results.map(lambda x: x if isinstance(x, dict) else x._asdict()).open()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, lambda: [it.drain() for it in opened.values()])
    print("ready", flush=True)
    await asyncio.gather(*(write(it, output, name) for name, it in opened.items()))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
