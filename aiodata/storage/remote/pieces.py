"""The ranges of a remote file that are requested, and their bytes."""

import asyncio
from bisect import bisect_right
from collections.abc import Iterable
from operator import attrgetter

from aiodata.formats.base.content import Span

_JOINED_GAP = 64 << 10  # Fetching this much costs less than another request.

start_of = attrgetter("start")


def joined(spans: Iterable[Span], gap: int = _JOINED_GAP) -> list[Span]:
    """The spans in order, with neighbours made one."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start - result[-1][1] <= gap:
            result[-1] = (result[-1][0], max(result[-1][1], end))
        elif start < end:
            result.append((start, end))
    return result


class Piece:
    """One request, and what has arrived for it."""

    def __init__(self, start: int, end: int) -> None:
        self.start = start
        self.end = end
        self.chunks: list[bytes] = []
        self.ends: list[int] = []  # the offset after each chunk
        self.served = 0
        self.done = False
        self.dropped = False
        self.error: Exception | None = None
        self.task: asyncio.Task[None] | None = None

    @property
    def reached(self) -> int:
        return self.ends[-1] if self.ends else self.start

    def slice(self, offset: int, size: int) -> list[memoryview]:
        views, stop = [], min(offset + size, self.reached)
        for index in range(bisect_right(self.ends, offset), len(self.ends)):
            if offset >= stop:
                break
            first = self.ends[index] - len(self.chunks[index])
            views.append(memoryview(self.chunks[index])[offset - first : stop - first])
            offset += len(views[-1])
        return views
