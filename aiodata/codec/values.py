"""Values as bytes and back, without pickle. docs/stored-formats.md describes the bytes."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import numpy as np

from aiodata.codec import registry
from aiodata.codec.registry import BY_CLASS, BY_TAG, Codec, Items, Raw, UnsupportedValue, type_name

_SIMPLE = frozenset({type(None), bool, int, float, str, bytes, np.int64, np.float32, np.float64})
_SAMPLED_ITEMS = 8
_SAMPLED_FIELDS = 64
_VISITS = 256


def encode(value: Any, *, allow_pickle: bool = False) -> bytes:
    """Bytes from which `decode` makes an equal value of the same types.

    Raises `UnsupportedValue` for what only pickle could hold, unless `allow_pickle` is set.

    >>> decode(encode({"pair": (1, 2.5), 3: {b"x"}}))
    {'pair': (1, 2.5), 3: {b'x'}}
    """
    from aiodata.codec.wire import Writer

    return Writer(value, allow_pickle).whole()


def encode_each(values: list[Any], *, allow_pickle: bool = False) -> list[bytes]:
    """A piece for each value. Any of them, in any order, can be joined to an encoded list.

    >>> from aiodata.codec.wire import joined
    >>> decode(joined(encode_each([1, "a", (2, {3})])[::-2]))
    [(2, {3}), 1]
    """
    from aiodata.codec.wire import write_each

    return write_each(values, allow_pickle)


def decode(data: bytes | memoryview, *, allow_pickle: bool = False) -> Any:
    """The value that `encode` was given, or a `ValueError` that says why it cannot be made."""
    from aiodata.codec.wire import Reader

    return Reader(data, allow_pickle).read()


def register(
    cls: type, tag: str, to_plain: Callable[[Any], Any], from_plain: Callable[[Any], Any]
) -> None:
    """Store instances of exactly `cls` as `to_plain(instance)`, under a tag that never changes.

    `to_plain` may raise `UnsupportedValue`. Register before the first `encode` or `decode`. A tag
    belongs to one class, or to its reloaded twin.
    """
    for other, known in BY_CLASS.items():
        if known.tag == tag and type_name(other) != type_name(cls):
            raise ValueError(f"the tag {tag!r} already stands for {type_name(other)}")
    BY_CLASS[cls] = BY_TAG[tag] = Codec(tag, to_plain, from_plain)


def foreign_type(value: Any) -> str | None:
    """The name of a type inside `value` that `encode` would refuse, judging by a sample.

    >>> foreign_type({"ok": [1, 2], "not": object()})
    'object'
    """
    if type(value) in _SIMPLE or (type(value) is np.ndarray and value.dtype.kind in "biuf"):
        return None
    try:
        return _find_foreign(value, [_VISITS], 0)
    except UnsupportedValue as error:
        return error.type_name
    except Exception:
        return type_name(type(value))


def _find_foreign(value: Any, visits: list[int], depth: int) -> str | None:
    cls = type(value)
    sample: Iterable[Any]
    if cls is dict:
        has_plain_keys = len(value) <= _SAMPLED_FIELDS and _SIMPLE.issuperset(map(type, value))
        sample = value.values() if has_plain_keys else islice(value.items(), _SAMPLED_FIELDS)
    elif cls is tuple or cls is list:
        step = len(value) // (_SAMPLED_FIELDS if cls is tuple else _SAMPLED_ITEMS)
        sample = value if step < 2 else [*value[::step], value[-1]]
    elif cls is Items:
        sample = islice(value.values, _SAMPLED_FIELDS)
    elif cls is Raw:
        return None
    else:
        from aiodata.codec.lookup import codec_for

        if (codec := codec_for(cls)) is None:
            return type_name(cls)
        sample = (codec.to_plain(value),)
    if depth >= registry.MAX_DEPTH:
        return type_name(cls)
    for child in sample:
        cls = type(child)
        if cls in _SIMPLE or (cls is np.ndarray and child.dtype.kind in "biuf"):
            continue
        visits[0] -= 1
        if visits[0] < 0:
            break
        if found := _find_foreign(child, visits, depth + 1):
            return found
    return None
