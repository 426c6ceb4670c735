"""A shuffle buffer that keeps its rows in columns."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiodata.elements.columns.block import Columns, joined, taken

_MOST_PIECE_BYTES = 8 << 20  # Copying one holds up the loop.
COLUMN_BYTES = 40 << 10  # Wide rows are moved this much to a column, which repays its fixed cost.


class RowPool:
    """Rows by number. They arrive in order, and leave in any order.

    Rows that have left must not keep memory, and taking rows costs a call for each piece that they
    are in. So a piece is copied without its holes once it is half empty, and small neighbours are
    merged, as in a log-structured store.
    """

    def __init__(self) -> None:
        self._pieces: list[_Piece] = []
        self._next = 0
        self.width = 1  # of the latest rows

    def add(self, chunk: Sequence[Any]) -> range:
        """Returns the numbers of the rows."""
        numbers = range(self._next, self._next + len(chunk))
        self._next = numbers.stop
        if numbers:
            rows = chunk.compact() if isinstance(chunk, Columns) else list(chunk)
            self._pieces.append(_Piece(rows, np.arange(numbers.start, numbers.stop)))
            self.width = self._pieces[-1].width
            self._tidy()
        return numbers

    def get(self, numbers: Sequence[int], *, remove: bool) -> Sequence[Any]:
        if not numbers:
            return []
        wanted = np.array(numbers, np.intp)
        order = wanted.argsort()
        wanted = wanted[order]
        cuts = wanted.searchsorted([piece.numbers[0] for piece in self._pieces]).tolist()
        parts = [
            piece.get(wanted[start:stop], remove)
            for piece, start, stop in zip(self._pieces, cuts, [*cuts[1:], len(wanted)], strict=True)
            if start < stop
        ]
        if remove:
            self._tidy()
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return taken(joined(parts), places)

    def _tidy(self) -> None:
        pieces: list[_Piece] = []
        for piece in self._pieces:
            if not piece.count:
                continue
            if 2 * piece.count < len(piece.numbers):
                piece = piece.compacted()
            while pieces and (merged := pieces[-1].merged(piece)) is not None:
                piece = merged
                pieces.pop()
            pieces.append(piece)
        self._pieces = pieces


class _Piece:
    def __init__(self, rows: Sequence[Any], numbers: NDArray[np.intp]) -> None:
        self.rows, self.numbers = rows, numbers
        self.present = np.ones(len(numbers), np.bool_)
        self.count = len(numbers)
        self._row_bytes = rows.row_bytes() if isinstance(rows, Columns) else 0.0
        self.width = rows.width() if isinstance(rows, Columns) else 1
        self._unlike: NDArray[np.intp] | None = None  # The next piece, if its columns differ.

    def get(self, numbers: NDArray[np.intp], remove: bool) -> Sequence[Any]:
        places = self.numbers.searchsorted(numbers)
        if remove:
            self.present[places] = False
            self.count -= len(places)
        return taken(self.rows, places)

    def _left(self) -> tuple[Sequence[Any], NDArray[np.intp]]:
        if self.count == len(self.numbers):
            return self.rows, self.numbers
        places = np.flatnonzero(self.present)
        return taken(self.rows, places), self.numbers[places]

    def compacted(self) -> Self:
        rows, numbers = self._left()
        return type(self)(rows.compact() if isinstance(rows, Columns) else rows, numbers)

    def merged(self, later: Self) -> Self | None:
        """None if the copy would not pay, or would turn columns into rows."""
        size = self.count * self._row_bytes + later.count * later._row_bytes
        if self.count > 2 * later.count or size > max(_MOST_PIECE_BYTES, self.width * COLUMN_BYTES):
            return None
        if type(self.rows) is not type(later.rows) or self._unlike is later.numbers:
            return None
        (first, numbers), (second, later_numbers) = self._left(), later._left()
        if type(rows := joined([first, second])) is not type(first):
            self._unlike = later.numbers
            return None
        return type(self)(rows, np.concatenate([numbers, later_numbers]))
