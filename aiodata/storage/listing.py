"""Turns the files argument of a reader into a list of paths."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from aiodata.storage.files import is_url

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_PATTERN = re.compile(r"[*?\[{]|@[0-9]")


def list_paths(
    files: Files, storage_options: Mapping[str, Any] | None = None, *, sort: bool = False
) -> tuple[str, ...]:
    """Expand a path, URL, glob, `basename@N` or `{000..009}` range, or a list of them.

    The matches of one pattern are sorted; a list keeps its order unless `sort` is set.
    """
    entries = [files] if isinstance(files, str | bytes | os.PathLike) else files
    if not hasattr(entries, "__iter__"):
        raise TypeError(f"files must be a path, a pattern or a list of them, got {files!r}")
    paths: list[str] = []
    for entry in entries:
        if not isinstance(entry, str | bytes | os.PathLike):
            raise TypeError(f"files must hold paths or patterns, got {entry!r}")
        paths += _expand(os.fsdecode(entry), storage_options)
    if not paths:
        raise FileNotFoundError("the list of files is empty")
    return tuple(sorted(paths) if sort else paths)


def _expand(path: str, storage_options: Mapping[str, Any] | None) -> list[str]:
    if not is_url(path):
        if os.path.exists(path) or os.path.exists(path := os.path.expanduser(path)):
            return [path]
        if not _PATTERN.search(path):
            from aiodata.storage.patterns import no_such_local_file

            raise no_such_local_file(path)
    elif not _PATTERN.search(path):
        return [path]
    from aiodata.storage.patterns import expand_pattern

    return expand_pattern(path, storage_options)
