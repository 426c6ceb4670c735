"""The arguments of `read_csv`, and what the top of a file adds to them."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from aiodata import arguments
from aiodata.arguments import NO_EFFECT
from aiodata.formats.base.format import MAX_RECORD_BYTES
from aiodata.formats.base.rows import Partitions
from aiodata.formats.base.text import check_encoding
from aiodata.formats.csv.types import Converter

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
