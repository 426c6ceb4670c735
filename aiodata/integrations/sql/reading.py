"""read_table: the rows of a table in the order of a column, page by page."""

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

import anyio

from aiodata import Dataset, Source, arguments
from aiodata.codec import values
from aiodata.integrations.brokers import check_state, checked_name, checked_patience, new_state
from aiodata.integrations.sql.database import Database, Row, listed, quoted
from aiodata.integrations.sql.postgres import Postgres
from aiodata.integrations.sql.sqlite import Sqlite

_PAGE_ROWS = 2000
_POLL_SECONDS = 0.2
_REST_PER_POLL = 10


def database(url: Any, table: str, reconnect_for: float | None) -> Callable[[], Database]:
    """Gives a function that makes a connection."""
    kinds = {"sqlite": Sqlite, "postgresql": Postgres, "postgres": Postgres}
    if (kind := kinds.get(checked_name("url", url).partition("://")[0])) is None:
        raise ValueError("url must start with postgresql:// or sqlite:///")
    return partial(kind, url, checked_name("table", table), checked_patience(reconnect_for))


def read_table(
    url: str,
    table: str,
    *,
    cursor: str,
    columns: Sequence[str] | None = None,
    follow: bool = False,
    reconnect_for: float | None = 60.0,
    name: str | None = None,
) -> Dataset[dict[str, Any]]:
    """A dict for each row, in the order of the column `cursor`. `url` is as for `write_table`.

    `cursor` must grow with each new row, as a serial id or the database's `now()` does, and should
    have an index. Its values may tie. A row whose value is raised comes again. `follow=True` goes
    on with new rows, without end.

    On PostgreSQL, read from the primary. Rows are held back while a transaction is open that could
    still commit earlier ones: for a serial id, one that writes to the table, and else any.

    >>> import aiodata, asyncio, tempfile
    >>> from aiodata.integrations.sql import write_table
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rows, url = aiodata.Dataset.from_sequence([{"n": 2}, {"n": 1}]), f"sqlite:///{folder}/a"
    ...     asyncio.run(write_table(rows, url, "t")), list(read_table(url, "t", cursor="n"))
    (2, [{'n': 1}, {'n': 2}])
    """
    make = partial(
        TableRows,
        database(url, table, reconnect_for),
        checked_name("cursor", cursor),
        arguments.names("columns", columns),
        arguments.flag("follow", follow),
    )
    return Dataset.from_source(make, name=name or "read_table")


class TableRows(Source[dict[str, Any]]):
    """Its name is stored in checkpoints.

    It reads in rounds, each up to the highest value that there was at its start. A round begins
    with the rows that tie with the last one given, since more of those may have come.
    """

    def __init__(
        self, make: Callable[[], Database], cursor: str, names: Sequence[str] | None, follow: bool
    ) -> None:
        self._db, self._cursor, self._names, self.endless = make(), cursor, names, follow
        self._workers, self._index = 1, 0
        self._value: Any = None  # of the last row given
        self._tied: set[Any] = set()  # the ids of the rows given with that value
        self._tied_pages: list[bytes] = []  # the same, encoded
        self._ceiling: Any = None  # None between rounds
        self._last: Row = ()  # the value and the id of this round's last row
        self._has_ended = False
        self._rest = 0.0

    def shard(self, num_workers: int, index: int) -> None:
        self._workers, self._index = num_workers, index

    def _name(self) -> str:
        return f"the column {self._cursor!r} of the table {self._db.name!r}"

    def get_state(self) -> dict[str, Any]:
        return new_state(self._name(), value=self._value, tied=self._tied_pages)

    def set_state(self, state: dict[str, Any]) -> None:
        check_state(state, self._name())
        self._value, self._tied_pages = state["value"], list(state["tied"])
        self._tied = {each for page in self._tied_pages for each in values.decode(page)}

    async def _connect(self) -> None:
        db = self._db
        await db.connect(writes=False)
        if not (columns := await db.columns()):
            raise ValueError(f"there is no table {db.name!r}")
        self._names = self._names or list(columns)
        if missing := [name for name in (self._cursor, *self._names) if not db.has(columns, name)]:
            raise ValueError(f"{db.name!r} has no column {missing[0]!r}, only {list(columns)}")
        if not (ids := await db.row_ids()):
            raise ValueError(
                f"{db.name!r} is a view, whose rows cannot be told apart. Read a table"
            )
        self._order = ", ".join(f"t.{column}" for column in (quoted(self._cursor), *ids))

    async def read(self) -> list[dict[str, Any]] | None:
        if self._has_ended:
            return None
        await anyio.sleep(self._rest)
        started = monotonic()
        page = await self._db.retrying(self._connect, self._page)
        names = self._names or ()
        rows = self._unseen(page, len(names))
        self._rest = 0.0
        if len(page) == _PAGE_ROWS:
            self._last = page[-1][len(names) :]
        else:
            self._ceiling, self._has_ended = None, not self.endless
            if not rows:
                self._rest = min(_POLL_SECONDS + _REST_PER_POLL * (monotonic() - started), 5.0)
        if self._workers > 1:
            rows = [row for row in rows if self._is_own(row[len(names) + 1 :])]
        return [dict(zip(names, row, strict=False)) for row in rows]

    def _is_own(self, row_id: Row) -> bool:
        """By the id alone: the other columns may change between two workers' reads."""
        return zlib.crc32(ascii(row_id).encode()) % self._workers == self._index

    async def _page(self) -> list[Row]:
        db, cursor = self._db, quoted(self._cursor)
        if self._ceiling is None:
            if await db.run(f"SELECT 1 FROM {db.table} WHERE {cursor} IS NULL LIMIT 1"):
                raise ValueError(
                    f"{self._name()} has a NULL, and that row has no place in its order"
                )
            top = await db.run(f"SELECT {cursor} FROM {db.table} ORDER BY 1 DESC LIMIT 1")
            if not top:
                return []
            await db.wait_for_writers(self._cursor)
            self._ceiling, self._last = top[0][0], ()
        bounds, conditions = [self._ceiling], [f"{cursor} <= $1"]
        if self._value is not None:
            bounds.append(self._value)
            conditions.append(f"{cursor} >= $2")
        if self._last:
            marks = ", ".join(f"${len(bounds) + n + 1}" for n in range(len(self._last)))
            bounds += self._last
            conditions.append(f"({self._order}) > ({marks})")
        return await db.run(
            f"SELECT {listed(self._names or ())}, {self._order} FROM {db.table} t "
            f"WHERE {' AND '.join(conditions)} ORDER BY {self._order} LIMIT {_PAGE_ROWS}",
            *bounds,
        )

    def _unseen(self, page: list[Row], at: int) -> list[Row]:
        """Each row has its cursor's value at `at`, and then its id."""
        tied, value = self._tied, self._value
        rows = [row for row in page if row[at] != value or row[at + 1 :] not in tied]
        if rows:
            if rows[-1][at] != value:
                self._value, self._tied, self._tied_pages = rows[-1][at], set(), []
            ids = [row[at + 1 :] for row in rows if row[at] == self._value]
            self._tied.update(ids)
            self._tied_pages.append(values.encode(ids))
        return rows

    async def aclose(self) -> None:
        await self._db.close()
