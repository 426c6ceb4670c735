"""Writes a set of files so that it appears whole or not at all.

Shards grow under hidden names. The commit moves any earlier set aside, first shard first, then
renames the new one into place, first shard last. Readers refuse a set with a member missing, so at
no moment can a part of one, or a mixture of two, pass for a whole.
"""

import errno
import os
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from aiodata import arguments
from aiodata.formats.base.encoder import Encoder
from aiodata.io.writing.files import FileSet, GrowingFile, Target
from aiodata.storage.shard_names import parse_shard_name, sharded_filename
from aiodata.urls import redacted

_ALL_BUFFERS_BYTES = 32 << 20
_SMALLEST_BUFFER, _LARGEST_BUFFER = 16 << 10, 1 << 20


class ShardSet(FileSet):
    """Await `open`, `write` any number of times and `commit`; then `close`, whatever happened."""

    def __init__(self, target: Target, encoder: Encoder) -> None:
        super().__init__(target, encoder)
        basename, suffix, num_shards = self._basename, self._suffix, target.num_shards
        self.paths = [basename + suffix]
        if num_shards is not None:
            shards = range(arguments.integer("num_shards", num_shards, 1))
            self.paths = [sharded_filename(basename, i, num_shards) + suffix for i in shards]
        self._codec = target.codec_for(self.paths[0])
        self._sharded = num_shards is not None
        self._names = [os.path.basename(path) for path in self.paths]
        self._hidden = f".{self._stem}{'@' if self._sharded else ''}{suffix}.aiodata-"
        self._token = os.urandom(4).hex()

    async def open(self) -> None:
        await self._folder.open(f"{self._hidden}lock")
        names = await self._folder.names()
        await self._sweep(names, "tmp")
        try:
            earlier = self._earlier_files(names)
        except FileExistsError:
            await self._sweep(names, "old")
            raise
        await self._folder.keep_permissions(earlier)
        size = min(max(_ALL_BUFFERS_BYTES // len(self._names), _SMALLEST_BUFFER), _LARGEST_BUFFER)
        self._growing = [
            GrowingFile(self._temporary(index, "tmp"), self._codec, size)
            for index in range(len(self._names))
        ]

    async def write(self, records: list[Any]) -> None:
        await self._encode(self._encoder.write, records)

    async def commit(self) -> None:
        await self.seal()
        await self._to_the_end(self._publish)

    async def _publish(self) -> None:
        names = await self._folder.names()
        earlier = self._earlier_files(names)
        into_place = [(s.name, name) for s, name in zip(self._growing, self._names, strict=True)]
        aside = []
        if earlier == self._names[:1] == self._names:
            await self._folder.rename(*into_place[0])  # One rename replaces one file.
            await self._folder.sync()
        else:
            aside = [(name, self._temporary(i, "old")) for i, name in enumerate(earlier)]
            await self._rename_all([aside, into_place[1:], into_place[:1]])
        self._growing = []
        with suppress(Exception):  # The set is whole; the next writer will try again.
            await self._sweep(names | {name for _, name in aside}, "old")

    def _temporary(self, index: int, kind: str) -> str:
        return f"{self._hidden}{self._token}-{index}.{kind}"

    async def _sweep(self, names: set[str], kind: str) -> None:
        """Remove hidden files, a killed writer's too. An "old" one may be the only copy of its
        data, so those stay until a whole set is in place."""
        pattern = re.compile(rf"{re.escape(self._hidden)}\w{{8}}-\d+\.{kind}")
        for name in filter(pattern.fullmatch, names):
            await self._folder.remove(name)

    def _earlier_files(self, names: set[str]) -> list[str]:
        """Return the files that this set replaces, or raise if it may not."""
        sets: dict[int, list[str]] = defaultdict(list)
        for name in sorted(names):
            if not self._sharded:
                if name == self._names[0]:
                    sets[1].append(name)
            elif (parts := parse_shard_name(name)) and parts[::3] == (self._stem, self._suffix):
                sets[parts.num_shards].append(name)
        if self._overwrite:
            return [name for members in sets.values() for name in members]
        for count, members in sets.items():
            if len(members) >= count:
                path = self.paths[0].removesuffix(self._names[0]) + members[0]
                message = "A finished set is in the way; pass overwrite=True to replace it"
                raise FileExistsError(errno.EEXIST, message, redacted(path))
        return sets[len(self._names)]

    async def _rename_all(self, steps: list[list[tuple[str, str]]]) -> None:
        begun: list[tuple[str, str]] = []  # On a server, one that failed may yet have been made.
        try:
            for renames in filter(None, steps):
                for old, new in renames:
                    begun.append((old, new))
                    await self._folder.rename(old, new)
                await self._folder.sync()
        except BaseException:
            with suppress(Exception):  # Stopping at a fault keeps the set visibly incomplete.
                with suppress(FileNotFoundError):
                    await self._folder.rename(*reversed(begun.pop()))
                for old, new in reversed(begun):
                    await self._folder.rename(new, old)
            raise
