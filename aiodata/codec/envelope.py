"""The frame around stored bytes: what they are, their version, their length and a checksum."""

import io
import struct
import zlib

_MAGIC = b"\x89aiodata"
_FIELDS = struct.Struct("<IQI")  # Version, payload length, payload CRC-32.
_HEADER_CHECKSUM = struct.Struct("<I")
_PIECE_BYTES = 1 << 20


def _signature(kind: bytes) -> bytes:
    return _MAGIC + bytes([len(kind)]) + kind


def seal(kind: bytes, version: int, payload: bytes) -> bytes:
    """The payload in a frame that `unseal` checks. `kind` is a short name, like `b"checkpoint"`.

    >>> unseal(b"note", 2, seal(b"note", 1, b"hello"))
    (1, b'hello')
    """
    header = _signature(kind) + _FIELDS.pack(version, len(payload), zlib.crc32(payload))
    # Both crc32 and join let go of the GIL for a large payload.
    return b"".join((header, _HEADER_CHECKSUM.pack(zlib.crc32(header)), payload))


def unseal(kind: bytes, newest_version: int, data: bytes) -> tuple[int, bytes]:
    """The version and the payload of sealed data.

    The `ValueError` says "not this kind of data", "cut short", "damaged" or "newer version".
    """
    view = memoryview(data)
    signature = _signature(kind)
    name = kind.decode("ascii", "replace")
    if not signature.startswith(view[: len(signature)]):
        raise ValueError(f"not this kind of data: it does not start as an aiodata {name} does")
    fields_end = len(signature) + _FIELDS.size
    start = fields_end + _HEADER_CHECKSUM.size
    if len(view) < start:
        raise ValueError(f"the {name} is cut short: {len(view)} bytes, less than its header")
    if _HEADER_CHECKSUM.unpack_from(view, fields_end)[0] != zlib.crc32(view[:fields_end]):
        raise ValueError(f"the {name} is damaged: its header does not match its checksum")
    version, length, checksum = _FIELDS.unpack_from(view, len(signature))
    if version > newest_version:
        raise ValueError(
            f"the {name} has a newer version ({version}) than this aiodata reads "
            f"({newest_version}); upgrade aiodata"
        )
    if len(view) < start + length:
        raise ValueError(f"the {name} is cut short: {len(view)} of {start + length} bytes")
    if len(view) > start + length:
        raise ValueError(f"the {name} is damaged: {len(view) - start - length} bytes follow it")
    if zlib.crc32(view[start:]) != checksum:
        raise ValueError(f"the {name} is damaged: its content does not match its checksum")
    payload = io.BytesIO()
    for offset in range(start, len(view), _PIECE_BYTES):  # One large copy would hold the GIL.
        payload.write(view[offset : offset + _PIECE_BYTES])
    return version, payload.getvalue()
