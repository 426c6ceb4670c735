"""AUTOTUNE against settings made by hand, its memory budget, and the cost of statistics."""

import asyncio
import weakref

import numpy as np

import aiodata
from benchmarks import loop_rows, worker_rows
from benchmarks.row import Row

AUTOTUNE = -1


def autotuned(row, hand_settings):
    description = f"{row.name} with `AUTOTUNE`, and with the number of calls set by hand"
    tuned = Row(f"autotune-{row.name}", description, row.size, row.expected, row.prepare)
    by_hand = {f"{calls} calls": calls for calls in hand_settings}
    for name, calls in {"AUTOTUNE": AUTOTUNE, **by_hand}.items():
        tuned.entrant(name, calls=calls)(row.entrants["aiodata"].run)
    tuned.target("AUTOTUNE", *by_hand, at_least=0.9)
    return tuned


io = autotuned(loop_rows.io, (128, 256))
jpeg = autotuned(worker_rows.jpeg, (2, 4))

statistics = Row(
    "statistics",
    "tiny on two million elements, with and without statistics",
    size=2_000_000,
    expected=loop_rows.tiny_answer,
)
statistics.noisy = True
statistics.entrant("on")(loop_rows.tiny_aiodata)
statistics.entrant("off", statistics=False)(loop_rows.tiny_aiodata)
statistics.target("on", "off", at_most=1.05, metric="seconds")

ELEMENT_MIB, BUDGET_MIB, TUNED_STAGES = 16, 128, 2

ram_budget = Row(
    "ram_budget",
    "16 MiB elements, two `AUTOTUNE` stages, a budget of 128 MiB, a slow and uneven consumer",
    size=60,
    expected=lambda size: list(range(size)),
    metric="held_mib",
)
ram_budget.target("held by the pipeline", at_most=BUDGET_MIB + TUNED_STAGES * ELEMENT_MIB)


@ram_budget.entrant("held by the pipeline")
async def held_by_the_pipeline(trial):
    undelivered, most = weakref.WeakValueDictionary(), 0

    async def load(x):
        nonlocal most
        await asyncio.sleep(0.005)
        undelivered[x] = element = np.full(ELEMENT_MIB * 2**20, x, np.uint8)
        most = max(most, len(undelivered))
        return element

    options = aiodata.Options()
    options.autotune.ram_budget = BUDGET_MIB * 2**20
    ds = aiodata.Dataset.range(trial.size).map(load, AUTOTUNE).prefetch(AUTOTUNE)
    received = []
    async for element in ds.with_options(options):
        received.append(int(element[-1]))
        del undelivered[received[-1]]
        # Bursts after a pause are what make a larger buffer look worth having.
        await asyncio.sleep(0.3 if len(received) % 20 == 5 else 0.002)
    trial.record(held_mib=most * ELEMENT_MIB)
    return received
