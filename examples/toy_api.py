"""A stand-in for a model's HTTP API, for batch_inference.py. It answers a prompt in capitals.

It limits requests and tokens with a token bucket for each, takes a while, and now and then fails.
"""

import argparse
import asyncio
import json
import math
import random
import time

from aiohttp import web


class Bucket:
    """Holds what one period allows, and refills steadily."""

    def __init__(self, size, per):
        self.size, self.rate = size, size / per
        self.level, self.at = size, time.monotonic()

    def seconds_until(self, amount):
        now = time.monotonic()
        self.level, self.at = min(self.size, self.level + (now - self.at) * self.rate), now
        return (amount - self.level) / self.rate


def application(requests, tokens, per, record=lambda prompt, cost, status: None):
    buckets, chance = (Bucket(requests, per), Bucket(tokens, per)), random.Random(0)

    def admit(prompt, cost):
        charges = list(zip(buckets, (1, cost), strict=True))
        if (wait := max(bucket.seconds_until(amount) for bucket, amount in charges)) > 0:
            return web.Response(status=429, headers={"Retry-After": str(math.ceil(wait))})
        for bucket, amount in charges:
            bucket.level -= amount
        if not prompt.strip():
            return web.Response(status=400, text="the prompt is empty")
        if chance.random() < 0.01:
            return web.Response(status=503)
        return web.json_response({"text": prompt.upper()})

    async def complete(request):
        body = await request.json()
        cost = len(body["prompt"].split()) + body["max_tokens"]
        response = admit(body["prompt"], cost)
        record(body["prompt"], cost, response.status)
        if response.status == 200:
            await asyncio.sleep(2 if chance.random() < 0.005 else chance.uniform(0.01, 0.1))
        return response

    app = web.Application()
    app.router.add_post("/complete", complete)
    return app


def write_prompts(path, count):
    """Stretches of short and of long prompts, so that each of the two limits has its turn."""
    chance = random.Random(0)
    with open(path, "w") as file:
        for number in range(count):
            words = chance.randint(20, 44) if number // 500 % 2 else chance.randint(4, 20)
            print(json.dumps({"id": number, "prompt": str(number) + " word" * words}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--write-prompts", metavar="FILE", help="first write 5,000 prompts there")
    options = parser.parse_args()
    if options.write_prompts:
        write_prompts(options.write_prompts, 5000)
    web.run_app(application(6000, 240_000, 60), host="127.0.0.1", port=options.port)
