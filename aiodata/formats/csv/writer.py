"""Writes dicts as delimited text."""

import codecs
import csv
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiodata.formats.base.encoder import RecordEncoder, Sink, as_row, as_scalar
from aiodata.formats.base.format import brief
from aiodata.formats.base.text import unmistakable
from aiodata.formats.csv.layout import DELIMITERS
from aiodata.formats.csv.options import readings
from aiodata.formats.jsonl import to_json
from aiodata.log import advise, logger

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", *"\uff1d\uff0b\uff0d\uff20")


@dataclass(eq=False)
class CsvEncoder(RecordEncoder):
    columns: tuple[str, ...] | None
    delimiter: str
    escape_formulas: bool = True
    bom: bool = False

    def __post_init__(self) -> None:
        self._chosen = self.columns is not None
        self._escaped = 0
        self._tell: Callable[[str], None] = advise

    def begin_part(self, carried: Mapping[str, Any]) -> None:
        super().begin_part(carried)
        if carried and self.columns is None:
            self.columns = tuple(carried["columns"])
        for name, value in self.carry().items():
            if carried and carried[name] != value:
                raise ValueError(f"the earlier parts have {name}={carried[name]!r}, not {value!r}")

    def carry(self) -> dict[str, Any]:
        return {"columns": list(self.columns or ()), "delimiter": self.delimiter}

    def finish(self, sinks: Sequence[Sink]) -> None:
        super().finish(sinks)
        if self._escaped:
            self._tell(
                f"cells that a spreadsheet would run as formulas got an apostrophe in front: "
                f"{self._escaped:,}; for the exact text, pass escape_formulas=False"
            )
            self._escaped, self._tell = 0, logger.info  # A rolling writer has many parts.

    def write(self, records: list[Any], sinks: Sequence[Sink]) -> None:
        rows = [as_row(record, "write_csv") for record in records]
        if self.columns is None and rows:
            self.columns = tuple(rows[0])
            if not self.columns or not all(isinstance(name, str) for name in self.columns):
                raise ValueError(f"a row's keys must be column names, got {brief(rows[0])}")
        super().write(rows, sinks)

    def encode(self, records: list[Any], *, starts_file: bool) -> bytes:
        columns = self.columns or ()
        names, output = set(columns), io.StringIO()
        # Quotes keep a reader from taking a row for blank, or a name or a lone cell for several.
        plain = csv.writer(output, delimiter=self.delimiter)
        quoted = csv.writer(output, delimiter=self.delimiter, quoting=csv.QUOTE_ALL)
        if starts_file:
            unsure = len(columns) == 1 or any(
                set(name) & set(DELIMITERS) or name.startswith(" ") for name in columns
            )
            (quoted if unsure else plain).writerow(map(self._cell, columns))
        for record in records:
            if record.keys() != names and not (self._chosen and record.keys() <= names):
                raise ValueError(
                    f"a row has the keys {brief(list(record))}, but the columns are "
                    f"{brief(list(columns))}; pass columns= with every name that occurs"
                )
            cells = [self._cell(record.get(name)) for name in columns]
            unsure = len(cells) == 1 or not (cells[0].strip() or "".join(cells).strip())
            (quoted if unsure else plain).writerow(cells)
        data = output.getvalue().encode()
        if not starts_file:
            return data
        return codecs.BOM_UTF8 + data if self.bom else unmistakable(data)

    def trailer(self, *, empty_file: bool) -> bytes:
        return self.encode([], starts_file=True) if empty_file and self.columns else b""

    def _cell(self, value: Any) -> str:
        if type(value) in (int, float):
            return str(value)
        text = value if type(value) is str else self._text(value)
        could_run = self.escape_formulas and text.lstrip(" ").startswith(_FORMULA_STARTS)
        if could_run and len(text.strip()) > 1 and not readings(text):
            self._escaped += 1
            return "'" + text
        return text

    def _text(self, value: Any) -> str:
        if not isinstance(value, str):
            value = as_scalar(value)
        if isinstance(value, bytes | bytearray | memoryview):
            try:
                value = str(value, "utf-8")
            except UnicodeError:
                raise ValueError(f"CSV cannot hold the binary value {brief(value)}") from None
        if isinstance(value, str):
            return value
        if value is None:
            return ""
        if isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0:
            return to_json(value)
        if " at 0x" in (text := str(value)) and text.startswith("<"):
            raise TypeError(f"CSV cannot hold {brief(value)}, which has no text of its own")
        return text
