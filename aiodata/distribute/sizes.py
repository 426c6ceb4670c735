"""How large a reader's files are, and into how many parts they can be cut. Asking may block."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from aiodata.io.reading.blockwise.splitting import split
from aiodata.io.reading.stage import Read
from aiodata.plan.node import Trait
from aiodata.plan.tree import find
from aiodata.storage.files import open_stream
from aiodata.urls import for_each_file, is_url

_MOST_LOOKED_AT = 1024  # with more files, shares even out by themselves
_USUAL_BYTES = 1 << 30
_LEFT_TO_THE_READER = (FileNotFoundError, IsADirectoryError)


def listed_files(reader: Read) -> Sequence[str]:
    """Empty if the names are not known beforehand."""
    names = find(reader.input, Trait.LISTS_FILES)
    paths = names.files()[0] if names else ()
    return paths if len(paths) == reader.input.cardinality() else ()


class Sizes:
    """Looks at each file once."""

    def __init__(self) -> None:
        self._bytes: dict[str, int] = {}
        self._blocks: dict[str, int] = {}

    def of(self, reader: Read, paths: Sequence[str]) -> list[int]:
        if len(paths) > _MOST_LOOKED_AT:
            return [_USUAL_BYTES] * len(paths)
        new = [path for path in paths if path not in self._bytes]
        sizes = for_each_file(lambda path: _size(path, reader.storage_options), new, new)
        self._bytes.update(zip(new, sizes, strict=True))
        return [self._bytes[path] for path in paths]

    def parts(self, reader: Read, paths: Sequence[str]) -> int:
        """An estimate, from the blocks of the largest file."""
        sizes = self.of(reader, paths)
        largest, path = max(zip(sizes, paths, strict=True), default=(0, ""))
        if not largest:
            return len(paths)
        if path not in self._blocks:
            with closing(open_stream(path, reader.storage_options)) as stream:
                blocks = split(path, stream, reader.file_format, reader.compression)
            self._blocks[path] = len(blocks.sizes)
        return sum(size * self._blocks[path] // largest or 1 for size in sizes)


def _size(path: str, storage_options: Any) -> int:
    try:
        if not is_url(path):
            return os.path.getsize(path) if os.path.isfile(path) else 0
        with closing(open_stream(path, storage_options)) as stream:
            return stream.seek(0, os.SEEK_END)
    except _LEFT_TO_THE_READER:
        return 0
