"""Finds the user's own line, for errors and warnings."""

from aiodata.log import advise, user_frame, warn

__all__ = ["advise", "user_line", "warn"]

_RUNNERS = ("anyio", "asyncio", "threading", "trio")


def user_line() -> str:
    frame, _ = user_frame()
    if frame.f_globals.get("__name__", "").partition(".")[0] in _RUNNERS:
        return "a call by another stage"  # such as flat_map(read_jsonl)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
