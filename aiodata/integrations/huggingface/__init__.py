"""Hugging Face: its datasets as sources, and packed batches for its language models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aiodata.dataset import Dataset
from aiodata.errors import import_extra
from aiodata.integrations.huggingface.causal_lm import to_causal_lm

if TYPE_CHECKING:
    import datasets

__all__ = ["from_dataset", "to_causal_lm"]


def from_dataset(
    ds: datasets.Dataset | datasets.IterableDataset, *, name: str | None = None
) -> Dataset[Any]:
    """The rows of a `datasets.Dataset` or `IterableDataset`, in the format that it is set to.

    A `Dataset` has random access, so `global_shuffle` may follow, and a worker reads only its own
    rows. A `batch` straight after those is filled from the table's columns. Rows that need
    decoding, or pass through `with_transform`, are fetched singly on the pipeline's loop: to decode
    in parallel, cast the column to `Image(decode=False)`, and decode in a `map`.

    An `IterableDataset` has no length. Its shards are dealt to the workers like files, if there is
    one for each. A resume reads the open shard again, so it must give the same rows each time:

    - `map`, `filter`, choosing columns and concatenating apply to each shard. A resume runs them
      again, so put slow work in the pipeline.
    - `shuffle(seed)` gives each epoch a new order, unless a later `take` or `skip` holds rows out.
    - After `take`, `skip`, `repeat`, interleaving, `with_indices`, `batch` or a function with
      `batched=True`, it is one shard, which every worker reads. Wrap such a function in
      `aiodata.stateless` if it treats each row by itself, as a tokenizer does.
    - `auto_shard` refuses `shuffle()` without a seed, and `split_dataset_by_node`.

    >>> import datasets
    >>> rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"]})
    >>> list(from_dataset(rows).auto_shard(2, 0))
    [{'text': 'a'}, {'text': 'c'}]
    """
    library = import_extra("datasets", "from_dataset")
    from aiodata.integrations.huggingface.stream import stream_rows
    from aiodata.integrations.huggingface.table import table_rows

    if isinstance(ds, library.Dataset):
        return Dataset(table_rows(ds, name))
    if isinstance(ds, library.IterableDataset):
        return stream_rows(ds, name)
    if isinstance(ds, library.DatasetDict | library.IterableDatasetDict):
        raise TypeError(f"ds has the splits {list(ds)}; pass one of them, as in ds['train']")
    raise TypeError(f"ds must be a datasets.Dataset or IterableDataset, got {ds!r}")
