"""Sends every prompt to an HTTP API, within its limits, and stores the answers as Parquet.

    python examples/toy_api.py --port 8000 --write-prompts prompts.jsonl &
    python examples/batch_inference.py prompts.jsonl answers --url http://127.0.0.1:8000/complete

Kill it at any moment and run it again: it goes on after the last part. Each prompt gets one row.
docs/batch-inference.md explains it.
"""

import argparse
import asyncio
import json

import aiohttp
import pyarrow as pa

import aiodata
from aiodata import RateLimit, Retry, Roll

MAX_TOKENS = 16  # in an answer
SCHEMA = pa.schema({"id": pa.int64(), "answer": pa.string(), "error": pa.string()})


def tokens(row):
    """What the API charges. For a real one, count with its tokenizer."""
    return len(row["prompt"].split()) + MAX_TOKENS


def may_pass(error):
    status = error.status if isinstance(error, aiohttp.ClientResponseError) else None
    return status is None or status in (408, 429) or status >= 500


async def run(options):
    async def ask(row, session):
        request = {"prompt": row["prompt"], "max_tokens": MAX_TOKENS}
        async with session.post(options.url, json=request) as response:
            if response.status == 400:  # The prompt is at fault, so a retry would not help.
                return {"id": row["id"], "answer": None, "error": await response.text()}
            response.raise_for_status()
            return {"id": row["id"], "answer": (await response.json())["text"], "error": None}

    # Short steps spread the calls over the API's period, instead of spending it in one burst.
    share = options.step / options.per
    limits = [
        RateLimit(int(options.requests * share), options.step),
        RateLimit(int(options.tokens * share), options.step, cost=tokens),
    ]
    answers = aiodata.read_jsonl(options.prompts).map(
        ask,
        num_parallel_calls=options.calls,
        deterministic=False,
        window=options.window,
        resource=lambda: aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)),
        limits=limits,
        retries=Retry(8, on=(aiohttp.ClientError, TimeoutError), when=may_pass),
        timeout=120,
    )
    await asyncio.sleep(options.step)  # A run that was just killed may have spent this step.
    return await aiodata.write_parquet(
        answers,
        f"{options.output}/part",
        suffix=".parquet",
        schema=SCHEMA,
        roll=Roll(rows=options.rows, seconds=300),
        storage_options=options.storage_options,
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", help='JSON Lines with an "id" and a "prompt"')
    parser.add_argument("output", help="a folder, or a URL such as s3://bucket/answers")
    parser.add_argument("--url", required=True, help="where the API takes prompts")
    parser.add_argument("--requests", type=int, default=6000, help="allowed in each period")
    parser.add_argument("--tokens", type=int, default=240_000, help="allowed in each period")
    parser.add_argument("--per", type=float, default=60, help="the period, in seconds")
    parser.add_argument("--step", type=float, default=1, help="seconds; one must fit any prompt")
    parser.add_argument("--calls", type=int, default=64, help="requests at a time")
    parser.add_argument("--window", type=int, default=128, help="prompts begun and not written")
    parser.add_argument("--rows", type=int, default=1000, help="in a part")
    parser.add_argument("--storage-options", type=json.loads, help="fsspec's, as JSON")
    options = parser.parse_args(arguments)
    paths = asyncio.run(run(options))
    print(f"Finished: {len(paths)} parts in {options.output}")


if __name__ == "__main__":
    main()
