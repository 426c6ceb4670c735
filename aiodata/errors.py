"""The exceptions and the warning that aiodata raises, and what it says of other exceptions."""

import errno
import importlib
import re
from typing import Any

from aiodata.urls import redacted, redacted_text

_QUOTED = r"""b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# How HTTP clients print a request's headers, and a value that they refuse to send.
_HEADERS = (
    rf"""(?i)((?:headers['"]?\s?[=:(]|MultiDict\w*\(|header value:?)[\s(\[{{]*)"""
    rf"{_QUOTED}(?:[\s:,()]+{_QUOTED})*"
    r"|(\b(?:Bearer|Authorization: \w+) )[\w.~+/=-]{8,}"
)


class AiodataError(RuntimeError):
    """The base of every error that is aiodata's own."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted_text(a) if type(a) is str else a for a in args))


class ShardingError(AiodataError):
    """The pipeline cannot be spread over workers without losing or repeating elements."""


class CheckpointError(AiodataError):
    """A state cannot be saved, or cannot be resumed exactly."""


class WorkerError(AiodataError):
    """An element keeps killing workers, or a function or an outcome cannot change process."""


class DataLossError(AiodataError):
    """Stored data is damaged. `offset` counts bytes of the decompressed content of `path`."""

    def __init__(self, message: str, path: str | None = None, offset: int | None = None) -> None:
        super().__init__(message)
        self.path = redacted(path) if isinstance(path, str) else path
        self.offset = offset


class AiodataWarning(UserWarning):
    """The pipeline runs, but probably not as its author meant.

    Where warnings are errors, advice on what may be intended goes to the `aiodata` logger instead.
    """


def not_found(path: str, problem: str = "No such file") -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, problem, redacted(path))


def another_writer(lock: str) -> FileExistsError:
    problem = "Another writer is writing this set of files; give each writer a name of its own"
    return FileExistsError(errno.EEXIST, problem, redacted(lock))


def add_note(error: BaseException, text: str) -> None:
    """Unlike the method, this works on a frozen exception, and adds the same note only once."""
    note, notes = f"aiodata: {text}", getattr(error, "__notes__", [])
    if note not in notes:
        error.__dict__["__notes__"] = [*notes, note]


def describe(error: BaseException) -> str:
    """An error's type and message, without headers, passwords or the values of a URL's query.

    Log or store this in place of `repr(error)`, which may show the whole request that failed.

    >>> describe(OSError("401 from https://me:hunter2@host/v1?api_key=f00d"))
    'OSError: 401 from https://me@host/v1'
    """
    message = message_of(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def message_of(error: BaseException) -> str:
    """`str(error)` without secrets, and with the members of a group."""
    try:
        text = str(error)
        for argument in error.args:  # With several of them, `str` shows the `repr` of each.
            if isinstance(argument, BaseException):
                text = text.replace(repr(argument), describe(argument))
    except Exception:
        return "(its message cannot be made)"
    if isinstance(error, BaseExceptionGroup):
        text += f" [{'; '.join(map(describe, error.exceptions))}]"
    return safe_text(text)


def safe_text(text: str) -> str:
    """Text of unknown origin, without the secrets of the URLs and headers in it."""
    return redacted_text(re.sub(_HEADERS, r"\1\2***", text))


def import_extra(module: str, purpose: str, package: str | None = None) -> Any:
    """Imports an optional library, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error
