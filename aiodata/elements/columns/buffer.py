"""A queue of rows that keeps blocks of columns as they are."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Self

from aiodata.elements.columns.block import Columns, is_run, joined


class RowBuffer:
    """Does what stages do with a list of held elements: add at the end, slice and cut the start.

    >>> held = RowBuffer()
    >>> held += [1, 2]
    >>> held += [3]
    >>> del held[:1]
    >>> held[:5]
    [2, 3]
    """

    def __init__(self) -> None:
        self._parts: deque[Sequence[Any]] = deque()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._parts)

    def __iadd__(self, chunk: Sequence[Any]) -> Self:
        if not (count := len(chunk)):
            return self
        self._length += count
        last = self._parts[-1] if self._parts else None
        if not isinstance(chunk, Columns):
            if isinstance(last, list):
                last += chunk
            else:
                self._parts.append(list(chunk))
            return self
        if isinstance(last, Columns) and last.source is chunk.source:
            earlier, later = last.positions, chunk.positions
            if is_run(earlier) and is_run(later) and earlier.stop == later.start:
                chunk = chunk.at(range(earlier.start, later.stop))
                self._parts.pop()
        self._parts.append(chunk)
        return self

    def __getitem__(self, first: slice) -> Sequence[Any]:
        """`[:n]`: one block if these rows are in blocks of the same columns, else a list."""
        wanted, parts = first.stop, []
        for part in self._parts:
            parts.append(part[:wanted])
            if (wanted := wanted - len(part)) <= 0:
                break
        return joined(parts) if parts else []

    def __delitem__(self, first: slice) -> None:
        parts, count = self._parts, min(first.stop, self._length)
        self._length -= count
        while count and len(parts[0]) <= count:
            count -= len(parts.popleft())
        if count and isinstance(parts[0], list):
            del parts[0][:count]
        elif count:
            parts[0] = parts[0][count:]

    def first_part(self) -> Sequence[Any]:
        """The first rows, as far as they need no joining."""
        return self._parts[0] if self._parts else []
