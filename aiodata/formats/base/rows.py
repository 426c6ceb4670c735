"""What the readers of rows share: columns from `key=value` folders, and from the other files."""

import datetime
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self
from urllib.parse import unquote

from aiodata.formats.base.format import DESCRIPTIONS, Content, Format, brief

#: Keys, with pyarrow's names for their types. "hive": the keys that each path turns out to have.
Partitions = tuple[tuple[str, str], ...] | str

_NULL = "__HIVE_DEFAULT_PARTITION__"
_TRUTH = {"true": True, "false": False}
_PARSERS: dict[str, Callable[[str], Any]] = {
    "int64": int,
    "bool": lambda text: _TRUTH[text.lower()],
    "date32": datetime.date.fromisoformat,
    "string": str,
    "float64": float,
}
_KINDS = {int: "int64", bool: "bool", datetime.date: "date32", str: "string", float: "float64"}


class RowFormat(Format):
    """A format whose records are dicts of columns."""

    others: ClassVar[re.Pattern[str] | None] = DESCRIPTIONS
    partitions: Partitions
    #: The columns of the reader's files, each with its type if the format has types.
    common: Mapping[str, Any] = {}

    def has_header(self) -> bool:
        """Whether each file says which columns it has."""
        return False

    def header_of(self, content: Content) -> Mapping[str, Any]:
        """The file's own columns, as in `common`."""
        raise NotImplementedError

    def named_columns(self) -> Collection[str]:
        """The columns that the reader's arguments name."""
        return ()

    def common_kind(self, name: str, known: Any, kind: Any, path: str) -> Any:
        """The type of a column that is `known` in the files before `path`, and `kind` there."""
        return None

    def for_files(self, headers: Sequence[tuple[str, Mapping[str, Any]]]) -> Self:
        """The format whose rows have the columns of all these files."""
        common: dict[str, Any] = {}
        for path, header in headers:
            if common and common.keys().isdisjoint(header):
                raise ValueError(
                    f"{path} has the columns {brief(list(header))}, and the files before it "
                    f"{brief(list(common))}. Read unrelated tables apart, and concatenate them; "
                    "for CSV without a header, pass header=False and column_names="
                )
            for name, kind in header.items():
                known = common.setdefault(name, kind)
                if known != kind:
                    common[name] = self.common_kind(name, known, kind, path)
        return self.knowing(common=common)

    def partitioned(self, partitions: Partitions) -> Self:
        return replace(self, partitions=partitions)  # type: ignore[type-var]

    def partition_columns(self, path: str) -> dict[str, tuple[Any, str]]:
        """The value and the type of each column that the folders on this path give."""
        if not self.partitions:
            return {}
        texts = partition_texts(path)
        if isinstance(self.partitions, str):  # One path cannot show that `zip=123` is a number.
            kinds = {key: "bool" if _holds("bool", texts[key]) else "string" for key in texts}
        else:
            kinds = dict(self.partitions)
        return {key: (_value(texts.get(key), kind), kind) for key, kind in kinds.items()}


def partition_texts(path: str) -> dict[str, str | None]:
    """The keys and values of the folders on a path.

    >>> partition_texts("data/city=New%20York/year=2024/a.parquet")
    {'city': 'New York', 'year': '2024'}
    """
    if "://" in path:
        path = path.partition("?")[0]
    pairs = (folder.partition("=") for folder in path.replace(os.sep, "/").split("/")[:-1])
    return {
        unquote(key): None if text == _NULL else unquote(text)
        for key, sign, text in pairs
        if key and sign
    }


def partition_types(paths: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """Each key, with the narrowest type that changes none of its values.

    >>> partition_types(["n=1/zip=007/a", "n=-2/zip=123/b"])
    (('n', 'int64'), ('zip', 'string'))
    """
    texts: dict[str, set[str | None]] = {}
    for path in paths:
        for key, text in partition_texts(path).items() if "=" in path else ():
            texts.setdefault(key, set()).add(text)

    def narrowest(found: set[str | None]) -> str:
        found = found - {None, "NULL"} or found - {None}
        return next(kind for kind in _PARSERS if all(_holds(kind, text) for text in found))

    return tuple((key, narrowest(found)) for key, found in texts.items())


def declared_types(types: Mapping[str, Any]) -> dict[str, str]:
    """The user's types of partition keys, by pyarrow's names."""
    if not all(isinstance(key, str) and kind in _KINDS for key, kind in types.items()):
        raise TypeError(
            f"partitioning must map keys to str, int, float, bool or datetime.date, got {types!r}"
        )
    return {key: _KINDS[kind] for key, kind in types.items()}


def _value(text: str | None, kind: str) -> Any:
    if text is None or (text == "NULL" and kind != "string"):  # as older DuckDBs write a null
        return None
    try:
        return _PARSERS[kind](text)
    except (ValueError, KeyError):
        raise ValueError(f"the partition {text!r} is no {kind}; see partitioning=") from None


def _holds(kind: str, text: str | None) -> bool:
    try:
        value = _value(text, kind)
    except ValueError:
        return False
    if kind == "bool":
        return value is not None
    return str(value) == text and not (kind == "int64" and abs(value) >= 2**63)
