"""The whole service of docs/services.md, on a real Redis."""

import asyncio
import json
import re
import signal
from pathlib import Path

import pytest

import aiodata
from support.redis_server import redis_server  # noqa: F401

pytestmark = pytest.mark.heavy

GUIDE = (Path(__file__).parents[2] / "docs" / "services.md").read_text()


async def test_sigterm_leaves_each_payment_in_both_sinks_or_in_the_dead_letters(
    server, tmp_path, monkeypatch
):
    import redis.asyncio

    monkeypatch.chdir(tmp_path)
    exec(re.search(r"(?ms)^```python\n(.*?)^```", GUIDE)[1], program := {})
    bad = ["{oops", "[]", '{"amount": 1}', '{"account": "ada", "amount": "n/a"}']
    good = [json.dumps({"account": "ada", "amount": n}) for n in range(20)]

    async with redis.asyncio.from_url(server.url, decode_responses=True) as client:
        for body in [*bad, *good]:
            await client.xadd("payments", {"body": body})
        serving = asyncio.create_task(program["serve"](client))
        while await client.xlen("bookings") < len(good) and not serving.done():
            await client.xread({"bookings": "$"}, block=50)
        if not serving.done():
            signal.raise_signal(signal.SIGTERM)
        await serving

        dead = await client.xrange("dead-letters")
        assert sorted(fields["body"] for _, fields in dead) == sorted(bad)
        assert (await client.xpending("payments", "billing"))["pending"] == 0
    archived = await aiodata.read_parquet("archive").to_list()
    assert archived == [{"account": "ada", "cents": 100 * n} for n in range(20)]
