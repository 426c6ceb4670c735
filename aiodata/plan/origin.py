"""Finds the user's own line, for errors and warnings."""

import os
import sys
import warnings
from types import FrameType

from aiodata.errors import AiodataWarning
from aiodata.log import logger

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RUNNERS = ("anyio", "asyncio", "threading", "trio")


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    # A dataclass's generated __init__ belongs to the module of its class, but has no file.
    while frame.f_back and frame.f_globals.get("__file__", "").startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line() -> str:
    frame, _ = _user_frame()
    if frame.f_globals.get("__name__", "").partition(".")[0] in _RUNNERS:
        return "a call by another stage"  # such as flat_map(read_jsonl)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str) -> None:
    warnings.warn(message, AiodataWarning, stacklevel=_user_frame()[1])


def advise(message: str) -> None:
    """Warns of what may also be meant. Where warnings are errors it logs, and the program runs."""
    try:
        warn(message)
    except AiodataWarning:
        logger.warning("%s", message)
