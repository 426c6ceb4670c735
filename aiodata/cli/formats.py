"""Tells a file's format from its name, or from its first bytes."""

import os
import re
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from aiodata.cli.terminal import UsageError
from aiodata.formats.base.compression import codec_of_name, decompressed
from aiodata.formats.base.content import Content
from aiodata.storage.files import open_stream
from aiodata.urls import is_url

WRITABLE = ("lines", "jsonl", "csv", "parquet", "tfrecord", "webdataset")
READABLE = (*WRITABLE, "arrow", "fixed-length")
TABLES = ("parquet", "arrow")

_EXTENSIONS = {
    **dict.fromkeys(["txt", "text", "log"], "lines"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    **dict.fromkeys(["csv", "tsv", "tab"], "csv"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "arrows", "feather"], "arrow"),
    **dict.fromkeys(["tfrecord", "tfrecords", "tfrec"], "tfrecord"),
    **dict.fromkeys(["tar", "tgz", "tbz2", "txz", "tzst"], "webdataset"),
}
_SHARD_AT_THE_END = re.compile(r"-[0-9]+-of-[0-9]+$")  # as in train.tfrecord-00000-of-00008


def split_name(path: str) -> tuple[str, str, str | None]:
    """The basename, the extensions that give the format and the codec, and that format."""
    basename, suffix = os.path.splitext(path)
    found = _EXTENSIONS.get(suffix[1:].lower())
    if found is not None:
        return basename, suffix, found
    if codec_of_name(path) is None:
        return path, "", None
    stem, extension = os.path.splitext(basename)
    found = _EXTENSIONS.get(extension[1:].lower())
    return (basename, suffix, None) if found is None else (stem, extension + suffix, found)


def format_of(path: str, storage_options: Mapping[str, Any] | None) -> str:
    basename, _, found = split_name(path.partition("?")[0] if is_url(path) else path)
    found = found or split_name(_SHARD_AT_THE_END.sub("", basename))[2]
    # Looking into a pipe would use it up. Opening a folder raises an error that says what to do.
    if found is None and (is_url(path) or os.path.isfile(path) or os.path.isdir(path)):
        found = _format_of_content(path, storage_options)
    if found is None:
        raise UsageError(f"cannot tell the format of {path}; pass --format {'|'.join(READABLE)}")
    return found


def _format_of_content(path: str, storage_options: Mapping[str, Any] | None) -> str | None:
    """Only the binary formats: any of the text formats could also be read as lines."""
    from aiodata.formats.tfrecord import TFRecord

    with closing(open_stream(path, storage_options)) as stream:
        head = decompressed(Content(stream, path, block_bytes=4096), "infer", TFRecord()).peek(512)
    if TFRecord().recognizes(head):
        return "tfrecord"
    if head[257:262] == b"ustar":
        return "webdataset"
    if head.startswith(b"ARROW1"):
        return "arrow"
    return "parquet" if head.startswith(b"PAR1") else None
