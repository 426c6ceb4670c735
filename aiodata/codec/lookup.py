"""The codecs of the standard library, NumPy, torch and pyarrow, and which a class or a tag has."""

import builtins
import datetime as dt
import math
import pathlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import partial
from types import MappingProxyType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from aiodata.codec import classes
from aiodata.codec.registry import BY_CLASS, BY_TAG, Codec, Items, Raw, UnsupportedValue, type_name
from aiodata.elements.structure import PerDocument

_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str)}


def codec_for(cls: type) -> Codec | None:
    """The codec for instances of exactly `cls`, if there is one."""
    if codec := BY_CLASS.get(cls) or _BUILT_IN.get(cls):
        return codec
    for (module, name), codec in _OPTIONAL.items():
        if cls.__name__ == name and cls is getattr(sys.modules.get(module), name, None):
            return codec
    if cls.__module__ == "ml_dtypes" and issubclass(cls, np.generic):
        return _SCALAR
    return classes.codec_of(cls)


def codec_tagged(tag: str) -> Codec:
    if codec := BY_TAG.get(tag) or _BUILT_IN_BY_TAG.get(tag):
        return codec
    if not tag.startswith(classes.TAG_PREFIX):
        raise ValueError(f"the data holds a {tag!r}, which this aiodata does not know")
    return classes.codec_named(tag)


def _imported(module: str, values: str) -> Any:
    if (found := sys.modules.get(module)) is None:
        raise ValueError(f"the data holds {values}: import {module} before reading it")
    return found


def _pairs(mapping: Any) -> list[Any]:
    return [Items(mapping.keys()), Items(mapping.values())]


def _mapping(cls: Any) -> Codec:
    return Codec(cls.__name__, _pairs, lambda plain: cls(dict(zip(*plain, strict=True))))


def _defaultdict_to_plain(value: Any) -> list[Any]:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise UnsupportedValue("collections.defaultdict", "has a factory that needs pickle")
    return [factory and factory.__name__, _pairs(value)]


def _defaultdict_from_plain(plain: Any) -> Any:
    return defaultdict(plain[0] and _FACTORIES[plain[0]], zip(*plain[1], strict=True))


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


def _with_fold(cls: Any) -> Callable[[Any], Any]:
    return lambda plain: cls(*plain[:-1], fold=plain[-1])


def _describe(dtype: np.dtype[Any]) -> Any:
    if dtype.kind in "biufc" and dtype.isbuiltin != 2:
        return dtype.str
    if dtype.type.__module__ == "ml_dtypes":
        return ["ml_dtypes", dtype.name]
    if dtype.subdtype is not None:
        return ["subarray", _describe(dtype.subdtype[0]), list(dtype.shape)]
    if dtype.names is not None and dtype.fields is not None:
        fields = []
        for name in dtype.names:
            kind, offset, *title = dtype.fields[name]
            fields.append([name, _describe(kind), offset, title[0] if title else None])
        return ["struct", fields, dtype.itemsize, dtype.isalignedstruct]
    if dtype.kind == "T":
        text: Any = dtype
        missing = {"na_object": text.na_object} if hasattr(text, "na_object") else {}
        return ["text", {"coerce": text.coerce, **missing}]
    if dtype.kind not in "mMOSUV" or np.dtype(dtype.str) != dtype:
        raise UnsupportedValue(type_name(dtype.type))
    return dtype.str


def _dtype(description: Any) -> Any:
    match description:
        case str():
            return np.dtype(description)
        case ["subarray", base, shape]:
            return np.dtype((_dtype(base), tuple(shape)))
        case ["struct", fields, itemsize, aligned]:
            layout: Any = {
                "names": [field[0] for field in fields],
                "formats": [_dtype(field[1]) for field in fields],
                "offsets": [field[2] for field in fields],
                "itemsize": itemsize,
            }
            if any(field[3] is not None for field in fields):
                layout["titles"] = [field[3] for field in fields]
            return np.dtype(layout, align=aligned)
        case ["ml_dtypes", str(name)]:
            _imported("ml_dtypes", f"{name} values")
            return np.dtype(name)
        case ["text", options]:
            return np.dtypes.StringDType(**options)
    raise ValueError(f"unknown dtype {description!r}")


def _array_to_plain(array: NDArray[Any]) -> list[Any]:
    dtype = array.dtype
    content: Any
    if not dtype.hasobject:
        content = Raw(lambda: array.ravel().view(np.uint8) if array.nbytes else b"")
    elif dtype.names is None:
        content = Items(array.flat)
    else:
        content = [array[name] for name in dtype.names]
    return [_describe(dtype), content, *array.shape]


def _array_from_plain(plain: Any) -> NDArray[Any]:
    description, content, *shape = plain
    dtype = _dtype(description)
    if not dtype.hasobject:
        if len(content) != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"{len(content)} bytes are no {dtype} array of shape {shape}")
        return np.ndarray(shape, dtype, content).copy()
    if dtype.names is None:
        return np.fromiter(content, dtype, len(content)).reshape(shape)
    if any(list(column.shape[: len(shape)]) != shape for column in content):
        raise ValueError(f"the fields of an array do not have its shape {shape}")
    array = np.zeros(shape, dtype)
    for name, column in zip(dtype.names, content, strict=True):
        array[name] = column
    return array


def _tensor_to_plain(tensor: Any) -> list[Any]:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        raise UnsupportedValue("torch.Tensor", "needs pickle unless it is an ordinary dense one")

    def content() -> Any:
        if tensor.numel() == 0:
            return b""
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()

    dtype = str(tensor.dtype).removeprefix("torch.")
    return [dtype, Raw(content), str(tensor.device), tensor.requires_grad, *tensor.shape]


def _tensor_from_plain(plain: Any) -> Any:
    name, content, device, requires_grad, *shape = plain
    torch = _imported("torch", "torch tensors")
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or len(content) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{len(content)} bytes are no {name} tensor of shape {shape}")
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if len(content):
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8)
    return tensor.to(device).requires_grad_(requires_grad)


def _table_to_plain(table: Any) -> list[Any]:
    def content() -> Any:
        import pyarrow as pa

        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write(table)
        return np.frombuffer(sink.getvalue(), np.uint8)

    return [Raw(content)]


def _table_from_plain(plain: Any, *, is_batch: bool = False) -> Any:
    try:
        import pyarrow as pa
    except ImportError:
        raise ValueError("the data holds Arrow batches: pip install pyarrow") from None
    from aiodata.elements.arrow.types import validated

    try:
        reader = pa.ipc.open_stream(bytes(plain[0]))
        batches = list(map(validated, reader))
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"an Arrow batch is damaged: {error}") from None
    return batches[0] if is_batch else pa.Table.from_batches(batches, reader.schema)


def _encoding_from_plain(state: bytes) -> Any:
    encoding = _imported("tokenizers", "a tokenizer's output").Encoding()
    encoding.__setstate__(state)
    return encoding


_SCALAR = Codec(
    "numpy scalar", lambda v: _array_to_plain(np.asarray(v)), lambda p: _array_from_plain(p)[()]
)
_NUMBER = Codec(
    "numpy number",
    lambda number: [number.dtype.str, number.tobytes()],
    lambda plain: np.frombuffer(plain[1], str(plain[0]))[0],
)
_BUILT_IN: dict[type, Codec] = {
    complex: Codec("complex", lambda v: [v.real, v.imag], _spread(complex)),
    bytearray: Codec("bytearray", lambda v: Raw(lambda: v), lambda p: bytearray(memoryview(p))),
    set: Codec("set", Items, set),
    frozenset: Codec("frozenset", Items, frozenset),
    range: Codec("range", lambda v: [v.start, v.stop, v.step], _spread(range)),
    slice: Codec("slice", lambda v: [v.start, v.stop, v.step], _spread(slice)),
    deque: Codec("deque", lambda v: [Items(v), v.maxlen], _spread(deque)),
    **{cls: _mapping(cls) for cls in (OrderedDict, MappingProxyType, Counter)},
    defaultdict: Codec("defaultdict", _defaultdict_to_plain, _defaultdict_from_plain),
    PerDocument: Codec("per_document", list, PerDocument),
    Decimal: Codec("Decimal", str, Decimal),
    Fraction: Codec("Fraction", lambda v: [v.numerator, v.denominator], _spread(Fraction)),
    UUID: Codec("UUID", lambda v: v.bytes, lambda p: UUID(bytes=p)),
    dt.date: Codec("date", _date, _spread(dt.date)),
    dt.time: Codec("time", _time, _with_fold(dt.time)),
    dt.datetime: Codec("datetime", lambda v: _date(v) + _time(v), _with_fold(dt.datetime)),
    dt.timedelta: Codec(
        "timedelta", lambda v: [v.days, v.seconds, v.microseconds], _spread(dt.timedelta)
    ),
    dt.timezone: Codec("timezone", lambda v: list(v.__getinitargs__()), _spread(dt.timezone)),
    ZoneInfo: Codec("ZoneInfo", _zone_key, ZoneInfo),
    pathlib.PurePosixPath: Codec("PurePosixPath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: Codec("PureWindowsPath", str, pathlib.PureWindowsPath),
    type(pathlib.Path()): Codec("Path", lambda v: v.as_posix(), pathlib.Path),
    **dict.fromkeys([np.ndarray, np.memmap], Codec("ndarray", _array_to_plain, _array_from_plain)),
    np.str_: Codec("numpy str", str.__str__, np.str_),
    np.bytes_: Codec("numpy bytes", bytes.__bytes__, np.bytes_),
    **{np.dtype(code).type: _NUMBER for code in "?bBhHiIlLqQefdgFDG"},
    **dict.fromkeys([np.datetime64, np.timedelta64, np.void], _SCALAR),
}
if _frozendict := getattr(builtins, "frozendict", None):  # since Python 3.15
    _BUILT_IN[_frozendict] = _mapping(_frozendict)
# The classes of libraries that may not be imported, by module and name.
_OPTIONAL = {
    ("torch", "Tensor"): Codec("tensor", _tensor_to_plain, _tensor_from_plain),
    ("pyarrow", "Table"): Codec("arrow table", _table_to_plain, _table_from_plain),
    ("pyarrow", "RecordBatch"): Codec(
        "arrow batch", _table_to_plain, partial(_table_from_plain, is_batch=True)
    ),
    # A fast tokenizer keeps these in the mapping that it returns. Their state is JSON.
    ("tokenizers", "Encoding"): Codec(
        "tokenizers.Encoding", lambda v: v.__getstate__(), _encoding_from_plain
    ),
}
_BUILT_IN_BY_TAG = {codec.tag: codec for codec in (*_BUILT_IN.values(), *_OPTIONAL.values())}
