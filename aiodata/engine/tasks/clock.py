"""A clock on which different event loops agree."""

import sys
import time
from collections.abc import Callable

import anyio


def shared_clock() -> Callable[[], float]:
    """The system's clock, or the running loop's if that is a virtual one.

    trio's own clock has a random offset, and uvloop's stands still during a turn of the loop.
    """
    import sniffio

    if sniffio.current_async_library() == "trio":
        clock = sys.modules["trio"].lowlevel.current_clock()
        is_real = type(clock).__name__ == "SystemClock"
    else:
        loop = sys.modules["asyncio"].get_running_loop()
        owner = next(cls for cls in type(loop).__mro__ if "time" in vars(cls))
        is_real = owner.__module__.startswith(("asyncio.", "uvloop.")) and "time" not in vars(loop)
    return time.monotonic if is_real else anyio.current_time
