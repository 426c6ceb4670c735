"""Runs a command, and turns each way in which it can end into an exit status."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from aiodata.cli.parser import make_parser
from aiodata.cli.terminal import UsageError, error_line, say, with_options

_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `aiodata` with these arguments, or the process's, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Records are UTF-8 in a pipe, whatever the locale; a terminal gets what it can show.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    args = None
    try:
        args = make_parser().parse_args(argv)
        with warnings.catch_warnings():
            worded = str if args.command == "profile" else with_options
            warnings.showwarning = lambda message, *_, **__: say(worded(f"warning: {message}"))
            try:
                status: int = args.run(args)
            finally:
                sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        # Left to Python, it ends the process by SIGINT, which also stops a shell's loop.
        sys.excepthook = lambda *_: None
        raise
    except Exception as error:
        if isinstance(error, BrokenPipeError) and not hasattr(error, "__notes__"):
            _discard_output()
            return _CLOSED_PIPE
        if args is not None and args.traceback:
            raise
        say(error_line(error, from_user_code=args is not None and args.command == "profile"))
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return 2 if isinstance(error, UsageError) else 1


def _discard_output() -> None:
    """Keeps Python from complaining, as it exits, about output that has nowhere to go."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
