"""The library's logger and warnings. The logger is silent until logging is configured."""

import logging
import os
import sys
import warnings
from types import FrameType

from aiodata.errors import AiodataWarning
from aiodata.urls import redacted_text

logger = logging.getLogger("aiodata")
logger.addHandler(logging.NullHandler())

_PACKAGE = os.path.dirname(__file__) + os.sep
_RUNNERS = ("anyio", "asyncio", "threading", "trio")


def user_frame() -> tuple[FrameType, int]:
    """The nearest frame outside this package, and its `stacklevel` for the caller."""
    frame, depth = sys._getframe(1), 1
    # A dataclass's generated __init__ belongs to the module of its class, but has no file.
    while frame.f_back and frame.f_globals.get("__file__", "").startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def warn(message: str) -> None:
    warnings.warn(redacted_text(message), AiodataWarning, stacklevel=user_frame()[1])


def advise(message: str) -> None:
    """Warns of what may also be meant. Where warnings are errors it logs, and the program runs."""
    try:
        warn(message)
    except AiodataWarning:
        logger.warning("%s", redacted_text(message))


def user_line() -> str:
    """Where the user called the library, for errors and warnings."""
    frame, _ = user_frame()
    if frame.f_globals.get("__name__", "").partition(".")[0] in _RUNNERS:
        return "a call by another stage"  # such as flat_map(read_jsonl)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
