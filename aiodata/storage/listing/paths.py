"""Turns the files argument of a reader into a list of paths."""

import os
import re
from collections.abc import Sequence

from aiodata.engine.tasks.group import in_pipeline
from aiodata.storage.shard_names import parse_shard_name
from aiodata.urls import StorageOptions, is_http, is_url

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_PATTERN = re.compile(r"[*?\[{]|@[0-9]+[^/]*$")
_MOST_NAMES_ASKED_ABOUT = 8


def list_paths(
    files: Files, storage_options: StorageOptions = None, *, sort: bool = False
) -> tuple[str, ...]:
    """Expand a path, URL, folder, glob, `basename@N` or `{000..009}` range, or a list of them.

    The matches of one pattern are sorted; a list keeps its order unless `sort` is set.
    """
    entries = entries_of(files)
    # A request for each name would hold up a long list, or the loop under `interleave`.
    may_ask = len(entries) <= _MOST_NAMES_ASKED_ABOUT and not in_pipeline.get()
    paths: list[str] = []
    for entry in entries:
        if not isinstance(entry, str | bytes | os.PathLike):
            raise TypeError(f"files must hold paths or patterns, got {entry!r}")
        paths += _expand(os.fsdecode(entry), storage_options, may_ask=may_ask)
    if not paths:
        raise FileNotFoundError("the list of files is empty")
    return tuple(sorted(paths) if sort else paths)


def entries_of(files: Files) -> list[str | os.PathLike[str]]:
    entries = [files] if isinstance(files, str | bytes | os.PathLike) else files
    if not hasattr(entries, "__iter__"):
        raise TypeError(f"files must be a path, a pattern or a list of them, got {files!r}")
    return list(entries)


def _expand(path: str, storage_options: StorageOptions, *, may_ask: bool) -> list[str]:
    if is_url(path):
        is_literal = not _PATTERN.search(path)
        may_be_folder = path.partition("::")[0].endswith("/") or (may_ask and _is_folder_like(path))
    else:
        is_literal = os.path.exists(path) or os.path.exists(path := os.path.expanduser(path))
        may_be_folder = os.path.isdir(path)
    if is_literal and (not may_be_folder or is_http(path)):
        return [path]
    from aiodata.storage.listing import patterns

    if is_literal:
        return patterns.expand_folder(path, storage_options) or [path]
    if not _PATTERN.search(path):
        raise patterns.no_such_local_file(path)
    return patterns.expand_pattern(path, storage_options)


def _is_folder_like(url: str) -> bool:
    """Whether the name is worth a request now. Any other folder is found when it is opened."""
    name = url.partition("::")[0].rpartition("/")[2]
    return parse_shard_name(name) is None and os.path.splitext(name)[1] in ("", ".parquet")
