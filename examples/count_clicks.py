"""Counts clicks by user and minute, from a Redis stream into a table. Each click counts once.

    pip install redis
    python examples/count_clicks.py redis://127.0.0.1:6379 sqlite:///clicks.db
    redis-cli XADD clicks '*' user ada time $(date +%s)

The position in the stream, the open minutes and the finished rows are committed together, so it may
be killed at any moment. For PostgreSQL, install asyncpg and give a postgresql:// URL.
"""

import argparse
import asyncio
import logging
import signal
from datetime import UTC, datetime

from aiodata.errors import describe
from aiodata.integrations.sql import write_table

log = logging.getLogger("count_clicks")


def parse(fields):
    return fields["user"], datetime.fromtimestamp(float(fields["time"]), UTC)


def per_minute(clicks, set_aside):
    return (
        clicks.map(parse)
        .reduce_by_time(
            0,
            lambda count, click: count + 1,
            key=lambda user, time: user,
            time=lambda user, time: time,
            size=60,
            lateness=10,  # clicks may come this far out of order
            idle=90,  # the last minute closes even if no later click comes
        )
        .ignore_errors(KeyError, ValueError, OverflowError, on_error=set_aside)  # bad, or late
        .map(lambda window: {"user": window.key, "minute": window.start, "clicks": window.value})
    )


async def serve(redis_url, database):
    import redis.asyncio

    from aiodata.integrations.redis import read_stream

    def set_aside(failure):
        log.warning("not counted: %r: %s", failure.element, describe(failure.error))

    async with redis.asyncio.from_url(redis_url, decode_responses=True) as client:
        entries = read_stream(client, "clicks", group="per-minute", position="checkpoint")
        async with per_minute(entries.map(lambda entry: entry.fields), set_aside).open() as rows:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, rows.drain, 20)
            await write_table(rows, database, "clicks_per_minute", job="per-minute")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("redis_url")
    parser.add_argument("database")
    logging.basicConfig(format="%(asctime)s %(name)s %(message)s")
    asyncio.run(serve(**vars(parser.parse_args())))
