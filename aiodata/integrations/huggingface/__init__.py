"""Hugging Face: its datasets as sources, and packed batches for its language models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aiodata.dataset import Dataset
from aiodata.extras import import_extra
from aiodata.integrations.huggingface.causal_lm import to_causal_lm

if TYPE_CHECKING:
    import datasets

__all__ = ["from_dataset", "to_causal_lm"]


def from_dataset(
    ds: datasets.Dataset | datasets.IterableDataset, *, name: str | None = None
) -> Dataset[Any]:
    """The rows of a `datasets.Dataset` or `IterableDataset`, in the format that it is set to.

    A `Dataset` has random access, so `global_shuffle` may follow, and a worker reads only its own
    rows. The shards of an `IterableDataset` are dealt to the workers like files.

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
