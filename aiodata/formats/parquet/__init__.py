"""Parquet, through pyarrow."""

from aiodata.formats.parquet.reader import Parquet
from aiodata.formats.parquet.writer import ParquetEncoder

__all__ = ["Parquet", "ParquetEncoder"]
