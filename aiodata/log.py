"""The library's logger and warnings. The logger is silent until logging is configured."""

import inspect
import logging
import os
import warnings
from numbers import Number
from types import FrameType

from aiodata.errors import AiodataWarning, message_of, safe_text
from aiodata.urls import redacted_text

_PACKAGE = os.path.dirname(__file__) + os.sep
_RUNNERS = ("anyio", "asyncio", "threading", "trio")


class _SafeArgument:
    """The two texts of a log record's argument, for `%s` and `%r`, without secrets."""

    def __init__(self, value: object) -> None:
        if isinstance(value, BaseException):
            self._str = message_of(value)
            is_bare = not self._str or self._str.isdecimal()
            self._repr = f"{type(value).__name__}({self._str if is_bare else repr(self._str)})"
        else:
            self._str, self._repr = safe_text(str(value)), safe_text(repr(value))

    def __str__(self) -> str:
        return self._str

    def __repr__(self) -> str:
        return self._repr


def _safe(value: object) -> object:
    if isinstance(value, str):
        return safe_text(value)
    return value if value is None or isinstance(value, Number) else _SafeArgument(value)


def _remove_secrets(record: logging.LogRecord) -> bool:
    """No handler gets an exception itself, so no call of the logger can leak what one holds."""
    if record.args and isinstance(record.args, tuple):
        record.args = tuple(map(_safe, record.args))
    else:
        record.msg, record.args = str(_safe(record.getMessage() if record.args else record.msg)), ()
    if record.exc_info:
        record.exc_text = safe_text(logging.Formatter().formatException(record.exc_info))
        record.exc_info = None
    return True


logger = logging.getLogger("aiodata")
logger.addHandler(logging.NullHandler())
logger.addFilter(_remove_secrets)


def _user_frame() -> tuple[FrameType, int]:
    """The nearest frame outside this package, and its `stacklevel` for the caller."""
    frame, depth = inspect.currentframe(), 0
    assert frame is not None
    # A dataclass's generated __init__ belongs to the module of its class, but has no file.
    while frame.f_back and frame.f_globals.get("__file__", "").startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def warn(message: str) -> None:
    warnings.warn(redacted_text(message), AiodataWarning, stacklevel=_user_frame()[1])


def advise(message: str) -> None:
    """Warns of what may also be meant. Where warnings are errors it logs, and the program runs."""
    try:
        warn(message)
    except AiodataWarning:
        logger.warning("%s", message)


def user_line() -> str:
    """Where the user called the library, for errors and warnings."""
    frame, _ = _user_frame()
    if frame.f_globals.get("__name__", "").partition(".")[0] in _RUNNERS:
        return "a call by another stage"  # such as flat_map(read_jsonl)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
