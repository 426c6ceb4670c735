"""head, count and verify."""

import asyncio
import re
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import Any

from aiodata.cli import records
from aiodata.cli.inputs import Inputs
from aiodata.cli.terminal import error_line, progress_bar, say
from aiodata.dataset import Dataset
from aiodata.engine.failures import Failure
from aiodata.engine.running.consume import committing
from aiodata.errors import DataLossError
from aiodata.formats.jsonl import to_json
from aiodata.plan.text import printable
from aiodata.urls import redacted

_MOST_LISTED = 20  # faults of one file
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")  # a terminal would obey these


def head(args: Namespace) -> int:
    inputs = Inputs(args)
    source = inputs.one_format()
    records.check_value_options(args, source)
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


def _for_each_file(args: Namespace, look: Callable[..., Awaitable[Any]]) -> list[tuple[str, Any]]:
    """Each path, with the result of `look(its records, the path, a progress bar)`."""
    inputs = Inputs(args)

    async def look_at_all(bar: Any) -> list[tuple[str, Any]]:
        return [(path, await look(inputs.read(path), path, bar)) for path in inputs.paths]

    with progress_bar(args) as bar:
        return asyncio.run(look_at_all(bar))


def count(args: Namespace) -> int:
    counts = _for_each_file(args, lambda dataset, _, bar: _count(dataset, bar))
    if args.each:
        for path, number in counts:
            print(f"{number}\t{printable(path)}")
    else:
        print(sum(number for _, number in counts))
    return 0


def verify(args: Namespace) -> int:
    whole = [is_whole for _, is_whole in _for_each_file(args, _verify)]
    if not all(whole):
        say(f"{whole.count(False)} of {_counted(len(whole), 'file')} failed")
    return 0 if all(whole) else 1


async def _verify(dataset: Dataset[Any], path: str, bar: Any) -> bool:
    faults, damaged = 0, False
    listed: list[str] = []

    def report(line: str) -> None:
        bar.clear()
        print(printable(line), flush=True)

    def note(failure: Failure) -> None:
        nonlocal faults, damaged
        faults += 1
        damaged = damaged or isinstance(failure.error, DataLossError)
        if faults <= _MOST_LISTED:
            listed.append(error_line(failure.error))

    try:
        good = _counted(await _count(dataset.ignore_errors(on_error=note), bar), "record")
    except (OSError, ValueError) as error:  # the other files are still worth a look
        listed.append(error_line(error))
        verdict = "UNREADABLE"
    else:
        state = "DAMAGED" if damaged else "UNREADABLE"
        verdict = f"{state}, {_counted(faults, 'fault')}, {good} read" if faults else f"ok, {good}"
    report(f"{redacted(path)}: {verdict}")
    for line in listed:
        report(f"  {line}")
    if faults > _MOST_LISTED:
        report(f"  and {faults - _MOST_LISTED:,} more")
    return not listed


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
