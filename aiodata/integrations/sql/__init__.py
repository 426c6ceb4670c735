"""Tables of PostgreSQL and SQLite: a reader, and a writer that can store each row exactly once."""

from aiodata.integrations.sql.reading import read_table
from aiodata.integrations.sql.writing import write_table

__all__ = ["read_table", "write_table"]
