"""What a checkpoint records of each list of files, in a size that does not grow with the list."""

import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from aiodata.errors import CheckpointError
from aiodata.urls import for_each_file, redacted

_MOST_NAMES = 64  # a longer list is recorded by a digest, and a worker checks only its share
_MOST_GROUPS = 128
_DIGEST_BYTES = 8
_UNKNOWN = bytes(_DIGEST_BYTES)
_CLOCK_TICK_NS = 20_000_000
_COARSE_CLOCK_TICK_NS = 2_000_000_000


Identify = Callable[[str, Any], str]  # a path and its storage options, to the file's identity


class FileRecord(NamedTuple):
    """One worker's record of a list. Its own files are taken in groups of `group`."""

    length: int
    folder: str  # what all the paths start with
    names: bytes  # a digest of the rest
    paths: list[str] | None  # of a short list
    workers: int
    worker: int
    group: int
    contents: bytes  # a digest for each group
    stamps: bytes  # for each group, a digest that shows without reading that nothing has changed

    def groups(self) -> list[range]:
        """The positions in the list that each digest covers."""
        own = range(self.worker, self.length, self.workers)
        return [own[start : start + self.group] for start in range(0, len(own), self.group)]


class ListedFiles:
    """A list of files as it is now, and the share of it that this worker answers for."""

    def __init__(
        self,
        paths: Sequence[str],
        storage_options: Any,
        share: tuple[int, int],
        identify: Identify | None,
    ) -> None:
        """Without `identify`, only the names are recorded."""
        self._given = paths
        self._workers, self._worker = share
        self._identify, self._options = identify, storage_options
        self._known: dict[range, tuple[bytes, bytes]] = {}  # the content and stamp of a group

    @cached_property
    def _paths(self) -> list[str]:
        """Without signatures: they are secret, and a fresh one names the same file."""
        return list(map(redacted, self._given))

    @cached_property
    def _folder(self) -> str:
        return _common_folder(self._paths)

    @cached_property
    def _names(self) -> bytes:
        return digest_of_names(self._paths)

    @cached_property
    def record(self) -> FileRecord:
        """Reads from each of the worker's own files."""
        length = len(self._paths)
        group = -(-len(range(self._worker, length, self._workers)) // _MOST_GROUPS) or 1
        paths = list(self._paths) if length <= _MOST_NAMES else None
        share = self._workers, self._worker, group
        record = FileRecord(length, self._folder, self._names, paths, *share, b"", b"")
        if self._identify is None:
            return record
        self._look_at(groups := record.groups())
        contents, stamps = (b"".join(self._known[each][n] for each in groups) for n in (0, 1))
        return record._replace(contents=contents, stamps=stamps)

    def moves(self, saved: FileRecord) -> dict[str, str]:
        """The new path of each file that is now somewhere else. Refuses another list."""
        new, old = self._paths, saved.paths
        if saved.length != len(new):
            raise CheckpointError(
                f"the checkpoint was taken on {saved.length} files, and there are {len(new)} now"
                + (f": {_changes(old, new)}" if old else f" in {self._folder or '.'}")
            )
        if old is None and saved.names != self._names:
            raise CheckpointError(
                f"the {len(new)} files in {self._folder or '.'} have other names, or another "
                "order, than when the checkpoint was taken"
            )
        if old is None and saved.folder != self._folder:
            old = [saved.folder + path[len(self._folder) :] for path in new]
        changes = zip(old or (), new, self._given, strict=False)
        return {was: given for was, now, given in changes if was != now}

    def check(self, saved: FileRecord) -> None:
        """Reads from each file of the worker's share that may have been touched since."""
        wanted = {}
        for number, group in enumerate(saved.groups() if saved.contents else ()):
            if saved.paths or any(n % self._workers == self._worker for n in group):
                part = slice(number * _DIGEST_BYTES, (number + 1) * _DIGEST_BYTES)
                wanted[group] = saved.contents[part], saved.stamps[part]
        self._look_at(list(wanted), wanted)
        for group, (content, _) in wanted.items():
            if self._known[group][0] != content:
                change = self._changed(group, saved)
                raise CheckpointError(f"{change} since the checkpoint was taken")

    def _changed(self, group: range, saved: FileRecord) -> str:
        first, last = self._paths[group[0]], self._paths[group[-1]]
        if len(group) > 1:
            return f"one of {len(group)} files from {first} to {last} has changed"
        old = redacted(saved.paths[group[0]]) if saved.paths else first
        return f"{first} has changed" if old == first else f"{first} differs from {old}"

    def _look_at(
        self, groups: list[range], earlier: dict[range, tuple[bytes, bytes]] | None = None
    ) -> None:
        def look(group: range) -> None:
            paths = [self._given[position] for position in group]
            stamp = digest(list(map(stamp_of, paths)))
            if earlier and stamp == earlier[group][1] != _UNKNOWN:
                self._known[group] = earlier[group]
            else:
                self._known[group] = digest(list(map(self._identity, paths))), stamp

        unknown = [group for group in groups if group not in self._known]
        for_each_file(look, unknown, self._paths[:1])

    def _identity(self, path: str) -> str:
        try:
            return self._identify(path, self._options) if self._identify else ""
        except IsADirectoryError:
            return "folder"
        except FileNotFoundError:
            return "missing"


def _common_folder(paths: Sequence[str]) -> str:
    first, last = min(paths), max(paths)
    while not last.startswith(folder := first[: first.rfind("/") + 1]):
        first = folder[:-1]
    return folder


def digest_of_names(paths: list[str]) -> bytes:
    """It stays the same when the files move together."""
    start = len(_common_folder(paths))
    return digest([path[start:] for path in paths])


def digest(texts: Sequence[str | None]) -> bytes:
    from hashlib import blake2b

    if None in texts:
        return _UNKNOWN
    joined = "\0".join(filter(None, texts)).encode(errors="surrogatepass")
    return blake2b(joined, digest_size=_DIGEST_BYTES).digest()


def _changes(old: Sequence[str], new: Sequence[str]) -> str:
    was, now = (
        {os.path.basename(path): path for path in map(redacted, paths)} for paths in (old, new)
    )
    changes = [f"{was[name]} is gone" for name in was if name not in now]
    changes += [f"{now[name]} is new" for name in now if name not in was]
    return ", ".join(changes[:5])


def stamp_of(path: str) -> str | None:
    """What changes whenever a local file is written or replaced; None if that is not certain."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    # A file that was written within the present tick of its clock can change again unnoticed.
    tick = _CLOCK_TICK_NS if found.st_ctime_ns % 1_000_000 else _COARSE_CLOCK_TICK_NS
    if time.time_ns() - max(found.st_ctime_ns, found.st_mtime_ns) < tick:
        return None
    return f"{found.st_ino}:{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}"
