"""Tells the formats of a command line's files, and turns them and its options into datasets."""

import inspect
import os
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from aiodata import readers
from aiodata.cli.terminal import UsageError, error_line, say
from aiodata.dataset import Dataset
from aiodata.formats.base.compression import codec_of_name, decompressed
from aiodata.formats.base.format import Content
from aiodata.io.reading.names import is_data
from aiodata.storage.files import open_stream
from aiodata.storage.paths import list_paths
from aiodata.urls import is_url

WRITABLE = ("lines", "jsonl", "csv", "parquet", "tfrecord", "webdataset")
READABLE = (*WRITABLE, "arrow", "fixed-length")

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
    if found := _EXTENSIONS.get(suffix[1:].lower()):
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


# Files of a later format stand beside those of an earlier one, to describe them.
_LIKELIEST_FIRST = ("webdataset", "tfrecord", "arrow", "parquet", "csv", "jsonl")


class Inputs:
    """`used_elsewhere` names the options that need not apply to any of the files."""

    def __init__(self, args: Namespace, used_elsewhere: Sequence[str] = ()) -> None:
        self._args = args
        self._patterns = ["/dev/stdin" if name == "-" else name for name in args.files]
        given = args.format or ("fixed-length" if args.record_bytes else None)
        self.paths = list_paths(
            self._patterns, args.storage_options, choose=lambda _, paths: _data_files(paths, given)
        )
        self._formats = {p: given or format_of(p, args.storage_options) for p in self.paths}
        present = sorted(set(self._formats.values()))
        known = {name for kind in present for name in self._given(kind)}.union(used_elsewhere)
        for name, value in (pair for kind in READABLE for pair in self._given(kind).items()):
            if name not in known:
                option = f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
                raise UsageError(f"{option} does not apply to {' or '.join(present)} files")
        if "fixed-length" in present and not args.record_bytes:
            raise UsageError("fixed-length files need --record-bytes")
        if args.header is False and not args.column_names:
            raise UsageError("--no-header needs --column-names")

    def _given(self, kind: str) -> dict[str, Any]:
        """The options that were given, and have the name of an argument of this format's reader."""
        _files, *names = inspect.signature(_reader(kind)).parameters
        return {n: value for n in names if (value := getattr(self._args, n, None)) is not None}

    def one_format(self) -> str:
        examples = {kind: path for path, kind in self._formats.items()}
        if len(examples) > 1:
            found = " and ".join(f"{path} is {kind}" for kind, path in examples.items())
            raise UsageError(f"the files must have one format, but {found}")
        return next(iter(examples))

    def read(self, path: str | None = None) -> Dataset[Any]:
        """The records of one file, or of all."""
        kind = self.one_format() if path is None else self._formats[path]
        settings = self._given(kind)
        for name in ("compression", "partitioning"):
            if settings.get(name) == "none":
                settings[name] = None
        # Only the names as given tell which folders are partitions.
        names = self._patterns if path is None else Dataset.from_sequence([path])
        try:
            records: Dataset[Any] = _reader(kind)(names, **settings)
        except (ValueError, TypeError, LookupError) as error:
            raise UsageError(error_line(error)) from error
        if not getattr(self._args, "skip_damaged", False):
            return records
        return records.ignore_errors(on_error=lambda f: say(f"skipped: {error_line(f.error)}"))


def _data_files(paths: list[str], kind: str | None) -> list[str]:
    """Those of a folder's files that the reader of `kind`, or of the likeliest kind, would take."""
    if kind is None:
        named = {split_name(path)[2] for path in paths}
        kind = next((each for each in _LIKELIEST_FIRST if each in named), None)
    if kind not in _LIKELIEST_FIRST:
        return paths
    file_format = _reader(kind)(Dataset.from_sequence([]))._node.file_format
    return [path for path in paths if is_data(path, file_format)]


def _reader(kind: str) -> Any:
    return getattr(readers, f"read_{kind.replace('-', '_')}")
