"""TFRecord framing: a length, its checksum, the payload and its checksum."""

import re
import struct
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from aiodata.elements.allocator import keep_freed_memory
from aiodata.formats.base.encoder import RecordEncoder
from aiodata.formats.base.format import (
    BLOCK_BYTES,
    DESCRIPTIONS,
    END,
    MAX_RECORD_BYTES,
    Block,
    Content,
    Deferred,
    Format,
    RecordError,
    brief,
    too_large,
)

_HEADER = struct.Struct("<QI")
_FRAMING_BYTES = 16
_MASK_DELTA = 0xA282EAD8
_MAX_KNOWN_HEADERS = 1 << 15
_MAX_OFFSET = 1 << 62
# So few stay in the cache until they are used, and NumPy keeps the GIL for up to 500 items.
_RUN_RECORDS = 256
_FEWEST_STRIDED = 16
_MOST_STRIDED = 2048
_LONGEST_STRIDED = 8192  # A longer record costs more to copy than to check by itself.
# These bytes take a CRC's register from zero to its starting value.
_RESTART = np.void(bytes(8) + bytes.fromhex("54641f64"))
_CUT_IN_SKIPPED = "the file ends before this offset, inside a record"

_crc: Callable[[Any], int]
if sys.version_info >= (3, 13):  # Built without the GIL, google-crc32c is pure Python: 5 MB/s.
    from fastcrc.crc32 import iscsi as _crc
else:
    from google_crc32c import value as _crc


def _checksum(data: bytes) -> int:
    crc = _crc(data)
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def _failing(records: list[bytes], stored: bytes) -> list[int]:
    """The indexes of the records that do not have their stored checksums."""
    crcs = np.fromiter(map(_crc, records), np.uint32, len(records))
    checksums = (crcs >> 15 | crcs << 17) + np.uint32(_MASK_DELTA)
    return list((checksums != np.frombuffer(stored, "<u4")).nonzero()[0].tolist())


def _length(header: bytes) -> int | None:
    length, checksum = _HEADER.unpack(header)
    return length if checksum == _checksum(header[:8]) else None


@dataclass(frozen=True)
class TFRecord(Format):
    name: ClassVar[str] = "tfrecord"
    others = re.compile(rf"{DESCRIPTIONS.pattern}|.*\.(labels\.txt|pbtxt|idx|index|tfindex)")
    max_record_bytes: int = MAX_RECORD_BYTES

    def recognizes(self, head: bytes) -> bool:
        # A length can spell gzip's or zlib's signature.
        return len(head) >= 12 and _length(head[:12]) is not None

    def decode(self, content: Content, start: Any) -> Iterator[Block | Deferred]:
        framer = _Framer(content, start or 0, self.max_record_bytes)
        if not content.skip_to(start or 0):
            yield content.cut(_CUT_IN_SKIPPED, start)
            return
        while not framer.has_ended and (piece := content.read()):
            yield framer.feed(piece)
        # Only the framer can tell whether reading got as far as the damage.
        damage, content.damage = content.damage, None
        yield framer.finish(damage)


class _Framer:
    """Cuts records out of the pieces of a file. It never reads, so it can run on the loop."""

    def __init__(self, content: Content, offset: int, max_record_bytes: int) -> None:
        self._limit = max_record_bytes
        self.has_ended = False  # Nothing more can be read.
        keep_freed_memory(16 * BLOCK_BYTES)  # Page faults would cost a sixth of the time.
        self._content = content
        self._offset = offset  # of the next record
        self._known: dict[bytes, int] = {}  # sound headers, and the distance to the payload's end
        self._skip = 0  # what is left of a record that is too large
        self._partial = bytearray()  # the start of a record that the last piece ended in
        self._needed = _HEADER.size

    def feed(self, piece: bytes) -> Iterator[Block]:
        at = 0
        while at < len(piece) and not self.has_ended:
            if self._skip:
                skipped = min(self._skip, len(piece) - at)
                at, self._skip = at + skipped, self._skip - skipped
            elif self._partial or (end := (yield from self._whole_records(piece, at))) == at:
                end = at + self._needed - len(self._partial)
                self._partial += memoryview(piece)[at:end]
                at = end
                if len(self._partial) == self._needed:
                    yield from self._gathered()
            else:
                at = end

    def _whole_records(self, data: bytes, at: int) -> Generator[Block, None, int]:
        if (equal := self._equal_records(data, at)) is not None:
            size = equal.strides[0]
            for first in range(0, len(equal), _RUN_RECORDS):
                run = equal[first : first + _RUN_RECORDS]
                self._offset += len(run) * size
                yield Block(run.tolist(), self._offset)
            return at + len(equal) * size
        records, stored, end = self._split(data, at)
        first, after = 0, self._offset + end - at
        for bad in _failing(records, stored) if records else ():
            good, first = records[first:bad], bad + 1
            offset = self._offset + sum(map(len, good)) + len(good) * _FRAMING_BYTES
            self._offset = offset + len(records[bad]) + _FRAMING_BYTES
            error = self._content.error("a record fails its checksum", offset)
            yield Block(good, self._offset, error, lost_one=True)
        self._offset = after
        if first < len(records):
            yield Block(records[first:], after)
        return end

    def _gathered(self) -> Iterator[Block]:
        """Deals with a header or a record that `_split` could not take."""
        data, offset = bytes(self._partial), self._offset
        length = _length(data[: _HEADER.size])
        if length is None:
            problem = "a record's length fails its checksum, so the rest cannot be read"
            if not offset:
                problem += "; is this a TFRecord file?"
            self.has_ended = True
            yield Block([], END, self._content.error(problem, offset))
        elif length <= self._limit and len(data) == _HEADER.size:
            self._needed = length + _FRAMING_BYTES
        else:
            self._partial, self._needed = bytearray(), _HEADER.size
            if length <= self._limit:
                yield from self._whole_records(data, 0)
                return
            self._skip = length + _FRAMING_BYTES - _HEADER.size
            self._offset = min(offset + length + _FRAMING_BYTES, _MAX_OFFSET)
            error = self._content.error(too_large(self._limit), offset, RecordError)
            yield Block([], self._offset, error, lost_one=True)

    def finish(self, damage: Exception | None) -> Iterator[Block]:
        if self.has_ended or not (damage or self._skip or self._partial):
            return
        problem = _CUT_IN_SKIPPED if self._skip else "the file ends inside a record"
        if 0 < len(self._partial) < _HEADER.size:
            problem += "'s header"
        yield Block([], END, damage or self._content.error(problem, self._offset))

    def _equal_records(self, data: bytes, position: int) -> NDArray[Any] | None:
        """The next records, if many short ones have one length and all are sound.

        They take one call of the CRC, which is several times faster on a long run. A record that
        is followed by its own inverted CRC leaves the register at zero, and `_RESTART` in place of
        the next header starts it again. So it ends at zero only if every record is right.
        """
        header = data[position : position + 12]
        length = self._known.get(header, 12) - 12
        size = length + _FRAMING_BYTES
        if not 0 < length <= _LONGEST_STRIDED or not data.startswith(header, position + size):
            return None
        count = min((len(data) - position) // size, _MOST_STRIDED)
        headers = np.ndarray(count, "V12", data, position, (size,))
        if headers.tobytes() != header * count:
            count = int((headers != np.void(header)).argmax())
        if count < _FEWEST_STRIDED:
            return None
        run = np.frombuffer(data, np.uint8, count * size, position).copy()
        np.ndarray(count, "V12", run, 0, (size,))[:] = _RESTART
        stored = np.ndarray(count, "<u4", run, size - 4, (size,))
        turned = stored - np.uint32(_MASK_DELTA)
        stored[:] = ~(turned << 15 | turned >> 17)
        if _crc(run[12:]) != 0xFFFFFFFF:
            return None
        return np.ndarray(count, f"V{length}", data, position + 12, (size,))

    def _split(self, data: bytes, position: int) -> tuple[list[bytes], bytes, int]:
        """Return the whole records from `position` on, their stored checksums, and their end."""
        records: list[bytes] = []
        stored: list[bytes] = []
        known, last = self._known, len(data) - 4
        for _ in range(_RUN_RECORDS):
            payload = position + 12
            header = data[position:payload]
            try:
                end = position + known[header]
            except KeyError:
                length = _length(header) if len(header) == 12 else None
                if length is None or length > self._limit:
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


class TFRecordEncoder(RecordEncoder):
    def encode(self, records: list[Any], *, starts_file: bool) -> bytes:
        parts: list[bytes] = []
        for record in records:
            payload = record if type(record) is bytes else self._as_bytes(record)
            length = len(payload)
            header = _HEADER.pack(length, _checksum(length.to_bytes(8, "little")))
            parts += header, payload, _checksum(payload).to_bytes(4, "little")
        return b"".join(parts)

    def _as_bytes(self, record: object) -> bytes:
        if isinstance(record, bytes | bytearray | memoryview):
            return bytes(record)
        if not isinstance(record, Mapping):
            raise TypeError(
                f"write_tfrecord takes bytes, or dicts for Examples, got {brief(record)}"
            )
        from aiodata.formats.example.messages import encode_example

        return encode_example(record)
