"""Random-access sources: a range of positions, and a stage that looks each one up.

A shard or a permutation goes between the two, so only the wanted elements are ever touched.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field
from functools import cached_property, partial
from time import perf_counter
from typing import Any, cast

import numpy as np

from aiodata.arguments import NO_EFFECT
from aiodata.elements.batches import ArrayColumns, can_be_columns
from aiodata.elements.columns import as_array, as_positions
from aiodata.elements.copies import are_immutable, own_copy
from aiodata.elements.stacking import gather, leading_length
from aiodata.elements.structure import fields_of
from aiodata.engine.calls.inline import InlineStage
from aiodata.engine.calls.slot import Step
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import DataLossError
from aiodata.log import user_line
from aiodata.plan.node import Node, State, Trait
from aiodata.plan.random_access import LOOKS_UP, Draw, Permute, Range, Renumber, length, positions
from aiodata.plan.seeds import Permutation, mix, raw_numbers

_MOST_COPIED_BYTES = 4 * 2**20  # in one go, on the loop
_SAMPLED_ITEMS = 256
_RECENT_PIECES = 4  # of rows, in which one that fails later is looked for
_BULK_SECONDS = 0.003


class Items(Node):
    """The items of a list or tuple."""

    kind = "from_sequence"
    declares = LOOKS_UP | Trait.SELF_CONTAINED  # it gives copies
    data: Any

    def tuning(self) -> Mapping[str, Any]:
        return {"length": len(self.data)}

    def first_name(self) -> str | None:
        listed = type(self.data) in (list, tuple, np.ndarray) and len(self.data) > 0
        first = self.data[0] if listed else None
        return os.fsdecode(first) if isinstance(first, str | bytes | os.PathLike) else None

    def getter(self) -> Callable[[Sequence[int]], Chunk]:
        """The items come again in the next epoch, so a change in place must not reach them."""
        data = self.data

        def get(wanted: Sequence[int]) -> Chunk:
            found = [data[position] for position in wanted]
            return found if are_immutable(map(type, found)) else list(map(own_copy, found))

        return get

    def sample(self) -> Any:
        """Enough of the data to notice that a resume has other data, or another order."""
        return [self.data[at] for at in _spread(len(self.data))]


class Copies(Items):
    kind = "from_tensors"


class Slices(Items):
    kind = "from_tensor_slices"

    def traits(self) -> Trait:
        return self._traits

    @cached_property
    def _traits(self) -> Trait:
        columnar = can_be_columns(self.data, with_pandas=True)
        return self.declares | Trait.MAKES_COLUMNS if columnar else LOOKS_UP

    def tuning(self) -> Mapping[str, Any]:
        return {"length": leading_length(self.data)}

    def rows(self) -> int | None:
        shapes = [getattr(leaf, "shape", ())[1:2] for _, leaf in fields_of(self.data)]
        return shapes[0][0] if len(set(shapes)) == 1 and shapes[0] else None

    def getter(self) -> Callable[[Sequence[int]], Chunk]:
        firsts = (leaf[0] for _, leaf in fields_of(self.data) if isinstance(leaf, list) and leaf)
        if are_immutable(map(type, firsts)):  # the rows of arrays are copies already
            return partial(gather, self.data)
        return lambda wanted: list(map(own_copy, gather(self.data, wanted)))

    def sample(self) -> Any:
        return [gather(self.data, [at])[0] for at in _spread(leading_length(self.data))]


class Indexed(Items):
    """Anything with `__getitem__`, which may be slow or fail like any function of the user's."""

    declares = LOOKS_UP

    def sample(self) -> Any:
        return []


def _spread(count: int) -> range:
    return range(0, count, count // _SAMPLED_ITEMS + 1)


def items(data: Any, kind: type[Items] = Items, name: str | None = None) -> Items:
    origin = user_line()
    return kind(inputs=positions(len(data), origin), data=data, name=name, origin=origin)


class GatherStage(Stage):
    def __init__(self, node: Node, context: Context, get: Callable[[Sequence[int]], Sequence[Any]]):
        super().__init__(node, context)
        self.get = get

    def give_buffers(self) -> None:
        """Asked by a reader that makes an array of each chunk of positions."""

    async def generate(self) -> Chunks:
        meter = self.meter
        while True:
            most = _MOST_COPIED_BYTES // meter.element_bytes if meter.element_bytes else 1
            if not (wanted := await self.pull(min(self.want, most or 1))):
                return
            yield cast("Chunk", self.get(wanted))


class _IndexedStage(InlineStage):
    node: Indexed

    def make_steps(self) -> Sequence[Step]:
        return [(self.node.data.__getitem__, False)]


class _BulkIndexedStage(_IndexedStage):
    """Looks up each chunk with one `__getitems__`. If that fails, `__getitem__` finds out for
    which positions, so that errors come as they would without it."""

    def __init__(self, node: Indexed, context: Context) -> None:
        self._fetched: dict[int, Any] = {}
        self._most = 1
        self._seconds_each = float("inf")
        super().__init__(node, context)

    def make_steps(self) -> Sequence[Step]:
        data, fetched = self.node.data, self._fetched
        return [(lambda at: fetched.pop(at) if at in fetched else data[at], False)]

    async def pull(self, want: int, stage: Stage | None = None) -> Chunk:
        wanted = await super().pull(min(want, self._most), stage)
        self._fetched.clear()
        if wanted:
            started = perf_counter()
            try:
                found = self.node.data.__getitems__(list(wanted))
                self._fetched.update(dict(zip(wanted, found, strict=True)))
            except Exception:
                return wanted
            self._tune(len(wanted), perf_counter() - started)
        return wanted

    def _tune(self, count: int, seconds: float) -> None:
        """A call holds the loop, so it grows past a few milliseconds only while that pays."""
        if count == self._most:
            if seconds < _BULK_SECONDS or seconds / count < 0.75 * self._seconds_each:
                self._most *= 2
            self._seconds_each = seconds / count


def _has_bulk_lookup(data: Any) -> bool:
    """An inherited `__getitems__` would pass over a subclass's own `__getitem__`."""
    for cls in type(data).__mro__:
        if "__getitems__" in vars(cls) or "__getitem__" in vars(cls):
            return vars(cls).get("__getitems__") is not None
    return False


@runs(Indexed)
def _start_indexed(node: Indexed, context: Context) -> Stage:
    return (_BulkIndexedStage if _has_bulk_lookup(node.data) else _IndexedStage)(node, context)


@runs(Slices)
def _start_slices(node: Slices, context: Context) -> Stage:
    if not node.columnar:
        return _start_items(node, context)
    stage = GatherStage(node, context, lambda wanted: ArrayColumns(node.data, as_positions(wanted)))
    if not stage.upstream.give_ranges() and isinstance(stage.upstream, GatherStage):
        stage.upstream.give_buffers()
    return stage


@runs(Items)
def _start_items(node: Items, context: Context) -> Stage:
    return GatherStage(node, context, node.getter())


@runs(Permute)
class _PermuteStage(GatherStage):
    def __init__(self, node: Permute, context: Context) -> None:
        self.words = node.seed_words(context)
        self._numbers = numbers = node.numbers
        self._permutation = permutation = Permutation(length(numbers), self.words)
        super().__init__(node, context, lambda wanted: [numbers[i] for i in permutation.of(wanted)])

    def give_buffers(self) -> None:
        self.upstream.give_ranges()
        self.get = self._buffer_of

    def _buffer_of(self, wanted: Sequence[int]) -> Sequence[int]:
        if isinstance(wanted, range) and wanted.step > 0:
            places = self._permutation.of_range(wanted)
        else:
            places = self._permutation.of_array(as_array(as_positions(wanted)))
        return memoryview(places * self._numbers.step + self._numbers.start)  # type: ignore[arg-type]

    def state(self, snapshot: Snapshot) -> State:
        return {"seed": self.words}


@runs(Draw)
class _DrawStage(GatherStage):
    node: Draw

    def __init__(self, node: Draw, context: Context) -> None:
        super().__init__(node, context, self._drawn)
        self.words = node.seed_words(context)
        self._keys = raw_numbers(self.words, 2)

    def _drawn(self, wanted: Sequence[int]) -> Any:
        numbers = mix(mix(np.array(wanted, np.uint64) ^ self._keys[0]) ^ self._keys[1])
        return self.node.bounds.searchsorted((numbers >> 11) / 2**53, "right").tolist()

    def state(self, snapshot: Snapshot) -> State:
        return {"seed": self.words}


class RowsStage(Stage):
    """Looks up the positions of stored rows on a thread. A checkpoint has only the positions."""

    def __init__(self, node: Node, context: Context, at_once: int) -> None:
        super().__init__(node, context)
        self.wanted: list[int] = []
        self._at_once = at_once
        self._recent: deque[tuple[list[int], list[Any]]] = deque(maxlen=_RECENT_PIECES)

    def read(self, positions: list[int]) -> Iterable[list[Any]]:
        """The rows at the first positions, in pieces. It raises only for the very first."""
        raise NotImplementedError

    def row_name(self, position: int) -> str:
        raise NotImplementedError

    def origin_of(self, element: Any) -> str | None:
        if isinstance(element, dict | list | tuple | np.ndarray | str | bytes):
            for wanted, rows in reversed(self._recent):
                if len(at := [n for n, row in enumerate(rows) if row is element]) == 1:
                    return self.row_name(wanted[at[0]])
        return None

    async def generate(self) -> Chunks:
        while True:
            self.wanted = self.wanted or list(await self.pull(max(self.want, self._at_once)))
            if not self.wanted:
                return
            try:
                pieces = await in_thread(self.read, self.wanted)
            except DataLossError as error:
                in_its_place = await self.report(self.wanted[0], error, had_place=True)
                del self.wanted[0]
                if in_its_place:
                    yield in_its_place
                continue
            for rows in pieces:
                self._recent.append((self.wanted[: len(rows)], rows[:]))
                while chunk := rows[: self.want]:
                    del rows[: len(chunk)], self.wanted[: len(chunk)]
                    yield chunk

    def state(self, snapshot: Snapshot) -> None:
        snapshot.hold_at(self.node.input.key, self.wanted)


@runs(Renumber)
class _RenumberStage(GatherStage):
    node: Renumber

    def __init__(self, node: Renumber, context: Context) -> None:
        super().__init__(node, context, lambda wanted: [self._table[at] for at in wanted])
        self._table: Sequence[int] = ()

    async def pull(self, want: int, stage: Stage | None = None) -> Chunk:
        self._table = self._table or await in_thread(self.node.table)
        return await super().pull(want, stage)


class FileList(Items):
    kind = "list_files"
    declares = LOOKS_UP | Trait.LISTS_FILES | Trait.SELF_CONTAINED
    storage_options: Mapping[str, Any] | None = field(default=None, metadata=NO_EFFECT)

    def tuning(self) -> Mapping[str, Any]:
        return {"files": len(self.data)}

    def files(self) -> tuple[tuple[str, ...], Mapping[str, Any] | None]:
        return self.data, self.storage_options


def listed_texts(node: Node) -> list[str]:
    """The texts of a source that is a list of them, as `from_sequence(urls)` is."""
    if not isinstance(node, Items) or node.first_name() is None:
        return []
    return [str(name) for name in node.data if isinstance(name, str)]


def file_list(
    paths: tuple[str, ...], storage_options: Mapping[str, Any] | None, name: str | None = None
) -> FileList:
    # The count is left out of the signature: the files' own check says better what has changed.
    numbers = _FilePositions(numbers=range(len(paths)), internal=True)
    return FileList(inputs=(numbers,), data=paths, storage_options=storage_options, name=name)


class _FilePositions(Range):
    def arguments(self) -> Mapping[str, Any]:
        return {}
