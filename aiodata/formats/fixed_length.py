"""Binary records that all have one size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from aiodata import arguments
from aiodata.formats.base.format import MAX_RECORD_BYTES, Block, Content, Format

_MAX_BLOCK_RECORDS = 1 << 16


@dataclass(frozen=True)
class FixedLength(Format):
    name: ClassVar[str] = "fixed_length"
    record_bytes: int
    header_bytes: int = 0
    footer_bytes: int = 0
    max_record_bytes: int = MAX_RECORD_BYTES

    def __post_init__(self) -> None:
        arguments.integer("record_bytes", self.record_bytes, 1)
        arguments.integer("header_bytes", self.header_bytes, 0)
        arguments.integer("footer_bytes", self.footer_bytes, 0)
        arguments.integer("max_record_bytes", self.max_record_bytes, 1)
        if self.record_bytes > self.max_record_bytes:
            raise ValueError(
                f"record_bytes must be at most max_record_bytes ({self.max_record_bytes}), "
                f"got {self.record_bytes}"
            )

    def decode(self, content: Content, start: Any) -> Iterator[Block]:
        size, footer = int(self.record_bytes), int(self.footer_bytes)
        offset: int = start or int(self.header_bytes)
        if start:
            content.resume_at(offset)
        elif not content.skip_to(offset):
            yield content.cut(f"the file is shorter than header_bytes={offset}", 0)
            return
        data = b""
        while len(data := content.extend(data, size + footer)) >= size + footer:
            used = (len(data) - footer) // size * size
            for first in range(0, used, size * _MAX_BLOCK_RECORDS):
                end = min(first + size * _MAX_BLOCK_RECORDS, used)
                yield Block([data[at : at + size] for at in range(first, end, size)], offset + end)
            data, offset = data[used:], offset + used
        if len(data) != footer:
            yield content.cut(
                f"{len(data)} bytes are left, not footer_bytes={footer}; the file is cut short, "
                f"or record_bytes={size} or header_bytes={self.header_bytes} is wrong",
                offset,
            )
