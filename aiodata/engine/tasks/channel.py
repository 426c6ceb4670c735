"""The queue between a concurrent stage and its reader."""

from collections import deque
from collections.abc import Sequence
from itertools import repeat, starmap
from typing import Any

from aiodata.elements.columns import RowBuffer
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

    def __init__(self) -> None:
        self.items: deque[Any] = deque()
        self.readable = Signal()
        self.room = Signal()
        self.closed = False
        self.error: BaseException | None = None
        self.on_demand = False  # the writer works only when asked, so room alone is no news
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
        try:
            chunk = [self.items.popleft()] if most == 1 else pop_many(self.items, most)
        except IndexError:
            chunk = []
        if self.room.waiters and not (self.on_demand and self.wanted <= self.written):
            self.room.notify()
        return chunk

    def request(self, count: int) -> None:
        """Tells the writer that the reader has found nothing, and needs `count` elements."""
        written = self.written
        if not self.items:
            self.wanted = written + count
            self.misses += 1
            self.room.notify()

    def top_up(self, count: int) -> bool:
        """Asks a writer that is at rest to make the elements up to `count`. True if it did ask."""
        missing = count - len(self.items)
        if missing <= 0 or self.closed or self.wanted > self.written:
            return False
        self.wanted = self.written + missing
        self.room.notify()
        return True


class _Items(RowBuffer):
    """With the methods of a deque that the engine calls on a channel's items."""

    def extend(self, chunk: Sequence[Any]) -> None:
        self += chunk

    def copy(self) -> list[Any]:
        return list(self)

    def clear(self) -> None:
        del self[: len(self)]


class ColumnChannel(Channel):
    """Its reader takes whole chunks, on the writer's thread."""

    items: Any

    def __init__(self) -> None:
        super().__init__()
        self.items = _Items()

    def pop(self, most: int) -> Any:
        chunk = self.items.first_part()[:most]
        del self.items[: len(chunk)]
        if self.room.waiters:
            self.room.notify()
        return chunk
