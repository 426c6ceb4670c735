"""The rows of Hugging Face's datasets: those of a table by position, and a stream's by shard."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa

from aiodata.dataset import Dataset
from aiodata.elements.arrow.types import number_dtype
from aiodata.elements.columns import Columns, Positions, as_array, as_positions
from aiodata.elements.stacking import stack_leaves
from aiodata.elements.structure import transpose_fields
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Stage, runs
from aiodata.engine.stages.lookup import GatherStage, Indexed, Items, items
from aiodata.log import advise
from aiodata.plan.functions import stateless
from aiodata.plan.launcher import ALONE, workers_so_far
from aiodata.plan.node import Node, Trait
from aiodata.plan.random_access import LOOKS_UP, positions

_MOST_ROWS = 128  # to make in one go, on the loop
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)

# The library has no public way to list a stream's steps, or to say that it is split by node or
# formatted. Reading it by shards in spite of those would lose, repeat or change rows.
_SHUFFLE = "BufferShuffledExamplesIterable"
_ARROW_STEPS = frozenset({
    "ArrowExamplesIterable", "RebatchedArrowExamplesIterable", "SelectColumnsIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable", "InterleavedShardsExamplesIterable",
    _SHUFFLE,
})  # fmt: skip
# These give the same rows shard by shard as on the whole. take, skip and interleaving do not.
_SHARD_STEPS = _ARROW_STEPS | {
    "ExamplesIterable", "FormattedExamplesIterable", "MappedExamplesIterable",
    "FilteredExamplesIterable",
}  # fmt: skip
_SLICES = ("TakeExamplesIterable", "SkipExamplesIterable", "StepExamplesIterable")
_ARROW_ROWS_AT_ONCE = 256


class _SingleRows(Indexed):
    """Rows that the library decodes or transforms, which may be slow or fail."""

    kind = "from_dataset"


class _OneAtATime:
    """Hides `__getitems__`: a transformed row may depend on the rest of its batch."""

    def __init__(self, ds: datasets.Dataset) -> None:
        self._ds = ds

    def __len__(self) -> int:
        return len(self._ds)

    def __getitem__(self, position: int) -> Any:
        return self._ds[position]


class _PlainRows(Items):
    kind = "from_dataset"
    declares = Items.declares | Trait.MAKES_COLUMNS


@runs(_PlainRows)
class _PlainRowsStage(GatherStage):
    def __init__(self, node: _PlainRows, context: Context) -> None:
        super().__init__(node, context, self._rows_at)
        self._table = _Table(node.data)

    def _rows_at(self, wanted: Sequence[int]) -> Sequence[Any]:
        block = _TableColumns(self._table, as_positions(wanted))
        return block if self.node.columnar else block.rows()

    async def pull(self, want: int, stage: Stage | None = None) -> Chunk:
        return await super().pull(want if self.node.columnar else min(want, _MOST_ROWS), stage)


def table_rows(ds: datasets.Dataset, name: str | None) -> Node:
    ds = copy.copy(ds)  # set_format changes a dataset in place
    if _has_plain_rows(ds):
        return items(ds, _PlainRows, name)
    return items(_OneAtATime(ds), _SingleRows, name)


def _is_plain(feature: Any) -> bool:
    """Whether Arrow's own Python values are the feature's values."""
    if isinstance(feature, dict):
        return all(map(_is_plain, feature.values()))
    if isinstance(feature, datasets.Sequence | datasets.LargeList):
        return _is_plain(feature.feature)
    return isinstance(feature, datasets.Value | datasets.ClassLabel)


def _has_plain_rows(ds: datasets.Dataset) -> bool:
    style, columns = ds.format["type"], ds.format["columns"]
    if not (len(ds) and columns) or ds.format["format_kwargs"] or ds.format["output_all_columns"]:
        return False
    if not all(_is_plain(ds.features[name]) for name in columns):
        return False
    if style not in ("numpy", "torch"):
        return style in (None, "python")
    # In these formats, a row with a null has another dtype than the others.
    chunks = (chunk for name in columns for chunk in ds.data.column(name).chunks)
    return all(_holds_numbers(chunk) or _holds_text(chunk) for chunk in chunks)


def _holds_numbers(chunk: Any) -> bool:
    """Whether each row is a number or a list of numbers, and none is null."""
    flat = chunk.values if isinstance(chunk.type, _LISTS) else chunk
    return not (chunk.null_count or flat.null_count) and number_dtype(flat.type) is not None


def _holds_text(chunk: Any) -> bool:
    return chunk.type in (pa.string(), pa.large_string()) and not chunk.null_count


class _Cells(NamedTuple):
    """One column of one record batch."""

    read: Callable[[int], Any]  # the value in a row
    view: Callable[[int], Any] | None = None  # its stored numbers, if a batch can be cast from them
    batch_dtype: Any = None


class _Table:
    """Reads Arrow's chunks itself. The library slices them for each row, at half the speed."""

    def __init__(self, ds: datasets.Dataset) -> None:
        # The library says which columns a row has, and which types, through its first row.
        self.sample = ds[0]
        self.style: str | None = ds.format["type"]
        batches = ds.data.table.select(list(self.sample)).to_batches()
        self._starts = np.cumsum([0, *map(len, batches)])
        # shuffle, select and filter leave the table as it is, and list the rows to read. No public
        # call gives that list, and without it these would be other rows.
        self._order = None if ds._indices is None else ds._indices.column(0).to_numpy()
        self._cells = cache(partial(_cells_of, batches, self.sample, self.style))

    def places(self, positions: Positions) -> list[tuple[dict[str, _Cells], int]]:
        """For each: its record batch, and its row in that."""
        rows = as_array(positions)
        if self._order is not None:
            rows = self._order[rows].astype(np.intp)
        batches = np.searchsorted(self._starts, rows, "right") - 1
        offsets = (rows - self._starts[batches]).tolist()
        return list(zip(map(self._cells, batches.tolist()), offsets, strict=True))


class _TableColumns(Columns[_Table]):
    __slots__ = ()

    def rows(self) -> list[Any]:
        return [
            {name: cells.read(row) for name, cells in batch.items()}
            for batch, row in self.source.places(self.positions)
        ]

    def stacked(self) -> Any:
        places = self.source.places(self.positions)
        return {name: self._stacked_column(name, places) for name in self.source.sample}

    def _stacked_column(self, name: str, places: list[Any]) -> Any:
        views = [view(row) for batch, row in places if (view := batch[name].view) is not None]
        sizes = {view.size for view in views}
        if len(views) < len(places) or len(sizes) != 1 or 0 in sizes:
            return transpose_fields(_values(name, places), stack_leaves, (name,))
        array = np.array(views).astype(places[0][0][name].batch_dtype, copy=False)
        return sys.modules["torch"].from_numpy(array) if self.source.style == "torch" else array

    def named_columns(self) -> dict[str, Any]:
        places = self.source.places(self.positions)
        return {name: _values(name, places) for name in self.source.sample}


def _values(name: str, places: list[Any]) -> list[Any]:
    return [batch[name].read(row) for batch, row in places]


def _cells_of(batches: list[Any], sample: Any, style: str | None, number: int) -> dict[str, _Cells]:
    return {name: _cells(batches[number].column(name), sample[name], style) for name in sample}


def _cells(chunk: Any, sample: Any, style: str | None) -> _Cells:
    if not _holds_numbers(chunk):
        if style == "numpy":  # it is text
            return _Cells(lambda row: type(sample)(chunk[row].as_py()))
        return _Cells(lambda row: chunk[row].as_py())
    has_lists = isinstance(chunk.type, _LISTS)
    numbers = (chunk.flatten() if has_lists else chunk).to_numpy(zero_copy_only=False)
    view = _list_viewer(chunk, numbers) if has_lists else numbers.__getitem__
    if style == "torch":
        dtype, from_numpy = sample.numpy().dtype, sys.modules["torch"].from_numpy
        return _Cells(lambda row: from_numpy(np.array(view(row), dtype)), view, dtype)
    if style == "numpy" and isinstance(sample, np.generic):
        return _Cells(lambda row: view(row).astype(sample.dtype), view, sample.dtype)
    if style == "numpy":
        return _Cells(lambda row: np.array(view(row), sample.dtype), view, sample.dtype)
    read = (lambda row: view(row).tolist()) if has_lists else numbers.item
    # Python's numbers stack to the widest dtype of their kind, which not every uint64 fits.
    dtype = {"b": np.bool_, "f": np.float64}.get(numbers.dtype.kind, np.int64)
    return _Cells(read, None if numbers.dtype == np.uint64 else view, dtype)


def _list_viewer(chunk: Any, numbers: Any) -> Any:
    if isinstance(chunk.type, pa.FixedSizeListType):
        return numbers.reshape(len(chunk), chunk.type.list_size).__getitem__
    ends = chunk.offsets.to_numpy().data
    first = ends[0]
    return lambda row: numbers[ends[row] - first : ends[row + 1] - first]


class _Shards(Items):
    """The numbers of a stream's shards, which the FILE policy deals out."""

    kind = "from_dataset"
    declares = LOOKS_UP | Trait.LISTS_FILES
    why_varies: str | None

    def tuning(self) -> Mapping[str, Any]:
        return {"shards": len(self.data)}

    def varies(self) -> str | None:
        return self.why_varies


class _Epoch(_Shards):
    """Stands for the one shard of a shuffled stream that cannot be split, and gives the epoch."""

    declares = _Shards.declares | Trait.PER_EPOCH


@runs(_Epoch)
def _start_epoch(node: _Epoch, context: Context) -> Stage:
    return GatherStage(node, context, lambda wanted: [context.epoch] * len(wanted))


def stream_rows(ds: datasets.IterableDataset, name: str | None) -> Dataset[Any]:
    """Each shard is an inner dataset that resumes by being read again.

    The library's own state would lose what its shuffle buffer holds.
    """
    steps = list(_steps(ds._ex_iterable))
    splits = ds._distributed is None and all(map(_works_by_shard, steps))
    if splits and any(map(_batches_cross_shards, steps)):
        splits = False
        if ds.num_shards > 1 and workers_so_far() != ALONE:
            advise(
                "every worker reads all of this stream, as its batches may span shards. If a "
                "batched function treats each row by itself, wrap it in aiodata.stateless"
            )
    count = ds.num_shards if splits else 1
    numbers = (_Epoch if not splits and _may_reshuffle(steps) else _Shards)(
        inputs=positions(count), data=range(count), why_varies=_why_varies(ds, steps), name=name
    )
    shards: Dataset[Any] = Dataset(numbers)
    if not splits:
        return shards.flat_map(partial(_open_whole, ds), name="read_shard")
    if not (seeds := [_seed_of(step) for step in steps if type(step).__name__ == _SHUFFLE]):
        return shards.flat_map(partial(_open_shard, ds), name="read_shard")
    seed = seeds[0] % 2**63
    drawn = shards.global_shuffle(seed).random_map(_with_epoch, seed, name="shuffle_shard")
    return drawn.flat_map(partial(_open_shuffled, ds), name="read_shard")


def _steps(step: Any) -> Iterator[Any]:
    yield step
    fields = vars(step)
    sources = [fields["ex_iterable"]] if "ex_iterable" in fields else fields.get("ex_iterables", ())
    for source in sources:
        yield from _steps(source)


def _works_by_shard(step: Any) -> bool:
    return type(step).__name__ in _SHARD_STEPS and not vars(step).get("with_indices")


def _batches_cross_shards(step: Any) -> bool:
    """Whether its rows may depend on where a batch ends. Only the user can say that they do not."""
    fields = vars(step)
    if not fields.get("batched") or fields["batch_size"] == 1:
        return False
    function = fields.get("mask_function", fields["function"])
    return bool(fields["drop_last_batch"]) or stateless(function) is not function


def _may_reshuffle(steps: list[Any]) -> bool:
    """Whether it is shuffled, and a new order leaves every take and skip the same rows."""
    sliced = (above for step in steps if type(step).__name__ in _SLICES for above in _steps(step))
    is_shuffled = any(type(step).__name__ == _SHUFFLE for step in steps)
    return is_shuffled and not any("generator" in vars(step) for step in sliced)


def _seed_of(step: Any) -> int:
    entropy = step.generator.bit_generator.seed_seq.entropy
    return entropy if isinstance(entropy, int) else int(entropy[0])


def _why_varies(ds: datasets.IterableDataset, steps: list[Any]) -> str | None:
    if ds._distributed is not None:
        return "is already split by node; leave out split_dataset_by_node"
    # Without a seed, NumPy draws one of 128 bits.
    if any(_seed_of(step) >= 2**64 for step in steps if "generator" in vars(step)):
        return "is shuffled or interleaved without a seed; give it a seed"
    return None


def _with_epoch(number: int, rng: np.random.Generator) -> tuple[int, int]:
    """The library reshuffles for each number that set_epoch is given."""
    return number, int(rng.integers(1, 2**31))


def _open_whole(ds: datasets.IterableDataset, epoch: int) -> Dataset[Any]:
    if not epoch:
        return _replayable(copy.copy(ds))
    whole = ds.shard(1, 0)  # a copy would share its epoch with the user's object
    whole.set_epoch(ds.epoch + epoch)
    return _replayable(whole)


def _open_shard(ds: datasets.IterableDataset, number: int) -> Dataset[Any]:
    return _replayable(ds.shard(ds.num_shards, number))


def _open_shuffled(ds: datasets.IterableDataset, drawn: tuple[int, int]) -> Dataset[Any]:
    shard = ds.shard(ds.num_shards, drawn[0])
    shard.set_epoch(drawn[1])
    return _replayable(shard)


def _replayable(ds: datasets.IterableDataset) -> Dataset[Any]:
    return Dataset.from_generator(partial(_rows, ds), replayable=True)


def _rows(ds: datasets.IterableDataset) -> Iterator[Any]:
    """Through `iter`: in a DataLoader worker, a plain loop would get only that worker's part."""
    is_arrow = all(type(step).__name__ in _ARROW_STEPS for step in _steps(ds._ex_iterable))
    is_plain = ds._formatting is None and ds.features and _is_plain(ds.features)
    for batch in ds.iter(_ARROW_ROWS_AT_ONCE if is_arrow and is_plain else 1):
        if isinstance(batch, Mapping):
            for values in zip(*batch.values(), strict=True):
                yield dict(zip(batch, values, strict=True))
        else:  # a table of Arrow, pandas or polars, with one row
            yield batch
