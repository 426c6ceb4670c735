"""from_dataset: either kind of Hugging Face dataset."""

from typing import Any

import datasets

from aiodata.dataset import Dataset
from aiodata.integrations.huggingface.stream import stream_rows
from aiodata.integrations.huggingface.table import table_rows


def from_dataset(
    ds: datasets.Dataset | datasets.IterableDataset, *, name: str | None = None
) -> Dataset[Any]:
    """The rows of a `datasets.Dataset` or `IterableDataset`, in the format that it is set to.

    A `Dataset` has random access, so `global_shuffle` may follow, and a worker reads only its own
    rows. The shards of an `IterableDataset` are dealt to the workers like files.

    >>> rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"]})
    >>> list(from_dataset(rows).auto_shard(2, 0))
    [{'text': 'a'}, {'text': 'c'}]
    """
    if isinstance(ds, datasets.Dataset):
        return Dataset(table_rows(ds, name))
    if isinstance(ds, datasets.IterableDataset):
        return stream_rows(ds, name)
    if isinstance(ds, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise TypeError(f"ds has the splits {list(ds)}; pass one of them, as in ds['train']")
    raise TypeError(f"ds must be a datasets.Dataset or IterableDataset, got {ds!r}")
