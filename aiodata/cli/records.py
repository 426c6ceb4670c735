"""Gives the records of one format the shape that another can hold."""

import base64
import datetime
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

from aiodata.cli.terminal import UsageError
from aiodata.formats.base.format import brief
from aiodata.formats.jsonl import to_json


def check_value_options(args: Namespace, source: str) -> None:
    for name in ("raw", "squeeze"):
        if getattr(args, name) and source != "tfrecord":
            raise UsageError(f"--{name} does not apply to {source} files")


def parsed_example(record: bytes, *, squeeze: bool) -> dict[str, Any] | None:
    """An Example's features, or a SequenceExample's two parts. None for any other record."""
    from aiodata.formats.example.messages import parse_message, values_of

    try:
        message = parse_message("SequenceExample", record)  # an Example is one without lists
    except ValueError:
        return None
    size = len(message.SerializeToString())  # pure-Python protobuf's ByteSize() goes stale
    message.DiscardUnknownFields()
    if len(message.SerializeToString()) != size:  # protobuf passes over what it does not know
        return None

    def plain(feature: Any) -> Any:
        values: Any = values_of(feature)
        values = values if isinstance(values, list) else values.tolist()
        return next(iter(values), None) if squeeze and len(values) <= 1 else values

    features, lists = message.context.feature, message.feature_lists.feature_list
    context = {name: plain(features[name]) for name in sorted(features)}
    if not lists:
        return context
    steps = {name: list(map(plain, lists[name].feature)) for name in sorted(lists)}
    return {"context": context, "feature_lists": steps}


def as_text(value: Any, of_bytes: Callable[[bytes], str]) -> Any:
    """`value` with text in the place of all that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: as_text(item, of_bytes) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_text(item, of_bytes) for item in value]
    if isinstance(value, bytes):
        return of_bytes(value)
    return str(value) if isinstance(value, datetime.timedelta | np.timedelta64) else value


def in_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def text_or_size(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"<{len(data):,} byte{'' if len(data) == 1 else 's'}>"


def _text_or_error(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise ValueError(f"{brief(data)} is not UTF-8 text; pass --base64") from None


def changes(args: Namespace, source: str, target: str) -> list[Callable[[Any], Any]]:
    """What each record goes through on its way from one format to the other."""

    def example(record: bytes) -> dict[str, Any]:
        if (features := parsed_example(record, squeeze=args.squeeze)) is None:
            raise ValueError(f"{brief(record)} is not an Example; pass --raw to keep its bytes")
        return features

    check_value_options(args, source)
    if source == target or (source, target) == ("arrow", "parquet"):
        return []
    of_bytes = in_base64 if args.base64 else _text_or_error
    steps: list[Callable[[Any], Any]] = []
    if source == "tfrecord" and not args.raw:
        steps.append(example)
    if target in ("lines", "jsonl", "csv") and source not in ("lines", "jsonl", "csv"):
        steps.append(lambda record: as_text(record, of_bytes))
    if target == "lines":
        steps.append(_only_text)
    elif target == "webdataset":
        steps.append(lambda record: _as_sample(record, of_bytes))
    elif target != "jsonl" and (source, target) != ("fixed-length", "tfrecord"):
        column = {"lines": "text", "jsonl": "value"}.get(source, "data")
        steps.append(lambda record: record if isinstance(record, dict) else {column: record})
    return steps


def _only_text(record: Any) -> str:
    value = record
    if isinstance(value, dict) and len(names := value.keys() - {"__key__"}) == 1:
        value = value[names.pop()]
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if not isinstance(value, str):
        raise ValueError(f"a line is one piece of text, got {brief(record)}; write JSONL or CSV")
    return value


def _as_sample(record: Any, of_bytes: Callable[[bytes], str]) -> dict[str, Any]:
    """A row that names its sample has a file for each column. Any other is one file."""
    if isinstance(record, str | bytes):
        return {"txt" if isinstance(record, str) else "bin": record}
    if not isinstance(record, dict) or "__key__" not in record:
        return {"json": to_json(as_text(record, of_bytes))}
    sample = {k: v[0] if _is_one_file(k, v) else v for k, v in record.items()}
    return {**sample, "__key__": as_text(sample["__key__"], _text_or_error)}


def _is_one_file(extension: str, value: Any) -> bool:
    """An Example keeps even a single value in a list."""
    if not isinstance(value, list) or len(value) != 1:
        return False
    return isinstance(value[0], bytes) or not extension.lower().endswith(("json", "npy"))
