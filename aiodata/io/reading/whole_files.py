"""read_files: each file is one element, so it is a lookup of the names that come before it."""

import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import closing
from dataclasses import field
from itertools import islice, takewhile
from time import perf_counter
from typing import Any

from aiodata.arguments import AUTOTUNE, NO_EFFECT, shown
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunks, Stage, runs
from aiodata.engine.stages.lookup import FileList, file_list
from aiodata.engine.stages.signing import has_plain_names, save_unsigned
from aiodata.engine.tasks.channel import pop_many
from aiodata.engine.tasks.threads import in_thread
from aiodata.io.reading.names import as_path
from aiodata.io.reading.open_file import shared_fetcher
from aiodata.plan.node import Node, State, Trait, find, rewrite
from aiodata.plan.random_access import Fetching
from aiodata.storage.paths import Files, list_paths
from aiodata.storage.remote.access import Remote
from aiodata.storage.remote.download import LARGEST_PIECE, Download
from aiodata.urls import StorageOptions, is_url, redacted

_MOST_OPEN = 128
_MOST_OPEN_IN_PROCESS = 256  # each has a socket, and a worker may run sixteen copies of a pipeline
_LOCAL_AT_ONCE = 64
_GROUP_SECONDS = 0.004  # of local files that are read in one trip to a thread
_GROUP_BYTES = 2 << 20

_downloading: weakref.WeakSet[Stage] = weakref.WeakSet()


class _Names(FileList):
    checks_contents = False  # that would read the whole dataset at the first checkpoint


class WholeFiles(Fetching):
    kind = "read_files"
    reads: int | None = field(metadata=NO_EFFECT)
    storage_options: StorageOptions = field(metadata=NO_EFFECT)

    def tuning(self) -> Mapping[str, Any]:
        listed = len(self.input.data) if isinstance(self.input, FileList) else None
        return {"files": listed, "num_parallel_reads": shown(self.reads)}


def whole_files(
    files: Files | Node, reads: int | None, options: StorageOptions, name: str | None
) -> Node:
    if not isinstance(files, Node):
        files = file_list(list_paths(files, options), options).changed(internal=True)
    if not find(files, Trait.READS_FILES | Trait.EXPANDS):  # else they are lists of the names
        files = rewrite(files, lambda n: _Names(**vars(n)) if type(n) is FileList else None)
    return WholeFiles(inputs=(files,), reads=reads, storage_options=options, name=name)


def _read_local(paths: list[str]) -> list[bytes]:
    """The first files. A fault is raised only when its file comes first."""
    found: list[bytes] = []
    deadline, size = perf_counter() + _GROUP_SECONDS, 0
    for path in paths:
        try:
            with open(path, "rb", buffering=0) as file:
                found.append(file.readall())
        except Exception:
            if not found:
                raise
            break
        if (size := size + len(found[-1])) > _GROUP_BYTES or perf_counter() > deadline:
            break
    return found


def _content(download: Download) -> bytes:
    with closing(download):
        return b"".join(iter(lambda: download.read(LARGEST_PIECE), b""))


@runs(WholeFiles)
class _WholeFilesStage(Stage):
    """A checkpoint has the names that are still to be given, and none of their data."""

    node: WholeFiles

    def __init__(self, node: WholeFiles, context: Context) -> None:
        super().__init__(node, context)
        self.names: deque[Any] = deque()
        self._paths: deque[str] = deque()
        self._downloads: deque[Download] = deque()  # of the first names
        self._remote = Remote(node.storage_options)
        self._has_plain_names = has_plain_names(node)  # so asking for more never waits
        self._reads = None if node.reads == AUTOTUNE else node.reads
        self._scales = False

    def origin_of(self, element: Any) -> str | None:
        for part in element if type(element) is tuple else (element,):
            if type(part) is dict and type(path := part.get("path")) is str:
                return redacted(path)
        return None

    async def generate(self) -> Chunks:
        names, paths = self.names, self._paths
        while True:
            is_remote = bool(paths) and is_url(paths[0])
            most = self._most_open() if is_remote or self._scales else _LOCAL_AT_ONCE
            if not names or (is_remote and self._has_plain_names and len(names) < most):
                chunk = await self.pull(most - len(names))
                paths += [as_path(name) for name in self.values(chunk)]
                names += chunk
            if not names:
                return
            try:
                found = await (self._fetch() if is_url(paths[0]) else self._read())
            except (FileNotFoundError, IsADirectoryError) as error:
                path = redacted(paths[0])
                in_its_place = await self.report(path, error, items=[names[0]], had_place=True)
                del paths[0], names[0]
                if in_its_place:
                    yield in_its_place
                continue
            while found:
                count = min(self.want, len(found))
                files = [{"path": paths.popleft(), "data": found.popleft()} for _ in range(count)]
                yield self.replaced(pop_many(names, count), files)

    async def _read(self) -> deque[bytes]:
        local = list(takewhile(lambda path: not is_url(path), self._paths))
        return deque(await in_thread(_read_local, local))

    def _most_open(self) -> int:
        share = _MOST_OPEN_IN_PROCESS // (len(_downloading) or 1) or 1
        return self._reads or (min(share, _MOST_OPEN) if self._scales else 1)

    async def _fetch(self) -> deque[bytes]:
        """The next files that have arrived, and at least one."""
        _downloading.add(self)
        downloads, fetcher, most = self._downloads, shared_fetcher(self.run), self._most_open()
        for path in takewhile(is_url, islice(self._paths, len(downloads), most)):
            before = downloads[-1] if downloads else None
            downloads.append(
                Download(path, self._remote, fetcher, whole=True, after=before, siblings=most)
            )
        first = downloads[0]
        await first.arrived.wait(first.has_first_piece)
        self._scales = first.scales
        found: deque[bytes] = deque()
        while downloads and downloads[0].is_in_memory():
            found.append(_content(downloads.popleft()))
        if not found:
            try:
                found.append(await in_thread(_content, first))
            finally:
                downloads.popleft().close()
        return found

    def cancel(self) -> None:
        for download in self._downloads:
            download.close()

    async def release(self) -> None:
        self.cancel()
        _downloading.discard(self)

    def save(self, snapshot: Snapshot) -> None:
        save_unsigned(self, super().save, snapshot)

    def state(self, snapshot: Snapshot) -> State:
        snapshot.hold_at(self.node.input.key, self.names)
        return {}
