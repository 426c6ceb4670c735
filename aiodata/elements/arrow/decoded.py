"""Blocks straight from a decoder, whose memory a batch may take over."""

from typing import Any

import numpy as np

from aiodata.elements.arrow.columns import ArrowColumns
from aiodata.elements.arrow.values import stacked_values

_PYTHON_DTYPES = (np.dtype(np.int64), np.dtype(np.float64))
_MOST_ROWS_KEPT = 8  # for each row of a view, which keeps its whole column alive


class DecodedColumns(ArrowColumns):
    """Nothing else has its record batch, and each row goes on once. So a large run of a column
    that already has its final dtype needs no copy."""

    __slots__ = ()

    def stacked(self) -> dict[str, Any]:
        source, run = self.source, self.positions
        is_large = _MOST_ROWS_KEPT * len(run) >= source.batch.num_rows
        if not (isinstance(run, range) and run.step == 1 and is_large):
            return super().stacked()
        return {
            name: flat[run.start : run.stop]
            if flat is not None
            and flat.flags.writeable
            and (source.numpy or flat.dtype in _PYTHON_DTYPES)
            else stacked_values(array.slice(run.start, len(run)), source.numpy, (name,))
            for name, array, flat in zip(source.names, source.arrays, source.flat, strict=True)
        }
