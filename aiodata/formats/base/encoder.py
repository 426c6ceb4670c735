"""What a file format must do to be written, and the plain forms of what it is given."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from aiodata.elements.columns import Columns
from aiodata.elements.structure import is_tensor_type
from aiodata.formats.base.format import brief

#: Appends bytes to one output file.
Sink = Callable[[bytes], None]


class Encoder(ABC):
    """Encodes records into a set of files. Record number i goes to file i modulo their count."""

    #: Whether `write` also takes a block of columns in place of a list.
    takes_columns = False

    @abstractmethod
    def write(self, records: list[Any], sinks: Sequence[Sink]) -> None: ...

    @abstractmethod
    def finish(self, sinks: Sequence[Sink]) -> None: ...


class PartEncoder(Encoder):
    """An encoder that can also write one file after another, for a rolling writer."""

    @abstractmethod
    def begin_part(self, carried: Mapping[str, Any]) -> None:
        """Starts a file. Raises `ValueError` if it could not agree with the earlier ones."""

    def carry(self) -> dict[str, Any]:
        """After `finish`: what the next part needs to know. It is stored, as builtin data."""
        return {}

    def extent(self, records: int, written: int) -> tuple[int, int]:
        """The part's rows and uncompressed bytes, after so many records in and bytes out."""
        return records, written


class RecordEncoder(PartEncoder):
    """An encoder whose files are their records end to end."""

    _count = 0

    def begin_part(self, carried: Mapping[str, Any]) -> None:
        self._count = 0

    def write(self, records: list[Any], sinks: Sequence[Sink]) -> None:
        for first in range(min(len(sinks), len(records))):
            position = self._count + first
            sink = sinks[position % len(sinks)]
            sink(self.encode(records[first :: len(sinks)], starts_file=position < len(sinks)))
        self._count += len(records)

    def finish(self, sinks: Sequence[Sink]) -> None:
        for shard, sink in enumerate(sinks):
            sink(self.trailer(empty_file=shard >= self._count))

    @abstractmethod
    def encode(self, records: list[Any], *, starts_file: bool) -> bytes:
        """Return the bytes of the next records of one file."""

    def trailer(self, *, empty_file: bool) -> bytes:
        """Return the bytes that end one file."""
        return b""


def as_row(record: Any, writer: str) -> Mapping[str, Any]:
    """Return a dict, named tuple or dataclass as a mapping of column names."""
    if isinstance(record, dict | Mapping):
        return record
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return dict(zip(record._fields, record, strict=True))
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    raise TypeError(f"{writer} takes a dict for each row, got {brief(record)}")


def as_table_rows(records: Sequence[Any], writer: str) -> Sequence[Any]:
    """Return the records as mappings, or as they are if they are a block of such columns."""
    if isinstance(records, Columns) and records.holds_dicts():
        return records
    return [as_row(record, writer) for record in records]


def as_scalar(value: Any) -> Any:
    """The value in an array or tensor without axes, whose own `str` would name its type."""
    if is_tensor_type(type(value)):
        return value.item() if value.ndim == 0 else value
    if isinstance(value, np.generic):
        return value
    if hasattr(value, "__array__") and (array := np.asanyarray(value)).ndim == 0:
        return None if np.ma.is_masked(array) else array[()]
    return value
