"""Writes numbered files one after another, so that each appears whole and a kill loses no commit.

A part grows under a hidden name. Storing the manifest that counts it is the commit, and the part is
renamed after that. So the next run finishes one rename at most, and removes what else is hidden.
"""

import errno
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from aiodata.errors import CheckpointError, DataLossError
from aiodata.formats.base.encoder import PartEncoder, Sink
from aiodata.io.writing.files import FileSet, GrowingFile, Target
from aiodata.io.writing.manifest import PartManifest
from aiodata.urls import is_url, redacted

_BUFFER_BYTES = 1 << 20

START_AGAIN = "overwrite=True to remove the parts and start again"


class PartSet(FileSet):
    """Await `open`; for each part `write`, `seal` and `commit`; then `close`, whatever happened."""

    _encoder: PartEncoder

    def __init__(self, target: Target, file_format: str, encoder: PartEncoder, *, live: bool):
        super().__init__(target, encoder)
        self.manifest = PartManifest(file_format, target.codec_for(self._path(0)), live)
        self._manifest_name = f".{self._stem}{self._suffix}.aiodata-manifest"
        self._hidden = f".{self._stem}{self._suffix}.aiodata-part-"
        self._stored: bytes | None = None  # the manifest as this writer last saw it
        self._records = 0
        self.paths: list[str] = []

    @property
    def shown(self) -> str:
        """The parts, for a message."""
        return redacted(f"{self._basename}-*{self._suffix}")

    def _path(self, number: int) -> str:
        return f"{self._basename}-{number:08d}{self._suffix}"

    def _name(self, number: int) -> str:
        return f"{self._stem}-{number:08d}{self._suffix}"

    # Opening.

    async def open(self, inputs: Collection[str]) -> None:
        """`inputs` are the files that the pipeline reads."""
        await self._folder.open(f"{self._hidden}lock")
        await self._to_the_end(self._recover, inputs)

    async def _recover(self, inputs: Collection[str]) -> None:
        names = await self._folder.names()
        part = re.compile(rf"{re.escape(self._stem)}-([0-9]{{8}}){re.escape(self._suffix)}")
        numbers = {int(match[1]) for match in map(part.fullmatch, names) if match}
        if self._overwrite:
            await self._remove_earlier_run(numbers, inputs)
            numbers = set()
        elif (stored := await self._folder.get(self._manifest_name)) is not None:
            self._adopt(stored)
            if (hidden := self.manifest.hidden) in names and hidden is not None:
                await self._folder.rename(hidden, self._name(self.manifest.parts - 1))
                await self._folder.sync()
                numbers.add(self.manifest.parts - 1)
        self._check_parts(numbers)
        self.paths = list(map(self._path, sorted(numbers)))
        hidden_part = rf"{re.escape(self._hidden)}\w{{8}}\.tmp"
        unstored_manifest = rf"\.{re.escape(self._manifest_name)}\.\w{{12}}\.tmp"
        for name in filter(re.compile(f"{hidden_part}|{unstored_manifest}").fullmatch, names):
            await self._folder.remove(name)
        if not self.manifest.finished:
            self._encoder.begin_part(self.manifest.carried)

    async def _remove_earlier_run(self, numbers: set[int], inputs: Collection[str]) -> None:
        if read := set(map(_located, map(self._path, numbers))) & set(map(_located, inputs)):
            raise ValueError(
                f"overwrite=True would remove {redacted(min(read))}, which this pipeline reads; "
                "write to another basename"
            )
        await self._folder.remove(self._manifest_name)  # First, so that no run goes on from it.
        await self._folder.sync()
        for number in sorted(numbers):
            await self._folder.remove(self._name(number))

    def _adopt(self, stored: bytes) -> None:
        try:
            earlier = PartManifest.decode(stored)
        except ValueError as error:
            raise DataLossError(
                f"cannot read {self._manifest_name}, beside {self.shown}: {error}"
            ) from error
        was, now = _describe(earlier), _describe(self.manifest)
        if was != now:
            raise CheckpointError(
                f"{self.shown} holds {was}, but this call writes {now}. Write to another "
                f"basename, or pass {START_AGAIN}"
            )
        self.manifest, self._stored = earlier, stored

    def _check_parts(self, numbers: set[int]) -> None:
        manifest = self.manifest
        if unlisted := [number for number in numbers if number >= manifest.parts]:
            message = f"A part that no manifest lists is in the way; pass {START_AGAIN}"
            raise FileExistsError(errno.EEXIST, message, redacted(self._path(min(unlisted))))
        # A service's parts may be taken away as they come. A job's are its result.
        if not manifest.live and len(numbers) < manifest.parts:
            missing = self._path(min(set(range(manifest.parts)) - numbers))
            message = f"A part of the earlier run is missing; put it back, or pass {START_AGAIN}"
            raise FileNotFoundError(errno.ENOENT, message, redacted(missing))

    # Writing.

    @property
    def has_open_part(self) -> bool:
        return bool(self._growing)

    async def write(self, records: list[Any]) -> tuple[int, int]:
        """Returns the rows and the bytes that the open part has now."""
        if not self._growing:
            name = f"{self._hidden}{os.urandom(4).hex()}.tmp"
            self._growing = [GrowingFile(name, self.manifest.compression, _BUFFER_BYTES)]
        await self._encode(self._add, records)
        return self._encoder.extent(self._records, self._growing[0].size)

    def _add(self, records: list[Any], sinks: Sequence[Sink]) -> None:
        if not self._records:
            self._encoder.begin_part(self.manifest.carried)
        self._encoder.write(records, sinks)
        self._records += len(records)

    async def commit(self, checkpoint: bytes | None, *, finished: bool) -> None:
        manifest = replace(self.manifest, checkpoint=checkpoint, finished=finished)
        await self._to_the_end(self._commit, manifest)

    async def _commit(self, manifest: PartManifest) -> None:
        # Object storage has no lock. This stops the slower of two writers, unless they are level.
        if await self._folder.get(self._manifest_name) != self._stored:
            message = "Another writer has changed the manifest of these parts"
            raise FileExistsError(errno.EEXIST, message, self.shown)
        # From here on the part is not cleaned up: a `put` that fails may yet have been made.
        file = self._growing.pop() if self._growing else None
        self._records = 0
        if file is not None:
            carried = self._encoder.carry()
            manifest = replace(
                manifest, parts=manifest.parts + 1, hidden=file.name, carried=carried
            )
        await self._folder.put(self._manifest_name, stored := manifest.encode())
        self.manifest, self._stored = manifest, stored
        if file is not None:
            await self._folder.rename(file.name, self._name(manifest.parts - 1))
            await self._folder.sync()
            self.paths.append(self._path(manifest.parts - 1))


def _located(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def _describe(manifest: PartManifest) -> str:
    codec = f" with {manifest.compression}" if manifest.compression else ""
    return f"{manifest.format}{codec} from a {'live source' if manifest.live else 'finite job'}"
