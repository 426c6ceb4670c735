"""Turns the lines below a header into rows. This is what defines the values and errors."""

import csv
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from aiodata.formats.base.format import BLOCK_BYTES, END, Block, brief, too_large
from aiodata.formats.base.text import LINE_END, RUN_BYTES, Overflow, Text
from aiodata.formats.csv.options import CsvOptions, Table, converter
from aiodata.log import advise

if TYPE_CHECKING:
    from aiodata.formats.csv.columns import ColumnParser

# Shorter runs do not pay for a call of pyarrow, or for its import.
_FEWEST_ARROW_BYTES = 4 << 10
_FEWEST_IMPORTING_BYTES = 192 << 10


def bad_quotes(error: csv.Error) -> str:
    problem = "never closed" if _is_unfinished(error) else f"out of place ({error})"
    return (
        rf"a quote is {problem}; if a backslash escapes quotes, pass escapechar='\\'; if they are "
        "plain text in this file, pass quoting=False"
    )


def _is_unfinished(error: csv.Error) -> bool:
    return str(error) == "unexpected end of data"


class Rows:
    def __init__(
        self, file_format: CsvOptions, table: Table, text: Text, added: dict[str, Any]
    ) -> None:
        """`added` are the columns that the file lacks, with their values."""
        self._format, self._table, self._text, self._added = file_format, table, text, added
        self._saved_table = list(dataclasses.astuple(table))
        self._converters = [
            (column, converter(kind, file_format.decimal, table.usual_mark))
            for column, kind in file_format.types
            if kind is not str and column not in added
        ]
        #: Lines that wait for the end of a quoted field.
        self._waiting: list[bytes] = []
        # A batch that spans two blocks of columns is copied, so long blocks save time.
        self._long_run = 2 * text.content.block_bytes
        #: The line of the first row of empty cells, if the user has not said what those are.
        self._empty_line = 0
        # In a single column of text, such a row is only a blank line.
        self._may_be_nulls = len(table.names) > 1 or bool(self._converters)

    def blocks(self, runs: Iterator[bytes | Overflow]) -> Iterator[Block]:
        text = self._text
        held = retry_at = 0
        halves: list[bytes] = []  # Of a long run that pyarrow declined; the next one is last.
        while (run := halves.pop() if halves else next(runs, None)) is not None:
            if isinstance(run, Overflow):
                yield from self._parse(last=False)
                if self._waiting:
                    yield self._row_too_large([])
                for block in text.step_over(run):
                    yield dataclasses.replace(block, end=self._position())
                held = retry_at = 0
                continue
            if held <= BLOCK_BYTES and (columns := self._as_columns(run)):
                yield columns
                held, retry_at = sum(map(len, self._waiting)), 0
                continue
            # Dicts take far more memory than columns, and pyarrow may take one of the halves.
            middle = LINE_END.search(run, len(run) // 2) if len(run) > 2 * RUN_BYTES else None
            if middle and middle.end() < len(run):
                halves += run[middle.end() :], run[: middle.end()]
                continue
            self._waiting += run.splitlines(keepends=True)
            held += len(run)
            # Trying again only at twice the size keeps the work on a long field linear.
            if held >= retry_at or (text.content.live and b'"' in run):
                yield from self._parse(last=False)
                held = sum(map(len, self._waiting))
                retry_at = min(2 * held, text.limit + 1)
        yield from self._parse(last=not text.content.damage)
        if self._empty_line:
            advise(
                f"{text.path}, line {self._empty_line}: rows of only empty cells "
                "are skipped; pass keep_empty_rows=True to keep them, or False to skip them quietly"
            )

    def _as_columns(self, run: bytes) -> Block | None:
        """The waiting lines and `run` as a block of columns, if pyarrow can read them."""
        text = self._text
        fewest = _FEWEST_ARROW_BYTES if "pyarrow" in sys.modules else _FEWEST_IMPORTING_BYTES
        refuses_a_row = self._empty_line and self._may_be_nulls
        if len(run) < fewest or text.content.live or refuses_a_row or not self._column_parser:
            return None
        run = b"".join([*self._waiting, run])
        parsed = self._column_parser.parse(run)
        text.run_bytes = self._long_run if parsed else RUN_BYTES
        if parsed is None:
            return None
        text.content.block_bytes = self._long_run
        self._waiting = run[parsed.size :].splitlines(keepends=True)
        text.advance(parsed.size, parsed.lines)
        return Block(parsed.rows, self._position())

    @cached_property
    def _column_parser(self) -> "ColumnParser | None":
        try:
            from aiodata.formats.csv.columns import ColumnParser, can_parse
        except ImportError:
            return None
        if not can_parse(self._format, self._table):
            return None
        return ColumnParser(self._format, self._table, self._text.encoding, self._added)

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
        typed = bool(self._converters or self._format.null_values or self._added)
        comment = self._format.comment
        records: list[Any] = []
        first = 0  # Where the next row starts.
        settled = 0  # The line that the position stands at.
        doomed = 0  # A quote that is open at the start of an earlier line is known to end badly.
        problem = ""

        def settle(line: int) -> None:
            nonlocal settled
            text.advance(ends[line] - ends[settled], line - settled)
            settled = line

        def without_remarks(line: int) -> str:
            """The reader asks for a line when it needs it, so `first` tells if a row starts."""
            if line == first and decoded[line].startswith(comment or ()):
                remarks.add(line)
                return "\n"
            return decoded[line]

        remarks: set[int] = set()
        line_at = without_remarks if comment else decoded.__getitem__
        while first < len(lines):
            base = first
            stop = base + 1 if base + 1 < doomed else len(lines)
            reader = self._format.split(self._table, map(line_at, range(base, stop)))
            try:
                for row in reader:
                    if not row and first in remarks:
                        first += 1
                        continue
                    if checked:
                        after = base + reader.line_num
                        if after > first + 1 and ends[after] - ends[first] > text.limit:
                            raise csv.Error("too large")
                        for line in filter(undecodable.__contains__, range(first, after)):
                            raise ValueError(text.undecodable(undecodable[line]))
                    if (len(row) == width and row[0].strip()) or self._fit(row, decoded[first]):
                        if self._empty_line and self._may_be_nulls:
                            break
                        record = dict(zip(names, row, strict=False))
                        records.append(self._convert(record) if typed else record)
                    elif self._format.keep_empty_rows is None and self._has_cells(row):
                        self._empty_line = self._empty_line or text.line + first - settled
                    first = base + reader.line_num
                else:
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
                    doomed, problem = after, bad_quotes(error)
                # The lines that a stray quote swallowed may be good rows.
                damage = text.error(problem if _is_unfinished(error) else bad_quotes(error))
                first += 1
            except ValueError as error:
                settle(first)
                damage, first = text.error(str(error)), base + reader.line_num
                damage.__cause__ = error.__cause__
            else:
                settle(first)
                yield Block(records, self._position())
                raise ValueError(
                    f"{text.path}, line {self._empty_line}: this row has only empty cells; pass "
                    "keep_empty_rows=True if it is a row of nulls, or keep_empty_rows=False if it "
                    "only sets other rows apart"
                )
            settle(first)
            yield Block(records, self._position(), damage, lost_one=True)
            records = []
        settle(first)
        if records:
            yield Block(records, self._position())

    def _has_cells(self, blank_row: list[str]) -> bool:
        """In a single column, a null is written as a blank line."""
        return len(blank_row) > 1 or len(self._table.names) == 1

    def _fit(self, row: list[Any], line: str) -> bool:
        """Make `row` as wide as the header, or return False if it is blank."""
        if not "".join(row).strip() and '"' not in line:
            if not (self._format.keep_empty_rows and self._has_cells(row)):
                return False
            row += [""] * (len(self._table.names) - len(row))
        width = len(self._table.names)
        if not self._format.allow_ragged and (len(row) < width or "".join(row[width:]).strip()):
            mark = next((mark for mark in ("#", "//") if line.startswith(mark)), None)
            remark = f"if it is a remark, pass comment={mark!r}, or else " if mark else ""
            raise ValueError(
                f"the row has {len(row)} fields, but there are {width} columns; {remark}check "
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
        record.update(self._added)
        return record


def _decode(lines: list[bytes], encoding: str) -> tuple[list[str], dict[int, UnicodeError]]:
    """Decode every line as well as it can be, and say which ones had faults."""
    decoded: list[str] = []
    faults: dict[int, UnicodeError] = {}
    for line in lines:
        try:
            decoded.append(line.decode(encoding))
        except UnicodeError as error:
            faults[len(decoded)] = error.with_traceback(None)
            decoded.append(line.decode(encoding, "replace"))
    return decoded, faults
