"""Imports an optional library, or says how to install it."""

from __future__ import annotations

import importlib
from typing import Any


def import_extra(module: str, purpose: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install {package}") from error
