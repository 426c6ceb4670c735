"""The queue between a concurrent stage and its reader."""

from collections import deque
from collections.abc import Sequence
from itertools import repeat, starmap
from typing import Any

from aiodata.engine.tasks.signal import Signal


def pop_many(items: deque[Any], most: int) -> list[Any]:
    chunk: list[Any] = []
    try:
        chunk += starmap(items.popleft, repeat((), min(most, len(items))))  # no Python loop
    except IndexError:  # another thread reads too
        pass
    return chunk


class Channel:
    """A deque that waits only when it must. The writer keeps it within its own bound.

    Elements stay in `items` until they are popped, so a cancelled wait loses nothing. The reader
    and the writer may be on different threads.
    """

    __slots__ = ("closed", "error", "items", "misses", "readable", "room", "wanted", "written")

    def __init__(self) -> None:
        self.items: deque[Any] = deque()
        self.readable = Signal()
        self.room = Signal()
        self.closed = False
        self.error: BaseException | None = None
        self.written = 0
        self.wanted = 0  # what `written` will be once the reader has all that it asked for
        self.misses = 0  # how often the reader found nothing

    def put(self, chunk: Sequence[Any]) -> None:
        self.written += len(chunk)
        self.items.extend(chunk)
        if self.readable.waiters:
            self.readable.notify()

    def close(self, error: BaseException | None = None) -> None:
        """Ends the stream after the elements that are in it. The first call counts."""
        if not self.closed:
            self.error = error
            self.closed = True
            self.readable.notify()

    def is_ready(self) -> bool:
        return self.closed or bool(self.items)

    def is_spent(self) -> bool:
        return self.closed and not self.items

    def pop(self, most: int) -> list[Any]:
        chunk = pop_many(self.items, most)
        if self.room.waiters:
            self.room.notify()
        return chunk

    def fetch(self, count: int) -> bool:
        """`request`, with the writer run at once. True if that has brought elements."""
        self.wanted = self.written + count
        self.misses += 1
        return self.room.hand_over() and bool(self.items)

    def request(self, count: int) -> None:
        """Tells the writer that the reader has found nothing, and needs `count` elements."""
        written = self.written
        if not self.items:
            self.wanted = written + count
            self.misses += 1
            self.room.notify()
