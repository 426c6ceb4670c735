"""write_table: a `Sink` that commits rows and the pipeline's state in one transaction."""

import asyncio
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import groupby
from typing import Any

import anyio

from aiodata import AiodataError, CheckpointError, Failure, Roll, Sink, arguments, write
from aiodata.codec import values
from aiodata.elements.structure import nbytes
from aiodata.engine.running.consume import plan_of
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import add_note
from aiodata.integrations.brokers import Readable, checked_name
from aiodata.integrations.sql.database import Database, Rejected, Rows, listed, plain, quoted
from aiodata.integrations.sql.postgres import Postgres
from aiodata.integrations.sql.reading import database
from aiodata.io.writing.job import other_workers, share_of
from aiodata.log import logger
from aiodata.plan.functions import Function, is_awaitable
from aiodata.plan.node import Trait, find

_BATCH_BYTES = 16 << 20  # less is sent with its commit, so a slow stream holds no transaction open
_ROW_BYTES = 64
_LOCK_TRIES, _LOCK_SECONDS = 40, 0.05  # the server needs a moment to notice a killed run
_JOBS_VERSION = 1
_PIECE_BYTES = 8 << 10
_ENCODED_VALUE = values.encode(None)[:3]  # how each segment of a keyed state begins


async def write_table(
    ds: Readable,
    url: str,
    table: str,
    *,
    job: str | None = None,
    key: str | Sequence[str] | None = None,
    roll: Roll | None = None,
    on_error: Callable[[Failure], object] | None = None,
    reconnect_for: float | None = 60.0,
) -> int:
    """Stores dicts, dataclasses or named tuples as rows, and returns how many it has stored.

    `url` is `sqlite:///path`, or `postgresql://user:password@host/database`, which needs asyncpg.
    A missing table is made, with the types of the first rows; lists and dicts become JSON. A field
    that a row lacks gets its column's default. On PostgreSQL, `table` may be `schema.table`.

    - `job`: a name under which the checkpoint is committed with the rows, in the table
      `aiodata_jobs`. The same call after a kill goes on from there, so each row is stored once.
      A second run at the same time is refused. Each worker of `auto_shard` has its own checkpoint.
    - `key`: the column or columns of a unique index. A row then updates the one with its key.
    - `roll`: when to commit, as for `write`.
    - `on_error`: gets a `Failure` for each row that the table rejects, in place of an error.
    - `reconnect_for`: how many seconds to try again after a lost connection; None is for ever.

    >>> import aiodata, asyncio, tempfile
    >>> rows = aiodata.Dataset.range(3).map(lambda n: {"n": n})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     url = f"sqlite:///{folder}/a.db"
    ...     [asyncio.run(write_table(rows, url, "numbers", job="first")) for _ in range(2)]
    [3, 0]
    """
    db, plan = database(url, table, reconnect_for)(), await plan_of(ds)
    keys = arguments.names("key", [key] if isinstance(key, str) else key) or ()
    if job is not None and (source := find(plan, Trait.ACKNOWLEDGES)):
        raise CheckpointError(
            f"job= cannot store each row once, as {source.place} keeps its own position. Give that "
            'position="checkpoint", or leave out job= and let key= take care of repeats'
        )
    stored = None if job is None else _StoredJob(db, checked_name("job", job), share_of(plan))
    sink = _Table(db, keys, stored, Function.optional("on_error", on_error))
    return await write(ds, lambda: sink, roll=roll) - sink.rejected


class _StoredJob:
    """A worker's rows in `aiodata_jobs`. docs/stored-formats.md describes them.

    The state is stored in pieces, and a commit writes only those that are new.
    """

    _OWN = "job = $1 AND target = $2 AND worker = $3"

    def __init__(self, db: Database, job: str, share: tuple[int, ...]) -> None:
        self._db, self._share = db, share or (1, 0)
        self._own = job, db.name, ",".join(map(str, self._share))
        self._head: bytes | None = None
        self._digests: list[str] = []  # of the pieces, in order

    async def lock(self) -> None:
        for _ in range(_LOCK_TRIES):
            if await self._db.lock(repr(self._own)):
                return
            await anyio.sleep(_LOCK_SECONDS)
        raise self._another_run()

    def _another_run(self) -> AiodataError:
        return AiodataError(f"another run of the job {self._own[0]!r} writes to {self._db.name!r}")

    async def load(self, *, has_table: bool) -> bytes | None:
        db, names = self._db, "job, target, worker, piece"
        texts = ", ".join(f"{name} text" for name in names.split(", "))
        await db.create("aiodata_jobs", f"{texts}, data {db.bytes_type}, PRIMARY KEY ({names})")
        sql = "SELECT DISTINCT worker FROM aiodata_jobs WHERE job = $1 AND target = $2"
        for (worker,) in await db.run(sql, *self._own[:2]):
            if (share := tuple(map(int, worker.split(","))))[::2] != self._share[::2]:
                raise other_workers(share, self._share)
        rows = await db.run(f"SELECT piece, data FROM aiodata_jobs WHERE {self._OWN}", *self._own)
        pieces: dict[str, bytes] = dict(rows)
        if not pieces:
            return None
        try:
            head = values.decode(pieces[""])
            if head["version"] > _JOBS_VERSION:
                raise CheckpointError(f"the job {self._own[0]!r} needs a newer aiodata: upgrade it")
            if head["has_rows"] and not has_table:
                raise CheckpointError(
                    f"the table {db.name!r} is gone, and with it this job's rows. To start "
                    f"again, {_Table.start_again}"
                )
            self._head, self._digests = pieces[""], head["pieces"]
            return b"".join([pieces[digest] for digest in self._digests])
        except (KeyError, ValueError) as error:
            raise CheckpointError(f"aiodata_jobs has lost a row of {self._own[0]!r}") from error

    async def store(self, state: bytes, *, has_rows: bool) -> None:
        pieces = await in_thread(_pieces, state) if len(state) >> 20 else _pieces(state)
        self._new_digests = [digest for digest, _ in pieces]
        head = {"version": _JOBS_VERSION, "pieces": self._new_digests, "has_rows": has_rows}
        self._new_head = values.encode(head)
        db, own, old, new = self._db, self._own, set(self._digests), dict(pieces)
        insert = "INSERT INTO aiodata_jobs VALUES ($1, $2, $3, $4, $5)"
        update = f"UPDATE aiodata_jobs SET data = $5 WHERE {self._OWN} AND piece = '' AND data = $4"
        # A run that has lost its lock must not commit after the one that has taken over.
        sql = update if self._head else f"{insert} ON CONFLICT DO NOTHING"
        if not await db.run(f"{sql} RETURNING 1", *own, self._head or "", self._new_head):
            raise self._another_run()
        for digest in old - new.keys():
            await db.run(f"DELETE FROM aiodata_jobs WHERE {self._OWN} AND piece = $4", *own, digest)
        for digest in new.keys() - old:
            await db.run(insert, *own, digest, new[digest])

    async def was_committed(self) -> bool:
        sql = f"SELECT 1 FROM aiodata_jobs WHERE {self._OWN} AND piece = '' AND data = $4"
        return bool(await self._db.run(sql, *self._own, self._new_head))

    def committed(self) -> None:
        self._head, self._digests = self._new_head, self._new_digests


def _pieces(state: bytes) -> list[tuple[str, memoryview]]:
    """Cut where a segment begins, so that unchanged ones give the same pieces again."""
    pieces, start, view = [], 0, memoryview(state)
    while start < len(state):
        end = state.find(_ENCODED_VALUE, start + _PIECE_BYTES)
        piece = view[start : end if end > 0 else None]
        pieces.append((blake2b(piece, digest_size=16).hexdigest(), piece))
        start += len(piece)
    return pieces


class _Table(Sink[Any]):
    """It keeps what is not committed, to send it again in a new transaction."""

    start_again = "give job= another name"

    def __init__(
        self, db: Database, key: Sequence[str], job: _StoredJob | None, on_error: Function | None
    ) -> None:
        self._db, self._key, self._job, self._on_error = db, key, job, on_error
        self.keeps_state = job is not None
        self.rejected = 0
        self._columns: dict[str, str] = {}
        self._batches: list[list[Any]] = []
        self._sending: asyncio.Future[None] | None = None
        self._unsent: list[Any] = []
        self._unsent_bytes = 0
        self._sent: int | None = None  # how many are in the open transaction, if there is one
        self._careful = False  # a row has been rejected, so each insert gets a savepoint

    async def _connect(self) -> None:
        self._sent = None
        await self._db.connect(writes=True)
        if self._job is not None:
            await self._job.lock()
        self._columns = await self._db.columns()

    async def open(self) -> bytes | None:
        async def load() -> bytes | None:
            return await self._job.load(has_table=bool(self._columns)) if self._job else None

        return await self._db.retrying(self._connect, load)

    async def write(self, elements: list[Any]) -> None:
        self._unsent += elements
        self._unsent_bytes += len(elements) * (nbytes(elements[0]) + _ROW_BYTES)
        if self._unsent_bytes >= _BATCH_BYTES:
            await self._finish_sending()
            self._close_batch()
            sending = self._db.retrying(self._connect, self._send)
            if isinstance(self._db, Postgres):  # the next rows are read while the server works
                self._sending = asyncio.ensure_future(sending)
            else:
                await sending

    def _close_batch(self) -> None:
        self._batches.append(self._unsent)
        self._unsent, self._unsent_bytes = [], 0

    async def _finish_sending(self) -> None:
        if self._sending is not None:
            await self._sending
            self._sending = None

    async def commit(self, state: bytes | None) -> None:
        db, job = self._db, self._job
        is_unanswered = False

        async def commit() -> None:
            nonlocal is_unanswered
            if is_unanswered and await (job or db).was_committed():
                return
            is_unanswered = False
            await self._send()
            if job is not None and state is not None:
                await job.store(state, has_rows=bool(self._columns))
            else:
                await db.note_transaction()
            is_unanswered = True
            await db.run("COMMIT")

        await self._finish_sending()
        self._close_batch()
        await db.retrying(self._connect, commit)
        self._batches, self._sent = [], None
        if job is not None:
            job.committed()

    async def aclose(self) -> None:
        if self._sending is not None:
            self._sending.cancel()
            await asyncio.gather(self._sending, return_exceptions=True)
        await self._db.close()

    async def _send(self) -> None:
        db = self._db
        if self._sent is None:
            if not self._columns and self._batches[0]:
                await self._create(self._batches[0])
            await db.run(db.begin)
            self._sent = 0
        for batch in self._batches[self._sent :]:
            if self._careful:
                await self._insert_carefully(batch, list(batch))
            else:
                try:
                    await self._insert(batch)
                except (Rejected, KeyError):
                    await db.run("ROLLBACK")
                    self._careful, self._sent = True, None
                    return await self._send()
            self._sent += 1
        return None

    async def _create(self, elements: list[Any]) -> None:
        cells: dict[str, list[Any]] = {name: [] for name in _fields(elements[0])}
        for element in elements[:1000]:
            for name, value in _fields(element).items():
                cells.setdefault(name, []).extend(() if value is None else [plain(value)])
        for name in (*cells, *self._key):
            if not self._db.has(cells, name):
                raise ValueError(f"key names {name!r}, but the rows have {list(cells)}")
        columns = [f"{quoted(name)} {self._db.type_for(cells[name])}" for name in cells]
        columns += [f"PRIMARY KEY ({listed(self._key)})"] if self._key else []
        await self._db.create(self._db.table, ", ".join(columns))
        self._columns = await self._db.columns()

    async def _insert(self, elements: list[Any]) -> None:
        db = self._db
        for rows in _by_fields(elements, careful=self._careful, in_order=bool(self._key)):
            for name in (names := rows.names):
                if not isinstance(name, str) or not db.has(self._columns, name):
                    raise Rejected(f"there is no column {name!r}, only {list(self._columns)}")
            for name in self._key:
                if name not in names or any(cell is None for cell in rows.column(name)):
                    raise Rejected(f"column {name!r} is part of the key, and has no value")
            if not names:
                raise Rejected("it has no field")
            await db.insert(rows, self._key, careful=self._careful)

    async def _insert_carefully(self, batch: list[Any], part: list[Any]) -> None:
        """Halves what the table rejects, and takes the culprits out of the batch."""
        db = self._db
        await db.run("SAVEPOINT aiodata")
        try:
            await self._insert(part)
        except Rejected as error:
            await db.run("ROLLBACK TO aiodata")
            rejection = error
        else:
            await db.run("RELEASE aiodata")
            return
        await db.run("RELEASE aiodata")
        if len(part) > 1:
            await self._insert_carefully(batch, part[: len(part) // 2])
            await self._insert_carefully(batch, part[len(part) // 2 :])
            return
        refusal = ValueError(f"the table {db.name!r} rejects a row: {rejection}")
        refusal.__cause__ = rejection.__cause__
        if self._on_error is None:
            add_note(refusal, "to set such rows aside, give write_table an on_error=")
            raise refusal
        try:
            result = self._on_error.given(Failure("write_table", part[0], refusal))
            if is_awaitable(result):
                await result
        except Exception as error:
            db.users_error = error
            raise
        logger.warning("write_table: skipped a row after %r", refusal)
        del batch[max(at for at, each in enumerate(batch) if each is part[0])]
        self.rejected += 1


def _fields(element: Any) -> Mapping[str, Any]:
    if isinstance(element, Mapping):
        return element
    if isinstance(element, tuple) and hasattr(element, "_fields"):
        return dict(zip(element._fields, element, strict=True))
    if dataclasses.is_dataclass(element):
        return {each.name: getattr(element, each.name) for each in dataclasses.fields(element)}
    raise TypeError(
        f"write_table takes dicts, dataclasses or named tuples, got a {type(element).__name__}"
    )


def _by_fields(elements: list[Any], *, careful: bool, in_order: bool) -> Iterator[Rows]:
    """Unless `careful`, dicts of one length are taken to have the same fields."""
    if not elements:
        return
    kinds, first = set(map(type, elements)), elements[0]
    if len(kinds) == 1 and isinstance(first, tuple):
        yield Rows(list(_fields(first)), elements)
        return
    dicts = elements if kinds == {dict} else [dict(_fields(each)) for each in elements]
    if not careful and len(set(map(len, dicts))) == 1:
        yield Rows(list(dicts[0]), dicts)
        return
    if not in_order:
        ranks = {fields: rank for rank, fields in enumerate(dict.fromkeys(map(tuple, dicts)))}
        dicts = sorted(dicts, key=lambda each: ranks[tuple(each)])
    for fields, group in groupby(dicts, tuple):
        yield Rows(fields, list(group))
