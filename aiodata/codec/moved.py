"""Unpickles data that may name our own classes and functions by an earlier module."""

import io
import pickle
from typing import Any

from aiodata.migrations.moved import present_module


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(present_module(module, name.partition(".")[0]), name)


def unpickle(data: bytes | memoryview) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
