"""follow=True: a `Source` that goes on with new files, and with lines that are appended."""

import os
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import anyio

from aiodata.contract import Source
from aiodata.elements.columns import as_rows
from aiodata.elements.keys import fingerprint
from aiodata.engine.driver.sources import from_source
from aiodata.errors import DataLossError
from aiodata.formats.base.compression import is_uncompressed
from aiodata.formats.base.format import (
    END,
    Block,
    Content,
    Format,
    Prefix,
    RecordError,
    all_blocks,
    read_at,
)
from aiodata.formats.base.rows import RowFormat, declared_types
from aiodata.io.reading.names import Partitioning, as_path
from aiodata.io.reading.open_file import read_steps
from aiodata.io.reading.rotation import Known, Places, Stamp, continued, mark_of, renamed, stamp
from aiodata.operators.keyed import KeyedState
from aiodata.plan.functions import Function
from aiodata.plan.node import Node
from aiodata.plan.nodes.calls import Map
from aiodata.storage.calls import DaemonThread
from aiodata.urls import StorageOptions, is_url, redacted

_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.1, 2.0
_REST_PER_LISTING = 10
_READ_SECONDS, _READ_RECORDS = 0.02, 1000
# How long a file has been unchanged. A settled one is tried as a whole, and an old one is whole.
_YOUNG, _SETTLED, _OLD = range(3)
_SETTLED_SECONDS, _OLD_SECONDS = 1.0, 30.0
_MISSED_LISTINGS = 3  # one that runs during a rename may miss the file under both names

_Reading = Generator[list[Any], None, Known]


class Damage(NamedTuple):
    """Stands in the stream for a `DataLossError`, which a checkpoint could not hold."""

    message: str
    path: str | None = None
    offset: int | None = None
    is_record: bool = False


def _raise_damage(record: Any) -> Any:
    if type(record) is Damage:
        raise (RecordError if record.is_record else DataLossError)(*record[:3])
    return record


def followed(
    files: Any,
    file_format: Format,
    compression: str | None,
    options: StorageOptions,
    partitioning: Partitioning,
    name: str | None,
) -> Node:
    if isinstance(files, Node):
        raise TypeError("follow=True takes folders, patterns or files, not a dataset of names")
    paths = list(map(as_path, files if isinstance(files, list | tuple) else [files]))
    places = Places(paths, file_format, options)
    if isinstance(file_format, RowFormat):  # the folders so far cannot show a key's type
        if isinstance(partitioning, Mapping):
            file_format = file_format.partitioned(tuple(declared_types(partitioning).items()))
        elif partitioning == "hive" or (partitioning and places.folders):
            file_format = file_format.partitioned("hive")
    poll = _REMOTE_POLL_SECONDS if any(map(is_url, paths)) else _LOCAL_POLL_SECONDS
    name = name or f"read_{file_format.name}"
    source = from_source(partial(Follower, places, file_format, compression, options, poll), name)
    return Map(inputs=(source,), fn=Function.of("fn", _raise_damage), name=name, internal=True)


class _Unfinished(DataLossError):
    """Ends a file that may go on, so that its format gives only whole records."""


class _Growing(Prefix):
    def read(self, size: int = -1, /) -> bytes:
        if not (data := super().read(size)):
            raise _Unfinished("")
        return data


class Follower(Source[Any]):
    """Its name is stored in checkpoints. All but `read` and `aclose` runs on one thread."""

    endless = True

    def __init__(
        self,
        places: Places,
        file_format: Format,
        compression: str | None,
        options: StorageOptions,
        poll: float,
    ) -> None:
        self._places, self._format, self._options = places, file_format, options
        self._compression, self._poll = compression, poll
        self._workers, self._index = 1, 0
        self._files = KeyedState()  # by a number of its own, each `Known` as a plain tuple
        self._state: list[Any] | None = None  # None until the first listing
        self._missed: dict[int, int] = {}
        self._first_seen: dict[Stamp, float] = {}  # of the files that are not old yet
        self._records: Generator[list[Any], None, None] | None = None
        self._urls: dict[str, str] = {}  # by the name that a checkpoint has
        self._rest = 0.0
        self._thread = DaemonThread("follow")

    def shard(self, num_workers: int, index: int) -> None:
        """By content, since a rotation changes a file's name and a copy its inode."""
        self._workers, self._index = num_workers, index

    def get_state(self) -> Any:
        return {"files": self._state}

    def set_state(self, state: Any) -> None:
        self._state = state["files"]
        self._files.restore(self._state or [])

    async def read(self) -> list[Any]:
        if self._records is None:
            await anyio.sleep(self._rest)
        records, self._state = await self._thread.call(self._read)
        if self._workers > 1:
            return [each for each in records if fingerprint(each) % self._workers == self._index]
        return records

    async def aclose(self) -> None:
        self._thread.soon(lambda: self._records.close() if self._records else None)
        self._thread.shutdown()

    def _read(self) -> tuple[list[Any], list[Any]]:
        self._records = self._records or self._round()
        records: list[Any] = []
        deadline = time.monotonic() + _READ_SECONDS
        for more in self._records:
            records += more
            if len(records) >= _READ_RECORDS or time.monotonic() > deadline:
                break
        else:
            self._records = None
        return records, self._files.stored()

    # Listing.

    def _put(self, number: int, known: Known) -> Known:
        self._files.put(number, tuple(known))
        return known

    def _round(self) -> Generator[list[Any], None, None]:
        started = time.monotonic()
        lost = self._match(*self._places.list())
        files = {number: Known(*each) for number, each in self._files.entries.items()}
        due = [n for n, each in files.items() if each.age < _OLD and n not in self._missed]
        self._rest = max(self._poll, _REST_PER_LISTING * (time.monotonic() - started))
        yield lost
        for number in sorted(due, key=lambda n: (files[n].stamp[2], n)):
            if (age := self._age(known := files[number])) > known.age:
                try:
                    if is_url(known.path):
                        known = (yield from self._decode(number, known, None))._replace(age=age)
                    else:
                        known = yield from self._read_local(number, known, age)
                    self._put(number, known)
                except FileNotFoundError:
                    return  # it was rotated meanwhile, and the files after it must wait for it

    def _age(self, known: Known) -> int:
        """A file's own time may be ahead of this machine's clock."""
        now = time.time()
        seconds = now - min(known.stamp[2] / 1e9, self._first_seen.get(known.stamp, now))
        return (seconds >= _SETTLED_SECONDS) + (seconds >= _OLD_SECONDS)

    def _match(self, listed: dict[str, Stamp], rotated: set[str]) -> list[Any]:
        """Brings `_files` up to date with a listing. Gives a damage for each that left unread."""
        known = {number: Known(*each) for number, each in self._files.entries.items()}
        self._urls = {redacted(path): path for path in listed if is_url(path)}
        strays = renamed(known.values(), listed)
        found = {redacted(path): own for path, own in (listed | strays).items()}
        present = {n for n, each in known.items() if found.get(each.path) == each.stamp}
        unchanged = {known[number].path for number in present}
        changed = {path: found[path] for path in sorted(found) if path not in unchanged}
        matches = continued(changed, known, self._format) if changed else {}
        now, number = time.time(), max(known, default=0)
        self._first_seen = {own: self._first_seen.get(own, now) for own in found.values()}
        for path, own in changed.items():
            old_number, old = matches.get(path, (0, None))
            if old is not None and old_number not in present:
                grows = path == old.path and (old.grows or own[1] > old.stamp[1])
                self._put(old_number, old._replace(path=path, stamp=own, age=-1, grows=grows))
                present.add(old_number)
            # A copy takes its original's place once that is truncated or deleted.
            elif path not in strays and (not old or now - self._first_seen[own] >= _OLD_SECONDS):
                is_history = self._state is None and path in rotated
                self._put(number := number + 1, Known(path, own, END if is_history else None))
        return self._forget({n: each for n, each in known.items() if n not in present})

    def _forget(self, gone: dict[int, Known]) -> list[Any]:
        self._missed = {number: self._missed.get(number, 0) + 1 for number in gone}
        lost = []
        for number, each in gone.items():
            if each.position is None or self._missed[number] > _MISSED_LISTINGS:
                self._files.remove(number)
                del self._missed[number]
                if each.age < _YOUNG and each.position not in (None, END):
                    problem = "was deleted or replaced before it was read to its end"
                    lost.append(Damage(f"{each.path} {problem}", each.path))
        return lost

    # Reading one file.

    def _read_local(self, number: int, known: Known, age: int) -> _Reading:
        with open(known.path, "rb", buffering=0) as file:
            inode, size, _ = now = stamp(os.fstat(file.fileno()))
            whole = partial(Prefix, file, size)
            content = partial(Content, path=known.path, block_bytes=4096)
            is_plain = is_uncompressed(content(whole()), self._compression, self._format)
            is_begun, length = known.position not in (None, END), known.mark[0]
            if inode != known.stamp[0] or (
                is_begun and is_plain and mark_of(content(whole()), length) != known.mark
            ):
                self._put(number, known._replace(stamp=(known.stamp[0], -1, known.stamp[2])))
                raise FileNotFoundError
            age = age if now == known.stamp else _YOUNG
            known = known._replace(stamp=now, mark=mark_of(content(whole()), size), age=-1)
            if not (is_plain and self._format.has_lines()):
                if age >= _SETTLED:
                    known = yield from self._decode(number, known, whole(), is_final=age == _OLD)
                return known._replace(age=age)
            if known.is_cut and is_begun and size > length:
                offset, line, _, *rest = known.position
                known = known._replace(position=[offset, line - 1, True, *rest], is_cut=False)
                if read_at(file, length, 1) not in b"\r\n":
                    self._put(number, known)
                    problem = "went on with a line that had been given as its last"
                    yield [Damage(f"{known.path} {problem}", known.path, offset, True)]
            last = read_at(file, max(size - 4, 0), min(size, 4))
            cr = len(last) - last.rindex(b"\r") if last.rstrip(b"\0").endswith(b"\r") else 0
            lines = _Growing(file, size - cr)  # an LF may yet follow a CR
            known = yield from self._decode(number, known, lines)
            # A log that is written in blocks may rest for long in the middle of a line.
            is_final = age == _OLD and not known.grows
            if is_final or (age >= _SETTLED and self._format.may_end_record(last)):
                known = yield from self._decode(number, known, whole(), is_final, is_tail=True)
            return known._replace(age=age)

    def _decode(
        self, number: int, known: Known, stream: Any, is_final: bool = True, is_tail: bool = False
    ) -> _Reading:
        """Unless the file is final, it stops before damage that more bytes might mend."""
        steps = read_steps(
            self._urls.get(known.path, known.path),
            self._format,
            compression=self._compression,
            storage_options=self._options,
            start=known.position,
            stream=stream,
        )
        with closing(steps):
            for block in _blocks(steps):
                damage, records = block.damage, as_rows(block.records)
                may_mend = damage and not is_final and (is_tail or block.end == END)
                if may_mend or isinstance(damage, _Unfinished):
                    break
                if damage is not None:
                    where = getattr(damage, "path", None), getattr(damage, "offset", None)
                    marker = Damage(str(damage), *where, isinstance(damage, ValueError))
                    records = [*records, marker]
                is_cut = known.is_cut or (is_tail and block.end != known.position)
                known = self._put(number, known._replace(position=block.end, is_cut=is_cut))
                yield records
        return known


def _blocks(steps: Iterator[Any]) -> Iterator[Block]:
    try:
        yield from all_blocks(steps)
    except DataLossError as error:
        yield Block([], END, error)
