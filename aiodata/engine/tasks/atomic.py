"""Steps that the GIL keeps whole, such as `count -= 1`, kept whole without it too."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_lock = threading.RLock()  # one for all, since a lock for each element would cost more


def _renew_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_renew_after_fork)


def atomic(fn: Callable[P, T]) -> Callable[P, T]:
    """On free-threaded Python, one thread at a time runs these functions. They must not wait.

    With the GIL this is `fn` itself, which other threads can interrupt only at a call or a loop.
    """
    if "free-threading" not in sys.version:
        return fn

    @functools.wraps(fn)
    def locked(*args: P.args, **kwargs: P.kwargs) -> T:
        with _lock:
            return fn(*args, **kwargs)

    return locked
