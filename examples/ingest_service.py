"""An ingestion service: HTTP in, a Redis stream, async enrichment, batches into SQLite.

    pip install aiohttp redis
    python examples/ingest_service.py --redis redis://127.0.0.1:6379
    curl 127.0.0.1:8080/messages --json '[{"id": "a", "text": "Hello there"}]'

A message that got a 202 ends up in the database or in the dead-letter file. SIGTERM drains the
pipeline, so that nothing is lost or repeated. After a crash Redis sends the unacknowledged
messages again. Without --redis the queue is an Inbox, which survives SIGTERM but not a crash.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import signal
import sqlite3
from pathlib import Path

from aiohttp import web

import aiodata
from aiodata.errors import describe

LARGEST_REQUEST = 2**20
STREAM, GROUP = "messages", "ingest"
DRAIN_SECONDS = 20


class Unavailable(Exception):
    """The queue did not take all of a request's messages."""


class InboxQueue:
    def __init__(self):
        self.inbox = aiodata.Inbox(maxsize=10_000)

    async def put(self, messages):
        for count, message in enumerate(messages):
            try:
                await self.inbox.put(message)
            except aiodata.InboxClosedError:
                raise Unavailable(f"stopping; only the first {count} were accepted") from None

    def dataset(self):
        return self.inbox.dataset()

    async def aclose(self):
        self.inbox.close()


class RedisQueue:
    def __init__(self, url, consumer):
        import redis.asyncio

        from aiodata.integrations import redis as streams

        self.client = redis.asyncio.from_url(url, decode_responses=True)
        self.consumer = consumer
        self.streams = streams
        self.failure = redis.RedisError

    async def put(self, messages):
        entries = aiodata.Dataset.from_sequence(messages)
        try:
            await self.streams.write_stream(entries, self.client, STREAM, reconnect_for=2)
        except self.failure as error:
            raise Unavailable("the queue cannot be reached; send all of them again") from error

    def dataset(self):
        entries = self.streams.read_stream(self.client, STREAM, GROUP, self.consumer)
        return entries.map(lambda entry: entry.fields)

    async def aclose(self):
        await self.client.aclose()


def parse(body):
    """The messages of a request. A ValueError tells the client what is wrong."""
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not JSON: {error}") from None
    messages = parsed if isinstance(parsed, list) else [parsed]
    for number, message in enumerate(messages):
        if not isinstance(message, dict) or message.keys() != {"id", "text"}:
            raise ValueError(f'message {number} must be an object with just "id" and "text"')
        for field, value in message.items():
            if not isinstance(value, str):
                raise ValueError(f'"{field}" of message {number} must be a string')
            try:
                value.encode()
            except UnicodeEncodeError:  # JSON can spell half of a surrogate pair
                raise ValueError(f'"{field}" of message {number} is not valid Unicode') from None
    return messages


def make_app(queue):
    async def post(request):
        try:
            messages = parse(await request.read())
        except web.HTTPRequestEntityTooLarge:
            return refusal(413, f"the body must be at most {LARGEST_REQUEST} bytes")
        except ValueError as error:
            return refusal(400, error)
        try:
            await queue.put(messages)
        except Unavailable as error:
            return refusal(503, error)
        return web.json_response({"accepted": len(messages)}, status=202)

    app = web.Application(client_max_size=LARGEST_REQUEST)
    app.router.add_post("/messages", post)
    return app


def refusal(status, reason):
    return web.json_response({"error": str(reason)}, status=status)


async def enrich(message):
    await asyncio.sleep(0.001)  # where a real service would call another
    if not (words := message["text"].split()):
        raise ValueError("the text has no words")
    return message["id"], message["text"], len(words)


class Store:
    """Its methods return once the data is on disk, since an acknowledgement follows."""

    def __init__(self, database, dead_letters):
        self.dead_letters = dead_letters
        self.db = sqlite3.connect(database, check_same_thread=False)
        self.db.execute("PRAGMA journal_mode = WAL")
        self.db.execute(
            "CREATE TABLE IF NOT EXISTS messages"
            "(id TEXT PRIMARY KEY, text TEXT, words INTEGER, deliveries INTEGER)"
        )

    def insert(self, rows):
        with self.db:  # After a crash a message may come again, so writing it twice is harmless.
            self.db.executemany(
                "INSERT INTO messages VALUES (?, ?, ?, 1) "
                "ON CONFLICT (id) DO UPDATE SET deliveries = deliveries + 1",
                rows,
            )

    def bury(self, failure):
        reason = describe(failure.error)  # repr() may show a request's credentials
        letter = {"message": failure.element, "stage": failure.stage, "error": reason}
        with open(self.dead_letters, "a", encoding="utf-8") as file:
            file.write(json.dumps(letter) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def close(self):
        self.db.close()


def pipeline(messages, store):
    return (
        messages.map(enrich, 128, retries=aiodata.Retry(3, on=OSError), timeout=5)
        .ignore_errors(on_error=lambda failure: asyncio.to_thread(store.bury, failure))
        .batch(500, timeout=0.2, collate=list)
        .prefetch(2)
    )


async def store_all(batches, store):
    async for rows in batches:  # asking for the next batch acknowledges this one
        await asyncio.to_thread(store.insert, rows)


async def serve(args):
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    queue = RedisQueue(args.redis, args.consumer) if args.redis else InboxQueue()
    server = web.AppRunner(make_app(queue), access_log=None, shutdown_timeout=3)
    await server.setup()
    with contextlib.closing(Store(args.database, args.dead_letters)) as store:
        async with contextlib.aclosing(queue), pipeline(queue.dataset(), store).open() as batches:
            await web.TCPSite(server, args.host, args.port).start()
            print("listening on {}:{}".format(*server.addresses[0]), flush=True)
            storing = asyncio.create_task(store_all(batches, store))
            storing.add_done_callback(lambda _: stop.set())
            await stop.wait()
            await server.cleanup()  # answers the requests that have begun
            batches.drain(DRAIN_SECONDS)
            await storing
    print("drained", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080, help="0 picks a free one")
    parser.add_argument("--redis", metavar="URL")
    parser.add_argument("--consumer", default="worker-1", help="one name for each instance")
    parser.add_argument("--database", type=Path, default="messages.db")
    parser.add_argument("--dead-letters", type=Path, default="dead-letters.jsonl")
    logging.basicConfig(format="%(asctime)s %(name)s %(message)s")
    asyncio.run(serve(parser.parse_args()))


if __name__ == "__main__":
    main()
