"""Any mapping is structure for padded_batch, to_torch and checkpoints, but not for batch."""

import threading
from collections import ChainMap, OrderedDict, UserDict
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np
import pytest

from aiodata import Dataset
from aiodata.codec.registry import UnsupportedValue
from aiodata.codec.values import decode, encode


class Fields(UserDict):
    pass


class Row(dict):
    pass


class OrderedRow(OrderedDict):
    pass


class Frozen(Mapping):
    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class ByKeyword(Frozen):
    def __init__(self, **items):
        super().__init__(items)


class Locked(Frozen):
    def __init__(self, items):
        super().__init__(items)
        self._lock = threading.Lock()

    def __reduce__(self):
        return Locked, (self._items,)


class Finalized(Frozen):
    def __del__(self):
        pass


CLASSES = [UserDict, Fields, Row, OrderedRow, Frozen, ChainMap, MappingProxyType]


def rows(make):
    return [make({"ids": list(range(1, n + 1)), "label": n}) for n in (1, 3, 2)]


@pytest.mark.parametrize("cls", CLASSES)
def test_padded_batch_pads_a_mapping_and_keeps_its_class(cls):
    given = rows(cls)
    (batch,) = Dataset.from_sequence(given).padded_batch(3, padding_values=cls({"ids": -1}))
    assert type(batch) is cls
    assert batch["ids"].tolist() == [[1, -1, -1], [1, 2, 3], [1, 2, -1]]
    assert batch["label"].tolist() == [1, 3, 2]
    assert given == rows(cls)


def test_a_mapping_that_cannot_be_made_from_a_dict_is_padded_into_one():
    (batch,) = Dataset.from_sequence(rows(lambda items: ByKeyword(**items))).padded_batch(3)
    assert (type(batch), batch["ids"].shape) == (dict, (3, 3))


def test_mappings_with_other_keys_are_refused_by_position():
    with pytest.raises(ValueError, match=r"differs in keys: \['a'\] at position 0"):
        list(Dataset.from_sequence([UserDict(a=1), UserDict(b=1)]).padded_batch(2))


def test_batch_gathers_mappings_in_a_list():
    assert list(Dataset.from_sequence(rows(UserDict)).batch(3)) == [rows(UserDict)]


@pytest.mark.parametrize("cls", CLASSES)
def test_a_checkpoint_holds_mappings_without_pickle(cls):
    ds = Dataset.range(9).map(lambda n: cls({"z": n, "a": [n]})).shuffle(5, seed=0)
    with ds.open_sync() as it:
        next(it)
        state, rest = it.checkpoint(), list(it)
    resumed = list(ds.open_sync(resume=state))
    assert [(type(row), *row.items()) for row in resumed] == [(cls, *row.items()) for row in rest]


def test_a_mapping_that_says_how_to_pickle_it_is_stored_so_where_that_is_allowed():
    assert decode(encode(Locked({"a": 1}), allow_pickle=True), allow_pickle=True) == {"a": 1}


def test_a_mapping_with_a_finalizer_needs_pickle():
    with pytest.raises(UnsupportedValue, match="Finalized"):
        encode(Finalized({}))


@pytest.mark.heavy
@pytest.mark.parametrize("cls", CLASSES)
def test_to_torch_moves_the_arrays_of_a_mapping(cls):
    from aiodata.integrations.torch import to_torch

    given = cls({"x": np.ones(2), "more": [cls({"y": np.ones(1)})]})
    (moved,) = Dataset.from_sequence([given]).apply(to_torch("meta"))
    assert type(moved) is cls and moved["x"].is_meta and moved["more"][0]["y"].is_meta
    assert type(given["x"]) is np.ndarray


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_small_floats_are_padded_saved_and_converted(name):
    import ml_dtypes
    import torch

    from aiodata.integrations.torch import to_torch

    dtype = np.dtype(getattr(ml_dtypes, name))
    ds = Dataset.range(1, 3).map(lambda n: (np.full(n, 1.5, dtype), dtype.type(n)))
    restored = Dataset.from_sequence(decode(encode(list(ds))))
    ((values, counts),) = restored.padded_batch(2, padding_values=-1).apply(to_torch())
    assert values.dtype == counts.dtype == getattr(torch, name)
    assert (values.float().tolist(), counts.float().tolist()) == ([[1.5, -1], [1.5, 1.5]], [1, 2])


@pytest.mark.heavy
def test_a_tokenizers_output_is_saved_whole_padded_and_converted():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BatchEncoding, PreTrainedTokenizerFast

    from aiodata.integrations.torch import to_torch

    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenize = PreTrainedTokenizerFast(tokenizer_object=words)
    restored = decode(encode([tokenize("a"), tokenize("b a")]))
    assert restored[1].word_ids() == [0, 1]
    (batch,) = Dataset.from_sequence(restored).padded_batch(2).apply(to_torch("cpu"))
    assert type(batch) is BatchEncoding
    assert batch.input_ids.tolist() == [[1, 0], [2, 1]]
    assert batch.attention_mask.tolist() == [[1, 0], [1, 1]]
