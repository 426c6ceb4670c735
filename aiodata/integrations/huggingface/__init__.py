"""Hugging Face's datasets as sources."""

try:
    import datasets as _datasets  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(
        "aiodata.integrations.huggingface needs datasets: pip install datasets"
    ) from error

from aiodata.integrations.huggingface.source import from_dataset

__all__ = ["from_dataset"]
