"""PostgreSQL, on asyncpg."""

import asyncio
import json
import math
import os
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from hashlib import blake2b
from time import monotonic
from typing import Any
from uuid import UUID

from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import import_extra
from aiodata.integrations.sql.database import (
    Database,
    Rejected,
    Row,
    Rows,
    as_json,
    listed,
    plain,
    quoted,
)
from aiodata.log import logger

_LONGEST_NAME_BYTES = 63
_CONNECT_SECONDS = 10
_POLL_SECONDS, _LONG_WAIT_SECONDS = 0.02, 10.0
# By SQLSTATE: a lost connection, a deadlock, too many clients, a restart, or a former primary.
_PASSING = ("08", "40", "53300", "57P", "25006", "25P03")
_REJECTING = ("22", "23", "P0001", "54000")
_TYPES = {bool: "boolean", int: "bigint", float: "float8", str: "text", bytes: "bytea"}
_TYPES |= {Decimal: "numeric", UUID: "uuid", datetime: "timestamp", date: "date", time: "time"}
_TYPES |= {timedelta: "interval"}
_INTEGERS = ("int2", "int4", "int8")
_BINARY = {*_INTEGERS, "float4", "float8", "text", "varchar", "bool", "bytea", "uuid"}
_BINARY |= {"date", "timestamp", "timestamptz"}
_DECODERS: dict[str, Any] = {"uuid": UUID, "json": json.loads, "jsonb": json.loads}
_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})
# A transaction may draw a number or the time before it locks the table. Our own never do.
_WRITERS = """
    SELECT DISTINCT l.virtualtransaction, l.pid
    FROM pg_locks l LEFT JOIN pg_stat_activity a ON a.pid = l.pid
    WHERE l.pid IS DISTINCT FROM pg_backend_pid() AND (
        l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
            AND l.mode = 'RowExclusiveLock'
            AND l.relation IN (to_regclass($1), to_regclass(pg_get_serial_sequence($1, $2)))
        OR pg_get_serial_sequence($1, $2) IS NULL AND l.locktype = 'virtualxid' AND l.granted
            AND a.datname = current_database() AND a.usesysid IS NOT NULL
            AND a.application_name <> 'aiodata')
"""


class Postgres(Database):
    label = "postgresql"
    bytes_type = "bytea"
    begin = "BEGIN; SET CONSTRAINTS ALL IMMEDIATE"

    def __init__(self, url: str, table: str, patience: float) -> None:
        super().__init__(url, table, patience)
        self._driver = import_extra("asyncpg", "PostgreSQL")
        self._connection: Any = None
        self._types: dict[str, str] = {}
        self._constraints: dict[str, list[str]] = {}  # their columns; "" is the primary key
        self._place: tuple[str | None, str] = (None, table)
        self._session: Row = (0, None)  # its process and when that started

    async def connect(self, *, writes: bool) -> None:
        settings = {"application_name": "aiodata", "timezone": "UTC"}
        try:
            self._connection = connection = await self._driver.connect(
                self.url, server_settings=settings, timeout=_CONNECT_SECONDS
            )
        except (ValueError, IndexError) as error:
            if isinstance(error, OSError):
                raise
            connection = None  # its message may quote the password
        if connection is None:
            raise ValueError(
                "the url is not valid. Write postgresql://user:password@host:port/database, with "
                "any @ / : ? or # in the password percent-encoded, and libpq's options after a ?"
            )
        self.is_connected = True
        # The server may not have noticed that the last connection is gone, and keep its locks.
        sessions = "FROM pg_stat_activity WHERE pid"
        sql = f"SELECT pg_terminate_backend(pid) {sessions} = $1 AND backend_start = $2"
        await self.run(sql, *self._session)
        [self._session] = await self.run(f"SELECT pid, backend_start {sessions} = pg_backend_pid()")
        schema, _, name = self.name.partition(".")
        if name and await self.run("SELECT 1 FROM pg_namespace WHERE nspname = $1", schema):
            self.table, self._place = f"{quoted(schema)}.{quoted(name)}", (schema, name)
        _check_length(self._place[1])
        for kind, decode in () if writes else _DECODERS.items():
            await connection.set_type_codec(kind, schema="pg_catalog", encoder=str, decoder=decode)

    async def close(self) -> None:
        connection, self._connection, self.is_connected = self._connection, None, False
        if connection is not None:
            connection.terminate()
            await asyncio.sleep(0)  # for the socket to close

    async def run(self, sql: str, *values: Any) -> list[Row]:
        if not values and not sql.startswith("SELECT"):  # it may be several statements
            await self._connection.execute(sql)
            return []
        rows: list[Row] = await self._connection.fetch(sql, *values)
        return rows

    def may_pass(self, error: Exception) -> bool:
        if getattr(error, "filename", None):
            return False
        if (state := getattr(error, "sqlstate", None)) and state.startswith(_PASSING):
            return True
        is_closed = self._connection is not None and self._connection.is_closed()
        return is_closed or isinstance(error, OSError)

    async def columns(self) -> dict[str, str]:
        found = await self.run(
            "SELECT attname, typname FROM pg_attribute JOIN pg_type t ON t.oid = atttypid "
            "WHERE attrelid = to_regclass($1) AND attnum > 0 ORDER BY attnum",
            self.table,
        )
        self._types = dict(found)
        found = await self.run(
            "SELECT CASE contype WHEN 'p' THEN '' ELSE conname END, array_agg(attname::text) "
            "FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY(conkey) "
            "WHERE conrelid = to_regclass($1) GROUP BY 1",
            self.table,
        )
        self._constraints = {name: sorted(columns) for name, columns in found}
        return self._types

    # For the writer.

    async def lock(self, name: str) -> bool:
        number = int.from_bytes(blake2b(name.encode(), digest_size=7).digest())
        return bool((await self.run("SELECT pg_try_advisory_lock($1)", number))[0][0])

    async def create(self, table: str, definition: str) -> None:
        # IF NOT EXISTS needs the right to create, and fails when two workers come at once.
        if (await self.run("SELECT to_regclass($1) IS NULL", table))[0][0]:
            await self.run("BEGIN; SELECT pg_advisory_xact_lock(hashtext('aiodata'))")
            await super().create(table, definition)
            await self.run("COMMIT")

    def has(self, columns: Any, name: str) -> bool:
        _check_length(name)
        return name in columns

    def type_for(self, values: Sequence[Any]) -> str:
        found = {
            next((name for kind, name in _TYPES.items() if isinstance(value, kind)), "jsonb")
            + "tz" * (getattr(value, "tzinfo", None) is not None)
            for value in values
        }
        if "bigint" in found and len(found) == 2 and found & {"float8", "numeric"}:
            found.remove("bigint")
        return found.pop() if len(found) == 1 else "text"

    async def insert(self, rows: Rows, key: Sequence[str], *, careful: bool) -> None:
        try:
            if not key:
                await self._copy(self._place, rows, careful)
                return
            # One statement may not change a row twice, so only the last of each key goes on.
            columns, order = listed(rows.names), quoted(f"aiodata {os.urandom(4).hex()}")
            await self.run(
                f"CREATE TEMP TABLE aiodata_rows AS SELECT {columns} FROM {self.table} LIMIT 0;"
                f"ALTER TABLE pg_temp.aiodata_rows ADD {order} serial"
            )
            await self._copy(("pg_temp", "aiodata_rows"), rows, careful)
            await self.run(
                f"INSERT INTO {self.table} ({columns}) SELECT DISTINCT ON ({listed(key)}) "
                f"{columns} FROM pg_temp.aiodata_rows ORDER BY {listed(key)}, {order} DESC"
                f"{rows.on_conflict(key)}; DROP TABLE pg_temp.aiodata_rows"
            )
        except self._driver.PostgresError as error:
            if not error.sqlstate.startswith(_REJECTING):
                raise
            checked = self._constraints.get(error.constraint_name)
            named = f"columns {checked}" if checked else ""
            parts = error.message, named, error.detail, error.context
            raise Rejected("; ".join(filter(None, parts))) from error

    async def _copy(self, table: tuple[str | None, str], rows: Rows, careful: bool) -> None:
        where = {"schema_name": table[0], "table_name": table[1], "columns": list(rows.names)}
        if not careful and self._can_be_binary(rows):
            try:
                await self._connection.copy_records_to_table(records=iter(rows), **where)
            except (TypeError, ValueError, OverflowError, AttributeError) as error:
                raise Rejected(str(error)) from error  # as text, the server may still take it
            return
        lines = ("\t".join(cells) + "\n" for cells in rows.converted(self._as_cell))
        text = await in_thread("".join, lines)
        await self._connection.copy_to_table(source=memoryview(text.encode()), **where)

    def _can_be_binary(self, rows: Rows) -> bool:
        """That is 5x as fast. But asyncpg would cut 1.5 to 1, and take a naive time as local."""
        for name in rows.names:
            kind, cells = self._types[name], rows.column(name)
            if (
                kind not in _BINARY
                or (kind in _INTEGERS and not {int, type(None)}.issuperset(map(type, cells)))
                or (kind == "timestamptz" and not all(getattr(x, "tzinfo", not x) for x in cells))
            ):
                return False
        return True

    def _as_cell(self, name: str, value: Any) -> str:
        if value is None:
            return "\\N"
        if "\0" in (text := _as_text(value, self._types[name])):
            raise ValueError("PostgreSQL's text cannot hold a NUL")
        text.encode()  # raises for half of a surrogate pair
        return text.translate(_ESCAPES)

    async def note_transaction(self) -> None:
        [(self._transaction,)] = await self.run("SELECT txid_current()")

    async def was_committed(self) -> bool:
        sql = "SELECT CASE WHEN $1 <= txid_current() THEN txid_status($1) END"
        while (status := (await self.run(sql, self._transaction))[0][0]) == "in progress":  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return bool(status == "committed")

    # For the reader.

    async def row_ids(self) -> list[str]:
        sql = "SELECT 1 FROM pg_class WHERE oid = to_regclass($1) AND relkind IN ('v', 'f')"
        if await self.run(sql, self.table):
            return []
        return list(map(quoted, self._constraints.get("", ()))) or ["tableoid", "ctid"]

    async def wait_for_writers(self, cursor: str) -> None:
        earlier, warn_at = None, monotonic() + _LONG_WAIT_SECONDS
        while True:
            found = set(map(tuple, await self.run(_WRITERS, self.table, cursor)))
            if not (earlier := found if earlier is None else earlier & found):
                return
            if monotonic() > warn_at:
                warn_at, pids = math.inf, [pid for _, pid in earlier]
                logger.warning("postgresql: reading waits for the open transactions of %s", pids)
            await asyncio.sleep(_POLL_SECONDS)


def _check_length(name: str) -> None:
    if len(name.encode()) > _LONGEST_NAME_BYTES:
        raise Rejected(
            f"PostgreSQL would cut the name {name!r} down to {_LONGEST_NAME_BYTES} bytes"
        )


def _as_text(value: Any, kind: str) -> str:
    if isinstance(value, bytes | bytearray | memoryview):
        return f"\\x{value.hex()}" if kind.endswith("bytea") else bytes(value).decode()
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and kind.startswith("_"):  # an array
        return "{" + ",".join(_as_item(plain(item), kind) for item in value) + "}"
    if kind in ("json", "jsonb"):
        return as_json(value)
    if isinstance(value, datetime) and value.tzinfo is not None and kind != "date":
        return value.astimezone(UTC).isoformat()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f} seconds"
    if kind in _INTEGERS and isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if isinstance(value, tuple(_TYPES)) else as_json(value)


def _as_item(item: Any, kind: str) -> str:
    if item is None or isinstance(item, list | tuple):
        return "NULL" if item is None else _as_text(item, kind)
    return '"' + _as_text(item, kind[1:]).replace("\\", "\\\\").replace('"', '\\"') + '"'
