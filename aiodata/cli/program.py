"""The commands, their options, and the exit status for each way in which one can end."""

import argparse
import csv
import io
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NoReturn

from aiodata.cli import commands
from aiodata.cli.inputs import READABLE, WRITABLE
from aiodata.cli.terminal import UsageError, error_line, say, with_options
from aiodata.formats.base.compression import CODECS

_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended
_TYPES = {"str": str, "int": int, "float": float, "bool": bool, "decimal": Decimal}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `aiodata` with these arguments, or the process's, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Records are UTF-8 in a pipe, whatever the locale; a terminal gets what it can show.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    args = argparse.Namespace(command=None, traceback=False)
    try:
        args = make_parser().parse_args(argv)
        with warnings.catch_warnings():
            worded = str if args.command == "profile" else with_options
            warnings.showwarning = lambda message, *_, **__: say(worded(f"warning: {message}"))
            try:
                return int(getattr(commands, args.command)(args))
            finally:
                sys.stdout.flush()
    except KeyboardInterrupt:
        # Left to Python, it ends the process by SIGINT, which also stops a shell's loop.
        sys.excepthook = lambda *_: None
        raise
    except Exception as error:
        if isinstance(error, BrokenPipeError) and not hasattr(error, "__notes__"):
            _discard_output()
            return _CLOSED_PIPE
        if args.traceback:
            raise
        say(error_line(error, from_user_code=args.command == "profile"))
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return 2 if isinstance(error, UsageError) else 1


def _discard_output() -> None:
    """Keeps Python from complaining, as it exits, about output that has nowhere to go."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"aiodata {version('aiodata-pipelines')}")
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="aiodata", description="Look at data files, and profile pipelines.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, about: str) -> _Parser:
        each = choices.add_parser(name, help=about, description=about, allow_abbrev=False)
        _flag(each, "-q", "--quiet", about="show no progress")
        _flag(each, "--traceback", about="show an error in full")
        return each

    head = command("head", "print the first records, one on each line")
    amount = head.add_mutually_exclusive_group()
    amount.add_argument("-n", "--records", type=_whole(0), metavar="N", help="default: 10")
    _flag(amount, "--all", about="print every record")
    _add_input(head, has_values=True)

    count = command("count", "count the records")
    _flag(count, "--each", about="print each file's count and name, not the total")
    _add_input(count)

    _add_input(command("verify", "read everything, and list all damage"), can_skip=False)

    convert = command("convert", "write the records in another format")
    _add_input(convert, has_values=True)
    _add_output(convert)

    _add_profile(command("profile", "run a dataset, and show where time goes"))
    return parser


def _flag(parser: Any, *names: str, about: str) -> None:
    parser.add_argument(*names, action="store_true", help=about)


def _add_input(parser: _Parser, *, can_skip: bool = True, has_values: bool = False) -> None:
    """An option that is None was not given, and is not passed to the reader."""
    about = "a path, URL, glob or basename@N; - is standard input"
    parser.add_argument("files", nargs="+", metavar="FILE", help=about)
    group = parser.add_argument_group("reading")
    add = group.add_argument
    add("-f", "--format", choices=READABLE, help="default: told from the name or the content")
    add("--compression", choices=("infer", *CODECS, "none"))
    add("--encoding", help="of a text format; default: UTF-8, or that of the byte-order mark")
    add("--max-record-bytes", type=_whole(1), metavar="N", help="default: 256 MiB")
    add("--storage-options", type=_json_object, metavar="JSON", help="passed to fsspec")
    if can_skip:
        _flag(group, "--skip-damaged", about="report damaged records, and go on")

    add = parser.add_argument_group("CSV").add_argument
    add("--delimiter", type=_delimiter, metavar="CHAR", help="'\\t' is a tab; default: found")
    add("--types", type=_types, metavar="COLUMN:TYPE,...", help=", ".join(_TYPES))
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ','; default: found")
    add("--null-values", type=_names, metavar="CELL,...", help="cells that mean null")
    add("--skip-rows", type=_whole(0), metavar="N", help="lines above the header; default: found")
    add("--column-names", type=_names, metavar="NAME,...", help="instead of the header's")
    add("--header", action=argparse.BooleanOptionalAction, help="the first row names the columns")
    add("--comment", metavar="TEXT", help="starts a line that is no row, such as #")
    add("--allow-ragged", action="store_const", const=True, help="fill short rows, trim long ones")
    add("--no-quoting", dest="quoting", action="store_const", const=False, help='" is plain text')
    add("--escapechar", metavar="CHAR", help="stands before a quote that is text; Spark's is \\")
    add("--keep-empty-rows", action=argparse.BooleanOptionalAction, help="rows such as ,,")

    add = parser.add_argument_group("other formats").add_argument
    about = "the only line end: '\\n', '\\r\\n' or '\\r'; or any"
    add("--newline", type=_newline, metavar="END", help=about)
    add("--partitioning", choices=("infer", "hive", "none"), help="key=value folders as columns")
    add("--json-array", action=argparse.BooleanOptionalAction, help="the file is one JSON array")
    about = "of Parquet or Arrow input, or of CSV output"
    add("--columns", type=_names, metavar="NAME,...", help=about)
    add("--record-bytes", type=_whole(1), metavar="N", help="the size of a fixed-length record")
    add("--header-bytes", type=_whole(0), metavar="N", help="before the fixed-length records")
    add("--footer-bytes", type=_whole(0), metavar="N", help="after them")

    if has_values:
        group = parser.add_argument_group("values")
        _flag(group, "--raw", about="take TFRecord records as bytes, not as Examples")
        _flag(group, "--squeeze", about="give an Example's feature of one value without its list")
        _flag(group, "--base64", about="write all bytes as base64 where the output is text")


def _add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help="a path or URL, such as train.jsonl.gz")
    group = parser.add_argument_group("writing")
    add = group.add_argument
    add("--to", choices=WRITABLE, help="default: told from the name")
    add("--shards", type=_whole(1), metavar="N", help="write train-00000-of-0000N.jsonl.gz, ...")
    _flag(group, "--overwrite", about="replace a finished file or set")
    add("--output-compression", metavar="CODEC", help="default: told from the name")
    add("--output-delimiter", type=_delimiter, metavar="CHAR", help="of CSV")
    about = "keep CSV cells from running in a spreadsheet; the default"
    add("--escape-formulas", action=argparse.BooleanOptionalAction, help=about)
    add("--bom", action="store_const", const=True, help="mark CSV as UTF-8, for Excel")
    add("--schema", type=_pairs, metavar="COLUMN:TYPE,...", help="of Parquet, as in id:int64")


def _add_profile(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="MODULE:NAME", help="a Dataset, or a function that returns one")
    add("--html", metavar="FILE", help="also write a page that draws the pipeline")
    add("--seconds", type=_seconds, default=10.0, help="stop after this long; default: 10")
    add("-n", "--elements", type=_whole(1), metavar="N", help="stop after this many")
    add("--step", type=_seconds, metavar="SECONDS", help="wait so long after each element")
    _flag(parser, "--background", about="run the pipeline on a thread of its own")


def _refusal(rule: str, text: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"must be {rule}, got {text!r}")


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise _refusal(f"a whole number, at least {least}", text)
        return int(text)

    return parse


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise _refusal("a positive number of seconds", text)


def _delimiter(text: str) -> str:
    return "\t" if text in ("\\t", "tab") else text


def _newline(text: str) -> str:
    return text.replace("\\r", "\r").replace("\\n", "\n")


def _names(text: str) -> list[str]:
    """Parsed as a row of CSV, so that quotes can hold a name with a comma."""
    return next(csv.reader([text], skipinitialspace=True)) or [""]


def _pairs(text: str) -> dict[str, str]:
    pairs = [item.rpartition(":") for item in _names(text)]
    if not all(name and kind for name, _, kind in pairs):
        raise _refusal("a list of COLUMN:TYPE", text)
    return {name: kind for name, _, kind in pairs}


def _types(text: str) -> dict[str, Any]:
    pairs = _pairs(text)
    if not _TYPES.keys() >= set(pairs.values()):
        raise _refusal(f"a list of COLUMN:TYPE with the types {', '.join(_TYPES)}", text)
    return {name: _TYPES[kind] for name, kind in pairs.items()}


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    # The text is not quoted, since it may hold a secret.
    raise argparse.ArgumentTypeError("must be a JSON object, such as '{\"anon\": true}'")
