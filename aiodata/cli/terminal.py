"""What the commands tell a person: progress, and messages of one line."""

import re
import sys
import threading
from argparse import Namespace
from typing import Any

from aiodata.plan.text import printable
from aiodata.urls import redacted_text

# The readers and writers name their arguments in errors. Here each is an option.
_ARGUMENT = re.compile(
    r"(?<= )(allow_ragged|column_names|columns|compression|decimal|delimiter|encoding|footer_bytes"
    r"|header|header_bytes|json_array|max_record_bytes|null_values|overwrite|quoting|record_bytes"
    r"|comment|escapechar|escape_formulas|keep_empty_rows|newline|partitioning|schema|skip_rows|types)"
    r"=(True|False|None|'[^']*'|\d+|(?=[\s,.;]|$))"
)


class UsageError(Exception):
    """The command line is wrong, not the data."""


def say(message: str) -> None:
    print(f"aiodata: {printable(redacted_text(message))}", file=sys.stderr, flush=True)


def error_line(error: BaseException, *, from_user_code: bool = False) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    text = " ".join(line.strip() for line in text.splitlines())
    if isinstance(error, UsageError):
        return text
    if not from_user_code:
        return with_options(text) or type(error).__name__
    notes = [str(note).removeprefix("aiodata: ") for note in getattr(error, "__notes__", ())]
    return "; ".join([f"{type(error).__name__}: {text}".removesuffix(": "), *notes])


def with_options(message: str) -> str:
    return _ARGUMENT.sub(_as_option, message)


def _as_option(found: re.Match[str]) -> str:
    name, value = found[1].replace("_", "-"), found[2].replace("\\\\", "\\")
    if value == "False":
        return f"--no-{name}"
    return f"--{name}" if value in ("", "True") else f"--{name} {value.replace('None', 'none')}"


def shows_progress(args: Namespace) -> bool:
    return not args.quiet and sys.stderr.isatty()


def progress_bar(args: Namespace, total: int | None = None) -> Any:
    """A bar on a terminal, which is wiped at the end; elsewhere one that shows nothing."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # tqdm's monitor thread would outlive the command

    Bar.set_lock(threading.RLock())  # tqdm's own is a semaphore, which a signal would leak
    unit = " elements" if args.command == "profile" else " records"
    hidden = not shows_progress(args)
    return Bar(desc=args.command, total=total, unit=unit, miniters=1, leave=False, disable=hidden)
