"""Checks the inputs of pack, and turns each into arrays."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ADDED = ("segment_ids", "positions")
_form = attrgetter("strides", "dtype")


class Fields:
    """The fields of the first document, and for each a dtype that holds all that has come."""

    def __init__(self, padding_values: Any) -> None:
        self._padding_values = padding_values
        self.dtypes: dict[Any, np.dtype[Any]] = {}  # replaced when it changes

    def arrays_of(self, document: Any) -> list[Array]:
        """In the order of `dtypes`, and equally long. It changes nothing if it raises."""
        if type(document) is not dict and not isinstance(document, Mapping):
            document = {"tokens": document}
        arrays: list[Array] = []
        for name, dtype in self.dtypes.items():
            array = document.get(name)
            if type(array) is not np.ndarray or array.dtype is not dtype or array.ndim != 1:
                break
            if arrays and len(array) != len(arrays[0]):
                break
            arrays.append(array)
        else:
            if arrays and len(arrays) == len(document):
                return arrays
        return self._converted(document)

    def columns_of(self, documents: list[Any]) -> tuple[list[list[Array]], list[int]] | None:
        """Each field's arrays, and their lengths. None if a document needs a closer look."""
        names, kinds = list(self.dtypes), set(map(type, documents))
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
        return (columns, lengths) if all(each == lengths for each in others) else None

    def _converted(self, document: Mapping[Any, Any]) -> list[Array]:
        known = self.dtypes
        if not known or document.keys() != known.keys():
            self._check_names(list(document))
        arrays = {name: _as_array(name, document[name]) for name in known or document}
        lengths = {name: len(array) for name, array in arrays.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"pack needs fields of equal length, got the lengths {lengths}")
        if any(lengths.values()):  # NumPy takes an empty list for floats.
            dtypes = {name: self._widened(name, array.dtype) for name, array in arrays.items()}
            self.dtypes = known if dtypes == known else dtypes
        return list(arrays.values())

    def padding(self, name: Any) -> Any:
        given = self._padding_values
        return given.get(name, 0) if isinstance(given, dict) else given

    def _check_names(self, names: list[Any]) -> None:
        if self.dtypes:
            raise ValueError(
                f"pack needs the same fields in every element: {list(self.dtypes)} came first, "
                f"and now {names}"
            )
        if not names:
            raise ValueError("pack needs at least one field, got an empty dict")
        for name in ADDED:
            if name in names:
                raise ValueError(f"pack adds the field {name!r} itself; rename or drop that one")
        for name in self._padding_values if isinstance(self._padding_values, dict) else ():
            if name not in names:
                raise ValueError(f"padding_values names {name!r}, but the fields are {names}")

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
        with np.errstate(invalid="ignore"):
            if common.kind != "f" and np.array(value).astype(common).item() != value:
                raise ValueError(f"the padding value {value} does not fit {name!r}, of {common}")
        return common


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
        "Keep only the fields to pack, with a map before it"
    )
