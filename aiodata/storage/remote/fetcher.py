"""Names of `download` that the readers import from here."""

from aiodata.storage.remote.download import LARGEST_PIECE, Fetcher

__all__ = ["LARGEST_PIECE", "Fetcher"]
