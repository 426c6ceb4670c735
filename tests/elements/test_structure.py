from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from aiodata.elements.structure import detach, map_leaves, nbytes, transpose

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Checked:
    label: int

    def __post_init__(self):
        assert isinstance(self.label, int)


class Holder:
    def __init__(self, content):
        self.content = content


def test_lists_and_none_are_leaves_and_structure_keeps_its_classes():
    element = OrderedDict(z=Pair([1], None), a=(Checked(1),))
    mapped = map_leaves(repr, element)
    assert type(mapped) is OrderedDict
    assert list(mapped) == ["z", "a"]
    assert mapped["z"] == Pair("[1]", "None")
    assert mapped["z"].left == "[1]"
    assert mapped["a"][0].label == "1"
    assert element["a"][0].label == 1


def test_transpose_matches_keys_by_name_in_the_first_order():
    result = transpose([{"b": 1, "a": Pair(2, 3)}, {"a": Pair(5, 6), "b": 4}], list)
    assert list(result.items()) == [("b", [1, 4]), ("a", Pair([2, 5], [3, 6]))]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"a": 1}, {"b": 1}, "keys"),
        ({"a": 1}, {"a": 1, "b": 1}, "keys"),
        ({"a": 1}, defaultdict(int, b=1), "keys"),
        ((1,), (1, 2), "length"),
        (1, (1,), "structure"),
        ({"a": 1}, None, "structure"),
        (Pair(1, 2), (1, 2), "structure"),
    ],
)
def test_a_mismatch_names_the_field(first, second, cause):
    with pytest.raises(ValueError, match=rf"field \['x'\] differs in {cause}.*position 1"):
        transpose([{"x": first}, {"x": second}], list)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(10**6, np.uint8),
        lambda: bytes(10**6),
        lambda: "x" * 10**6,
        lambda: Image.new("RGB", (500, 500)),
        lambda: Holder({"a": Holder(np.zeros(10**6, np.uint8))}),
        lambda: [bytes(10**4)] * 100,
        lambda: np.array([bytes(10**4)] * 100, object),
        lambda: Pair(1, deque([bytearray(10**6)])),
        lambda: memoryview(bytes(10**6)),
    ],
)
def test_nbytes_finds_a_megabyte(make):
    assert 0.95e6 < nbytes(make()) < 1.1e6


def test_nbytes_survives_cycles_and_failing_properties():
    class Hostile:
        @property
        def nbytes(self):
            raise RuntimeError

    cycle = [Hostile(), bytes(1000)]
    cycle += [cycle, cycle]
    assert 1000 < nbytes(cycle) < 2000


def test_changes_to_a_detached_element_stay_there():
    unknown = Holder(1)
    boxed = np.empty(1, object)
    boxed[0] = [1]
    original = {"a": Pair(np.zeros(2), [[1]]), "b": (bytearray(1), {1}, boxed), "c": unknown}
    twin = detach(original)
    twin["a"].left[0] = 1
    twin["a"].right[0].append(2)
    twin["b"][0][0] = 1
    twin["b"][1].add(2)
    twin["b"][2][0].append(2)
    assert original["a"].left.tolist() == [0, 0]
    assert original["a"].right == [[1]]
    assert original["b"][:2] == (bytearray(1), {1})
    assert boxed[0] == [1]
    assert twin["c"] is unknown


def test_a_detached_dataclass_keeps_attributes_that_are_not_fields():
    @dataclass
    class Row:
        values: list

        def __post_init__(self):
            self.total = sum(self.values)

    row = Row([1, 2])
    twin = detach(row)
    twin.values.append(3)
    assert (row.values, twin.total) == ([1, 2], 3)
