import datetime as dt
import enum
import random
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from uuid import UUID

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiodata.codec.registry import UnsupportedValue
from aiodata.codec.values import decode, encode, encode_each, foreign_type, register
from aiodata.codec.wire import joined

Pair = namedtuple("Pair", "left right")


class Color(enum.IntEnum):
    RED = 1


class Mode(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True, slots=True)
class Frozen:
    x: object


@dataclass
class Doubling:
    x: int

    def __post_init__(self):
        self.x *= 2
        self.extra = "kept"


class Opaque:
    pass


class Text(str):
    pass


SMALL = [
    None,
    [True, 0, -(2**63) - 1, 2**64, 2**64 - 1, -0.0, float("nan"), float("-inf"), 1 + 2j],
    ["", "é", "\ud800", "\ud83d\ude00", b"\0", bytearray(b"x")],
    {1: (), (1, 2): {}, "\udc80": None, None: [], Frozen(1): 1},
    [{1}, frozenset({(1,)}), range(1, 2**70, 3), slice(1, None), deque([1], 3)],
    [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])],
    [Decimal("1.10"), Fraction(1, 3), UUID(int=5), Path("a/b"), PureWindowsPath("c:/a")],
    [dt.date(2020, 1, 2), dt.time(1, 2, fold=1), dt.timedelta(-1, 2, 3)],
    [dt.datetime(2020, 1, 2, tzinfo=z) for z in (None, dt.UTC, dt.timezone(dt.timedelta(0), "Z"))],
    [Color.RED, Mode.READ | Mode.WRITE, Mode(0), Pair(1, (2,)), Frozen([1]), Doubling(1)],
    [np.float16(1), np.uint64(2**63), np.True_, np.datetime64(1, "s"), np.longdouble(1)],
    [np.str_(""), np.str_("a\0"), np.bytes_(b"a\0"), np.ones(1, "i1,f4")[0]],
]


@pytest.mark.parametrize("value", SMALL)
def test_values_come_back_with_their_types(value):
    assert repr(decode(encode(value))) == repr(value)
    assert foreign_type(value) is None


def test_long_values_come_back():
    value = {
        "list": list(range(50_000)),
        "nested": [[{"a": (i, "x" * 100)} for i in range(70)] for _ in range(70)],
        "dict": {str(i): i for i in range(20_000)},
        "set": set(range(20_000)),
        "blobs": [b"x" * 3_000_000, "é" * 2_000_000, bytearray(20_000), 1 << 200_000],
    }
    again = decode(encode(value))
    assert again == value
    assert list(map(type, again["blobs"])) == [bytes, str, bytearray, int]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(300_000).reshape(600, 500).T,
        np.arange(6, dtype=">i2")[::-2],
        np.array(1.5),
        np.zeros((0, 3), "f4"),
        np.array(["a", "bcd"]),
        np.array(["a", None], np.dtypes.StringDType(na_object=None)),
        np.array([1, 2], "M8[ms]"),
        np.array([[{"a": 1}, None], [(1, 2), "x"]], object),
        np.ones(2, np.dtype([("a", "u1"), (("title", "b"), "f8", (2,))], align=True)),
        np.array([(1, "x")], [("a", "i4"), ("b", object)]),
    ],
)
def test_arrays_come_back_writable(array):
    again = decode(encode(array))
    assert (again.dtype, again.shape) == (array.dtype, array.shape)
    assert np.array_equal(again, array)
    assert again.flags.writeable
    assert foreign_type(array) is None


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
        lambda inner: (
            st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text() | st.integers(), inner)
        ),
        max_leaves=12,
    )
)
def test_any_nesting_comes_back(value):
    assert repr(decode(encode(value))) == repr(value)


def test_the_stored_sample_still_reads():
    stored = bytes.fromhex(
        "415601eda08091c74a039292a1610292c719019301c70b04c409000000000000000040c70605c70307920303"
        "92c7150292a76e64617272617993a33c6932c4040000010002c70c0292a46461746593cd07e401024e000000"
        "00000000"
    )
    expected = {"a": (1, 2**70, "\ud800"), 2: [np.arange(2, dtype="<i2"), dt.date(2020, 1, 2)]}
    assert repr(decode(stored)) == repr(expected)


def test_a_dataclass_is_restored_without_running_its_code():
    assert vars(decode(encode(Doubling(1)))) == {"x": 2, "extra": "kept"}


def test_a_local_class_is_found_while_it_is_the_only_one():
    def define():
        @dataclass
        class Local:
            x: int

        return Local

    encode(define()(0))
    first = define()
    data = encode(first(1))
    assert decode(data) == first(1)
    second = define()
    with pytest.raises(ValueError, match="2 classes have that name"):
        decode(data)
    del second


def test_a_missing_or_changed_class_is_named_and_not_imported(monkeypatch):
    def define(*fields):
        cls = make_dataclass("Row", fields)
        cls.__module__ = "this"
        return cls

    data = encode(define("a")(1))
    with pytest.raises(ValueError, match=r"this\.Raw: import or define"):
        decode(data.replace(b"this:Row", b"this:Raw"))
    assert "this" not in sys.modules
    module = type(sys)("this")
    monkeypatch.setitem(sys.modules, "this", module)
    module.Row = define("a", "b")
    with pytest.raises(ValueError, match=r"fields \['a'\], but now has \['a', 'b'\]"):
        decode(data)
    module.Row = Opaque
    with pytest.raises(ValueError, match="is not a dataclass"):
        decode(data)


@pytest.mark.parametrize("foreign", [Opaque(), Text("a"), np.ma.array([1])])
@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: {"a": [Frozen((x,))]}, lambda x: deque([x]), lambda x: [0] * 999 + [x]],
)
def test_other_classes_need_pickle_on_both_sides(foreign, wrap):
    value = wrap(foreign)
    with pytest.raises(UnsupportedValue) as caught:
        encode(value)
    assert caught.value.type_name.endswith(type(foreign).__name__)
    assert foreign_type(value) == caught.value.type_name
    data = encode(value, allow_pickle=True)
    assert type(decode(data, allow_pickle=True)) is type(value)
    with pytest.raises(ValueError, match="holds pickled values: pass allow_pickle=True"):
        decode(data)


def test_what_even_pickle_refuses_is_named():
    with pytest.raises(UnsupportedValue, match="lock cannot be pickled"):
        encode([threading.Lock()], allow_pickle=True)


def test_a_cycle_is_refused_and_the_deepest_accepted_value_decodes():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(UnsupportedValue, match="contains itself"):
        encode(cycle)
    assert foreign_type(cycle) == "list"
    deep = 0
    for _ in range(128):
        deep = (deep,)
    assert decode(encode(deep)) == deep


def test_a_registered_class_may_refuse_some_instances():
    class Box:
        def __init__(self, content):
            self.content = content

    def to_plain(box):
        if box.content is None:
            raise UnsupportedValue("an empty Box")
        return box.content

    register(Box, "test box", to_plain, Box)
    assert decode(encode([Box((1,))]))[0].content == (1,)
    assert foreign_type([Box(1)]) is None
    assert foreign_type([Box(None)]) == "an empty Box"
    assert foreign_type(Box(object())) == "object"
    with pytest.raises(ValueError, match="already stands for"):
        register(Opaque, "test box", vars, dict)


def test_damaged_bytes_raise_nothing_but_value_errors():
    data = encode([SMALL[:9], np.arange(3), Pair(1, 2)])
    rng = random.Random(0)
    refused = 0
    for _ in range(500):
        changed = bytearray(data)
        changed[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            decode(bytes(changed))
        except ValueError:
            refused += 1
    assert refused > 200
    with pytest.raises(ValueError, match="version 2"):
        decode(b"AV\2" + data[3:])


@pytest.mark.heavy
def test_tensors_come_back():
    import torch

    for tensor in (
        torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T,
        torch.tensor(True),
        torch.arange(4)[::4],
        torch.zeros(0, 2),
        torch.ones(10_000, requires_grad=True),
        torch.tensor([1j]).conj(),
    ):
        again = decode(encode(tensor))
        assert (again.dtype, again.requires_grad) == (tensor.dtype, tensor.requires_grad)
        assert torch.equal(again, tensor)
    assert foreign_type([torch.ones(1).to_sparse()]) == "torch.Tensor"


@pytest.mark.parametrize("make", [lambda x: {"x": [x]}, lambda x: (1, x), lambda x: [{"a": 1}, x]])
def test_one_value_among_plain_rows_keeps_its_type(make):
    arrays = [np.eye(2, dtype=">f4").T, np.array(3), np.array(["a"]), np.zeros((0, 2), bool)]
    odd = [{Color.RED: 1}, {1: 2}, 2**64, "\ud800", np.float64(1), (1,), {1}, bytearray(1)]
    for value in [*odd, *arrays, Frozen(1), dt.date.min, "x" * (5 << 20)]:
        rows = [make(n) for n in range(20)]
        rows[13] = make(value)
        assert repr(decode(encode(rows))) == repr(decode(joined(encode_each(rows)))) == repr(rows)
    for value in (Text("a"), {Text("a"): 1}):
        with pytest.raises(UnsupportedValue, match="Text"):
            encode([make(1)] * 9 + [make(value)])


def test_a_values_piece_does_not_depend_on_its_neighbours():
    rows = [{"a": bytes(20_000)}, (1, "b"), {"c": {1}}, 7, [np.arange(5000)]] * 3
    assert encode_each(rows) == [encode_each([row])[0] for row in rows]


def test_rows_that_contain_themselves_are_refused():
    rows = []
    rows += [rows] * 9
    with pytest.raises(UnsupportedValue, match="contains itself"):
        encode(rows)
