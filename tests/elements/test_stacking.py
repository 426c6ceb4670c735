from dataclasses import dataclass

import numpy as np
import pytest

from aiodata import Dataset
from aiodata.elements.stacking import gather, leading_length, stack, unstack


@dataclass
class Row:
    x: object


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([1, 2], "int64", [1, 2]),
        ([True, False], "bool", [True, False]),
        ([1, 2.5], "float64", [1.0, 2.5]),
        ([True, 2], "int64", [1, 2]),
        ([np.float32(1), np.float32(2)], "float32", [1, 2]),
        ([np.uint8(1), 300], "int64", [1, 300]),
        ([[1, 2], [3, 4]], "int64", [[1, 2], [3, 4]]),
        ([[(1, 2)], [(3, 4.5)]], "float64", [[[1, 2]], [[3, 4.5]]]),
        ([[1, 2], np.array([3, 4], np.int8)], "int64", [[1, 2], [3, 4]]),
        ([[np.ones(1, "f2")], [np.ones(1, "f2")]], "float16", [[[1]], [[1]]]),
        ([[], []], "int64", [[], []]),
        ([np.array(["a"]), np.array(["bc"])], "U2", [["a"], ["bc"]]),
        ([np.array([None]), np.array([None])], "O", [[None], [None]]),
        ([np.ma.array([1, 2], mask=[0, 1]), np.array([3, 4])], "int64", [[1, None], [3, 4]]),
    ],
)
def test_numbers_become_arrays(values, dtype, expected):
    batch = stack([Row(value) for value in values]).x
    assert batch.dtype == dtype
    assert batch.tolist() == expected


@pytest.mark.parametrize(
    "values",
    [["a", "b"], [b"a\0", b""], [1, None], [1, "a"], [["a"], ["b"]], [[{}], []], [[1, "a"], []]],
)
def test_other_leaves_gather_in_a_list(values):
    assert stack(values) == values


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([np.zeros(2), np.zeros(3)], "shape"),
        ([np.zeros(1), 1.0], "shape"),
        ([[1], [1, 2]], "shape"),
        ([[1], 1], "shape"),
        ([[[1], [1, 2]], [[1], [1, 2]]], "shape"),
        ([["a"], ["a", "b"]], "shape"),
        ([2**63 + 1, 1], "does not fit"),
        ([*range(200), 2**63], "does not fit"),
        ([10**5000, 1.0], "does not fit"),
        ([2**53 + 1, 0.5], "would change"),
        ([[2**53 + 1], [0.5]], "would change"),
        ([np.uint64(2**63 + 1), np.int64(1)], "would change"),
        ([np.array([2**63 - 1]), np.array([0.5])], "would change"),
        ([np.array([1]), np.array(["a"])], "mixes"),
        ([np.datetime64("9000-01-01"), np.datetime64(1, "ns")], "would change|does not fit"),
    ],
)
def test_what_cannot_be_stacked_exactly_names_the_field(values, cause):
    with pytest.raises(ValueError, match=rf"field \['x'\].*({cause})"):
        stack([{"x": value} for value in values])


@pytest.mark.parametrize("dtype", ["?", "u1", "u8", "f2", "c8", "M8[s]", "m8[s]", "U1", "i1,f4"])
@pytest.mark.parametrize("shape", [(3,), (3, 2), (3, 0)])
def test_unstacking_and_stacking_keeps_the_dtype(dtype, shape):
    batch = np.ones(shape, dtype)
    again = stack(unstack({"x": batch, "none": ()}))["x"]
    assert again.dtype == batch.dtype
    assert np.array_equal(again, batch)


@pytest.mark.parametrize("scalar", [1, "ab", b"ab", None, np.float32(1), np.array(1), {1, 2}])
def test_a_scalar_cannot_be_sliced(scalar):
    with pytest.raises(ValueError, match=r"cannot slice field \[1\]"):
        unstack(([1, 2], scalar))


def test_unequal_lengths_name_both_fields():
    with pytest.raises(ValueError, match=r"\['a'\] has 1 and field \['b'\] has 2"):
        leading_length({"a": [1], "b": np.zeros(2)})


@pytest.mark.parametrize("positions", [[2, 0], range(2, -1, -2)])
def test_gathered_rows_are_copies(positions):
    source = {"x": np.arange(6).reshape(3, 2), "y": Row(np.arange(3, dtype="i2")), "z": range(3)}
    rows = gather(source, positions)
    assert [(r["x"].tolist(), r["y"].x, r["z"]) for r in rows] == [([4, 5], 2, 2), ([0, 1], 0, 0)]
    assert rows[0]["y"].x.dtype == "i2"
    assert not np.shares_memory(rows[0]["x"], source["x"])


@pytest.mark.heavy
def test_tensors_stay_tensors():
    import torch

    batch = stack([{"x": torch.ones(2, dtype=torch.bfloat16)}] * 3)
    assert (batch["x"].shape, batch["x"].dtype) == ((3, 2), torch.bfloat16)
    assert torch.equal(stack(unstack(batch))["x"], batch["x"])
    gather(batch, [0])[0]["x"].zero_()
    assert batch["x"].all()
    with pytest.raises(ValueError, match="would change"):
        stack([torch.tensor(2**24 + 1), torch.tensor(0.5)])
    with pytest.raises(ValueError, match="differs in shape"):
        stack([torch.ones(1), torch.ones(2)])


@pytest.mark.parametrize(
    "change",
    [
        lambda row: row,
        lambda row: row.T,
        lambda row: row[::-1],
        lambda row: row.astype(np.int64),
        lambda row: row.astype(">i4"),
        lambda row: row.astype(np.float16),
    ],
)
@pytest.mark.parametrize("changed", [[0], [2], [0, 1, 2]])
def test_long_rows_stack_by_value_whatever_their_layout(change, changed):
    rows = list(np.arange(3 * 900, dtype=np.int32).reshape(3, 30, 30) % 1000)
    rows = [change(row) if number in changed else row for number, row in enumerate(rows)]
    (batch,) = Dataset.from_iterable(rows).batch(3)
    assert batch.tolist() == [row.tolist() for row in rows]
    assert batch.flags.writeable and not np.shares_memory(batch, rows[1])
