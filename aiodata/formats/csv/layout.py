"""Finds the delimiter and the header row from the first lines of a CSV file."""

import csv
import re
from collections.abc import Collection
from typing import NamedTuple

from aiodata.formats.csv.types import readings

DELIMITERS = ",;\t|"

_MAX_TITLE_ROWS = 10
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[\r\n]*', re.IGNORECASE)


class Layout(NamedTuple):
    delimiter: str
    #: Whether a space follows each delimiter.
    spaced: bool
    #: How many lines stand above the header.
    title_lines: int
    #: The header and the rows below it, as far as they were looked at.
    rows: list[list[str]]
    #: False if the title may as well be the top of a single column.
    sure: bool = True
    #: Whether the title is a single cell with nothing between it and the header.
    bare_title: bool = False
    #: What to tell the user if it is only likely that the title is one.
    doubt: str | None = None


def find_layout(
    lines: list[str],
    delimiter: str | None,
    *,
    find_title: bool,
    known_names: Collection[str],
    preferred: str | None,
) -> Layout:
    """Choose the delimiter under which most rows are as wide as the header.

    Raises `ValueError` if two fit equally well and neither is `preferred`.
    """
    above = 0
    if find_title and lines and (hint := _EXCEL_HINT.fullmatch(lines[0])):
        delimiter, lines, above = delimiter or hint[1], lines[1:], 1
    scored = []
    for candidate in delimiter or DELIMITERS:
        layout = _layout(lines, candidate, find_title, known_names)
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
    choice = (
        "this may be a title above a table or the header of a single column; pass "
        f"skip_rows={layout.title_lines + above} for the first, or skip_rows=0 and a "
        "delimiter= that does not occur for the second"
    )
    if not layout.sure:
        raise ValueError(choice)
    if layout.bare_title and not (delimiter or known_names or _header_stands_out(layout.rows)):
        # A name such as "tags" above cells such as "red|blue" is no likelier to be a title.
        top = next(line for line in lines if line.strip()).strip('"\r\n ')
        if top.isidentifier() and top.islower() and layout.delimiter in ";|":
            raise ValueError(choice)
        layout = layout._replace(doubt=f"taken for a title and skipped, but {choice}")
    if not best and preferred and not delimiter:
        layout = _layout(lines, preferred, find_title, known_names)
    return layout._replace(title_lines=layout.title_lines + above)


def _layout(lines: list[str], delimiter: str, find_title: bool, names: Collection[str]) -> Layout:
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
    # Cells such as "Smith, John" or "red;blue" look like a table too, but not such a tidy one.
    tidy = not spaced and sum(len(row) == gaps + 1 for row in table) >= 0.9 * len(table)
    set_apart = rows[header][2] or len(rows[0][1]) > 1
    bare = header > 0 and not set_apart
    return Layout(delimiter, spaced, line, table, not bare or tidy or bool(names), bare)


def _header_stands_out(rows: list[list[str]]) -> bool:
    """Whether some column has a name at its top, and only numbers or dates below it."""
    for top, *below in zip(*(row for row in rows if len(row) == len(rows[0])), strict=True):
        cells = [cell for cell in below if cell.strip()]
        if cells and all(map(_is_figure, cells)) and not _is_figure(top):
            return True
    return False


def _is_figure(cell: str) -> bool:
    return cell.strip()[:1].isdigit() or bool(readings(cell))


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
        set_off = after_blank and max(filled[:index]) < filled[index]
        below = [len(cells) for _, cells, _ in rows[index + 1 :]]
        if (one_cell or set_off) and _is_header(row) and 2 * below.count(len(row)) >= len(below):
            return index if below or after_blank or len(above[-1]) == len(row) else 0
    return 0


def _is_header(row: list[str]) -> bool:
    cells = [cell for cell in row if cell.strip()]
    return 2 * sum(1 for cell in cells if readings(cell)) < len(cells)
