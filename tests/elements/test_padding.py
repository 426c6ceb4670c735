import numpy as np
import pytest

from aiodata.elements.padding import pad_and_stack


@pytest.mark.parametrize(
    ("elements", "options", "dtype", "expected"),
    [
        ([[], [1, 2]], {}, "i8", [[0, 0], [1, 2]]),
        ([[], []], {"padded_shapes": [1]}, "i8", [[0], [0]]),
        ([[], np.ones(1, "u1")], {}, "u1", [[0], [1]]),
        ([np.array([]), np.array([1])], {}, "i8", [[0], [1]]),
        ([[0.5], []], {"padding_values": -1}, "f8", [[0.5], [-1]]),
        ([[1]], {"padded_shapes": 2}, "i8", [[1, 0]]),
        ([[1]], {"padded_shapes": [None], "pad_unknown_to": 3}, "i8", [[1, 0, 0]]),
        ([[[1]], []], {"padded_shapes": (-1, 2)}, "i8", [[[1, 0]], [[0, 0]]]),
        (
            [np.ones((1, 2), "f4"), np.ones((2, 1), "f4")],
            {},
            "f4",
            [[[1, 1], [0, 0]], [[1, 0]] * 2],
        ),
        ([1, 2], {"pad_unknown_to": 3}, "i8", [1, 2]),
        ([np.array(["a"])], {"padded_shapes": 2, "padding_values": "<p>"}, "U3", [["a", "<p>"]]),
    ],
)
def test_leaves_are_padded_at_their_end(elements, options, dtype, expected):
    batch = pad_and_stack(elements, **options)
    assert (batch.dtype, batch.tolist()) == (dtype, expected)


def test_text_is_padded_with_empty_text():
    assert pad_and_stack([["a", "b"], []]) == [["a", "b"], ["", ""]]
    assert pad_and_stack([[[b"a"]], [[b"b"], [b"c"]]]) == [[[b"a"], [b""]], [[b"b"], [b"c"]]]
    assert pad_and_stack([[]], [1], "<pad>") == [["<pad>"]]


def test_settings_follow_the_structure():
    elements = [{"name": "a", "pair": ([1], [2])}, {"pair": ([], [3, 4]), "name": "b"}]
    batch = pad_and_stack(elements, {"pair": ([2], None)}, {"pair": (7, 8)})
    assert batch["name"] == ["a", "b"]
    assert [leaf.tolist() for leaf in batch["pair"]] == [[[1, 7], [7, 7]], [[2, 8], [3, 4]]]
    assert pad_and_stack(elements, padding_values=9)["pair"][0].tolist() == [[1], [9]]


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        ([[1, 2]], {"padded_shapes": {"x": [1]}}, r"\['x'\] to shape \(1,\)"),
        ([["a", "b"]], {"pad_unknown_to": 1}, r"\['x'\] to shape \(1,\)"),
        ([[1]], {"padded_shapes": {"x": [1, 1]}}, "2 dimensions"),
        ([[1], 1], {}, "1 dimensions"),
        ([[1]], {"padded_shapes": {"y": [1]}}, "must follow the structure"),
        ([[1]], {"padded_shapes": {"x": [-2]}}, "must list sizes"),
        ([[1]], {"padding_values": 0.5}, "fits int64"),
        ([[1.0]], {"padding_values": "1"}, "fits float64"),
        ([np.ones(1, "u1")], {"padding_values": -1}, "fits uint8"),
        ([["a"]], {"padding_values": 0}, "fits str"),
        ([[2**53 + 1], [0.5]], {}, "would change"),
    ],
)
def test_what_cannot_be_padded_says_why(values, options, cause):
    with pytest.raises(ValueError, match=cause):
        pad_and_stack([{"x": value} for value in values], **options)


@pytest.mark.heavy
def test_tensors_are_padded_as_tensors():
    import torch

    batch = pad_and_stack([torch.ones(2, dtype=torch.int16), []], padding_values=-1)
    assert (batch.dtype, batch.tolist()) == (torch.int16, [[1, 1], [-1, -1]])
