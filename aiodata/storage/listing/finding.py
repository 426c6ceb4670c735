"""Looks for files on a disk or a server. A folder that cannot be listed is an error, not empty."""

import asyncio
import glob
import os
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from aiodata.storage.calls import on_storage_loop, run_blocking
from aiodata.storage.remote.access import Remote
from aiodata.storage.remote.chains import split_chain
from aiodata.storage.remote.retrying import may_pass
from aiodata.storage.remote.stores.base import Entry, Kind, Store
from aiodata.urls import StorageOptions, is_http, is_url

T = TypeVar("T")

_WILDCARD = re.compile(r"[*?\[]")
_HTTP_WILDCARD = re.compile(r"[*\[]")
_LISTINGS_AT_ONCE = 32


def _is_data(name: str) -> bool:
    return not name.startswith(("_", ".")) and not name.endswith("$folder$")


class LocalFinder:
    #: Whether `glob` sees every file. A web server need not list its folders.
    can_list = True

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def glob(self, pattern: str) -> list[str]:
        # glob passes over a folder that it cannot list, so open each one that it has to.
        parent, name = os.path.split(pattern)
        while name:
            below = os.path.join(parent, "**") if name == "**" else parent or os.curdir
            for folder in glob.iglob(os.path.join(below, ""), recursive=True):
                if os.path.basename(folder[:-1]) != "lost+found" and _WILDCARD.search(name):
                    os.scandir(folder).close()
            parent, name = os.path.split(parent) if _WILDCARD.search(parent) else ("", "")
        return [path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)]

    def data_files(self, path: str) -> list[str] | None:
        """The files at any depth, without markers and hidden ones. None if it is no folder."""
        return list(self._below(path, ())) if os.path.isdir(path) else None

    def _below(self, folder: str, parents: tuple[str, ...]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in parents:  # a link back up
            return
        with os.scandir(folder) as listing:
            entries = [e for e in listing if _is_data(e.name) and e.name != "lost+found"]
        for entry in entries:
            yield from self._below(entry.path, (*parents, real)) if entry.is_dir() else [entry.path]


class RemoteFinder:
    """Names are joined to the URL as it was given, so they keep its account, host and chain."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self.can_list = not is_http(url)
        self._wildcard = _WILDCARD if self.can_list else _HTTP_WILDCARD
        self._remote = Remote(options)
        self._kinds: dict[str, Kind | None] = {}
        self._permits = asyncio.Semaphore(_LISTINGS_AT_ONCE)

    def exists(self, path: str) -> bool:
        return self._wait(self._kind, path) is not None

    def glob(self, pattern: str) -> list[str]:
        head, path, tail = split_chain(pattern)
        found = self._wait(self._matches, head, path.split("/"), tail)
        hidden_too = path.rpartition("/")[2].startswith(".")
        return [url + tail for url in found if hidden_too or url.rpartition("/")[2][:1] != "."]

    def data_files(self, path: str) -> list[str] | None:
        return self._wait(self._data_files, path) if self.can_list else None

    def _wait(self, call: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        try:
            return run_blocking(on_storage_loop(call, *args))
        finally:
            self._remote.close()

    async def _data_files(self, url: str) -> list[str] | None:
        head, path, tail = split_chain(url)
        if not path.endswith("/"):
            try:
                if await self._kind(url) != "folder":
                    return None
            except Exception as error:
                if may_pass(error):
                    raise
                return None  # Reading it will say what is wrong.
        folder = f"{head}{path.rstrip('/')}/" if path else head
        names = await self._files_below(folder, tail, _is_data)
        return [folder + name + tail for name in names if all(map(_is_data, name.split("/")))]

    async def _ask(self, url: str, request: Callable[[Store], Awaitable[T]]) -> T | None:
        async with self._permits:
            with suppress(FileNotFoundError, NotADirectoryError):
                return await self._remote.ask(url, request)
        return None

    async def _kind(self, url: str) -> Kind | None:
        if url not in self._kinds:
            self._kinds[url] = await self._ask(url, lambda store: store.kind(url))
        return self._kinds[url]

    async def _list(self, url: str, prefix: str = "") -> list[Entry]:
        return await self._ask(url, lambda store: store.list(url, prefix)) or []

    async def _files_below(self, folder: str, tail: str, enter: Callable[[str], bool]) -> list[str]:
        url = folder + tail
        if (await self._remote.connected(url)).lists_flat:
            return [e.name for e in await self._ask(url, lambda store: store.list_all(url)) or []]

        async def below(name: str) -> list[str]:
            found = await self._files_below(f"{folder}{name}/", tail, enter)
            return [f"{name}/{each}" for each in found]

        entries = await self._list(url)
        deeper = await _all(below(e.name) for e in entries if e.kind == "folder" and enter(e.name))
        return [entry.name for entry in entries if entry.kind == "file"] + deeper

    async def _matches(self, folder: str, patterns: list[str], tail: str) -> list[str]:
        pattern, *rest = patterns
        if pattern == "**":
            names = await self._files_below(folder, tail, bool)
            return [folder + name for name in names if self._fits(name.split("/"), patterns)]
        if not self._wildcard.search(pattern):
            if rest:
                return await self._matches(f"{folder}{pattern}/", rest, tail)
            return [folder + pattern] if await self._kind(folder + pattern + tail) == "file" else []
        entries = await self._list(folder + tail, self._wildcard.split(pattern)[0])
        kind = "folder" if rest else "file"
        names = [e.name for e in entries if e.kind == kind and self._fits([e.name], [pattern])]
        if not rest:
            return [folder + name for name in names]
        return await _all(self._matches(f"{folder}{name}/", rest, tail) for name in names)

    def _fits(self, names: list[str], patterns: list[str]) -> bool:
        if not names or not patterns:
            return not names and not patterns
        pattern, *rest = patterns
        if pattern == "**":
            return not rest or any(self._fits(names[i:], rest) for i in range(len(names)))
        return fnmatchcase(names[0], pattern) and self._fits(names[1:], rest)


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
