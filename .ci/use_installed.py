"""What a new user does first, run by check-wheel against an installed copy with no extras."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import aiodata


def command(*arguments):
    program = Path(sys.executable).with_name("aiodata")
    return subprocess.run([program, *arguments], check=True, stdout=subprocess.PIPE).stdout


async def main():
    package = Path(aiodata.__file__).parent
    assert package.is_relative_to(sys.prefix), f"imported from {package}"
    assert (package / "py.typed").exists()

    rows = aiodata.Dataset.range(1000).map(lambda i: {"id": i})
    paths = await aiodata.write_jsonl(rows, "rows", num_shards=4, suffix=".jsonl")

    ds = (
        aiodata.read_jsonl(paths)
        .shuffle(100, seed=0)
        .map(lambda row: row["id"], num_parallel_calls=2, executor="process")
        .batch(32)
    )
    shares = [[int(i) async for batch in ds.auto_shard(2, n) for i in batch] for n in range(2)]
    assert all(shares)
    assert sorted(shares[0] + shares[1]) == list(range(1000))

    assert b"1000" in command("count", "rows-*.jsonl").replace(b",", b"")
    assert json.loads(command("head", paths[0]).splitlines()[0]) == {"id": 0}


asyncio.run(main())
