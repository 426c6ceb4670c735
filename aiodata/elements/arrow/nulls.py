"""Fills the nulls of an Arrow array."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from aiodata.elements.arrow.building import MISFITS, built, from_numpy, rebuilt_lists
from aiodata.elements.arrow.types import is_list, is_text, number_dtype, plain_type, time_dtype
from aiodata.elements.arrow.values import flat_view, list_parts, validity


@dataclass(frozen=True)
class Filler:
    """Fills a column, and the lists and structs in it, with `value` where that is of their kind.

    With `numpy`, other null floats become NaN, and other null numbers are a `ValueError`.
    """

    value: Any
    numpy: bool
    named: bool  # The user chose the value for this very column.

    def filled(self, array: pa.Array, shown: Any = True) -> pa.Array:
        """`shown` masks the slots that no null list or struct hides."""
        kind = array.type
        if not len(array) or (self.value is None and not self.numpy):
            return array
        if isinstance(kind, pa.BaseExtensionType):
            storage = array.storage
            filled = self.filled(storage, shown)
            return array if filled is storage else pa.ExtensionArray.from_storage(kind, filled)
        if is_list(kind):
            return self._lists(array, shown)
        if isinstance(kind, pa.StructType):
            return self._structs(array, shown)
        if self.numpy and time_dtype(kind) is not None:
            times = np.asarray(flat_view(array, True))
            if np.isnat(times).sum() > array.null_count:  # The lowest 64-bit time is NumPy's null.
                array = from_numpy(times, kind)
        if not array.null_count or kind.num_fields or not (shown & ~validity(array)).any():
            return array
        return self._leaves(array)

    def _lists(self, array: pa.Array, shown: Any) -> pa.Array:
        if self.named and isinstance(self.value, list):
            return self._leaves(array) if array.null_count else array
        items, starts, stops = list_parts(array)
        if not items.null_count and number_dtype(items.type) is not None:
            return array
        visible = shown & validity(array)
        edges = np.bincount(starts[visible], minlength=len(items) + 1)
        edges -= np.bincount(stops[visible], minlength=len(items) + 1)
        filled = self.filled(items, edges.cumsum()[:-1] > 0)
        if filled is items:
            return array
        return rebuilt_lists(array.type, filled, starts, stops, validity(array))

    def _structs(self, array: pa.Array, shown: Any) -> pa.Array:
        valid = validity(array)
        fields = [array.field(index) for index in range(array.type.num_fields)]
        filled = [self.filled(field, shown & valid) for field in fields]
        if all(new is old for new, old in zip(filled, fields, strict=True)):
            return array
        return pa.StructArray.from_arrays(filled, fields=list(array.type), mask=pa.array(~valid))

    def _leaves(self, array: pa.Array) -> pa.Array:
        kind, value = array.type, self.value
        dtype = number_dtype(plain := plain_type(kind))
        is_number = isinstance(value, int | float)
        suits = is_number if dtype is not None else isinstance(value, str) and is_text(plain)
        if value is None or pa.types.is_null(kind) or not (suits or self.named):
            if dtype is None or not self.numpy:
                return array
            if dtype.kind != "f":
                raise ValueError(
                    f"holds a null, which {dtype} cannot; pass fill_null=, such as 0 or a dict "
                    'with a value for each column, or use values="python"'
                )
            value = np.nan
        try:
            filling = built([value], plain)
        except MISFITS as error:
            problem = f"holds a null, and cannot take fill_null={value!r}: {error}"
            raise ValueError(problem) from None
        if plain != kind:
            return array.dictionary_decode().fill_null(filling[0]).dictionary_encode().cast(kind)
        if is_list(kind) or dtype is not None:  # Not every pyarrow fills these itself.
            places = np.where(validity(array), np.arange(len(array)), len(array))
            return pa.concat_arrays([array, filling]).take(places)
        return array.fill_null(filling[0])
