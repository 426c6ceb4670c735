"""Parses runs of CSV rows with pyarrow, where that is sure to give what `Rows` gives.

pyarrow is more lenient than `Rows` in some ways and stricter in others. A run with anything on
which they could differ is declined, so every error, warning and odd spelling is `Rows`'s.
"""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from aiodata.elements.allocator import keep_freed_memory
from aiodata.elements.arrow.values import DecodedColumns
from aiodata.formats.base.text import LONE_CR
from aiodata.formats.csv.options import TRUTH, CsvOptions, Table

_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_SPACES = [c.encode() for c in filter(str.isspace, map(chr, range(0x3001))) if c not in "\r\n"]
_HEXADECIMAL = re.compile(rb"0(?<!\w0)[xX]")
_NAN_WITH_PAYLOAD = re.compile(rb"\((?<=[nN][aA][nN]\()")
_KEPT_BYTES = 16 << 20  # Each run is copied a few times on its way here.
_MOST_BYTES = 64 << 20  # pyarrow's blocks and string columns have 32-bit sizes.


class Parsed(NamedTuple):
    rows: DecodedColumns
    size: int
    lines: int


def can_parse(options: CsvOptions, table: Table) -> bool:
    """False if pyarrow can read no run of such a file."""
    kinds = [kind for _, kind in options.types]
    lacks_mark = float in kinds and (options.decimal or table.usual_mark) is None
    has_own_types = not all(type(kind) is type and kind in _TYPES for kind in kinds)
    return table.delimiter.isascii() and not (table.spaced or lacks_mark or has_own_types)


class ColumnParser:
    def __init__(
        self, options: CsvOptions, table: Table, encoding: str, added: dict[str, Any]
    ) -> None:
        self._options, self._encoding, self._names = options, encoding, table.names
        self._added = {name: pa.scalar(value) for name, value in added.items()}
        keep_freed_memory(_KEPT_BYTES)
        types = dict(options.types)
        kinds = {name: types.get(name, str) for name in table.names}
        self._has_ints = int in kinds.values()
        self._typed = [name for name in kinds if kinds[name] is not str]
        self._floats = [name for name in kinds if kinds[name] is float]
        self._delimiter = table.delimiter

        def converting(columns: list[str], *, empty_is_null: bool) -> pa.csv.ConvertOptions:
            return pa.csv.ConvertOptions(
                include_columns=columns,
                column_types={name: _TYPES[kinds[name]] for name in columns},  # type: ignore[index]
                null_values=[*options.null_values, *[""] * empty_is_null],
                strings_can_be_null=bool(options.null_values),
                true_values=_spellings(True),
                false_values=_spellings(False),
                decimal_point="," if (options.decimal or table.usual_mark) == "," else ".",
            )

        # pyarrow has one list of nulls for all columns, but an empty cell of text is no null.
        texts = [name for name in kinds if kinds[name] is str and options.null_values]
        others = [name for name in kinds if name not in texts]
        groups = (texts, False), (others, True)
        self._passes = [converting(names, empty_is_null=flag) for names, flag in groups if names]

        blank = b"|".join(map(re.escape, [table.delimiter.encode(), *_SPACES]))
        row = rb"(?:%s)*+(?:\r?\n|(?<!\n)\Z)" % blank
        self._blank_first, self._blank_later = re.compile(row), re.compile(b"\n" + row)

    def parse(self, run: bytes) -> Parsed | None:
        """The whole rows at the start of `run`, or None to leave it to `Rows`."""
        quoted = self._options.quoting and b'"' in run
        size = _whole_rows(run) if quoted else len(run)
        if not 0 < size <= min(self._options.max_record_bytes, _MOST_BYTES):
            return None
        try:
            data = run[:size]
            if self._encoding != "utf-8":
                data = data.decode(self._encoding).encode()
            if self._could_differ(data) or (quoted and not self._has_regular_quotes(data)):
                return None
            batch = self._read(data, quoted)
        except (UnicodeError, pa.ArrowException):
            return None
        if batch is None or self._may_have_empty_rows(batch, data) or self._has_infinity(batch):
            return None
        lines = data.count(b"\n") + (not data.endswith(b"\n")) if quoted else batch.num_rows
        for name, value in self._added.items():
            batch = batch.append_column(name, pa.repeat(value, batch.num_rows))
        return Parsed(DecodedColumns(batch), size, lines)

    def _could_differ(self, data: bytes) -> bool:
        escape, comment = self._options.escapechar, self._options.comment
        return bool(
            data.startswith(b"\xef\xbb\xbf")  # pyarrow would drop it as a byte-order mark.
            or (escape and escape.encode() in data)
            or (comment and (data.startswith(mark := comment.encode()) or b"\n" + mark in data))
            or (b"\r" in data and LONE_CR.search(data))
            or (self._has_ints and (b"x" in data or b"X" in data) and _HEXADECIMAL.search(data))
            or (self._floats and b"(" in data and _NAN_WITH_PAYLOAD.search(data))
        )

    def _may_have_empty_rows(self, batch: pa.RecordBatch, data: bytes) -> bool:
        if not all(batch.column(n).null_count for n in self._typed):
            return False
        return bool(self._blank_first.match(data) or self._blank_later.search(data))

    def _has_regular_quotes(self, data: bytes) -> bool:
        """Whether every quote starts a field, ends one, or is doubled inside one."""
        characters = np.frombuffer(b"\n%s\n" % data, np.uint8)
        quotes = np.flatnonzero(characters == ord('"'))
        allowed = np.zeros(256, np.bool_)
        allowed[list(f'"\r\n{self._delimiter}'.encode())] = True
        outside = np.concatenate((quotes[0::2] - 1, quotes[1::2] + 1))
        return bool(allowed[characters[outside]].all())

    def _read(self, data: bytes, quoted: bool) -> pa.RecordBatch | None:
        # pyarrow may let go of its input on a thread of its own. If that is a Python object, the
        # thread needs the GIL, which aborts an interpreter that is shutting down.
        buffer = pa.allocate_buffer(len(data))
        memoryview(buffer).cast("B")[:] = data
        reading = pa.csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=self._names
        )
        parsing = pa.csv.ParseOptions(
            delimiter=self._delimiter,
            quote_char=quoted and '"',  # Allowing for quotes costs another pass over the text.
            newlines_in_values=quoted,
            ignore_empty_lines=False,  # So that without quotes there is a row for each line.
        )
        columns: dict[str, pa.Array] = {}
        for converting in self._passes:
            table = pa.csv.read_csv(pa.BufferReader(buffer), reading, parsing, converting)
            if not table.num_rows:
                return None
            (batch,) = table.combine_chunks().to_batches()
            columns.update(zip(batch.schema.names, batch.columns, strict=True))
        return pa.RecordBatch.from_arrays([columns[name] for name in self._names], self._names)

    def _has_infinity(self, batch: pa.RecordBatch) -> bool:
        """pyarrow also gives infinity for a number that is out of range."""
        arrays = map(batch.column, self._floats)
        return any(np.isinf(np.frombuffer(a.buffers()[1], float, len(a))).any() for a in arrays)


def _spellings(truth: bool) -> list[str]:
    words = [word for word, value in TRUTH.items() if value is truth]
    return [spelled for word in words for spelled in (word, word.upper(), word.title())]


def _whole_rows(run: bytes) -> int:
    """The size of the lines before a quoted field that is still open at the end."""
    end, is_open = len(run), run.count(b'"') % 2
    while is_open:
        start = run.rfind(b"\n", 0, run.rfind(b'"', 0, end)) + 1
        is_open, end = is_open ^ run.count(b'"', start, end) % 2, start
    return end
