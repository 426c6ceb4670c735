"""SQLite, on the standard library and a thread of its own."""

import os
import sqlite3
import zlib
from collections.abc import Iterable, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

from aiodata.errors import not_found
from aiodata.integrations.sql.database import Database, Rejected, Row, Rows, as_json, listed, quoted
from aiodata.storage.calls import DaemonThread

_NATIVE = frozenset({type(None), bool, int, float, str, bytes})
_TYPES = {frozenset({bytes}): "BLOB", frozenset({str}): "TEXT", frozenset({int}): "INTEGER"}
_TYPES |= {frozenset({float}): "REAL", frozenset({int, float}): "REAL"}


class Sqlite(Database):
    label = "sqlite"
    bytes_type = "BLOB"
    begin = "BEGIN IMMEDIATE"

    def __init__(self, url: str, table: str, patience: float) -> None:
        super().__init__(url, table, patience)
        self._path = url.removeprefix("sqlite:///")
        if self._path in (url, "", ":memory:"):
            raise ValueError("url must name a file: sqlite:///here.db, or sqlite:////from/root.db")
        self._thread = DaemonThread("sqlite")
        self._connections: list[sqlite3.Connection] = []  # the database's, and then a lock's

    async def connect(self, *, writes: bool) -> None:
        def connect() -> None:
            is_new = not os.path.exists(self._path)
            needed = (os.path.dirname(self._path) or ".") if writes else self._path
            if not os.path.exists(needed):
                raise not_found(needed, "No such file or folder")
            self._connections.append(sqlite3.connect(self._path, timeout=1.0, isolation_level=None))
            if is_new:  # so that readers and the writer never wait for each other
                self._connections[0].execute("PRAGMA journal_mode = WAL").fetchall()

        await self._thread.call(connect)
        self.is_connected = True

    async def close(self) -> None:
        def close() -> None:
            while self._connections:
                self._connections.pop(0).close()

        self.is_connected = False
        try:
            await self._thread.call(close)
        finally:
            self._thread.shutdown()

    async def run(self, sql: str, *values: Any) -> list[Row]:
        named = {str(number): value for number, value in enumerate(values, 1)}
        return await self._thread.call(lambda: self._connections[0].execute(sql, named).fetchall())

    def may_pass(self, error: Exception) -> bool:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY

    async def columns(self) -> dict[str, str]:
        return dict(await self.run("SELECT name, type FROM pragma_table_xinfo($1)", self.name))

    def has(self, columns: Iterable[str], name: str) -> bool:
        return name.encode().lower() in [each.encode().lower() for each in columns]

    async def lock(self, name: str) -> bool:
        def lock() -> bool:
            path = f"{os.path.realpath(self._path)}-aiodata-{zlib.crc32(name.encode()):08x}.lock"
            holder = sqlite3.connect(path, timeout=0, isolation_level=None)
            try:
                holder.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            except sqlite3.OperationalError as error:
                holder.close()
                if not self.may_pass(error):
                    raise
                return False
            self._connections.append(holder)
            return True

        return await self._thread.call(lock)

    def type_for(self, values: Sequence[Any]) -> str:
        # Without a type, a column keeps every value as it is given.
        return _TYPES.get(frozenset(int if type(x) is bool else type(x) for x in values), "")

    async def insert(self, rows: Rows, key: Sequence[str], *, careful: bool) -> None:
        marks = ", ".join("?" * len(rows.names))
        sql = f"INSERT INTO {self.table} ({listed(rows.names)}) VALUES ({marks})"

        def insert() -> None:
            as_they_are = not careful and _NATIVE.issuperset(map(type, chain.from_iterable(rows)))
            given = rows if as_they_are else rows.converted(_storable)
            self._connections[0].executemany(sql + rows.on_conflict(key), given)

        try:
            await self._thread.call(insert)
        except (sqlite3.IntegrityError, sqlite3.DataError, OverflowError, UnicodeError) as error:
            column = ""
            if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_MISMATCH:
                column = f"column {(await self.row_ids())[0]} holds only integers: "
            raise Rejected(f"{column}{error}") from error

    async def row_ids(self) -> list[str]:
        sql = "SELECT 1 FROM sqlite_master WHERE type = 'view' AND name = $1"
        if await self.run(sql, self.name):
            return []
        sql = "SELECT name FROM pragma_table_xinfo($1) WHERE pk ORDER BY pk"
        return [quoted(name) for (name,) in await self.run(sql, self.name)] or ["_rowid_"]


def _storable(name: str, value: Any) -> Any:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ValueError("the integer has more than 64 bits")
    if value is None or isinstance(value, int | float | bytes | bytearray | memoryview):
        return value
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str | Decimal | UUID | date | time):
        text = value.isoformat() if isinstance(value, date | time) else str(value)
    else:
        text = as_json(value)
    text.encode()  # raises for half of a surrogate pair
    return text
