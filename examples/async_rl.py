"""Async RL that checkpoints at every step, and neither waits for slow rollouts nor drops them.

    python examples/async_rl.py /tmp/rl                # press Ctrl-C or kill -9, then repeat
    python examples/async_rl.py /tmp/rl --workers 3    # also with another number of workers

A toy policy learns which answer each question wants, from groups of rollouts as in GRPO. A local
HTTP server stands for the inference engine, and some prompts take it far longer than others.
It needs aiohttp. docs/rl.md explains the pipeline.
"""

import argparse
import asyncio
import json
import sqlite3
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web

import aiodata

QUESTIONS, ANSWERS = 8, 4
GROUP = 4  # rollouts of each prompt
BATCH = 4  # groups of each worker in one step
MAX_STALENESS = 4  # steps between the policy that began a rollout and the one that trains on it


def probabilities(logits):
    return np.exp(logits) / np.exp(logits).sum()


@asynccontextmanager
async def inference_server(slowest):
    """Gives its URL. One prompt in fifty takes `slowest` seconds, each time that it is asked."""
    served, chance = {}, np.random.default_rng()

    async def load(request):
        served.update(await request.json())
        return web.Response()

    async def generate(request):
        prompt, policy = await request.json(), dict(served)
        await asyncio.sleep(slowest if prompt["id"] % 50 == 7 else chance.lognormal(-5, 0.7))
        answer = chance.choice(ANSWERS, p=probabilities(policy["weights"][prompt["question"]]))
        return web.json_response({"answer": int(answer), "version": policy["version"]})

    app = web.Application()
    app.add_routes([web.post("/weights", load), web.post("/generate", generate)])
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class Trainer:
    """The policy. One transaction saves it with the data's states and what it was trained on."""

    def __init__(self, database):
        self.database = database
        database.executescript("""
            create table if not exists policy (version, weights);
            create table if not exists states (worker, state);
            create table if not exists trained (step, prompt, rollouts, staleness, reward);
        """)
        saved = database.execute("select version, weights from policy").fetchone()
        self.version = saved[0] if saved else 0
        self.weights = np.array(json.loads(saved[1])) if saved else np.zeros((QUESTIONS, ANSWERS))
        self.states = [row[0] for row in database.execute("select state from states")] or None

    def staleness(self, group):
        return self.version - min(rollout["version"] for rollout in group["rollouts"])

    def step(self, groups, states):
        rows = []
        for group in groups:
            logits = self.weights[group["question"]]
            answers = np.array([rollout["answer"] for rollout in group["rollouts"]])
            rewards = (answers == group["question"] % ANSWERS).astype(float)
            logits += (rewards - rewards.mean()) @ (
                np.eye(ANSWERS)[answers] - probabilities(logits)
            )
            rows.append(
                (self.version, group["id"], len(answers), self.staleness(group), rewards.mean())
            )
        self.version += 1
        with self.database as db:
            db.execute("delete from policy")
            db.execute("delete from states")
            weights = json.dumps(self.weights.tolist())
            db.execute("insert into policy values (?, ?)", (self.version, weights))
            db.executemany("insert into states values (?, ?)", enumerate(states))
            db.executemany("insert into trained values (?, ?, ?, ?, ?)", rows)


def rollout_batches(prompts, url, trainer, workers, index):
    def connect():
        return aiohttp.ClientSession(url, raise_for_status=True)

    async def roll_out(prompt, session):
        async def generate():
            async with session.post("/generate", json=prompt) as reply:
                return await reply.json()

        # One call makes the whole group, so no checkpoint or change of workers can split it.
        return {**prompt, "rollouts": await asyncio.gather(*(generate() for _ in range(GROUP)))}

    async def refresh(group, session):
        """Another number of workers puts saved groups in another order, and some come too late."""
        is_stale = trainer.staleness(group) > MAX_STALENESS
        return await roll_out(group, session) if is_stale else group

    calls = {"resource": connect, "retries": aiodata.Retry(3, on=aiohttp.ClientError)}
    ahead = MAX_STALENESS * BATCH
    return (
        aiodata.read_jsonl(prompts)
        .auto_shard(workers, index)
        .shuffle(100, seed=0)
        .map(roll_out, ahead, window=ahead, **calls)
        .map(refresh, **calls)
        .batch(BATCH, collate=list)
        .prefetch(0)  # a buffer here would make the rollouts staler
    )


async def train(prompts, trainer, workers, slowest):
    async with AsyncExitStack() as stack:
        url = await stack.enter_async_context(inference_server(slowest))
        session = await stack.enter_async_context(aiohttp.ClientSession(url, raise_for_status=True))

        async def publish():
            policy = {"version": trainer.version, "weights": trainer.weights.tolist()}
            (await session.post("/weights", json=policy)).release()

        await publish()
        # Each of these would be one rank's. Every new worker gets the states of all old ones.
        shards = [rollout_batches(prompts, url, trainer, workers, n) for n in range(workers)]
        feeds = [await stack.enter_async_context(ds.open(resume=trainer.states)) for ds in shards]
        while groups := [group for feed in feeds for group in await anext(feed, [])]:
            started = time.perf_counter()
            states = [await feed.checkpoint(wait=False) for feed in feeds]
            milliseconds = 1000 * (time.perf_counter() - started)
            await asyncio.to_thread(trainer.step, groups, states)  # rollouts go on meanwhile
            await publish()
            print(f"step {trainer.version}: checkpoint in {milliseconds:.1f} ms", flush=True)


def write_prompts(path, count):
    rows = ({"id": n, "question": n % QUESTIONS} for n in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the prompts and the trainer's database")
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--slowest", type=float, default=0.5, help="seconds of the slow rollouts")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    prompts = arguments.folder / "prompts.jsonl"
    write_prompts(prompts, arguments.prompts)
    with closing(sqlite3.connect(arguments.folder / "run.db", check_same_thread=False)) as database:
        asyncio.run(train(prompts, Trainer(database), arguments.workers, arguments.slowest))
        last = "select avg(reward) from (select reward from trained order by step desc limit 50)"
        print(f"Finished, with a mean reward of {database.execute(last).fetchone()[0]:.2f}")


if __name__ == "__main__":
    main()
