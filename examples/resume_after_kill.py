"""A job that can be killed at any moment. Run it again, and it ends with the same output.

    python examples/resume_after_kill.py /tmp/job    # press Ctrl-C or kill -9, then repeat

The state and the length of the output are saved together, in one atomic step. A restart cuts the
output back to that length, so nothing that was written after the last save appears twice.
"""

import argparse
import asyncio
import json
import os
from pathlib import Path

import aiodata

SHARDS = 4
EPOCHS = 2
SAVE_EVERY = 10  # batches


async def look_up(row):
    await asyncio.sleep(0.001)  # stands for a request
    return row["id"] ** 2


async def prepare_input(folder, rows):
    ready = folder / "input-ready"
    if not ready.exists():
        table = aiodata.Dataset.range(rows).map(lambda number: {"id": number})
        await aiodata.write_jsonl(table, folder / "input", SHARDS, overwrite=True)
        ready.touch()


async def run(folder, output):
    dataset = (
        aiodata.read_jsonl(folder / f"input@{SHARDS}")
        .shuffle(500, seed=0)
        .map(look_up, num_parallel_calls=16)
        .batch(8)
        .repeat(EPOCHS)
    )

    def save(state):
        output.flush()
        os.fsync(output.fileno())
        aiodata.save_checkpoint(folder / "state", output.tell().to_bytes(8) + state)

    saved = aiodata.load_checkpoint(folder / "state")
    length, state = (int.from_bytes(saved[:8]), saved[8:]) if saved else (0, None)
    output.truncate(length)
    output.seek(length)
    print(f"Starting at byte {length} of the output", flush=True)

    async with dataset.open(resume=state) as batches:
        count = 0
        async for batch in batches:
            output.write(json.dumps(batch.tolist()).encode() + b"\n")
            if (count := count + 1) % SAVE_EVERY == 0:
                await asyncio.to_thread(save, await batches.checkpoint())
        await asyncio.to_thread(save, await batches.checkpoint())
    print(f"Finished: {output.name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the input, the state and the output")
    parser.add_argument("--rows", type=int, default=40_000)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    asyncio.run(prepare_input(arguments.folder, arguments.rows))
    with open(arguments.folder / "output.jsonl", "ab") as output:
        asyncio.run(run(arguments.folder, output))


if __name__ == "__main__":
    main()
