"""convert."""

import asyncio
import re
import signal
from argparse import Namespace
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from aiodata import writers
from aiodata.cli.inputs import TABLES, WRITABLE, Inputs, split_name
from aiodata.cli.records import changes
from aiodata.cli.terminal import UsageError, progress_bar, shows_progress
from aiodata.errors import import_extra
from aiodata.formats.base.compression import codec_of_name
from aiodata.plan.text import printable

_ONLY_FOR = {"output_delimiter": "csv", "escape_formulas": "csv", "bom": "csv", "schema": "parquet"}
_COUNTED_ROWS = 256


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
    dataset = inputs.read()
    for change in changes(args, inputs.one_format(), target):
        dataset = dataset.map(change)

    write = getattr(writers, f"write_{target}")
    with progress_bar(args) as bar:
        if shows_progress(args) and target == "parquet" and inputs.one_format() in TABLES:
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
        task = asyncio.current_task()
        assert task is not None
        with suppress(RuntimeError):  # on Windows, and off the main thread
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await writing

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
