"""Finds the delimiter and the header row from the first lines of a CSV file."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import NamedTuple

from aiodata.formats.base.format import brief
from aiodata.formats.csv.options import readings

DELIMITERS = ",;\t|"

_MAX_TITLE_ROWS = 10
_COMPARED_ROWS = 20
_YEAR = re.compile(r"(19|20)[0-9]{2}")
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[\r\n]*', re.IGNORECASE)


class Layout(NamedTuple):
    delimiter: str
    #: Whether a space follows each delimiter.
    spaced: bool
    #: How many lines stand above the header.
    title_lines: int
    #: The header and the rows below it, as far as they were looked at.
    rows: list[list[str]]
    #: Whether what stands above the header could as well be the header.
    in_doubt: bool = False


def find_layout(
    lines: list[str],
    delimiter: str | None,
    *,
    find_title: bool,
    checks_header: bool,
    known_names: Collection[str],
    preferred: str | None,
) -> Layout:
    """Choose the delimiter under which most rows are as wide as the header.

    Raises `ValueError` if two fit equally well and neither is `preferred`, and wherever a guess at
    the title or the header could cost a row.
    """
    above = 0
    if find_title and lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        delimiter, lines, above = delimiter or hint[1], lines[1:], 1
    scored = []
    for candidate in delimiter or DELIMITERS:
        is_likely = bool(delimiter) or candidate in (preferred or ",\t")
        layout = _layout(lines, candidate, find_title, known_names, is_likely)
        width = len(layout.rows[0]) if layout.rows else 0
        fitting = sum(len(row) == width for row in layout.rows)
        misfits = len(layout.rows) - fitting
        score = (fitting, -misfits, -layout.title_lines, candidate == preferred, width)
        scored.append((score if width > 1 else (), layout))
    best, layout = max(scored, key=lambda pair: pair[0])
    tied = [other.delimiter for score, other in scored if score == best]
    if best and len(tied) > 1:
        choices = " or ".join(f"delimiter={candidate!r}" for candidate in tied)
        raise ValueError(f"more than one delimiter fits the rows; pass {choices}")
    if not best and find_title and not known_names and (title := _title_of_one_column(lines)):
        layout = layout._replace(title_lines=title, in_doubt=True)
    elif not best and preferred and not delimiter:
        layout = _layout(lines, preferred, find_title, known_names, True)
    if layout.rows and not _has_names(layout.rows[0], known_names):
        _check_header(layout, above, checks_header)
    return layout._replace(title_lines=layout.title_lines + above)


def _title_of_one_column(lines: list[str]) -> int:
    """How many lines at the top look like a title. No width tells them from the header."""
    marked = len(list(takewhile(lambda line: line.startswith(("# ", "```")), lines[:-1])))
    is_set_off = len(lines) > 2 and " " in lines[0].strip() and lines[1].strip() in ("", '""')
    return marked or 2 * is_set_off


def _check_header(layout: Layout, above: int, checks_header: bool) -> None:
    is_data = checks_header and _looks_like_data(layout.rows)
    if layout.in_doubt or (is_data and layout.title_lines):
        raise ValueError(
            "this may be a title above the table, or its header. For a title, pass "
            f"skip_rows={layout.title_lines + above}. For the header of a single column, pass "
            "skip_rows=0 and a delimiter= that does not occur. For one that lacks names, pass "
            f"skip_rows={above + 1}, header=False and column_names="
        )
    if is_data:
        raise ValueError(
            f"the first row, {brief(layout.rows[0])}, looks like the rows below it; if it is data, "
            "pass header=False and column_names=, and if it names the columns, header=True"
        )


def _layout(
    lines: list[str], delimiter: str, find_title: bool, names: Collection[str], is_likely: bool
) -> Layout:
    rows = _rows(lines, delimiter, spaced=True)
    header = _header_index(rows, names) if find_title else 0
    if not rows:
        return Layout(delimiter, False, 0, [])
    line = rows[header][0]
    gaps = len(rows[header][1]) - 1
    spaced = delimiter != " " and 0 < gaps <= lines[line].count(delimiter + " ")
    if spaced:  # The spaces that were counted may be inside quoted names.
        as_written = _rows(lines[line : line + 1], delimiter, spaced=False)[0][1]
        spaced = all(cell.startswith(" ") for cell in as_written[1:])
    table = [row for _, row, _ in _rows(lines[line:], delimiter, spaced)]
    in_doubt = False
    if find_title and not header:  # A line of only delimiters may be a header without names.
        in_doubt = line == 1 and lines[0].count(delimiter) == gaps > 0 and not _stands_out(table)
    elif header and not rows[header][2] and not (title := rows[0][1][0].strip()).startswith("#"):
        # Cells such as "Smith, John" or "red;blue" look like a table too, but not such a tidy one.
        is_bare = len(rows[0][1]) == 1
        is_tidy = not spaced and sum(len(row) == gaps + 1 for row in table) >= 0.9 * len(table)
        reads_as_title = len(title.split()) > 1 and (is_likely or not is_bare)
        in_doubt = (is_bare and not is_tidy) or not (reads_as_title or _stands_out(table))
    return Layout(delimiter, spaced, line, table, in_doubt)


def _has_names(row: list[str], names: Collection[str]) -> bool:
    return not {cell.strip().casefold() for cell in row}.isdisjoint(map(str.casefold, names))


def _kind(cell: str) -> str:
    """Text, or one of the kinds of figure."""
    if _YEAR.fullmatch(cell):
        return "year"
    return "number" if readings(cell) else "date or code" if cell[0].isdigit() else "text"


def _figure_columns(rows: list[list[str]]) -> Iterator[bool]:
    """For each column of figures, whether its first cell is of their kind."""
    for column in zip(*(row for row in rows if len(row) == len(rows[0])), strict=True):
        top, *below = map(str.strip, column)
        kinds = set(map(_kind, [*filter(None, below)][:_COMPARED_ROWS]))
        if top and kinds and "text" not in kinds:
            yield _kind(top) in kinds


def _stands_out(rows: list[list[str]]) -> bool:
    """Whether the first row is surely a header."""
    return not all(_figure_columns(rows))


def _looks_like_data(rows: list[list[str]]) -> bool:
    names = [cell.strip() for cell in rows[0] if cell.strip()]
    are_places = names == list(map(str, range(len(names))))  # as pandas names columns without any
    if are_places or all(_kind(name) == "text" for name in names):
        return False
    return not _stands_out(rows) and any(_figure_columns(rows))


def _rows(lines: list[str], delimiter: str, spaced: bool) -> list[tuple[int, list[str], bool]]:
    """Return the rows that are not blank: first line, cells, and whether a blank row is above."""
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=spaced and delimiter != " ", strict=True
    )
    rows, after_blank = [], False
    while (line := reader.line_num) < len(lines):
        try:
            row = next(reader)
        except csv.Error:
            row = [lines[line]]
        blank = not "".join(row).strip() and '"' not in lines[line]
        if not blank:
            rows.append((line, row, after_blank))
        after_blank = blank
    return rows


def _header_index(rows: list[tuple[int, list[str], bool]], names: Collection[str]) -> int:
    """Return the index of the first row that is not a title, or 0 if that is not clear."""
    filled = [sum(1 for cell in row if cell.strip()) for _, row, _ in rows]
    for index, (_, row, after_blank) in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        if names and {n.casefold() for n in names} <= {cell.strip().casefold() for cell in row}:
            return index
        if not index or filled[index] < 2:
            continue
        # A title is one cell at the left, or narrow rows that a blank one sets off from the table.
        above = [cells for _, cells, _ in rows[:index]]
        one_cell = all(filled[i] == 1 and above[i][0].strip() for i in range(index))
        if all(cells[0].startswith("#") for cells in above) and not row[0].startswith("#"):
            one_cell = one_cell or _stands_out([cells for _, cells, _ in rows[index:]])
        set_off = after_blank and max(filled[:index]) < filled[index]
        below = [len(cells) for _, cells, _ in rows[index + 1 :]]
        is_header = 2 * sum(1 for cell in row if readings(cell)) < filled[index]
        if (one_cell or set_off) and is_header and 2 * below.count(len(row)) >= len(below):
            return index if below or after_blank or len(above[-1]) == len(row) else 0
    return 0
