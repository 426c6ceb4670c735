"""The arguments of `read_csv`, and how they split a line and turn its cells into values."""

import csv
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from math import isinf
from typing import Any

from aiodata import arguments
from aiodata.arguments import NO_EFFECT
from aiodata.formats.base.format import MAX_RECORD_BYTES, brief
from aiodata.formats.base.rows import Partitions
from aiodata.formats.base.text import check_encoding

Converter = Callable[[str], Any]

TRUTH = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0"], False),
}
_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c", "--+.,")
_SPACED_GROUP = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}(?!\d))")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_SPECIAL = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_MAX_INT_DIGITS = 4300
_TSV_NAME = re.compile(r"\.(tsv|tab)([.?-][^/\\]*)?$", re.IGNORECASE)


def check_delimiter(delimiter: str | None, name: str = "delimiter") -> None:
    if not isinstance(delimiter, str | None):
        raise TypeError(f"{name} must be a string, got {delimiter!r}")
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise ValueError(
            f"{name} must be one character, not a quote or a line end, got {delimiter!r}"
        )


def delimiter_of_name(path: str) -> str | None:
    return "\t" if _TSV_NAME.search(path) else None


@dataclass
class Table:
    """What the top of a file said. It travels in every position, so a resume need not look."""

    names: list[str]
    delimiter: str
    spaced: bool
    usual_mark: str | None


@dataclass(frozen=True)
class CsvOptions:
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
    keep_empty_rows: bool | None = None
    escapechar: str | None = None
    comment: str | None = None
    partitions: Partitions = ()
    #: Whether a first row that looks like data is refused. It changes no row that is given.
    checks_header: bool = field(default=False, metadata=NO_EFFECT)

    def __post_init__(self) -> None:
        for column, kind in self.types:
            if not isinstance(column, str) or not callable(kind):
                raise TypeError(
                    f"types must map column names to types or functions, got {column!r}: {kind!r}"
                )
        check_delimiter(self.delimiter)
        check_delimiter(self.escapechar, "escapechar")
        if self.escapechar is not None and self.escapechar == self.delimiter:
            raise ValueError(f"escapechar and delimiter must differ, got {self.delimiter!r}")
        if self.comment is not None and not (
            isinstance(self.comment, str) and self.comment.strip()
        ):
            raise ValueError(f"comment must be the text that starts a remark, got {self.comment!r}")
        arguments.optional_flag("keep_empty_rows", self.keep_empty_rows)
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.', ',' or None, got {self.decimal!r}")
        for flag in ("header", "allow_ragged", "quoting"):
            arguments.flag(flag, getattr(self, flag))
        if not self.header and self.column_names is None:
            raise ValueError("header=False needs column_names, got None")
        arguments.optional_integer("skip_rows", self.skip_rows, 0)
        check_encoding(self.encoding)

    def split(self, table: Table, lines: Iterable[str]) -> Any:
        """A `csv.reader` of `lines`."""
        if escape := self.escapechar:
            # The csv module drops an escape before any character. Spark leaves C:\dir as it is.
            special = re.escape(escape + '"' + ("" if self.quoting else table.delimiter + "\r\n"))
            escaped = re.compile(f"({re.escape(escape)}[{special}])|{re.escape(escape)}")
            lines = (escaped.sub(lambda found: found[1] or found[0] * 2, line) for line in lines)
        return csv.reader(
            lines,
            delimiter=table.delimiter,
            skipinitialspace=table.spaced,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            escapechar=escape,
            strict=True,
        )


def readings(cell: str) -> dict[str, str]:
    """Map each decimal mark under which `cell` is a number to that number as Python spells it."""
    cell = _SPACED_GROUP.sub("", cell.strip()).translate(_SIGNS)
    return {
        mark: cell.replace(group, "").replace(mark, ".")
        for mark, group in (".,", ",.")
        if _NUMBERS[mark].fullmatch(cell) or _SPECIAL.fullmatch(cell)
    }


def converter(kind: Converter, decimal: str | None, usual: str | None) -> Converter:
    """Return the function that reads a cell of a typed column; an empty cell gives None.

    `decimal` is the mark that the user named. `usual` is the one that the file is seen to use,
    and settles only the cells that could be read either way.
    """

    def number(cell: str) -> str:
        found = readings(cell)
        if decimal is None and len(set(found.values())) > 1:
            # A point in a file of commas and tabs is a decimal point; 1,234 is never that sure.
            if usual is None or (usual == "?" and "," in cell):
                raise ValueError(
                    f"{cell!r} may be {found['.']} or {found[',']}; pass decimal='.' or decimal=','"
                )
            return found["," if usual == "," else "."]
        for mark in decimal or ".,":
            if mark in found:
                return found[mark]
        marked = f" with decimal={decimal!r}" if found else ""
        raise ValueError(f"{brief(cell)} is not a number{marked}; see types= and null_values=")

    points_are_decimal = (decimal or usual) in (".", "?")

    def to_float(cell: str) -> float:
        plain = "_" not in cell and (points_are_decimal or "." not in cell)
        try:
            value = float(cell) if plain else None
        except ValueError:
            value = None
        if value is None:
            value = float(number(cell))
        if isinf(value) and "inf" not in cell.lower():
            raise ValueError(f"{brief(cell)} is too large for a float; read it as a Decimal")
        return value

    def to_int(cell: str) -> int:
        if cell.isdecimal():
            return int(cell)
        value = to_decimal(cell)
        if not value.is_finite() or value.adjusted() > _MAX_INT_DIGITS or value != int(value):
            raise ValueError(f"{brief(cell)} is not a whole number; see types= and decimal=")
        return int(value)

    def to_decimal(cell: str) -> Decimal:
        try:
            return Decimal(number(cell))
        except ArithmeticError:
            raise ValueError(f"{brief(cell)} is out of range") from None

    def to_bool(cell: str) -> bool:
        try:
            return TRUTH[cell.strip().lower()]
        except KeyError:
            raise ValueError(f"{brief(cell)} is not true or false; see types=") from None

    own: dict[Any, Converter] = {float: to_float, int: to_int, Decimal: to_decimal, bool: to_bool}
    return own.get(kind, kind) if isinstance(kind, type) else kind
