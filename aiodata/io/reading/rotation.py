"""Lists followed files, and knows them again after they were renamed, copied or compressed."""

import glob
import os
import re
import stat
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from aiodata.errors import not_found
from aiodata.formats.base.compression import decompressed
from aiodata.formats.base.format import END, Content, Format
from aiodata.io.reading.names import is_data
from aiodata.storage.finding import WILDCARD, finder_for
from aiodata.storage.tables import current_files
from aiodata.urls import StorageOptions, is_url, redacted

_SAMPLE_BYTES = 1024
_UNFINISHED = re.compile(r"(\.(tmp|temp|part|partial|filepart|crdownload|swp)|~)$")
_ROTATED = re.compile(r"(.*?)(?:[.-]\d[\d_.-]*)?(\.(?:gz|zst|xz|bz2))?", re.DOTALL)

Stamp = tuple[int, int, int]  # inode, size and time of change; all 0 for a remote file
Mark = tuple[int, int, int]  # a length, and checksums of the first and the last bytes up to it


class Known(NamedTuple):
    """What a checkpoint has of one file. docs/stored-formats.md describes it."""

    path: str
    stamp: Stamp
    position: Any = None
    mark: Mark = (0, 0, 0)
    age: int = -1  # how old the file was when it was last read to its end
    grows: bool = False  # it has been appended to under this name
    is_cut: bool = False  # its last line was given without a line end


class Places:
    """The folders, patterns and files that are followed."""

    def __init__(self, given: Sequence[str], file_format: Format, options: StorageOptions) -> None:
        self._format, self._options = file_format, options
        self.folders: list[str] = []
        self._patterns: list[str] = []
        for path in given:
            if is_url(path) and not finder_for(path, options).can_list:
                raise ValueError(f"follow=True needs a place that can be listed: {redacted(path)}")
            if is_url(path) and not WILDCARD.search(path):
                self.folders.append(path.rstrip("/") + "/")
            elif os.path.isdir(path := os.path.expanduser(path)):
                self.folders.append(path)
            else:
                self._patterns.append(path)
        for pattern in self._patterns:
            needed = WILDCARD.split(pattern)[0]
            if needed != pattern or os.path.splitext(pattern)[1]:  # a log may be yet to come
                needed = os.path.dirname(needed)
            if not is_url(pattern) and not os.path.exists(needed or os.curdir):
                raise not_found(needed, "No such file or folder")

    def list(self) -> tuple[dict[str, Stamp], set[str]]:
        """The files, and those of them that are only there as the rotated forms of a pattern."""
        paths: list[str] = []
        rotated: set[str] = set()
        for folder in self.folders:
            finder = finder_for(folder, self._options)
            if (listing := finder.below(folder)) is None:
                raise not_found(folder, "The followed folder is gone")
            data = [path for path in sorted(listing.files) if is_data(path, self._format)]
            if data and current_files(data, finder, folder, listing.hidden) != data:
                raise ValueError(f"{redacted(folder)} is a table with a list of its own files")
            paths += data
        for pattern in self._patterns:
            finder = finder_for(pattern, self._options)
            if not is_url(pattern) and os.path.exists(pattern):
                pattern = glob.escape(pattern)
            paths += finder.glob(pattern)
            rotated.update(() if is_url(pattern) else finder.glob(f"{pattern}[.-][0-9]*"))
        rotated.difference_update(paths)
        found: dict[Any, tuple[str, Stamp]] = {}  # a file with two names counts once
        for path in (each for each in (*paths, *rotated) if not _UNFINISHED.search(each)):
            if is_url(path):
                found[path] = path, (0, 0, 0)
                continue
            with suppress(FileNotFoundError):
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    found.setdefault((status.st_dev, status.st_ino or path), (path, stamp(status)))
        return dict(found.values()), rotated


def stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def mark_of(content: Content, length: int) -> Mark:
    """Its length is shorter if the content is."""
    head = zlib.crc32(content.peek(min(length, _SAMPLE_BYTES)))
    content.skip_to(max(length - _SAMPLE_BYTES, 0))
    tail = zlib.crc32(content.take(min(length, _SAMPLE_BYTES)))
    return content.offset, head, tail


def _mark_at(path: str, length: int, unpack_as: Format | None = None) -> Mark:
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        raw = Content(file, path, block_bytes=_SAMPLE_BYTES)
        return mark_of(decompressed(raw, "infer", unpack_as) if unpack_as else raw, length)
    return 0, 0, 0


def _family(path: str) -> tuple[str, bool]:
    """The name before any rotation, and whether this one is compressed."""
    match = _ROTATED.fullmatch(path)
    assert match is not None
    return match[1], bool(match[2])


def renamed(known: Iterable[Known], listed: Mapping[str, Stamp]) -> dict[str, Stamp]:
    """The files beside the listed ones that have the inode of a known file."""
    inodes = {own[0] for own in listed.values()} | {0}
    missing = {each.stamp[0]: each.path for each in known if each.stamp[0] not in inodes}
    found = {}
    for folder in set(map(os.path.dirname, missing.values())):
        with suppress(FileNotFoundError), os.scandir(folder or os.curdir) as scan:
            for entry in scan:
                if entry.inode() in missing and entry.is_file():
                    found[os.path.join(folder, entry.name)] = stamp(entry.stat())
    return found


def continued(
    changed: Mapping[str, Stamp], known: Mapping[int, Known], file_format: Format
) -> dict[str, tuple[int, Known]]:
    """For each file that begins with what was read of a known one: that one, and its number."""
    index: dict[Any, list[int]] = defaultdict(list)
    for number, each in known.items():
        if each.position is not None and each.mark[0]:
            for way in (each.stamp[0], each.path, _family(each.path)):
                index[way].append(number)

    def same_inode(path: str, old: Known) -> Known | None:
        # A new file often gets the inode of a deleted one, and may have the same content too.
        is_rewritten = changed[path][1] == old.stamp[1] and changed[path] != old.stamp
        return None if is_rewritten else same_start(path, old)

    def same_start(path: str, old: Known) -> Known | None:
        return old if _mark_at(path, old.mark[0]) == old.mark else None

    def copy(path: str, old: Known) -> Known | None:
        root, is_packed = _family(path)
        if path == root or path == old.path or not (is_packed or old.path == root):
            return None
        mark = _mark_at(path, old.mark[0], file_format)
        if mark[0] < old.mark[0] and mark[1] == old.mark[1]:  # the last lines came after the copy
            return old._replace(position=END)
        return old if mark == old.mark else None

    found: dict[str, tuple[int, Known]] = {}
    taken: set[int] = set()
    for turn, test in enumerate((same_inode, same_start, copy)):
        for path in (each for each in changed if each not in found):
            for number in index.get((changed[path][0], path, (_family(path)[0], False))[turn], ()):
                if (number not in taken or test is copy) and (match := test(path, known[number])):
                    found[path] = number, match
                    taken.add(number)
                    break
    return found
