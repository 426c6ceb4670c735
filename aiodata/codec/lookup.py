"""The standard library's codecs, and which codec a class or a tag has. Imported on first use."""

import builtins
import datetime as dt
import pathlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

from aiodata.codec import arrays, classes
from aiodata.codec.registry import BY_CLASS, BY_TAG, Codec, Items, Raw, UnsupportedValue
from aiodata.elements.structure import PerDocument, is_arrow_batch

_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str)}


def _pairs(mapping: Any) -> list[Any]:
    return [Items(mapping.keys()), Items(mapping.values())]


def _as_dict(plain: Any) -> dict[Any, Any]:
    keys, values = plain
    return dict(zip(keys, values, strict=True))


def _defaultdict_to_plain(value: Any) -> list[Any]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise UnsupportedValue("collections.defaultdict", "has a factory that needs pickle")
    return [factory and factory.__name__, _pairs(value)]


def _defaultdict_from_plain(plain: Any) -> Any:
    return defaultdict(plain[0] and _FACTORIES[plain[0]], _as_dict(plain[1]))


def _date(value: Any) -> list[Any]:
    return [value.year, value.month, value.day]


def _time(value: Any) -> list[Any]:
    return [value.hour, value.minute, value.second, value.microsecond, value.tzinfo, value.fold]


def _zone_key(zone: ZoneInfo) -> str:
    if zone.key is None:
        raise UnsupportedValue("zoneinfo.ZoneInfo", "was read from a file and has no key")
    return zone.key


def _spread(cls: Any) -> Callable[[Any], Any]:
    return lambda plain: cls(*plain)


def _bytearray(value: bytearray) -> Raw:
    return Raw(lambda: np.frombuffer(value, np.uint8))


CODECS: dict[type, Codec] = {
    complex: Codec("complex", lambda v: [v.real, v.imag], _spread(complex)),
    bytearray: Codec("bytearray", _bytearray, lambda p: bytearray(memoryview(p))),
    set: Codec("set", Items, set),
    frozenset: Codec("frozenset", Items, frozenset),
    range: Codec("range", lambda v: [v.start, v.stop, v.step], _spread(range)),
    slice: Codec("slice", lambda v: [v.start, v.stop, v.step], _spread(slice)),
    deque: Codec("deque", lambda v: [Items(v), v.maxlen], _spread(deque)),
    OrderedDict: Codec("OrderedDict", _pairs, lambda p: OrderedDict(_as_dict(p))),
    MappingProxyType: Codec("mappingproxy", _pairs, lambda p: MappingProxyType(_as_dict(p))),
    Counter: Codec("Counter", _pairs, lambda p: Counter(_as_dict(p))),
    defaultdict: Codec("defaultdict", _defaultdict_to_plain, _defaultdict_from_plain),
    PerDocument: Codec("per_document", list, PerDocument),
    Decimal: Codec("Decimal", str, Decimal),
    Fraction: Codec("Fraction", lambda v: [v.numerator, v.denominator], _spread(Fraction)),
    UUID: Codec("UUID", lambda v: v.bytes, lambda p: UUID(bytes=p)),
    dt.date: Codec("date", _date, _spread(dt.date)),
    dt.time: Codec("time", _time, lambda p: _spread(dt.time)(p[:-1]).replace(fold=p[-1])),
    dt.datetime: Codec(
        "datetime",
        lambda v: _date(v) + _time(v),
        lambda p: _spread(dt.datetime)(p[:-1]).replace(fold=p[-1]),
    ),
    dt.timedelta: Codec(
        "timedelta", lambda v: [v.days, v.seconds, v.microseconds], _spread(dt.timedelta)
    ),
    dt.timezone: Codec("timezone", lambda v: list(v.__getinitargs__()), _spread(dt.timezone)),
    ZoneInfo: Codec("ZoneInfo", _zone_key, ZoneInfo),
    pathlib.PurePosixPath: Codec("PurePosixPath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: Codec("PureWindowsPath", str, pathlib.PureWindowsPath),
    type(pathlib.Path()): Codec("Path", lambda v: v.as_posix(), pathlib.Path),
}
_frozendict: Any = getattr(builtins, "frozendict", None)  # since Python 3.15
if _frozendict:
    CODECS[_frozendict] = Codec("frozendict", _pairs, lambda p: _frozendict(_as_dict(p)))


_BUILT_IN = CODECS | arrays.CODECS
_OPTIONAL = arrays.TENSOR, classes.ENCODING, *arrays.ARROW.values()
_BUILT_IN_BY_TAG = {codec.tag: codec for codec in (*_BUILT_IN.values(), *_OPTIONAL)}


def codec_for(cls: type) -> Codec | None:
    """The codec for instances of exactly `cls`, if there is one."""
    if codec := BY_CLASS.get(cls) or _BUILT_IN.get(cls):
        return codec
    if cls is getattr(sys.modules.get("torch"), "Tensor", None):
        return arrays.TENSOR
    if is_arrow_batch(cls):
        return arrays.ARROW[cls.__name__]
    if cls is getattr(sys.modules.get("tokenizers"), "Encoding", None):
        return classes.ENCODING
    if cls.__module__ == "ml_dtypes" and issubclass(cls, np.generic):
        return arrays.SCALAR
    return classes.codec_of(cls)


def codec_tagged(tag: str) -> Codec:
    if codec := BY_TAG.get(tag) or _BUILT_IN_BY_TAG.get(tag):
        return codec
    if not tag.startswith(classes.TAG_PREFIX):
        raise ValueError(f"the data holds a {tag!r}, which this aiodata does not know")
    return classes.codec_named(tag)
