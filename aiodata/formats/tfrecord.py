"""TFRecord framing: a length, its checksum, the payload and its checksum."""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import google_crc32c

from aiodata import arguments
from aiodata.formats.base.blocks import (
    END,
    MAX_RECORD_BYTES,
    Block,
    RecordEncoder,
    RecordError,
    brief,
    too_large,
)
from aiodata.formats.base.content import Content
from aiodata.formats.base.format import Format

_HEADER = struct.Struct("<QI")
_FRAMING_BYTES = 16
_MASK_DELTA = 0xA282EAD8
_MAX_KNOWN_HEADERS = 1 << 15
_MAX_OFFSET = 1 << 62

_crc: Callable[[bytes], int] = google_crc32c.value


def _checksum(data: bytes) -> int:
    crc = _crc(data)
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def _checksums(records: list[bytes]) -> bytes:
    """The checksums of many records, packed as they are in a file.

    They are masked together, as the 32-bit lanes of one integer. NumPy would let go of the GIL for
    each operation, and every time wait milliseconds to get it back from a busy event loop.
    """
    count = len(records)
    crcs = int.from_bytes(struct.pack(f"<{count}I", *map(_crc, records)), "little")
    ones = int.from_bytes(b"\1\0\0\0" * count, "little")
    low = crcs & ones * 0x7FFF
    rotated = (crcs ^ low) >> 15 | low << 17
    # Add without the top bits, so that no lane carries into the next. The delta's top bit is set.
    tops = ones << 31
    top = rotated & tops
    masked = ((rotated ^ top) + ones * (_MASK_DELTA & 0x7FFFFFFF)) ^ top ^ tops
    return masked.to_bytes(4 * count, "little")


def _length(header: bytes) -> int | None:
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _checksum(header[:8]) else None


@dataclass(frozen=True)
class TFRecord(Format):
    name: ClassVar[str] = "tfrecord"
    max_record_bytes: int = MAX_RECORD_BYTES

    def __post_init__(self) -> None:
        arguments.integer("max_record_bytes", self.max_record_bytes, 1)

    def recognizes(self, head: bytes) -> bool:
        # A length can spell gzip's or zlib's signature.
        return len(head) >= 12 and _length(head[:12]) is not None

    def decode(self, content: Content, start: Any) -> Iterator[Block]:
        offset: int = start or 0
        known: dict[bytes, int] = {}
        data = b""
        while True:
            if not content.skip_to(offset):  # After a resume, or a record that was too large.
                yield content.cut("the file ends before this offset, inside a record", offset)
                return
            if not (data := content.extend(data, 12)):
                return
            if len(data) < 12:
                yield content.cut("the file ends inside a record's header", offset)
                return
            length = _length(data[:12])
            if length is None:
                problem = "a record's length fails its checksum, so the rest cannot be read"
                if not offset:
                    problem += "; is this a TFRecord file?"
                yield Block([], END, content.error(problem, offset))
                return
            size = length + _FRAMING_BYTES
            if length > self.max_record_bytes:
                error = content.error(too_large(self.max_record_bytes), offset, RecordError)
                data, offset = data[size:], min(offset + size, _MAX_OFFSET)
                yield Block([], offset, error, lost_one=True)
                continue
            data = content.extend(data, size)
            if len(data) < size:
                yield content.cut("the file ends inside a record", offset)
                return
            used = 0
            while True:
                records, stored, end = self._split(data, used, known)
                if not records:
                    break
                if _checksums(records) == stored:
                    yield Block(records, offset + end)
                else:
                    yield from _sort_out(records, stored, content, offset + used)
                used = end
            data, offset = data[used:], offset + used

    def _split(
        self, data: bytes, position: int, known: dict[bytes, int]
    ) -> tuple[list[bytes], bytes, int]:
        """Return the whole records from `position` on, their stored checksums, and their end.

        `known` maps headers that have passed their check to the distance to the payload's end.
        """
        records: list[bytes] = []
        stored: list[bytes] = []
        last = len(data) - 4
        for _ in range(8192):  # Keeps the calls that handle them all at once short.
            payload = position + 12
            header = data[position:payload]
            try:
                end = position + known[header]
            except KeyError:
                length = _length(header) if len(header) == 12 else None
                if length is None or length > self.max_record_bytes:
                    break
                if len(known) >= _MAX_KNOWN_HEADERS:
                    known.clear()
                known[header] = length + 12
                end = payload + length
            if end > last:
                break
            position = end + 4
            records.append(data[payload:end])
            stored.append(data[end:position])
        return records, b"".join(stored), position


def _sort_out(
    records: list[bytes], stored: bytes, content: Content, offset: int
) -> Iterator[Block]:
    good: list[bytes] = []
    for record, (checksum,) in zip(records, struct.iter_unpack("<I", stored), strict=True):
        end = offset + len(record) + _FRAMING_BYTES
        if _checksum(record) == checksum:
            good.append(record)
        else:
            error = content.error("a record fails its checksum", offset)
            yield Block(good, end, error, lost_one=True)
            good = []
        offset = end
    if good:
        yield Block(good, offset)


class TFRecordEncoder(RecordEncoder):
    def encode(self, records: list[Any], *, starts_file: bool) -> bytes:
        parts: list[bytes] = []
        for record in records:
            payload = record if type(record) is bytes else _as_bytes(record)
            length = len(payload)
            header = _HEADER.pack(length, _checksum(length.to_bytes(8, "little")))
            parts += header, payload, _checksum(payload).to_bytes(4, "little")
        return b"".join(parts)


def _as_bytes(record: object) -> bytes:
    if isinstance(record, bytes | bytearray | memoryview):
        return bytes(record)
    if isinstance(record, Mapping):
        from aiodata.formats.example.parsing import encode_example

        return encode_example(record)
    raise TypeError(f"write_tfrecord takes bytes, or dicts for Examples, got {brief(record)}")
