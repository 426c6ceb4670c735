"""Walks the members of a tar archive.

The standard library's `tarfile` takes a cut or damaged header for the end of the archive, keeps
every member it has seen, and cannot go on from an offset.
"""

import re
import struct
import tarfile
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from aiodata.formats.base.format import Content

BLOCK = 512
#: tar pads an archive to a multiple of this.
RECORD = 20 * BLOCK

_ASCII = bytes(range(128))
_ZEROS = bytes(BLOCK)
_MAX_EXTENSION_BYTES = 1 << 20
_EXTENSION_KINDS = (b"x", b"X", b"g", b"L", b"K")
_KINDS_WITHOUT_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")
# The name, the size, the checksum, the kind, and the first byte of ustar's prefix to the name.
_FIELDS = struct.Struct("100s24x12s12x8sc188xB")
# A pax header that holds only times, each with its length in front.
_ONLY_TIMES = re.compile(
    b"(?:%s)+" % b"|".join(b"%d [acm]time=[0-9.]{%d}\n" % (n, n - 10) for n in range(30, 10, -1))
)


class Member(NamedTuple):
    """A header. The content stands just after it, at the member's data."""

    #: Where its first header starts, and where the next member does.
    offset: int
    end: int
    name: str
    size: int
    kind: bytes


class Marker(NamedTuple):
    """Two blocks of zeros, which end an archive. Another may follow."""

    offset: int


class BadHeader(NamedTuple):
    """A block that should be a header and is not, with what it seems to say."""

    offset: int
    name: str
    end: int | None


class Cut(NamedTuple):
    """The content ended, at `offset` or in the header there."""

    offset: int
    clean: bool


def is_header(block: bytes) -> bool:
    if len(block) < BLOCK:
        return False
    stored = _number(block[148:156])
    # Adler-32 starts with the sum of the bytes plus one; a half block stays below its modulus.
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:BLOCK]) & 0xFFFF) - 2
    total += 8 * ord(" ") - sum(block[148:156])
    # Some old tars add the bytes up as signed numbers.
    return stored == total or stored == total - 256 * len(block[:BLOCK].translate(None, _ASCII))


def next_member(content: Content) -> Member | Marker | BadHeader | Cut:
    start = content.offset
    overrides: dict[bytes, bytes] = {}
    while True:
        offset, block = content.offset, content.take(BLOCK)
        if len(block) < BLOCK:
            return Cut(start, clean=offset == start and not block.strip(b"\0"))
        if block == _ZEROS and offset == start and not content.peek(BLOCK).strip(b"\0"):
            return (
                Marker(offset) if content.take(BLOCK) or not content.damage else Cut(start, False)
            )
        name, kind = block[:100].partition(b"\0")[0], block[156:157]
        if block[257:263] == b"ustar\0" and block[345]:
            name = block[345:500].partition(b"\0")[0] + b"/" + name
        size = 0 if kind in _KINDS_WITHOUT_DATA else _number(block[124:136])
        if kind not in _EXTENSION_KINDS:
            name = overrides.get(b"path", name)
            if b"size" in overrides:
                size = int(overrides[b"size"])
        text = name.decode("utf-8", "surrogateescape")
        end = None if size is None else content.offset + size + -size % BLOCK
        if size is None or end is None or not is_header(block):
            return BadHeader(offset, text, end)
        if kind not in _EXTENSION_KINDS:
            sparse = any(key.startswith(b"GNU.sparse") for key in overrides)
            return Member(start, end, text, size, b"S" if sparse else kind)
        if size > _MAX_EXTENSION_BYTES:
            return BadHeader(offset, "", end)
        data = content.take(end - content.offset)[:size]
        if content.offset < end:
            return Cut(start, clean=False)
        if kind == b"L":
            overrides[b"path"] = data.rstrip(b"\0")
        elif kind in (b"x", b"X"):
            fields = _pax_fields(data)
            if fields is None:
                return BadHeader(offset, "", None)
            overrides.update(fields)


def plain_files(data: bytes, position: int) -> Iterator[tuple[str, int, int, int, int]]:
    """The quick way through regular files: what `next_member` would find from `position` on.

    Yields the name, and where the first header, the file's bytes, their padding and the next member
    start. Stops before anything else, and before a member that ends near the end of `data`.
    """
    fields, adler32, view = _FIELDS.unpack_from, zlib.adler32, memoryview(data)
    first, last = position, len(data) - BLOCK
    while position <= last:
        name, digits, checksum, kind, has_prefix = fields(data, position)
        start = position + BLOCK
        digits, stored = digits.rstrip(b" \0"), checksum.rstrip(b" \0")
        if not (digits + stored).isdigit():
            return
        try:
            size, total = int(digits, 8), int(stored, 8) + sum(checksum) - 8 * ord(" ")
        except ValueError:
            return
        stop = start + size
        # Adler-32 starts with the sum of the bytes, modulo a number that few headers reach.
        if total != adler32(view[position:start], 0) & 0xFFFF or stop > last:
            return
        position = stop + -size % BLOCK
        if kind == b"0" and not has_prefix:
            name = name.partition(b"\0")[0]
            yield name.decode("utf-8", "surrogateescape"), first, start, stop, position
            first = position
        elif kind != b"x" or not _ONLY_TIMES.fullmatch(data, start, stop):
            return


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:  # GNU's form for what octal cannot hold.
        value = int.from_bytes(field[1:])
        return value if value < 1 << 62 else None
    digits = field.partition(b"\0")[0].strip() or b"0"
    return None if digits.strip(b"01234567") else int(digits, 8)


def _pax_fields(data: bytes) -> dict[bytes, bytes] | None:
    """Parse entries of the form "<length> <key>=<value>\\n"."""
    fields, position = {}, 0
    while position < len(data):
        digits = data[position : position + 12].partition(b" ")[0]
        entry = data[position : position + int(digits)] if digits.isdigit() else b""
        key, equals, value = entry[len(digits) + 1 : -1].partition(b"=")
        if not equals or not entry.endswith(b"\n"):
            return None
        if key == b"size" and not (value.isdigit() and len(value) < 19):
            return None
        fields[key] = value
        position += len(entry)
    return fields


def encode_member(name: str, data: bytes) -> list[bytes]:
    info = tarfile.TarInfo(name)
    info.size, info.mode = len(data), 0o644
    return [info.tobuf(tarfile.PAX_FORMAT, "utf-8"), data, bytes(-len(data) % BLOCK)]
