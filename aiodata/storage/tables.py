"""Folders with a list of their own, which says which of their files count.

Such a folder also keeps files whose rows were deleted, replaced or never committed.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from urllib.parse import unquote

from aiodata.storage.files import open_stream
from aiodata.storage.finding import Finder
from aiodata.urls import is_url, redacted, split_chain

# A list of files is not enough for these: rows can be deleted inside a file, and columns renamed.
_TABLES = {
    "a Delta": (r"_delta_log", "map(pyarrow.record_batch, deltalake.DeltaTable(path).scan())"),
    "an Iceberg": (
        r"metadata/v?[0-9][^/]*\.metadata\.json(\.gz)?",
        "table.scan().to_arrow_batch_reader()",
    ),
    "a Hudi": (r"\.hoodie", "HudiTableBuilder.from_base_uri(path).build().read()"),
    "a Paimon": (r"snapshot/snapshot-[0-9]+", "table_read.to_arrow_batch_reader(splits)"),
}
_MARK = re.compile(f"/({'|'.join(mark for mark, _ in _TABLES.values())})$")
_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)*/[^/]*$")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SAVED_SHARD = re.compile(r"data-[0-9]{5}-of-[0-9]{5}\.arrow$")
_MOST_TABLES_ASKED_ABOUT = 8


def current_files(
    paths: list[str], finder: Finder, folder: str | None = None, hidden: Sequence[str] = ()
) -> list[str]:
    """Those of a folder's or a pattern's files that count. Refuses a list that it cannot follow."""
    inside = [*hidden, *paths] if folder else []
    for path in map(_plain, [*inside, *_marks_above(paths, finder, folder)]):
        if found := _MARK.search(path):
            name = next(name for name in _TABLES if re.fullmatch(_TABLES[name][0], found[1]))
            raise ValueError(
                f"{redacted(path[: found.start()])} is {name} table, whose files also hold rows "
                "that were deleted or replaced. Read it with its own library, as in "
                f"Dataset.from_generator(lambda: {_TABLES[name][1]}).unbatch(), or pass a list of "
                "the files that count"
            )
    for log in hidden:
        if _plain(log).endswith("/_spark_metadata"):
            paths = _committed_by_spark(paths, log, finder)
    for saved in {path[: found.start()] for path in paths if (found := _SAVED_SHARD.search(path))}:
        paths = _saved_by_datasets(paths, saved, finder)
    return paths


def _plain(path: str) -> str:
    """With forward slashes, and without the archive that it may be in."""
    if "::" in path and is_url(path):
        return "".join(split_chain(path)[:2])
    return path.replace(os.sep, "/")


def _marks_above(paths: list[str], finder: Finder, folder: str | None) -> Iterator[str]:
    """For a pattern, or a partition's folder, the table's list is not among what was listed."""

    def whole(path: str) -> str:
        return path.rstrip("/") if is_url(path) else _plain(os.path.abspath(path))

    # These tools put a UUID in each name, which spares other files on a server the requests.
    files = (p for p in paths if p.endswith(".parquet") and (not is_url(p) or _UUID.search(p)))
    places = {os.path.dirname(path): path for path in files}
    roots = dict.fromkeys(_PARTITIONS.sub("", whole(path), 1) for path in places.values())

    def is_unlisted(root: str) -> bool:
        return folder is None or len(root) < len(whole(folder))

    for root in islice(roots, _MOST_TABLES_ASKED_ABOUT):
        if is_unlisted(root):
            yield from filter(finder.shows, [f"{root}/_delta_log", f"{root}/.hoodie"])
        table, _, name = root.rpartition("/")
        if name == "data" and is_unlisted(table) and finder.shows(f"{table}/metadata"):
            yield from (listing.files if (listing := finder.below(f"{table}/metadata")) else ())


def _content(path: str, finder: Finder) -> bytes:
    with closing(open_stream(path, finder.options)) as stream:
        return b"".join(iter(lambda: stream.read(1 << 20), b""))


def _committed_by_spark(paths: list[str], log: str, finder: Finder) -> list[str]:
    """Structured Streaming logs each batch's files. One that is called compact repeats them all."""
    listing = finder.below(log)
    names = {os.path.basename(_plain(path)): path for path in (listing.files if listing else ())}
    batches = [name for name in names if name.removesuffix(".compact").isdecimal()]
    committed = set()
    for name in sorted(batches, key=lambda name: -int(name.removesuffix(".compact"))):
        _version, *entries = _content(names[name], finder).splitlines()
        committed |= {unquote(json.loads(entry)["path"]).rpartition("/")[2] for entry in entries}
        if name.endswith(".compact"):
            break
    root = _plain(log).removesuffix("_spark_metadata")
    return [
        path
        for path in paths
        if not _plain(path).startswith(root) or os.path.basename(_plain(path)) in committed
    ]


def _saved_by_datasets(paths: list[str], folder: str, finder: Finder) -> list[str]:
    """`save_to_disk` leaves the shards of an earlier save, and `map` adds its results."""
    if not finder.shows(state := f"{folder}state.json"):
        return paths
    listed = [
        folder + file["filename"] for file in json.loads(_content(state, finder))["_data_files"]
    ]
    arrow = re.compile(rf"{re.escape(folder)}[^/\\]*\.arrow")
    stale = set(filter(arrow.fullmatch, paths)).difference(listed)
    return [path for path in paths if path not in stale]
