"""What every file format has in common: blocks of records when read, an encoder when written."""

from __future__ import annotations

import dataclasses
import importlib
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from aiodata.elements.columns.block import Columns
from aiodata.errors import DataLossError

BLOCK_BYTES = 1 << 20
MAX_RECORD_BYTES = 256 << 20

#: The position after damage that nothing can be read beyond.
END = "end"

#: Appends bytes to one output file.
Sink = Callable[[bytes], None]


class RecordError(DataLossError, ValueError):
    """A record is malformed, ambiguous or too large. Only the user can tell which, so it is both
    damage and a bad value."""


@dataclass(slots=True)
class Block:
    """Consecutive records of a file, and the fault that came right after them, if any."""

    #: A list, or from a `ColumnarFormat` a block of columns.
    records: Sequence[Any]
    #: The position after the records and the damage, as builtin data.
    end: Any
    damage: Exception | None = None
    #: Whether the damage cost exactly one record.
    lost_one: bool = False


#: Decodes bytes that are already read. Each must be run to its end, in turn, on any one thread.
Deferred = Iterator[Block]


def blocks_of(step: Block | Deferred) -> Iterator[Block]:
    return iter((step,)) if isinstance(step, Block) else step


def all_blocks(steps: Iterator[Block | Deferred]) -> Iterator[Block]:
    for step in steps:
        yield from blocks_of(step)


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

    def __init__(self) -> None:
        self._count = 0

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


def check_names(name: str, value: Sequence[str] | None) -> tuple[str, ...] | None:
    """Return a list of column names as a tuple."""
    if value is None:
        return None
    if isinstance(value, str | set) or not hasattr(value, "__iter__"):
        raise TypeError(f"{name} must be a list of names, got {value!r}")
    names = tuple(value)
    if not all(isinstance(item, str) for item in names):
        raise TypeError(f"{name} must be a list of names, got {value!r}")
    if not names or len(set(names)) != len(names):
        raise ValueError(f"{name} must hold one or more names, all different, got {value!r}")
    return names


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


def too_large(limit: int) -> str:
    return (
        f"the record is larger than {limit:,} bytes; if it is meant to be, raise max_record_bytes="
    )


def brief(value: object) -> str:
    """A repr short enough for an error message."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 60
    return shortener.repr(value)


def import_extra(module: str, purpose: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error
