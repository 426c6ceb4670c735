"""Finds the Parquet or Arrow files that a reader was asked for, and their hive partitions.

Each function takes the `entries` that the user gave, and the `paths` that those expanded to.
"""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from aiodata.formats.tables.partitions import partition_types
from aiodata.log import advise
from aiodata.urls import redacted

# What tools put beside the data: Hugging Face's descriptions, a README, Hadoop's checksums.
_NOT_DATA = re.compile(r"\.(json|md|ya?ml|crc)$", re.IGNORECASE)
_CACHED_MAP = re.compile(r"cache-[0-9a-f]+(_[0-9]+_of_[0-9]+)?\.arrow")


def data_files(entries: Iterable[Any], paths: Sequence[str]) -> tuple[str, ...]:
    """Without what else a folder holds. A file that was named, or matched, is always data."""
    places = [_public(path).rpartition("/") for path in paths]
    saved = {folder for folder, _, name in places if name == "state.json"}
    data = []
    for path, below, (folder, _, name) in zip(paths, _below(entries, paths), places, strict=True):
        if below and name == "dataset_dict.json":
            advise(f"{folder} holds several splits, and all are read; for one, name its folder")
        is_other = _NOT_DATA.search(name) or (folder in saved and _CACHED_MAP.fullmatch(name))
        if not (below and is_other):
            data.append(path)
    if not data:
        raise FileNotFoundError(f"found no table files, only others such as {_public(paths[0])}")
    return tuple(data)


def folder_partitions(entries: Iterable[Any], paths: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """The partitions below the folders that were named."""
    return partition_types(_below(entries, paths))


def _public(path: str) -> str:
    return redacted(path).replace(os.sep, "/")


def _below(entries: Iterable[Any], paths: Sequence[str]) -> list[str]:
    """The rest of each path after the outermost entry that holds it; empty if none does."""
    folders = {_public(os.path.expanduser(os.fsdecode(entry))).rstrip("/") for entry in entries}

    def rest(path: str) -> str:
        ends = (slash.start() for slash in re.finditer("/", path))
        return next((path[end + 1 :] for end in ends if path[:end] in folders), "")

    return [rest(_public(path)) for path in paths]
