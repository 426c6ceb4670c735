"""The rows of a datasets.IterableDataset, a shard at a time.

Each shard is an inner dataset that resumes by being read again. The library's own state would
lose what its shuffle buffer holds.
"""

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import datasets
import numpy as np

from aiodata.dataset import Dataset
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Stage, runs
from aiodata.engine.stages.lookup import GatherStage, Items
from aiodata.integrations.huggingface.table import is_plain
from aiodata.log import advise
from aiodata.plan.calls.functions import stateless
from aiodata.plan.node import Trait, plan_node
from aiodata.plan.nodes.numbers import positions
from aiodata.plan.random_access import LOOKS_UP
from aiodata.plan.sharding.launcher import ALONE, workers_so_far

# The library has no public way to list a stream's steps, so they go by their classes' names.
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


@plan_node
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
    for source in (
        [fields["ex_iterable"]] if "ex_iterable" in fields else fields.get("ex_iterables", ())
    ):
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
    formatting = ds._formatting
    is_arrow = all(type(step).__name__ in _ARROW_STEPS for step in _steps(ds._ex_iterable))
    at_once = (
        is_arrow and formatting is None and ds.features and all(map(is_plain, ds.features.values()))
    )
    for batch in ds.iter(_ARROW_ROWS_AT_ONCE if at_once else 1):
        if formatting is not None and formatting.is_table:
            yield batch
        else:
            for values in zip(*batch.values(), strict=True):
                yield dict(zip(batch, values, strict=True))
