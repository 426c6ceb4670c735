"""Codecs for NumPy values, torch tensors, and pyarrow's record batches and tables."""

import functools
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiodata.codec.registry import Codec, Items, Raw, UnsupportedValue, type_name


def _describe(dtype: np.dtype[Any]) -> Any:
    if dtype.kind in "biufc" and dtype.isbuiltin != 2:
        return dtype.str
    if dtype.type.__module__ == "ml_dtypes":
        return ["ml_dtypes", dtype.name]
    if dtype.subdtype is not None:
        return ["subarray", _describe(dtype.subdtype[0]), list(dtype.shape)]
    if dtype.names is not None and dtype.fields is not None:
        fields = [
            [name, _describe(field[0]), field[1], field[2] if len(field) > 2 else None]
            for name in dtype.names
            for field in [dtype.fields[name]]
        ]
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
            if "ml_dtypes" not in sys.modules:
                raise ValueError(
                    f"the data holds {name} values: import ml_dtypes before reading it"
                )
            return np.dtype(name)
        case ["text", options]:
            return np.dtypes.StringDType(**options)
    raise ValueError(f"unknown dtype {description!r}")


def _bytes_of(array: NDArray[Any]) -> NDArray[Any]:
    if array.nbytes == 0:
        return np.empty(0, np.uint8)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _array_to_plain(array: NDArray[Any]) -> list[Any]:
    dtype = array.dtype
    content: Any
    if not dtype.hasobject:
        content = Raw(functools.partial(_bytes_of, array))
    elif dtype.names is None:
        content = Items(array.flat)
    else:
        content = [array[name] for name in dtype.names]
    return [_describe(dtype), content, *array.shape]


def _array_from_plain(plain: Any) -> NDArray[Any]:
    description, content, *shape = plain
    dtype = np.dtype(description) if type(description) is str else _dtype(description)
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
            return np.empty(0, np.uint8)
        flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()

    dtype = str(tensor.dtype).removeprefix("torch.")
    return [dtype, Raw(content), str(tensor.device), tensor.requires_grad, *tensor.shape]


def _tensor_from_plain(plain: Any) -> Any:
    name, content, device, requires_grad, *shape = plain
    torch = sys.modules.get("torch")
    if torch is None:
        raise ValueError("the data holds torch tensors: import torch before reading it")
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


def _read_batches(plain: Any) -> tuple[list[Any], Any]:
    try:
        import pyarrow as pa
    except ImportError:
        raise ValueError("the data holds Arrow batches: pip install pyarrow") from None
    from aiodata.elements.arrow.types import validated

    try:
        reader = pa.ipc.open_stream(bytes(plain[0]))
        return list(map(validated, reader)), reader.schema
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"an Arrow batch is damaged: {error}") from None


def _table_from_plain(plain: Any) -> Any:
    batches, schema = _read_batches(plain)
    import pyarrow as pa

    return pa.Table.from_batches(batches, schema)


ARRAY = Codec("ndarray", _array_to_plain, _array_from_plain)
SCALAR = Codec(
    "numpy scalar",
    lambda scalar: _array_to_plain(np.asarray(scalar)),
    lambda plain: _array_from_plain(plain)[()],
)
NUMBER = Codec(
    "numpy number",
    lambda number: [number.dtype.str, number.tobytes()],
    lambda plain: np.frombuffer(plain[1], str(plain[0]))[0],
)
TENSOR = Codec("tensor", _tensor_to_plain, _tensor_from_plain)
ARROW = {  # by the names of the classes
    "RecordBatch": Codec("arrow batch", _table_to_plain, lambda plain: _read_batches(plain)[0][0]),
    "Table": Codec("arrow table", _table_to_plain, _table_from_plain),
}

CODECS: dict[type, Codec] = {
    np.ndarray: ARRAY,
    np.memmap: ARRAY,
    np.str_: Codec("numpy str", str.__str__, np.str_),
    np.bytes_: Codec("numpy bytes", bytes.__bytes__, np.bytes_),
    **{np.dtype(code).type: NUMBER for code in "?bBhHiIlLqQefdgFDG"},
    **dict.fromkeys([np.datetime64, np.timedelta64, np.void], SCALAR),
}
