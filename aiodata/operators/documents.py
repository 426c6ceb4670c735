"""Checks the inputs of pack, and turns each into arrays."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ADDED = ("segment_ids", "positions")
IGNORED = -100  # the label that losses leave out
_form = attrgetter("strides", "dtype")


class Fields:
    """The fields of the first document. Each sequence has a dtype that holds all that has come."""

    def __init__(self, padding_values: Any, eos: int | None) -> None:
        self._padding_values = padding_values
        self.eos = eos
        self.dtypes: dict[Any, np.dtype[Any]] = {}  # replaced when it changes
        self.per_document: tuple[Any, ...] = ()  # the fields that are one value, such as an id

    def restore(self, dtypes: list[tuple[Any, str]], per_document: Sequence[Any]) -> None:
        self.dtypes = {name: self._widened(name, np.dtype(dtype)) for name, dtype in dtypes}
        self.per_document = tuple(per_document)

    def arrays_of(self, document: Any) -> list[Array]:
        """In the order of `dtypes`, and equally long. It changes nothing if it raises."""
        if type(document) is not dict and not isinstance(document, Mapping):
            document = {"tokens": document}
        arrays: list[Array] = []
        for name, dtype in self.dtypes.items() if self.eos is None else ():
            array = document.get(name)
            if type(array) is not np.ndarray or array.dtype is not dtype or array.ndim != 1:
                break
            if arrays and len(array) != len(arrays[0]):
                break
            arrays.append(array)
        else:
            if arrays and len(arrays) == len(document) and not self.per_document:
                return arrays
        return self._converted(document)

    def columns_of(self, documents: list[Any]) -> tuple[list[list[Array]], list[int]] | None:
        """Each field's arrays, and the documents' lengths. None if one needs a closer look."""
        names, kinds = list(self.dtypes), set(map(type, documents))
        if self.per_document or (self.eos is not None and len(names) > 1):
            return None
        if kinds == {np.ndarray} and names == ["tokens"]:
            columns = [documents]
        elif kinds == {dict} and names and set(map(len, documents)) == {len(names)}:
            columns = [[document.get(name) for document in documents] for name in names]
        else:
            return None
        for column, dtype in zip(columns, self.dtypes.values(), strict=True):
            dense = {((dtype.itemsize,), dtype)}
            if set(map(type, column)) != {np.ndarray} or set(map(_form, column)) != dense:
                return None
        lengths, *others = (list(map(len, column)) for column in columns)
        if self.eos is not None:
            end = np.array([self.eos], self.dtypes[names[0]])
            ended = [part for array in columns[0] for part in (array, end)]
            return [ended], [length + 1 for length in lengths]
        return (columns, lengths) if all(each == lengths for each in others) else None

    def _converted(self, document: Mapping[Any, Any]) -> list[Array]:
        known, per_document = self.dtypes, self.per_document
        if not known:
            per_document = tuple(name for name, value in document.items() if _is_one(value))
        names = list(known) or [name for name in document if name not in per_document]
        if not known or document.keys() != {*known, *per_document}:
            self._check_names(list(document), names)
        for name in per_document:
            if not _is_one(document[name]):
                raise TypeError(f"{name!r} was one value for a document, and now is a sequence")
        arrays = {name: _as_array(name, document[name]) for name in names or document}
        lengths = {name: len(array) for name, array in arrays.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"pack needs fields of equal length, got the lengths {lengths}")
        if self.eos is not None:
            tokens = _token_field(names)
            arrays = {name: self._ended(name, array, tokens) for name, array in arrays.items()}
        if any(map(len, arrays.values())):  # NumPy takes an empty list for floats.
            dtypes = {name: self._widened(name, array.dtype) for name, array in arrays.items()}
            self.dtypes, self.per_document = known if dtypes == known else dtypes, per_document
        return list(arrays.values())

    def _ended(self, name: Any, array: Array, tokens: Any) -> Array:
        """A mask, or a label that does not count, goes on over the end token."""
        dtype = array.dtype if len(array) else self.dtypes.get(name, np.dtype(np.int64))
        if dtype.kind not in "biuf":
            return array  # it is refused by name
        last = array[-1].item() if len(array) else self.padding(name)
        if name == tokens or (name == "labels" and last >= 0):
            last = self.eos
        if not _fits(last, dtype):
            dtype = np.promote_types(dtype, np.min_scalar_type(last))
        ended = np.empty(len(array) + 1, dtype)
        ended[:-1], ended[-1] = array, last
        return ended

    def padding(self, name: Any) -> Any:
        given = self._padding_values
        if isinstance(given, dict):
            return given.get(name, IGNORED if name == "labels" else 0)
        return IGNORED if name == "labels" and given >= 0 else given

    def _check_names(self, names: list[Any], sequences: list[Any]) -> None:
        if self.dtypes:
            raise ValueError(
                f"pack needs the same fields in every element: "
                f"{[*self.dtypes, *self.per_document]} came first, and now {names}"
            )
        if not names:
            raise ValueError("pack needs at least one field, got an empty dict")
        for name in ADDED:
            if name in names:
                raise ValueError(f"pack adds the field {name!r} itself; rename or drop that one")
        for name in self._padding_values if isinstance(self._padding_values, dict) else ():
            if sequences and name not in sequences:
                raise ValueError(f"padding_values names {name!r}, but the fields are {sequences}")

    def _widened(self, name: Any, dtype: np.dtype[Any]) -> np.dtype[Any]:
        if dtype.kind not in "biuf":
            raise TypeError(f"pack needs numbers, but {name!r} holds values of dtype {dtype}")
        earlier = self.dtypes.get(name)
        common: np.dtype[Any] = np.promote_types(dtype if earlier is None else earlier, dtype)
        if earlier is not None:
            if common == earlier:
                return earlier
            if common.kind == "f" and "f" not in (earlier.kind, dtype.kind):
                raise TypeError(f"no integer dtype holds both {earlier} and {dtype} in {name!r}")
        value = self.padding(name)
        if name == "labels" and value == IGNORED and common != np.uint64:
            common = np.promote_types(common, np.int8)
        if not _fits(value, common):
            raise ValueError(f"the padding value {value} does not fit {name!r}, of {common}")
        return common


def _fits(value: Any, dtype: np.dtype[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return dtype.kind == "f" or bool(np.array(value).astype(dtype).item() == value)


def _is_one(value: Any) -> bool:
    """Whether it is one value, and no sequence. Bytes are a sequence."""
    return (
        isinstance(value, str | Mapping)
        or not hasattr(value, "__len__")
        or getattr(value, "ndim", 1) == 0
    )


def _token_field(names: list[Any]) -> Any:
    others = [name for name in names if name != "labels" and "mask" not in str(name)] or names
    found = [name for name in ("input_ids", "tokens") if name in names] or others
    if len(found) > 1:
        raise ValueError(f"eos cannot tell which of {found} has the tokens; name it 'input_ids'")
    return found[0]


def _as_array(name: Any, value: Any) -> Array:
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(value, np.uint8)
    try:
        array = np.asarray(value)
    except ValueError:
        found = "nested sequences"
    else:
        if array.ndim == 1:
            return array
        found = f"of shape {array.shape}" if array.ndim else f"a {type(value).__name__}"
    raise TypeError(
        f"pack needs 1-D sequences of numbers, but {name!r} is {found}. "
        "Tokenize it or leave it out, with a map before pack"
    )
