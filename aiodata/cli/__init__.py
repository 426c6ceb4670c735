"""The `aiodata` command."""

from aiodata.cli.program import main

__all__ = ["main"]
