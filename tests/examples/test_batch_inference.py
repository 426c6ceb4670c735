"""examples/batch_inference.py, killed at random moments and in the middle of commits.

AIODATA_KILLS=50 gives the full size, 20,000 prompts. Only then is the use of the limits judged,
since that takes a machine with time to spare.
"""

import asyncio
import json
import os
import random
import runpy
import signal
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import fsspec
import pyarrow.parquet as pq
import pytest
from aiohttp import web

import aiodata
from support import killable_job
from support.s3_server import options_for, s3_server

EXAMPLES = Path(__file__).parents[2] / "examples"
KILLS = int(os.environ.get("AIODATA_KILLS", "0"))
REQUESTS, TOKENS, STEP = 120, 4800, 0.25  # the limits are for a second
WINDOW = 128
PRELOADED = ["aiodata.writers", "aiodata.readers", "pyarrow.parquet", "pyarrow.compute"]


class Job:
    """Runs the example against the toy API, and keeps the requests of each run."""

    def __init__(self):
        self.runs = []
        self.asked = asyncio.Event()

    def record(self, prompt, cost, status):
        share = max(1 / REQUESTS, cost / TOKENS)  # seconds' worth of the limit that binds
        request = SimpleNamespace(prompt=prompt, share=share, status=status, at=time.monotonic())
        self.runs[-1].requests.append(request)
        self.asked.set()

    async def run(self, arguments, *, requests=None, delay=0.0, commit=None, step=0):
        """Kills it `delay` seconds after so many requests, or at a step of a commit."""
        self.runs.append(run := SimpleNamespace(requests=[], ended=None))
        self.forker.stdin.write(json.dumps([arguments, commit, step]).encode() + b"\n")
        pid = int(await self.forker.stdout.readline())

        async def kill():
            while len(run.requests) < requests:
                self.asked.clear()
                await self.asked.wait()
            await asyncio.sleep(delay)
            os.kill(pid, signal.SIGKILL)

        killing = asyncio.create_task(kill() if requests else asyncio.sleep(0))
        try:
            code = int(await self.forker.stdout.readline())
        except BaseException:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            raise
        finally:
            killing.cancel()
        run.ended = time.monotonic()
        return code

    def repeats(self):
        """For each run, how many of the prompts that it had paid for were asked again later."""
        later, counts = set(), []
        for run in reversed(self.runs):
            paid = {request.prompt for request in run.requests if request.status == 200}
            counts.append(len(paid & later))
            later |= paid
        return counts

    def use_of_limits(self):
        """From each run's first request to its kill, which on average halves a step."""
        killed = [run for run in self.runs[:-2] if run.requests]
        seconds = sum(run.ended - run.requests[0].at + STEP / 2 for run in killed)
        return sum(request.share for run in killed for request in run.requests) / seconds


@asynccontextmanager
async def serving(api, modules):
    job = Job()
    runner = web.AppRunner(
        api["application"](REQUESTS, TOKENS, 1, job.record), shutdown_timeout=0.1
    )
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    job.url = f"http://127.0.0.1:{runner.addresses[0][1]}/complete"
    command = [sys.executable, killable_job.__file__, EXAMPLES / "batch_inference.py", *modules]
    job.forker = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
    try:
        yield job
    finally:
        await job.forker.communicate(b"")
        await runner.cleanup()


@pytest.fixture
def output(request, tmp_path):
    if request.param == "local":
        yield str(tmp_path / "answers"), {}
        return
    (tmp_path / "seaweed").mkdir()
    with s3_server(tmp_path / "seaweed") as port:
        yield "s3://bucket/answers", options_for(port)


def ids_in(folder, options):
    """As our reader and pyarrow's find them in the folder."""
    fs, path = fsspec.url_to_fs(folder, use_listings_cache=False, **options)
    if not fs.glob(f"{path}/part-*"):
        return []
    ours = [row["id"] for row in aiodata.read_parquet(f"{folder}/", storage_options=options)]
    theirs = pq.read_table(path, filesystem=fs if options else None)
    assert theirs["id"].to_pylist() == ours
    return ours


@pytest.mark.timeout(300 + 30 * KILLS)
@pytest.mark.parametrize(
    ("output", "kills"),
    [("local", KILLS or 2), pytest.param("s3", KILLS or 4, marks=pytest.mark.heavy)],
    indirect=["output"],
)
async def test_each_prompt_has_one_row_however_the_job_is_killed(tmp_path, output, kills):
    (folder, options), api = output, runpy.run_path(str(EXAMPLES / "toy_api.py"))
    rows = 200 if KILLS else 50
    count = 2 * rows * kills if KILLS else 2 * rows * kills + 2 * WINDOW
    api["write_prompts"](tmp_path / "prompts.jsonl", count - 1)
    with open(tmp_path / "prompts.jsonl", "a") as file:
        print(json.dumps({"id": count - 1, "prompt": ""}), file=file)

    chance, stored = random.Random(0), []
    async with serving(api, PRELOADED + ["s3fs"] * bool(options)) as job:
        arguments = [str(tmp_path / "prompts.jsonl"), folder, "--url", job.url, "--per", "1"]
        arguments += f"--requests {REQUESTS} --tokens {TOKENS} --step {STEP}".split()
        arguments += f"--rows {rows} --window {WINDOW}".split()
        arguments += ["--storage-options", json.dumps(options)]
        for kill in range(kills):
            # The kills are spread over the whole job, and leave it some work at the end.
            share = (count - len(stored) - rows - WINDOW) // (kills - kill)
            if kill % 2:
                commit = max(0, round(share / rows) - 1)
                moment = {"commit": commit, "step": (kill // 2 + 1) % killable_job.STEPS}
            else:
                requests = chance.randint(1, max(2, min(2 * share, share + 2 * rows)))
                moment = {"requests": requests, "delay": chance.uniform(0, STEP)}
            assert await job.run(arguments, **moment) == -signal.SIGKILL
            earlier, stored = stored, await asyncio.to_thread(ids_in, folder, options)
            assert stored[: len(earlier)] == earlier
            assert len(set(stored)) == len(stored)
            assert len(stored) % rows == 0
        assert await job.run(arguments) == 0
        assert await job.run(arguments) == 0
        assert job.runs[-1].requests == []

    fs, path = fsspec.url_to_fs(folder, use_listings_cache=False, **options)
    table = await asyncio.to_thread(pq.read_table, path, filesystem=fs)
    *answered, refused = table.sort_by("id").to_pylist()
    prompts = await aiodata.read_jsonl(tmp_path / "prompts.jsonl").take(count - 1).to_list()
    assert answered == [
        {"id": row["id"], "answer": row["prompt"].upper(), "error": None} for row in prompts
    ]
    assert refused == {"id": count - 1, "answer": None, "error": "the prompt is empty"}
    names = [os.path.basename(name) for name in fs.ls(path, detail=False)]
    assert [name for name in names if name[0] == "."] == [".part.parquet.aiodata-manifest"]

    statuses = Counter(request.status for run in job.runs for request in run.requests)
    repeats, used = job.repeats(), job.use_of_limits()
    print(
        f"{count} prompts, {kills} kills, {len(stored)} rows before the last run, {statuses}; "
        f"{sum(repeats)} repeats, at most {max(repeats)}; {used:.1%} of the limits used"
    )
    assert statuses[429] == 0
    assert max(repeats) <= rows + WINDOW
    assert used >= 0.9 or not KILLS
