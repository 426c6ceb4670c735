"""What the reader and the writer ask of a database."""

import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from datetime import date, time
from decimal import Decimal
from enum import Enum
from operator import itemgetter
from typing import Any, TypeVar
from uuid import UUID

import numpy as np

from aiodata.integrations.brokers import Retries, checked_name

T = TypeVar("T")
Row = tuple[Any, ...]


class Rejected(ValueError):
    """The table does not take a row. Others may still be written."""


class Rows:
    """Rows with the same fields. Each tuple is made as it is sent, which halves the work."""

    def __init__(self, names: Sequence[str], elements: list[Any]) -> None:
        self.names, self._elements = names, elements
        self._are_tuples = isinstance(elements[0], tuple)

    def __iter__(self) -> Iterator[Row]:
        """A dict that lacks a field raises `KeyError`."""
        if self._are_tuples:
            return iter(self._elements)
        cells = map(itemgetter(*self.names), self._elements)
        return cells if len(self.names) > 1 else zip(cells)

    def column(self, name: str) -> Iterator[Any]:
        return map(itemgetter(self.names.index(name) if self._are_tuples else name), self._elements)

    def converted(self, convert: Callable[[str, Any], Any]) -> Iterator[list[Any]]:
        """With `convert(name, value)` in place of each value."""
        for row in self:
            cells = []
            for name, value in zip(self.names, row, strict=True):
                try:
                    cells.append(convert(name, plain(value)))
                except (TypeError, ValueError) as error:
                    raise Rejected(f"column {name!r}: {error}") from error
            yield cells

    def on_conflict(self, key: Sequence[str]) -> str:
        changes = ", ".join(f"{name} = excluded.{name}" for name in map(quoted, self.names))
        return f" ON CONFLICT ({listed(key)}) DO UPDATE SET {changes}" if key else ""


class Database:
    """One connection. In `run`, `$1` stands for the first value, and so on."""

    label: str
    bytes_type: str
    begin: str

    def __init__(self, url: str, table: str, patience: float) -> None:
        self.url, self.name, self.patience = url, table, patience
        self.table = quoted(table)
        self.is_connected = False
        self.users_error: Exception | None = None  # which says nothing of this connection

    async def connect(self, *, writes: bool) -> None:
        raise NotImplementedError

    async def close(self) -> None:
        """Drops an open transaction."""
        raise NotImplementedError

    async def run(self, sql: str, *values: Any) -> list[Row]:
        raise NotImplementedError

    def may_pass(self, error: Exception) -> bool:
        raise NotImplementedError

    async def retrying(
        self, connect: Callable[[], Awaitable[None]], step: Callable[[], Awaitable[T]]
    ) -> T:
        """After a fault that may pass, both are called anew."""
        retries = Retries(self.label, self.patience)
        while True:
            try:
                if not self.is_connected:
                    await connect()
                return await step()
            except Exception as error:
                if error is self.users_error or not self.may_pass(error):
                    raise
                await self.close()
                await retries.wait_or_raise(error)

    async def columns(self) -> dict[str, str]:
        """With their types. Empty if the table is missing."""
        raise NotImplementedError

    def has(self, columns: Iterable[str], name: str) -> bool:
        return name in columns

    # For the writer.

    async def lock(self, name: str) -> bool:
        """Takes the lock if it is free. It is kept until the connection ends."""
        raise NotImplementedError

    async def create(self, table: str, definition: str) -> None:
        await self.run(f"CREATE TABLE IF NOT EXISTS {table} ({definition})")

    def type_for(self, values: Sequence[Any]) -> str:
        """Of a new column with these values, none of which is None."""
        raise NotImplementedError

    async def insert(self, rows: Rows, key: Sequence[str], *, careful: bool) -> None:
        """Raises `Rejected`. If `careful`, that is certain, and names a lone row's column."""
        raise NotImplementedError

    async def note_transaction(self) -> None:
        """Before a commit that might go unanswered, so that `was_committed` can ask after it."""

    async def was_committed(self) -> bool:
        return False

    # For the reader.

    async def row_ids(self) -> list[str]:
        """The quoted columns that tell rows apart."""
        raise NotImplementedError

    async def wait_for_writers(self, cursor: str) -> None:
        """Until no transaction is left that may have drawn a value of this column before now."""


def quoted(name: str) -> str:
    if "\0" in checked_name("the name of a table or column", name):
        raise ValueError(f"the name of a table or column cannot hold a NUL, got {name!r}")
    return '"' + name.replace('"', '""') + '"'


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))


def plain(value: Any) -> Any:
    """NumPy's values and enums as Python's own."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.kind}8[us]")
    if isinstance(value, Enum):
        return value.value
    return value.tolist() if hasattr(value, "tolist") else value


def as_json(value: Any) -> str:
    def other(part: Any) -> Any:
        if isinstance(part, date | time | Decimal | UUID):
            return part.isoformat() if isinstance(part, date | time) else str(part)
        if (simpler := plain(part)) is part:
            raise TypeError(f"a {type(part).__name__} cannot be stored")
        return simpler

    return json.dumps(value, default=other, ensure_ascii=False)
