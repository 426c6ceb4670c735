"""Writes values as JSON."""

import dataclasses
import datetime
import decimal
import json
import os
import re
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from aiodata.formats.base.blocks import brief
from aiodata.formats.base.encoder import RecordEncoder

# A key that may have been a number, a bool or None.
_CONVERTED_KEY = re.compile(r'"(?:[-\d][-+.\de]*+|true|false|null)":')


def _plain(value: Any) -> Any:
    """What JSON stores for a value that it has no type for."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # tolist would give times in nanoseconds as bare integers.
    kind = value.dtype.kind if isinstance(value, np.ndarray | np.generic) else None
    if kind == "M":
        return np.where(np.isnat(value), np.array(None), value.astype(str)).tolist()
    if kind != "m" and hasattr(value, "tolist") and not isinstance(value, memoryview):
        plain = value.tolist()
        if type(plain) is not type(value):
            return plain
    hint = ""
    if isinstance(value, bytes | bytearray):
        hint = "; decode it to text first"
    elif kind == "m" or isinstance(value, datetime.timedelta):
        hint = "; convert it to a number of seconds first"
    raise TypeError(f"JSON cannot hold the {type(value).__name__} {brief(value)}{hint}")


# Not msgspec, which would silently write NaN as null and bytes as base64.
to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode


class JsonlEncoder(RecordEncoder):
    def encode(self, records: list[Any], *, starts_file: bool) -> bytes:
        text = "\n".join([*map(to_json, records), ""])
        if _CONVERTED_KEY.search(text):
            self._check_keys(records)
        return text.encode("utf-8", "backslashreplace")  # JSON's own escape, \udc80.

    def _check_keys(self, container: Any) -> None:
        """JSON's keys are text. Others become text, and so two may become one."""
        items = container
        if isinstance(container, dict):
            items = container.values()
            for key in (key for key in container if not isinstance(key, str)):
                if (text := to_json(key)) in container:
                    raise ValueError(f"the keys {key!r} and {text!r} would be one key in JSON")
        for item in items:
            if isinstance(item, dict | list | tuple):
                self._check_keys(item)
