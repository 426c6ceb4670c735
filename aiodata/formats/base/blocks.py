"""What decoding gives: blocks of records, and the faults between them."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from aiodata.errors import DataLossError

BLOCK_BYTES = 1 << 20
MAX_RECORD_BYTES = 256 << 20

#: The position after damage that nothing can be read beyond.
END = "end"


class RecordError(DataLossError, ValueError):
    """A record is malformed, ambiguous or too large. Only the user can tell which, so it is both
    damage and a bad value."""


@dataclass(slots=True)
class Block:
    """Consecutive records of a file, and the fault that came right after them, if any."""

    #: A list, or from a `columnar` format a block of columns.
    records: Sequence[Any]
    #: The position after the records and the damage, as builtin data.
    end: Any
    damage: Exception | None = None
    #: Whether the damage cost exactly one record.
    lost_one: bool = False
    #: Keys of the records that `block_shuffle` must not weigh: it would change a seed's order.
    unweighed: Collection[str] = ()


#: Decodes bytes that are already read. Each must be run to its end, in turn, on any one thread.
Deferred = Iterator[Block]


def blocks_of(step: Block | Deferred) -> Iterator[Block]:
    return iter((step,)) if isinstance(step, Block) else step


def all_blocks(steps: Iterator[Block | Deferred]) -> Iterator[Block]:
    for step in steps:
        yield from blocks_of(step)


def too_large(limit: int) -> str:
    return (
        f"the record is larger than {limit:,} bytes; if it is meant to be, raise max_record_bytes="
    )


def brief(value: object) -> str:
    """A repr short enough for an error message."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 60
    return shortener.repr(value)
