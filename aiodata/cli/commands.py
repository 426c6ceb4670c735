"""What each command does."""

import asyncio
import importlib
import inspect
import os
import re
import signal
import sys
from argparse import Namespace
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from typing import Any

import anyio

from aiodata import writers
from aiodata.cli import records
from aiodata.cli.inputs import WRITABLE, Inputs, split_name
from aiodata.cli.terminal import UsageError, error_line, progress_bar, say, shows_progress
from aiodata.dataset import Dataset
from aiodata.engine.failures import Failure
from aiodata.engine.running.consume import committing
from aiodata.engine.stats.report import Stats
from aiodata.errors import DataLossError, import_extra
from aiodata.formats.base.compression import codec_of_name
from aiodata.formats.jsonl import to_json
from aiodata.plan.text import printable
from aiodata.urls import redacted

_MOST_LISTED = 20  # faults of one file
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")  # a terminal would obey these
_ONLY_FOR = {"output_delimiter": "csv", "escape_formulas": "csv", "bom": "csv", "schema": "parquet"}
_COUNTED_ROWS = 256


def head(args: Namespace) -> int:
    inputs = Inputs(args)
    records.check_value_options(args, source := inputs.one_format())
    of_bytes = records.in_base64 if args.base64 else records.text_or_size
    on_terminal = sys.stdout.isatty()
    wanted = -1 if args.all else 10 if args.records is None else args.records
    # Not on a loop, where Ctrl-C would have to wait for a write to a full pipe.
    with inputs.read().take(wanted).open_sync() as it:
        for record in it:
            if source == "tfrecord" and not args.raw:
                example = records.parsed_example(record, squeeze=args.squeeze)
                record = record if example is None else example
            line = record if source == "lines" else to_json(records.as_text(record, of_bytes))
            if on_terminal:
                line = _CONTROL.sub(lambda c: f"\\u{ord(c[0]):04x}", line)
            print(line, flush=True)
    return 0


async def _count(dataset: Dataset[Any], bar: Any) -> int:
    total = 0
    async with committing(dataset) as it:
        while chunk := await it.next_chunk():
            total += len(chunk)
            bar.update(len(chunk))
    return total


def count(args: Namespace) -> int:
    inputs = Inputs(args)
    with progress_bar(args) as bar, asyncio.Runner() as runner:
        counts = [runner.run(_count(inputs.read(path), bar)) for path in inputs.paths]
    if args.each:
        for path, number in zip(inputs.paths, counts, strict=True):
            print(f"{number}\t{printable(path)}")
    else:
        print(sum(counts))
    return 0


def verify(args: Namespace) -> int:
    inputs, failed = Inputs(args), 0
    with progress_bar(args) as bar, asyncio.Runner() as runner:
        for path in inputs.paths:
            verdict, details = runner.run(_verify(inputs.read(path), bar))
            failed += bool(details)
            bar.clear()
            for line in (f"{redacted(path)}: {verdict}", *(f"  {each}" for each in details)):
                print(printable(line), flush=True)
    if failed:
        say(f"{failed} of {_counted(len(inputs.paths), 'file')} failed")
    return 1 if failed else 0


async def _verify(dataset: Dataset[Any], bar: Any) -> tuple[str, list[str]]:
    """The verdict on one file, and the lines that list its faults."""
    faults, state = 0, "UNREADABLE"
    listed: list[str] = []

    def note(failure: Failure) -> None:
        nonlocal faults, state
        faults += 1
        state = "DAMAGED" if isinstance(failure.error, DataLossError) else state
        if faults <= _MOST_LISTED:
            listed.append(error_line(failure.error))

    try:
        good = _counted(await _count(dataset.ignore_errors(on_error=note), bar), "record")
        verdict = f"{state}, {_counted(faults, 'fault')}, {good} read" if faults else f"ok, {good}"
    except (OSError, ValueError) as error:  # the other files are still worth a look
        listed.append(error_line(error))
        verdict = "UNREADABLE"
    if faults > _MOST_LISTED:
        listed.append(f"and {faults - _MOST_LISTED:,} more")
    return verdict, listed


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def convert(args: Namespace) -> int:
    if args.output in ("-", "/dev/stdout"):
        raise UsageError("convert writes files; 'aiodata head --all' prints every record")
    basename, suffix, named = split_name(args.output)
    if (target := args.to or named) not in WRITABLE:
        raise UsageError(f"cannot tell the format of {args.output}; pass --to {'|'.join(WRITABLE)}")
    shards = args.shards
    if found := re.fullmatch(r"(.+)@([1-9][0-9]*)", basename):
        if shards not in (None, int(found[2])):
            raise UsageError(f"{args.output} and --shards {shards} disagree")
        basename, shards = found[1], int(found[2])
    settings = _settings(args, target)
    inputs = Inputs(args, used_elsewhere=["columns"] if target == "csv" else [])
    dataset, source = inputs.read(), inputs.one_format()
    for change in records.changes(args, source, target):
        dataset = dataset.map(change)

    write = getattr(writers, f"write_{target}")
    with progress_bar(args) as bar:
        if shows_progress(args) and target == "parquet" and source in ("parquet", "arrow"):
            # After a map the writer would have neither the columns nor the files' schema.
            batches = dataset.batch(_COUNTED_ROWS, collate="arrow")
            dataset = batches.filter(lambda batch: bar.update(len(batch)) or True)
        elif shows_progress(args):
            dataset = dataset.map(lambda record: (bar.update(), record)[1])
        paths = _run_tidily(write(dataset, basename, shards, suffix=suffix, **settings))
    for path in paths:
        print(printable(path))
    return 0


def _run_tidily(writing: Coroutine[Any, Any, list[str]]) -> list[str]:
    """SIGTERM cancels the writer, as Ctrl-C does, so that it removes its unfinished files."""

    async def run() -> list[str]:
        task = asyncio.create_task(writing)
        with suppress(RuntimeError):  # on Windows, and off the main thread
            task.get_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task

    try:
        return asyncio.run(run())
    except asyncio.CancelledError:
        signal.raise_signal(signal.SIGTERM)  # the handler went with the loop
        raise


def _settings(args: Namespace, target: str) -> dict[str, Any]:
    for name, owner in _ONLY_FOR.items():
        if getattr(args, name) is not None and target != owner:
            raise UsageError(f"--{name.replace('_', '-')} does not apply to {target} output")
    settings = {
        "overwrite": args.overwrite,
        "compression": args.output_compression,
        "storage_options": args.storage_options,
    }
    if args.output_compression == "none" and target != "parquet":
        if codec_of_name(args.output):
            raise UsageError(f"{args.output} is named as compressed, but the codec is none")
        settings["compression"] = None
    if target == "csv":
        settings["columns"] = args.columns
        settings["delimiter"] = args.output_delimiter
        settings["escape_formulas"] = args.escape_formulas is not False
        settings["bom"] = bool(args.bom)
    if args.schema:
        settings["schema"] = _schema(args.schema)
    return settings


def _schema(columns: dict[str, str]) -> Any:
    pyarrow = import_extra("pyarrow", "Parquet")

    def arrow_type(name: str) -> Any:
        if name.startswith("list<") and name.endswith(">"):
            return pyarrow.list_(arrow_type(name[5:-1]))
        try:
            return pyarrow.type_for_alias(name)
        except ValueError:
            examples = "int64, float32, string, binary, bool or list<int64>"
            raise UsageError(f"--schema takes types such as {examples}, got {name!r}") from None

    return pyarrow.schema({column: arrow_type(name) for column, name in columns.items()})


def profile(args: Namespace) -> int:
    if args.html and not os.path.isdir(folder := os.path.dirname(args.html) or "."):
        raise UsageError(f"--html needs the folder {folder}, which does not exist")
    target = _load(args.target)
    measured: list[Stats] = []
    try:
        asyncio.run(_measure(target, args, measured))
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


async def _measure(target: Any, args: Namespace, measured: list[Stats]) -> None:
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
