"""Hive partitions: folders called `key=value`, which stand for columns."""

import datetime
import os
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote

_NULL = "__HIVE_DEFAULT_PARTITION__"
# By pyarrow's names for the types, narrowest first.
_PARSERS: dict[str, Callable[[str], Any]] = {
    "int64": int,
    "date32": datetime.date.fromisoformat,
    "string": str,
}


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
        for key, text in partition_texts(path).items():
            texts.setdefault(key, set()).add(text)
    return tuple(
        (
            key,
            next(
                kind
                for kind in _PARSERS
                if all(_holds(kind, text) for text in found if text is not None)
            ),
        )
        for key, found in texts.items()
    )


def partition_value(text: str | None, kind: str) -> Any:
    return None if text is None else _PARSERS[kind](text)


def _holds(kind: str, text: str) -> bool:
    try:
        value = _PARSERS[kind](text)
    except ValueError:
        return False
    return str(value) == text and not (kind == "int64" and abs(value) >= 2**63)
