"""Reads delimited text with a header row."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar

from aiodata.formats.base.format import Block, Content, brief, too_large
from aiodata.formats.base.rows import RowFormat
from aiodata.formats.base.text import Overflow, Text
from aiodata.formats.csv.layout import find_layout
from aiodata.formats.csv.options import CsvOptions, Table, converter, delimiter_of_name, readings
from aiodata.formats.csv.rows import Rows, bad_quotes

_SAMPLE_LINES = 100
_SAMPLE_BYTES = 1 << 20
_HEAD_BYTES = 16 << 10


@dataclass(frozen=True)
class Csv(CsvOptions, RowFormat):
    name: ClassVar[str] = "csv"
    columnar = True

    def decode(self, content: Content, start: Any) -> Iterator[Block]:
        text = Text(content, self.encoding, self.max_record_bytes, start and start[:-1])
        # The csv module has one limit for the whole process, of 128 KiB. It is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), min(self.max_record_bytes, 2**31 - 1)))
        table, runs = (Table(*start[-1]), text.runs()) if start else self._read_top(text)
        if table is not None:
            unweighed = [name for name in self.common if name not in table.names]
            for block in Rows(self, table, text, self._added(table, text)).blocks(runs):
                block.unweighed = unweighed
                yield block

    def has_lines(self) -> bool:
        return True

    def has_header(self) -> bool:
        return self.column_names is None

    def header_of(self, content: Content) -> dict[str, None]:
        content.block_bytes = _HEAD_BYTES
        text = Text(content, self.encoding, self.max_record_bytes, None)
        table, _ = self._read_top(text)
        return dict.fromkeys(table.names if table else ())

    def named_columns(self) -> Collection[str]:
        return dict(self.types)

    def _added(self, table: Table, text: Text) -> dict[str, Any]:
        """The columns that the file lacks: None for other files', and its folders' values."""
        added, types = dict.fromkeys(self.common), dict(self.types)
        for key, (value, _) in self.partition_columns(text.path).items():
            is_typed = key in types and value is not None
            added[key] = converter(types[key], ".", None)(str(value)) if is_typed else value
        if missing := [name for name in types if name not in table.names and name not in added]:
            raise ValueError(
                f"{text.path}: types names {missing}, but the columns are {brief(table.names)}; "
                "check types=, delimiter= and skip_rows="
            )
        return {name: value for name, value in added.items() if name not in table.names}

    def _read_top(self, text: Text) -> tuple[Table | None, Iterator[bytes | Overflow]]:
        """What the header says, if the file has one, and the runs below it."""
        lines, gaps = self._first_lines(text, runs := text.runs())
        if gaps and not lines:
            raise ValueError(f"{text.path}, line {text.line}: {too_large(text.limit)}")
        table, used = self._find_table(text, lines) or (None, 0)
        return table, itertools.chain([b"".join(lines[used:])], gaps, runs)

    def _first_lines(
        self, text: Text, runs: Iterator[bytes | Overflow]
    ) -> tuple[list[bytes], list[Overflow]]:
        """Drop `skip_rows`, blank lines and remarks, then return enough to judge the layout by."""
        comment = self.comment.encode(text.encoding) if self.comment else ()
        lines: list[bytes] = []
        skip, size = self.skip_rows or 0, 0
        for run in runs:
            if isinstance(run, Overflow):
                return lines, [run]
            for line in run.splitlines(keepends=True):
                is_empty = not lines and not (self._starts_with_rows or line.strip())
                if skip or is_empty or (not lines and line.startswith(comment)):
                    text.advance(len(line), 1)
                    skip = max(skip - 1, 0)
                else:
                    lines.append(line)
                    size += len(line)
            if len(lines) >= (2 if text.content.live else _SAMPLE_LINES) or size >= _SAMPLE_BYTES:
                break
        return lines, []

    @property
    def _starts_with_rows(self) -> bool:
        """Whether even an empty first line is a row."""
        return not self.header and bool(self.keep_empty_rows)

    def _find_table(self, text: Text, lines: list[bytes]) -> tuple[Table, int] | None:
        """Read the header from `lines`, and return what it says and how many lines it took."""
        sizes = itertools.accumulate(map(len, lines[:_SAMPLE_LINES]), initial=0)
        count = sum(size < _SAMPLE_BYTES for size in sizes)
        sample = [line.decode(text.encoding, "replace") for line in lines[:count][:_SAMPLE_LINES]]
        if self.comment:
            sample = ["\n" if line.startswith(self.comment) else line for line in sample]
        if self.escapechar:
            sample = [re.sub(f"{re.escape(self.escapechar)}.", "_", line) for line in sample]
        typed = dict(self.types).keys() - self.partition_columns(text.path).keys()
        try:
            layout = find_layout(
                sample if self.quoting else [line.replace('"', "'") for line in sample],
                self.delimiter,
                find_title=self.skip_rows is None and self.header,
                checks_header=self.checks_header,
                known_names=() if self.column_names else typed,
                preferred=delimiter_of_name(text.path),
            )
        except ValueError as error:
            raise ValueError(f"{text.path}, line {text.line}: {error}") from None
        if not (layout.rows or self._starts_with_rows):
            return None
        used = 0 if self._starts_with_rows else layout.title_lines
        text.advance(sum(map(len, lines[:used])), used)
        table = Table(list(self.column_names or ()), layout.delimiter, layout.spaced, None)
        where = f"{text.path}, line {text.line}"
        if self.header:
            errors = "replace" if self.column_names else "strict"
            reader = self.split(table, (x.decode(text.encoding, errors) for x in lines[used:]))
            try:
                cells = next(reader)
            except UnicodeError as error:
                raise ValueError(f"{where}: {text.undecodable(error)}") from None
            except csv.Error as error:
                raise ValueError(f"{where}: {bad_quotes(error)}, or skip_rows=") from None
            text.advance(sum(map(len, lines[used : used + reader.line_num])), reader.line_num)
            used += reader.line_num
            table.names = table.names or _names(cells, where)
        folded = [name.casefold() for name in table.names]
        for column, _ in self.types:
            if column not in table.names and folded.count(column.casefold()) == 1:
                table.names[folded.index(column.casefold())] = column
        if len(table.names) == 1 and table.names[0] in dict(self.types) and self.delimiter is None:
            table.delimiter = "\t"  # The commas in a lone column of numbers are theirs.
            layout.rows[:] = [[line.strip('"\r\n')] for line in sample[layout.title_lines :]]
        table.usual_mark = self._usual_mark(table, layout.rows[self.header :])
        return table, used

    def _usual_mark(self, table: Table, rows: list[list[str]]) -> str | None:
        """The decimal mark that the typed cells show; "?" for a point by default only."""
        types = dict(self.types)
        columns = [
            i for i, name in enumerate(table.names) if types.get(name) in (int, float, Decimal)
        ]
        cells = {row[i] for row in rows for i in columns if i < len(row)}
        found = [readings(cell) for cell in cells if not cell.isdecimal()]
        marks = {mark for cell in found if len(cell) == 1 for mark in cell}
        if len(marks) == 1:
            return marks.pop()
        return None if marks or table.delimiter == ";" else "?"


def _names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while len(names) > 1 and not names[-1]:  # Spreadsheets save columns that were merely touched.
        names.pop()
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"{where}: the header has duplicate names, {brief(repeated)}; pass column_names= to "
            "name the columns yourself, with header=False if this line is data, or skip_rows= if "
            "the header is further down"
        )
    return names
