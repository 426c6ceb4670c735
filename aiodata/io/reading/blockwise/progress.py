"""What is left of a share, in a size that depends on neither the files nor their rows."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from aiodata.io.reading.blockwise.layout import LINE, Lane, Layout, Spans, share
from aiodata.plan.node import State


class Cursor(NamedTuple):
    """A window is the next piece of each lane, permuted. The cursor is at `offset` in it.

    New workers that share one old worker's cursor each take every `step`-th row of its windows.
    """

    lanes: tuple[Lane, ...] = ()
    offset: int = 0
    phase: int = 0  # the offset at which later windows start
    step: int = 1

    def part(self, count: int, index: int) -> Self:
        shift = index * self.step
        return type(self)(self.lanes, self.offset + shift, self.phase + shift, self.step * count)


class Progress(NamedTuple):
    cursors: tuple[Cursor, ...]  # More than one only after a change of workers.
    spans: Spans  # not yet begun

    @classmethod
    def of(cls, state: State, count: int, index: int) -> Self:
        """That of shard `index` of `count`, whose state is empty if it has not begun."""
        if not state:
            return cls((), share([(0, LINE)], count, index))
        cursors = (
            Cursor(tuple(Lane(*lane) for lane in lanes), *rest) for lanes, *rest in state["cursors"]
        )
        return cls(tuple(cursors), tuple(state["spans"]))

    def state(self) -> State:
        cursors = [(list(map(tuple, lanes)), *rest) for lanes, *rest in self.cursors]
        return {"cursors": cursors, "spans": self.spans}

    def refilled(self, layout: Layout, lanes: int) -> "Progress":
        """With new lanes in place of those that have ended, unless the window is already in use."""
        cursor, *others = self.cursors or [Cursor()]
        if others or cursor.offset or cursor.step > 1:
            return self
        new, spans = layout.take(self.spans, lanes - len(cursor.lanes))
        return Progress((Cursor((*cursor.lanes, *new)),) if cursor.lanes or new else (), spans)

    def at(self, offset: int) -> "Progress":
        first, *others = self.cursors
        return Progress((first._replace(offset=offset), *others), self.spans)

    def after_window(self, lanes: Sequence[Lane]) -> "Progress":
        first, *others = self.cursors
        moved = [first._replace(lanes=tuple(lanes), offset=first.phase)] if lanes else []
        return Progress((*moved, *others), self.spans)


def dealt(old: Sequence[Progress], workers: int, index: int) -> Progress:
    """A new worker's share of what the old ones had left."""
    cursors = [cursor for each in old for cursor in each.cursors]
    if 0 < len(cursors) < workers:
        turn, number = divmod(index, len(cursors))
        own = [cursors[number].part(len(range(number, workers, len(cursors))), turn)]
    else:
        own = cursors[index::workers]
    return Progress(tuple(own), share((s for each in old for s in each.spans), workers, index))
