"""INT96 times, as Spark, Hive and Impala write them.

They hold any year to the nanosecond, which no Arrow type does. pyarrow wraps 9999-12-31 round to
1816 in nanoseconds, and cuts digits in microseconds, both without a word. So they are read in both.
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from aiodata.elements.arrow.types import is_list
from aiodata.elements.arrow.values import flat_view, list_parts

_MOST_MICROSECONDS = (2**63 - 1) // 1000 - 1
_NULL = -(2**63)


def int96_columns(file: pq.ParquetFile) -> set[str]:
    """The columns that hold such times, at any depth."""
    leaves = zip(file.reader.column_paths, file.schema, strict=True)
    return {path[0] for path, leaf in leaves if leaf.physical_type == "INT96"}


class Int96Times:
    """A column is in microseconds, unless the file's first rows have finer digits."""

    def __init__(self, names: list[str], path: str) -> None:
        self.names = names
        self._path = path
        self._fine: set[str] = set()

    def choose_units(self, first: tuple[pa.RecordBatch, ...]) -> None:
        if first:
            self._fine = {n for n in self.names if _losses(first[0][n], first[1][n])[0]}

    def exact(self, micro: pa.RecordBatch, nano: pa.RecordBatch) -> pa.RecordBatch:
        """`micro`, with each column in a unit that changes none of these rows."""
        for name in self.names:
            cut, wrapped = _losses(micro[name], nano[name])
            if cut and wrapped:
                raise ValueError(
                    f"{self._path}: column {name!r} has nanoseconds, and also years outside 1677 "
                    "to 2262, which no Arrow type holds together; leave it out with columns="
                )
            if cut or (name in self._fine and not wrapped):
                index = micro.schema.get_field_index(name)
                micro = micro.set_column(index, nano.schema.field(name), nano[name])
        return micro


def _losses(micro: pa.Array, nano: pa.Array) -> tuple[bool, bool]:
    """Whether microseconds cut a time, and whether nanoseconds wrap one round."""
    if micro.type == nano.type:
        return False, False
    if pa.types.is_timestamp(micro.type):
        coarse, fine = (np.asarray(flat_view(each, True)).view(np.int64) for each in (micro, nano))
        coarse, fine = coarse[coarse != _NULL], fine[coarse != _NULL]
        return bool((coarse * 1000 != fine).any()), bool((abs(coarse) > _MOST_MICROSECONDS).any())
    if is_list(micro.type) or pa.types.is_map(micro.type):
        return _losses(list_parts(micro)[0], list_parts(nano)[0])
    inner = [_losses(*pair) for pair in zip(micro.flatten(), nano.flatten(), strict=True)]
    return any(cut for cut, _ in inner), any(wrapped for _, wrapped in inner)
