"""Finds the Parquet or Arrow files that a reader was asked for, and their hive partitions.

`entries` are what the user gave, and `paths` what those expanded to.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from aiodata import arguments
from aiodata.engine.stages.sources.file_list import FileList, file_list
from aiodata.engine.stages.sources.lookup import Items
from aiodata.formats.tables.format import TableFormat
from aiodata.formats.tables.partitions import partition_types
from aiodata.log import advise
from aiodata.plan.node import Node, Trait
from aiodata.storage.listing.paths import Files, entries_of, list_paths
from aiodata.urls import StorageOptions, redacted

# What tools put beside the data: Hugging Face's descriptions, a README, Hadoop's checksums.
_NOT_DATA = re.compile(r"\.(json|md|ya?ml|crc)$", re.IGNORECASE)
_CACHED_MAP = re.compile(r"cache-[0-9a-f]+(_[0-9]+_of_[0-9]+)?\.arrow")


def table_input(
    files: Files | Node, table: TableFormat, partitioning: str | None, options: StorageOptions
) -> tuple[Node, TableFormat]:
    """The names of the data files, and the format with the columns that their folders give."""
    arguments.choice("partitioning", partitioning, ("infer", "hive", None))
    found: Any = ()
    if not isinstance(files, Node):
        entries = entries_of(files)
        paths = data_files(entries, list_paths(entries, options))
        found = partition_types(_below(entries, paths))
        files = file_list(paths, options).changed(internal=True)
    if partitioning == "hive":
        given = given_names(files)
        found = "hive" if given is None else partition_types(given)
    return files, replace(table, partitions=found if partitioning else ())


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


def _public(path: str) -> str:
    return redacted(path).replace(os.sep, "/")


def _below(entries: Iterable[Any], paths: Sequence[str]) -> list[str]:
    """The rest of each path after the outermost entry that holds it; empty if none does."""
    folders = {_public(os.path.expanduser(os.fsdecode(entry))).rstrip("/") for entry in entries}

    def rest(path: str) -> str:
        ends = (slash.start() for slash in re.finditer("/", path))
        return next((path[end + 1 :] for end in ends if path[:end] in folders), "")

    return [rest(_public(path)) for path in paths]


def given_names(names: Node) -> list[str] | None:
    """All the paths that a dataset of names may give, if it only chooses from a list."""
    while names.has(Trait.SELECTS) and len(names.inputs) == 1:
        names = names.input
    if not isinstance(names, Items) or type(names) not in (Items, FileList):
        return None
    return [os.fsdecode(name) for name in names.data if isinstance(name, str | os.PathLike)]
