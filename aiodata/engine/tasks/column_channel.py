"""A channel that keeps blocks of columns as they are."""

from collections.abc import Sequence
from typing import Any, cast

from aiodata.elements.columns.buffer import RowBuffer
from aiodata.engine.tasks.channel import Channel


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

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__()
        self.items = cast("Any", _Items())

    def pop(self, most: int) -> list[Any]:
        rows = cast("_Items", self.items)
        chunk = rows.first_part()[:most]
        del rows[: len(chunk)]
        if self.room.waiters:
            self.room.notify()
        return cast("list[Any]", chunk)
