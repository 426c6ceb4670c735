"""profile."""

import asyncio
import importlib
import inspect
import os
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from typing import Any

import anyio

from aiodata.cli.terminal import UsageError, progress_bar
from aiodata.dataset import Dataset
from aiodata.engine.stats.statistics import Stats


def profile(args: Namespace) -> int:
    if args.html and not os.path.isdir(folder := os.path.dirname(args.html) or "."):
        raise UsageError(f"--html needs the folder {folder}, which does not exist")
    target = _load(args.target)
    measured: list[Stats] = []
    try:
        asyncio.run(_run(target, args, measured))
    finally:  # after Ctrl-C or an error too
        for stats in measured:
            if args.html:
                stats.to_html(args.html)
            print(stats)
    return 0


def _load(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise UsageError(f"name the dataset as module:name or file.py:name, got {target!r}")
    folder, module = "", source
    if source.endswith(".py"):
        if not os.path.isfile(source):
            raise UsageError(f"{source}: No such file")
        folder, module = os.path.split(source.removesuffix(".py"))
    # As `python file.py` does. Worker processes inherit the path, and so find the functions.
    sys.path.insert(0, os.path.abspath(folder))
    found: Any = importlib.import_module(module)
    if source.endswith(".py") and not os.path.samefile(getattr(found, "__file__", "."), source):
        raise UsageError(f"{source} has the name of a module that is already loaded; rename it")
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            members = getattr(found, "__dict__", {})
            datasets = [key for key, value in members.items() if isinstance(value, Dataset)]
            hint = f"; its datasets are {', '.join(datasets)}" if datasets else ""
            raise UsageError(f"{source} has no {name!r}{hint}")
        found = getattr(found, attribute)
    return found


async def _run(target: Any, args: Namespace, measured: list[Stats]) -> None:
    dataset = target() if callable(target) else target
    if inspect.isawaitable(dataset):
        dataset = await dataset
    if not isinstance(dataset, Dataset):
        kind = type(dataset).__name__
        raise UsageError(f"{args.target} must be a Dataset or a function giving one, got {kind}")
    sizes = [size for size in (args.elements, dataset.cardinality()) if size and size > 0]
    with progress_bar(args, min(sizes, default=None)) as bar:
        # Never acknowledged: a look at a queue's pipeline must not use up its messages.
        async with dataset.open(background=args.background, ack="manual") as it:
            try:
                with anyio.move_on_after(args.seconds):
                    await _consume(it, args, bar)
            finally:
                measured.append(it.stats())


async def _consume(elements: AsyncIterator[Any], args: Namespace, bar: Any) -> None:
    received = 0
    async for _ in elements:
        bar.update()
        if (received := received + 1) == args.elements:
            return
        if args.step:
            await anyio.sleep(args.step)
