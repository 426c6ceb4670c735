"""Hugging Face's datasets as sources."""

# ruff: noqa: E402
from aiodata.extras import import_extra as _import_extra

_import_extra("datasets", __name__)

from aiodata.integrations.huggingface.source import from_dataset

__all__ = ["from_dataset"]
