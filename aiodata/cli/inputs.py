"""Turns the files and options of a command line into datasets."""

import inspect
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from aiodata import readers
from aiodata.cli.formats import READABLE, format_of, split_name
from aiodata.cli.terminal import UsageError, error_line, say
from aiodata.dataset import Dataset
from aiodata.io.reading.names import is_data
from aiodata.storage.listing.paths import list_paths

# Files of a later format stand beside those of an earlier one, to describe them.
_LIKELIEST_FIRST = ("webdataset", "tfrecord", "arrow", "parquet", "csv", "jsonl")


class Inputs:
    """`used_elsewhere` names the options that need not apply to any of the files."""

    def __init__(self, args: Namespace, used_elsewhere: Sequence[str] = ()) -> None:
        self._args = args
        patterns = ["/dev/stdin" if name == "-" else name for name in args.files]
        self._patterns = patterns
        given = args.format or ("fixed-length" if args.record_bytes else None)
        self.paths = list_paths(
            patterns, args.storage_options, choose=lambda _, paths: _data_files(paths, given)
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
        args = self._args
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
        if not getattr(args, "skip_damaged", False):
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
