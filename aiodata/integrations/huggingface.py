"""Hugging Face: its datasets as sources, and packed batches for its language models."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np

from aiodata.dataset import Dataset
from aiodata.errors import import_extra
from aiodata.operators.documents import ADDED, IGNORED
from aiodata.plan.functions import stateless

if TYPE_CHECKING:
    import datasets

__all__ = ["from_dataset", "to_causal_lm"]

_TOKENS = ("input_ids", "tokens")
_LOSS_MASKS = ("loss_mask", "assistant_masks", "completion_mask")
_KNOWN = (*ADDED, *_TOKENS, *_LOSS_MASKS, "labels", "attention_mask", "token_type_ids")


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
    from aiodata.integrations.huggingface_rows import stream_rows, table_rows

    if isinstance(ds, library.Dataset):
        return Dataset(table_rows(ds, name))
    if isinstance(ds, library.IterableDataset):
        return stream_rows(ds, name)
    if isinstance(ds, library.DatasetDict | library.IterableDatasetDict):
        raise TypeError(f"ds has the splits {list(ds)}; pass one of them, as in ds['train']")
    raise TypeError(f"ds must be a datasets.Dataset or IterableDataset, got {ds!r}")


def to_causal_lm(*, name: str | None = None) -> Callable[[Dataset[Any]], Dataset[dict[str, Any]]]:
    """For `Dataset.apply`, after `pack` and `batch`: tensors for `model(**batch)`.

    No token attends to another segment, or is predicted from one. So the loss is that of the
    segments taken one by one. The targets are `labels`, or else the tokens, without those where
    `loss_mask`, `assistant_masks` or `completion_mask` is 0. Per-document fields are left out.

    It needs transformers 5, and a model that takes `position_ids`, such as Llama, Qwen, Gemma or
    GPT-2, with eager, SDPA or flex attention. Flash attention gets the segments' bounds too, but
    has not been run. Recurrent models, and those with ALiBi, cannot keep documents apart: give them
    `padded_batch` in place of `pack`.

    >>> [batch] = Dataset.from_sequence([[7, 8], [5, 6]]).pack(5).batch(1).apply(to_causal_lm())
    >>> batch["labels"].tolist(), batch["position_ids"].tolist()
    ([[-100, 8, -100, 6, -100]], [[0, 1, 0, 1, 0]])
    """
    if int((version := metadata.version("transformers")).partition(".")[0]) < 5:
        raise ImportError(
            f"to_causal_lm needs transformers 5: some models of {version} let a token see the "
            "documents before its own. pip install --upgrade transformers"
        )
    from aiodata.integrations.torch import to_torch

    return lambda ds: ds.map(_model_inputs, name=name or "to_causal_lm").apply(to_torch())


@stateless
def _model_inputs(batch: Any) -> dict[str, Any]:
    fields = _token_fields(batch)
    ids, positions = fields["segment_ids"], fields["positions"]
    tokens, real = fields[next(name for name in _TOKENS if name in fields)], ids > 0
    if "attention_mask" in fields and not fields["attention_mask"][real].all():
        raise ValueError("attention_mask shows padding inside a document; tokenize without padding")
    counts = real & (positions > 0)
    for name in fields.keys() & _LOSS_MASKS:
        if not np.isin(fields[name][real], (0, 1)).all():
            raise ValueError(f"{name} must hold only 0 and 1, as the model's loss has no weights")
        counts &= fields[name] != 0
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    bounds = np.append(starts, ids.size).astype(np.int32)
    longest = int(np.diff(bounds).max())
    passed_on = {"input_ids": tokens} | {n: fields[n] for n in fields.keys() & {"token_type_ids"}}
    return {
        **{name: np.where(real, values, 0).astype(np.int64) for name, values in passed_on.items()},
        "labels": np.where(counts, fields.get("labels", tokens).astype(np.int64), IGNORED),
        # A model finds the segments by these, but only without an attention_mask and a cache.
        "position_ids": positions.astype(np.int64),
        "use_cache": False,
        # Flash attention does so only in a batch of one row.
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _token_fields(batch: Any) -> dict[Any, np.ndarray[Any, Any]]:
    """Those with a value for each token."""
    if not isinstance(batch, Mapping) or np.ndim(batch.get("segment_ids", 0)) != 2:
        raise TypeError("to_causal_lm takes batches of packed rows: put it after pack and batch")
    fields = {name: np.asarray(v) for name, v in batch.items() if not isinstance(v, list)}
    if not fields.keys() & _TOKENS:
        raise ValueError(f"to_causal_lm needs the field 'input_ids', got {list(fields)}")
    if unknown := [name for name in fields if name not in _KNOWN]:
        raise ValueError(
            f"to_causal_lm does not know what {unknown} should do to the loss. Name a mask "
            "'loss_mask', and leave other fields out before pack"
        )
    return fields
