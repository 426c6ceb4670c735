"""Writes samples as a WebDataset archive."""

import io
import numbers
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from aiodata.formats.base.blocks import brief
from aiodata.formats.base.encoder import PartEncoder, Sink, as_scalar
from aiodata.formats.jsonl.writer import to_json
from aiodata.formats.webdataset import tar
from aiodata.formats.webdataset.samples import split_name


class WebDatasetEncoder(PartEncoder):
    def __init__(self) -> None:
        self._count = 0
        self._last_keys: dict[int, str] = {}
        self._sizes: Counter[int] = Counter()

    def begin_part(self, carried: Mapping[str, Any]) -> None:
        self._count = carried.get("samples", 0)
        self._last_keys.clear()
        self._sizes.clear()

    def carry(self) -> dict[str, Any]:
        return {"samples": self._count}

    def write(self, records: list[Any], sinks: Sequence[Sink]) -> None:
        for record in records:
            if not isinstance(record, Mapping):
                raise TypeError(
                    f"write_webdataset takes a dict for each sample, got {brief(record)}"
                )
            shard = self._count % len(sinks)
            key = record.get("__key__", f"{self._count:09d}")
            key = os.fsdecode(key) if isinstance(key, bytes) else str(as_scalar(key))
            if split_name(f"{key}.x") != (key, "x") or "\0" in key:
                raise ValueError(f"__key__ must be a name without a dot, got {key!r}")
            if self._last_keys.get(shard) == key:
                raise ValueError(f"two samples in a row have the __key__ {key!r}, and would merge")
            data = _encode_sample(key, record)
            sinks[shard](data)
            self._last_keys[shard] = key
            self._sizes[shard] += len(data)
            self._count += 1

    def finish(self, sinks: Sequence[Sink]) -> None:
        marker = 2 * tar.BLOCK
        for shard, sink in enumerate(sinks):
            sink(bytes(marker + -(self._sizes[shard] + marker) % tar.RECORD))


def _encode_sample(key: str, sample: Mapping[str, Any]) -> bytes:
    extensions = [name for name in sample if not str(name).startswith("__")]
    usable = [name for name in extensions if isinstance(name, str) and not {"/", "\0"} & set(name)]
    if not extensions or len(set(map(str.lower, usable))) != len(extensions):
        raise ValueError(
            f"sample {key!r} needs one or more extensions, without a slash and different in more "
            f"than case, got {extensions}"
        )
    parts: list[bytes] = []
    for extension in extensions:
        name = f"{key}.{extension}"
        parts += tar.encode_member(name, _file_content(name, sample[extension]))
    return b"".join(parts)


def _file_content(name: str, value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return value.encode()
    if name.lower().endswith(".json"):
        return to_json(value).encode("utf-8", "backslashreplace")
    if name.lower().endswith(".npy"):
        array = np.asanyarray(value)
        texts = array.dtype.kind in "SU" and not isinstance(value, np.ndarray)
        if np.ma.is_masked(array) or (texts and array.tolist() != np.array(value, object).tolist()):
            raise ValueError(f"{name}: an npy file would change the values of {brief(value)}")
        output = io.BytesIO()
        np.save(output, array, allow_pickle=False)
        return output.getvalue()
    if isinstance(scalar := as_scalar(value), bytes):
        return bytes(scalar)
    if isinstance(scalar, numbers.Real | str | np.generic):
        return str(scalar).encode()
    raise TypeError(
        f"{name} must be bytes, text or a number, got {brief(value)}; "
        "the extension 'npy' takes an array, and 'json' a list or a dict"
    )
