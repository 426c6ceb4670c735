"""Reads delimited text with a header row."""

import csv
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar

from aiodata import arguments
from aiodata.formats.base.blocks import END, MAX_RECORD_BYTES, Block, brief, check_names, too_large
from aiodata.formats.base.content import Content
from aiodata.formats.base.format import Format
from aiodata.formats.base.text import Overflow, Text, check_encoding
from aiodata.formats.csv.layout import find_layout
from aiodata.formats.csv.types import Converter, converter, readings

_SAMPLE_LINES = 100
_SAMPLE_BYTES = 1 << 20
_TSV_NAME = re.compile(r"\.(tsv|tab)([.?-][^/\\]*)?$", re.IGNORECASE)


def check_delimiter(delimiter: str | None) -> None:
    if not isinstance(delimiter, str | None):
        raise TypeError(f"delimiter must be a string, got {delimiter!r}")
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise ValueError(
            f"delimiter must be one character, not a quote or a line end, got {delimiter!r}"
        )


def delimiter_of_name(path: str) -> str | None:
    return "\t" if _TSV_NAME.search(path) else None


@dataclass(frozen=True, repr=False)
class Csv(Format):
    name: ClassVar[str] = "csv"
    types: tuple[tuple[str, Converter], ...] = ()
    delimiter: str | None = None
    decimal: str | None = None
    null_values: tuple[str, ...] = ()
    column_names: tuple[str, ...] | None = None
    header: bool = True
    skip_rows: int | None = None
    allow_ragged: bool = False
    quoting: bool = True
    encoding: str | None = None
    max_record_bytes: int = MAX_RECORD_BYTES

    def __post_init__(self) -> None:
        for column, kind in self.types:
            if not isinstance(column, str) or not callable(kind):
                raise TypeError(
                    f"types must map column names to types or functions, got {column!r}: {kind!r}"
                )
        check_delimiter(self.delimiter)
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.', ',' or None, got {self.decimal!r}")
        check_names("column_names", self.column_names)
        for flag in ("header", "allow_ragged", "quoting"):
            arguments.flag(flag, getattr(self, flag))
        if not self.header and self.column_names is None:
            raise ValueError("header=False needs column_names, got None")
        if self.skip_rows is not None:
            arguments.integer("skip_rows", self.skip_rows, 0)
        check_encoding(self.encoding)
        arguments.integer("max_record_bytes", self.max_record_bytes, 1)

    def __repr__(self) -> str:
        # A function's own repr holds its address, which differs between processes.
        shown = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        shown["types"] = {
            column: getattr(kind, "__qualname__", type(kind).__qualname__)
            for column, kind in self.types
        }
        return f"Csv({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def decode(self, content: Content, start: Any) -> Iterator[Block]:
        # The csv module has one limit for the whole process, of 128 KiB. It is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), min(self.max_record_bytes, 2**31 - 1)))
        text = Text(content, self.encoding, self.max_record_bytes, start and start[:-1])
        runs = text.runs()
        if start is not None:
            table = _Table(*start[-1])
        else:
            lines, gaps = _first_lines(text, runs, self.skip_rows or 0)
            if gaps and not lines:
                raise ValueError(f"{text.path}, line {text.line}: {too_large(text.limit)}")
            found = self._find_table(text, lines)
            if found is None:
                return
            table, used = found
            runs = itertools.chain([b"".join(lines[used:])], gaps, runs)
        yield from _Rows(self, table, text).blocks(runs)

    def _find_table(self, text: Text, lines: list[bytes]) -> "tuple[_Table, int] | None":
        """Read the header from `lines`, and return what it says and how many lines it took."""
        sizes = itertools.accumulate(map(len, lines[:_SAMPLE_LINES]), initial=0)
        count = sum(size < _SAMPLE_BYTES for size in sizes)
        sample = [line.decode(text.encoding, "replace") for line in lines[:count][:_SAMPLE_LINES]]
        try:
            layout = find_layout(
                sample if self.quoting else [line.replace('"', "'") for line in sample],
                self.delimiter,
                find_title=self.skip_rows is None and self.header,
                known_names=() if self.column_names else [column for column, _ in self.types],
                preferred=delimiter_of_name(text.path),
            )
        except ValueError as error:
            raise ValueError(f"{text.path}, line {text.line}: {error}") from None
        if not layout.rows:
            return None
        used = layout.title_lines
        text.advance(sum(map(len, lines[:used])), used)
        table = _Table(list(self.column_names or ()), layout.delimiter, layout.spaced, None)
        where = f"{text.path}, line {text.line}"
        if self.header:
            errors = "replace" if self.column_names else "strict"
            reader = _reader(self, table, (x.decode(text.encoding, errors) for x in lines[used:]))
            try:
                cells = next(reader)
            except UnicodeError as error:
                raise ValueError(f"{where}: {text.undecodable(error)}") from None
            except csv.Error as error:
                raise ValueError(f"{where}: {_bad_quotes(error)}, or skip_rows=") from None
            text.advance(sum(map(len, lines[used : used + reader.line_num])), reader.line_num)
            used += reader.line_num
            table.names = table.names or _names(cells, where)
        folded = [name.casefold() for name in table.names]
        for column, _ in self.types:
            if column not in table.names and folded.count(column.casefold()) == 1:
                table.names[folded.index(column.casefold())] = column
        if missing := [column for column, _ in self.types if column not in table.names]:
            raise ValueError(
                f"{where}: types names {missing}, but the columns are {brief(table.names)}; "
                "check types=, delimiter= and skip_rows="
            )
        if len(table.names) == 1 and self.types and self.delimiter is None:
            table.delimiter = "\t"  # The commas in a lone column of numbers are theirs.
            layout.rows[:] = [[line.strip('"\r\n')] for line in sample[layout.title_lines :]]
        table.usual_mark = self._usual_mark(table, layout.rows[self.header :])
        return table, used

    def _usual_mark(self, table: "_Table", rows: list[list[str]]) -> str | None:
        """The decimal mark that the typed cells show; "?" for a point by default only."""
        columns = [table.names.index(n) for n, kind in self.types if kind in (int, float, Decimal)]
        found = [readings(row[i]) for row in rows for i in columns if i < len(row)]
        marks = {mark for cell in found if len(cell) == 1 for mark in cell}
        if len(marks) == 1:
            return marks.pop()
        return None if marks or table.delimiter == ";" else "?"


@dataclass
class _Table:
    """What the top of a file said. It travels in every position, so a resume need not look."""

    names: list[str]
    delimiter: str
    spaced: bool
    usual_mark: str | None


def _first_lines(
    text: Text, runs: Iterator[bytes | Overflow], skip: int
) -> tuple[list[bytes], list[Overflow]]:
    """Drop `skip` lines and blank ones, then return enough lines to judge the layout by."""
    lines: list[bytes] = []
    size = 0
    for run in runs:
        if isinstance(run, Overflow):
            return lines, [run]
        for line in run.splitlines(keepends=True):
            if skip or not (lines or line.strip()):
                text.advance(len(line), 1)
                skip = max(skip - 1, 0)
            else:
                lines.append(line)
                size += len(line)
        if len(lines) >= (2 if text.content.live else _SAMPLE_LINES) or size >= _SAMPLE_BYTES:
            break
    return lines, []


def _reader(file_format: Csv, table: _Table, lines: Iterable[str]) -> Any:
    return csv.reader(
        lines,
        delimiter=table.delimiter,
        skipinitialspace=table.spaced,
        quoting=csv.QUOTE_MINIMAL if file_format.quoting else csv.QUOTE_NONE,
        strict=True,
    )


def _names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while len(names) > 1 and not names[-1]:  # Spreadsheets save columns that were merely touched.
        names.pop()
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"{where}: the header has duplicate names, {brief(repeated)}; pass column_names= to "
            "name the columns yourself, or skip_rows= if the header is further down"
        )
    return names


def _bad_quotes(error: csv.Error) -> str:
    problem = (
        "a quote is never closed" if _is_unfinished(error) else f"a quote is out of place ({error})"
    )
    return f"{problem}; if quotes are plain text in this file, pass quoting=False"


def _is_unfinished(error: csv.Error) -> bool:
    return str(error) == "unexpected end of data"


class _Rows:
    """Turns the lines below the header into dicts."""

    def __init__(self, file_format: Csv, table: _Table, text: Text) -> None:
        self._format, self._table, self._text = file_format, table, text
        self._saved_table = list(dataclasses.astuple(table))
        self._converters = [
            (column, converter(kind, file_format.decimal, table.usual_mark))
            for column, kind in file_format.types
            if kind is not str
        ]
        #: Lines that wait for the end of a quoted field.
        self._waiting: list[bytes] = []

    def blocks(self, runs: Iterator[bytes | Overflow]) -> Iterator[Block]:
        text = self._text
        held = retry_at = 0
        for run in runs:
            if isinstance(run, Overflow):
                yield from self._parse(last=False)
                if self._waiting:
                    yield self._row_too_large([])
                for block in text.step_over(run):
                    yield dataclasses.replace(block, end=self._position())
                held = retry_at = 0
                continue
            self._waiting += run.splitlines(keepends=True)
            held += len(run)
            # Trying again only at twice the size keeps the work on a long field linear.
            if held >= retry_at or (text.content.live and b'"' in run):
                yield from self._parse(last=False)
                held = sum(map(len, self._waiting))
                retry_at = min(2 * held, text.limit + 1)
        yield from self._parse(last=not text.content.damage)

    def _position(self) -> list[Any]:
        return [*self._text.position(), self._saved_table]

    def _row_too_large(self, records: list[Any]) -> Block:
        # Nothing tells where such a row ends, so the file does.
        problem = f"{too_large(self._text.limit)}; or a quote is never closed, see quoting="
        return Block(records, END, self._text.error(problem))

    def _parse(self, *, last: bool) -> Iterator[Block]:
        text, names = self._text, self._table.names
        lines, self._waiting = self._waiting, []
        decoded, undecodable = _decode(lines, text.encoding)
        ends = [0, *itertools.accumulate(map(len, lines))]
        width = len(names)
        checked = bool(undecodable) or ends[-1] > text.limit
        typed = bool(self._converters or self._format.null_values)
        records: list[Any] = []
        first = 0  # Where the next row starts.
        settled = 0  # The line that the position stands at.
        doomed = 0  # A quote that is open at the start of an earlier line is known to end badly.
        problem = ""

        def settle(line: int) -> None:
            nonlocal settled
            text.advance(ends[line] - ends[settled], line - settled)
            settled = line

        while first < len(lines):
            base = first
            stop = base + 1 if base + 1 < doomed else len(lines)
            reader = _reader(self._format, self._table, map(decoded.__getitem__, range(base, stop)))
            try:
                for row in reader:
                    if checked:
                        after = base + reader.line_num
                        if after > first + 1 and ends[after] - ends[first] > text.limit:
                            raise csv.Error("too large")
                        for line in filter(undecodable.__contains__, range(first, after)):
                            raise ValueError(text.undecodable(undecodable[line]))
                    if (len(row) == width and row[0].strip()) or self._fit(row, decoded[first]):
                        record = dict(zip(names, row, strict=False))
                        records.append(self._convert(record) if typed else record)
                    first = base + reader.line_num
                continue
            except csv.Error as error:
                settle(first)
                after = base + reader.line_num
                if after > first + 1 and ends[after] - ends[first] > text.limit:
                    yield self._row_too_large(records)
                    return
                if stop == len(lines) and _is_unfinished(error) and not last:
                    self._waiting = lines[first:]
                    break
                if stop == len(lines):
                    doomed, problem = after, _bad_quotes(error)
                # The lines that a stray quote swallowed may be good rows.
                damage = text.error(problem if _is_unfinished(error) else _bad_quotes(error))
                first += 1
            except ValueError as error:
                settle(first)
                damage, first = text.error(str(error)), base + reader.line_num
                damage.__cause__ = error.__cause__
            settle(first)
            yield Block(records, self._position(), damage, lost_one=True)
            records = []
        settle(first)
        if records:
            yield Block(records, self._position())

    def _fit(self, row: list[Any], line: str) -> bool:
        """Make `row` as wide as the header, or return False if it is blank."""
        if not "".join(row).strip() and '"' not in line:
            return False
        width = len(self._table.names)
        if not self._format.allow_ragged and (len(row) < width or "".join(row[width:]).strip()):
            raise ValueError(
                f"the row has {len(row)} fields, but there are {width} columns; check "
                f"delimiter= ({self._table.delimiter!r} was used) and skip_rows=, or pass "
                "allow_ragged=True to fill short rows with None and trim long ones"
            )
        row += [None] * (width - len(row))
        return True

    def _convert(self, record: dict[str, Any]) -> dict[str, Any]:
        if null_values := self._format.null_values:
            record = {name: None if cell in null_values else cell for name, cell in record.items()}
        for column, convert in self._converters:
            cell = record[column]
            try:
                record[column] = convert(cell) if cell and not cell.isspace() else None
            except Exception as error:  # The user's own function may raise anything.
                own = not isinstance(error, ValueError)
                reason = f"{brief(cell)} gave {error!r}" if own else error
                raise ValueError(f"column {column!r}: {reason}") from (error if own else None)
        return record


def _decode(lines: list[bytes], encoding: str) -> tuple[list[str], dict[int, UnicodeError]]:
    """Decode every line as well as it can be, and say which ones had faults."""
    try:
        return [line.decode(encoding) for line in lines], {}
    except UnicodeError:
        pass
    faults: dict[int, UnicodeError] = {}
    for index, line in enumerate(lines):
        try:
            line.decode(encoding)
        except UnicodeError as error:
            faults[index] = error.with_traceback(None)
    return [line.decode(encoding, "replace") for line in lines], faults
