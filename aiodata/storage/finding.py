"""Looks for files on a disk or a server. A folder that cannot be listed is an error, not empty."""

import asyncio
import glob
import os
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from aiodata.storage.calls import on_storage_loop, run_blocking
from aiodata.storage.remote.access import Remote
from aiodata.storage.remote.retrying import may_pass
from aiodata.urls import StorageOptions, is_http, is_url, split_chain

if TYPE_CHECKING:  # It needs fsspec.
    from aiodata.storage.remote.stores.base import Store

T = TypeVar("T")

WILDCARD = re.compile(r"[*?\[]")
_HTTP_WILDCARD = re.compile(r"[*\[]")
_LISTINGS_AT_ONCE = 32


class Listing(NamedTuple):
    """What a folder holds, at any depth."""

    files: list[str]
    #: The files and folders that tools keep beside the data, without what is inside them.
    hidden: list[str]


def _is_hidden(name: str, *, is_folder: bool) -> bool:
    if name.startswith("_"):
        return not (is_folder and "=" in name)  # `_day=7` is a partition.
    return name.startswith(".") or name.endswith("$folder$") or name == "lost+found"


class LocalFinder:
    #: Whether `glob` sees every file. A web server need not list its folders.
    can_list = True
    options: StorageOptions = None

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    shows = exists

    def glob(self, pattern: str) -> list[str]:
        # glob passes over a folder that it cannot list, so open each one that it has to.
        parent, name = os.path.split(pattern)
        while name:
            below = os.path.join(parent, "**") if name == "**" else parent or os.curdir
            for folder in glob.iglob(os.path.join(below, ""), recursive=True):
                if os.path.basename(folder[:-1]) != "lost+found" and WILDCARD.search(name):
                    os.scandir(folder).close()
            parent, name = os.path.split(parent) if WILDCARD.search(parent) else ("", "")
        return [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]

    def below(self, path: str) -> Listing | None:
        """None if it is no folder."""
        if not os.path.isdir(path):
            return None
        self._add(path, (), listing := Listing([], []))
        return listing

    def _add(self, folder: str, parents: tuple[str, ...], listing: Listing) -> None:
        if (real := os.path.realpath(folder)) in parents:  # a link back up
            return
        with os.scandir(folder) as scan:
            entries = list(scan)
        for entry in entries:
            if _is_hidden(entry.name, is_folder=entry.is_dir()):
                listing.hidden.append(entry.path)
            elif entry.is_dir():
                self._add(entry.path, (*parents, real), listing)
            else:
                listing.files.append(entry.path)


class RemoteFinder:
    """Names are joined to the URL as it was given, so they keep its account, host and chain."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self.can_list = not is_http(url)
        self._wildcard = WILDCARD if self.can_list else _HTTP_WILDCARD
        self.options = options
        self._remote = Remote(options)
        self._kinds: dict[str, str | None] = {}
        self._permits = asyncio.Semaphore(_LISTINGS_AT_ONCE)

    def exists(self, path: str) -> bool:
        return self._wait(self._kind, path) is not None

    def shows(self, path: str) -> bool:
        """`exists`, for a guess. A server that may not list answers 403 for a missing name."""
        try:
            return self.exists(path)
        except Exception as error:
            if may_pass(error):
                raise
            return False

    def glob(self, pattern: str) -> list[str]:
        head, path, tail = split_chain(pattern)
        found = self._wait(self._matches, head, path.split("/"), tail)
        hidden_too = path.rpartition("/")[2].startswith(".")
        return [url + tail for url in found if hidden_too or url.rpartition("/")[2][:1] != "."]

    def below(self, path: str) -> Listing | None:
        if not self.can_list:
            return None
        is_folder = split_chain(path)[1].endswith("/") or (
            self.shows(path) and self._kinds[path] == "folder"
        )
        return self._wait(self._listing, path) if is_folder else None

    def _wait(self, call: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        try:
            return run_blocking(on_storage_loop(call, *args))
        finally:
            self._remote.close()

    async def _listing(self, url: str) -> Listing:
        head, path, tail = split_chain(url)
        folder = f"{head}{path.rstrip('/')}/" if path else head
        files, hidden = [], set()
        for name in await self._files_below(folder, tail, hidden_too=False):
            parts = name.split("/")
            for depth, part in enumerate(parts, 1):
                if _is_hidden(part, is_folder=depth < len(parts)):
                    hidden.add(folder + "/".join(parts[:depth]) + tail)
                    break
            else:
                files.append(folder + name + tail)
        return Listing(files, sorted(hidden))

    async def _ask(self, url: str, request: Callable[["Store"], Awaitable[T]]) -> T | None:
        async with self._permits:
            with suppress(FileNotFoundError, NotADirectoryError):
                store = await self._remote.store(url)
                return await store.retrying(url, lambda: request(store))
        return None

    async def _kind(self, url: str) -> str | None:
        if url not in self._kinds:
            self._kinds[url] = await self._ask(url, lambda store: store.kind(url))
        return self._kinds[url]

    async def _names(self, url: str, prefix: str = "") -> list[str]:
        return await self._ask(url, lambda store: store.names(url, prefix)) or []

    async def _files_below(self, folder: str, tail: str, *, hidden_too: bool) -> list[str]:
        """Without `hidden_too`, a hidden folder may stand for its files, as `name/`."""
        url = folder + tail
        if (files := await self._ask(url, lambda store: store.all_files(url))) is not None:
            return files

        async def below(name: str) -> list[str]:
            if not hidden_too and _is_hidden(name[:-1], is_folder=True):
                return [name]
            found = await self._files_below(folder + name, tail, hidden_too=hidden_too)
            return [name + each for each in found]

        names = await self._names(url)
        deeper = await _all(below(name) for name in names if name.endswith("/"))
        return [name for name in names if not name.endswith("/")] + deeper

    async def _matches(self, folder: str, patterns: list[str], tail: str) -> list[str]:
        pattern, *rest = patterns
        if pattern == "**":
            names = await self._files_below(folder, tail, hidden_too=True)
            return [folder + name for name in names if _fits(name.split("/"), patterns)]
        if not self._wildcard.search(pattern):
            if rest:
                return await self._matches(f"{folder}{pattern}/", rest, tail)
            return [folder + pattern] if await self._kind(folder + pattern + tail) == "file" else []
        names = await self._names(folder + tail, self._wildcard.split(pattern)[0])
        names = [name for name in names if fnmatchcase(name.removesuffix("/"), pattern)]
        if not rest:
            return [folder + name for name in names if not name.endswith("/")]
        return await _all(self._matches(folder + n, rest, tail) for n in names if n.endswith("/"))


def _fits(names: list[str], patterns: list[str]) -> bool:
    if not names or not patterns:
        return not names and not patterns
    pattern, *rest = patterns
    if pattern == "**":
        return not rest or any(_fits(names[i:], rest) for i in range(len(names)))
    return fnmatchcase(names[0], pattern) and _fits(names[1:], rest)


Finder = LocalFinder | RemoteFinder


def finder_for(path: str, options: StorageOptions) -> Finder:
    return RemoteFinder(path, options) if is_url(path) else LocalFinder()


async def _all(calls: Iterable[Coroutine[Any, Any, list[str]]]) -> list[str]:
    """Runs them together. The first error is raised as itself, and cancels the others."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return [name for names in await asyncio.gather(*tasks) for name in names]
    finally:
        for task in tasks:
            task.cancel()
