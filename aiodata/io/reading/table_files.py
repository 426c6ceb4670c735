"""Finds the Parquet or Arrow files that a reader was asked for, and their hive partitions."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from aiodata.formats.tables.partitions import partition_types
from aiodata.plan.origin import advise
from aiodata.storage.urls import redacted

Partitions = tuple[tuple[str, str], ...]

# What tools put beside the data: Hugging Face's descriptions, a README, Hadoop's checksums.
_NOT_DATA = re.compile(r"\.(json|md|ya?ml|crc)$", re.IGNORECASE)
_CACHED_MAP = re.compile(r"cache-[0-9a-f]+(_[0-9]+_of_[0-9]+)?\.arrow")


def data_and_partitions(
    entries: Iterable[Any], paths: Sequence[str]
) -> tuple[tuple[str, ...], Partitions]:
    """`paths`, which `entries` expanded to, without what else their folders hold, and the
    partitions below those folders. A file that was named, or matched a pattern, is always data."""
    names = (redacted(os.path.expanduser(os.fsdecode(entry))) for entry in entries)
    folders = {_slashed(name).rstrip("/") for name in names}
    public = [_slashed(redacted(path)) for path in paths]
    saved = {path.rpartition("/")[0] for path in public if path.endswith("/state.json")}
    data, below = [], []
    for path, name in zip(paths, public, strict=True):
        if (relative := _below(name, folders)) is None:
            data.append(path)
            continue
        parent, _, last = name.rpartition("/")
        if last == "dataset_dict.json":
            advise(f"{parent} holds several splits, and all are read; for one, name its folder")
        if not _NOT_DATA.search(last) and not (parent in saved and _CACHED_MAP.fullmatch(last)):
            data.append(path)
            below.append(relative)
    if not data:
        raise FileNotFoundError(f"found no table files, only others such as {public[0]}")
    return tuple(data), partition_types(below)


def _slashed(path: str) -> str:
    return path.replace(os.sep, "/")


def _below(path: str, folders: set[str]) -> str | None:
    """The rest of the path after the outermost of `folders` that holds it."""
    for slash in re.finditer("/", path):
        if path[: slash.start()] in folders:
            return path[slash.end() :]
    return None
