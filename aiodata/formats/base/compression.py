"""gzip, zlib, bz2, xz and zstd: telling them apart, reading them and writing them."""

import re
import sys
import zlib
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from aiodata.errors import DataLossError, import_extra
from aiodata.formats.base.format import Content, Derived, Format

CODECS = ("gzip", "zlib", "bz2", "xz", "zstd")

_EXTENSIONS = {
    **dict.fromkeys(["gz", "gzip", "tgz"], "gzip"),
    **dict.fromkeys(["zz", "zlib"], "zlib"),
    **dict.fromkeys(["bz2", "tbz2"], "bz2"),
    **dict.fromkeys(["xz", "txz"], "xz"),
    **dict.fromkeys(["zst", "zstd", "tzst"], "zstd"),
}
_SIGNATURES = {
    b"\x1f\x8b\x08": "gzip",
    b"\xfd7zXZ\x00": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # The skippable frame that pzstd starts with.
    **{b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)},
    **{b"BZh%d\x17rE8P\x90" % level: "bz2" for level in range(1, 10)},
}
_FOREIGN_SIGNATURES = {
    b"\x04\x22\x4d\x18": "LZ4",
    b"\xff\x06\x00\x00sNaPpY": "Snappy",
    b"7z\xbc\xaf\x27\x1c": "7-Zip",
}
_ZLIB_HEADERS = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")
_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_HEAD_BYTES = 512
# Fixed, so that how much of a damaged stream comes out does not depend on the block size.
_INPUT_BYTES = 128 << 10
_OUTPUT_BYTES = 1 << 20
_XZ_MEMORY_LIMIT = 2 << 30
# What the libraries say of a stream that is sound, but that they cannot read.
_NOT_DAMAGE = re.compile(
    "Dictionary mismatch|^Error 2 |Memory usage limit|[Uu]nsupported (options|integrity)|Allocation"
)
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def check_compression(compression: str | None) -> str | None:
    """Return "infer", one of `CODECS` or None. TensorFlow's "GZIP" and "" are understood."""
    if compression is None or compression == "":
        return None
    if isinstance(compression, str) and compression.lower() in (*CODECS, "infer"):
        return compression.lower()
    kind = ValueError if isinstance(compression, str) else TypeError
    raise kind(f"compression must be None, 'infer' or one of {CODECS}, got {compression!r}")


def codec_of_name(path: str) -> str | None:
    if "://" in path:
        path = path.partition("?")[0]
    match = re.search(r"\.(\w+)(-[0-9]+-of-[0-9]+)?$", path)
    return _EXTENSIONS.get(match[1].lower()) if match else None


def is_uncompressed(raw: Content, compression: str | None, file_format: Format) -> bool:
    return decompressed(raw, compression, file_format) is raw


def decompressed(raw: Content, compression: str | None, file_format: Format) -> Content:
    """Return the content of `raw` with its compression, if it has any, undone."""
    if compression is None:
        return raw
    head = raw.peek(_HEAD_BYTES, (*_SIGNATURES, *_ZLIB_HEADERS))
    plain = file_format.recognizes(head)
    found = None if plain else _codec_of_content(head)
    if compression == "infer":
        if plain:
            return raw
        for signature, name in _FOREIGN_SIGNATURES.items():
            if head.startswith(signature):
                return Content(Derived(_refusal(raw, name)), raw.path)
        if (compression := found or codec_of_name(raw.path)) is None:
            return raw
    # What to pass if the stream turns out to be of another kind from its very start.
    sound = found or plain or (head and not _CONTROL_BYTE.search(head))
    instead = f"compression={found!r}" if sound and found != compression else None
    stream = Derived(_decompress(raw, compression, instead))
    return Content(stream, raw.path, live=raw.live, block_bytes=raw.block_bytes)


def _codec_of_content(head: bytes) -> str | None:
    for signature, codec in _SIGNATURES.items():
        if head.startswith(signature):
            return codec
    if not head.startswith(_ZLIB_HEADERS):
        return None
    # Two bytes prove little, least of all "x^", which plain text can start with.
    trial = zlib.decompressobj()
    try:
        trial.decompress(head)
    except zlib.error:
        return None
    return "zlib" if trial.eof or len(head) == _HEAD_BYTES or not head.startswith(b"x^") else None


def codec_module(codec: str) -> Any:
    if codec == "zstd":
        name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        return import_extra(name, "zstd compression", "backports.zstd")
    return import_module("lzma" if codec == "xz" else codec)


class _Member:
    """Decompresses one of the streams that a file may hold end to end."""

    def __init__(self, codec: str) -> None:
        self.error: type[Exception]
        self.state: Any
        if codec in _WINDOW_BITS:
            self.state, self.error = zlib.decompressobj(_WINDOW_BITS[codec]), zlib.error
            return
        module = codec_module(codec)
        if codec == "bz2":
            self.state, self.error = module.BZ2Decompressor(), OSError
        elif codec == "xz":
            self.state = module.LZMADecompressor(module.FORMAT_XZ, _XZ_MEMORY_LIMIT)
            self.error = module.LZMAError
        else:
            # The library's default refuses the large windows of `zstd --long`.
            window = module.DecompressionParameter.window_log_max
            self.state = module.ZstdDecompressor(options={window: window.bounds()[1]})
            self.error = module.ZstdError

    def feed(self, data: bytes) -> Iterator[bytes]:
        state = self.state
        while not state.eof:
            try:
                output = state.decompress(data, _OUTPUT_BYTES)
            except self.error as error:
                raise _Corrupt(str(error)) from None
            if output:
                yield output
            # zlib hands unused input back; the others keep it.
            data = getattr(state, "unconsumed_tail", b"")
            if not data and len(output) < _OUTPUT_BYTES and getattr(state, "needs_input", True):
                return


class _Corrupt(Exception):
    """A decompressor refused its input."""


def _refusal(raw: Content, codec: str) -> Iterator[bytes]:
    """Fails at the first read, so that the error comes in the file's turn."""
    yield from ()
    raise ValueError(
        f"{raw.path} is compressed with {codec}, which cannot be read; unpack it first, or pass "
        "compression=None if it only starts like that"
    )


def _decompress(raw: Content, codec: str, instead: str | None) -> Iterator[bytes]:
    def read() -> bytes:
        return raw.read(_INPUT_BYTES) if raw.live else raw.take(_INPUT_BYTES)

    total = 0
    data = read()
    while True:
        member, member_start, total_before = _Member(codec), raw.offset - len(data), total
        try:
            while data:
                for output in member.feed(data):
                    total += len(output)
                    yield output
                if member.state.eof:
                    break
                data = read()
        except _Corrupt as error:
            if instead and not total:
                raise ValueError(f"{raw.path} is not a {codec} file; pass {instead}") from None
            if _NOT_DAMAGE.search(str(error)):
                raise ValueError(
                    f"{raw.path}: the {codec} stream needs a dictionary, a filter or more memory "
                    f"than there is ({error}); unpack it with the tool that made it"
                ) from None
            fault = range(raw.offset - len(data), raw.offset)
            for output in _salvage(raw, codec, member_start, fault, total - total_before):
                total += len(output)
                yield output
            problem = f"the {codec} stream is damaged ({error})"
            if not total:
                problem += "; if the file is not compressed, pass compression=None"
            raise raw.error(problem, total) from None
        if not member.state.eof:
            raise raw.error(f"the {codec} stream is cut short", total)
        data = member.state.unused_data
        while not (data := data.lstrip(b"\0")):  # Tapes and xz pad with zeros.
            if not (data := read()):
                return


def _salvage(raw: Content, codec: str, start: int, fault: range, had: int) -> Iterator[bytes]:
    """Yield the good output that a failed call took with it, by feeding it a byte at a time."""
    if not raw.stream.seekable():
        return
    raw.stream.seek(start)
    again, member = Content(raw.stream, raw.path), _Member(codec)
    try:
        while (position := start + again.offset) < fault.stop:
            data = again.take(min(max(fault.start - position, 1), _INPUT_BYTES))
            if not data:
                return
            for output in member.feed(data):
                if len(output) > had:
                    yield output[had:]
                had = max(had - len(output), 0)
    except (_Corrupt, DataLossError):
        return


class Compressor:
    """Compresses one file, piece by piece."""

    def __init__(self, codec: str) -> None:
        bits = _WINDOW_BITS.get(codec)
        self._stream = None if bits is None else zlib.compressobj(wbits=bits)
        self._module, self._options, self._empty = codec_module(codec), {}, True
        if codec == "zstd":
            self._options["options"] = {self._module.CompressionParameter.checksum_flag: 1}

    def compress(self, data: bytes, *, last: bool) -> bytes:
        if self._stream is not None:
            return self._stream.compress(data) + (self._stream.flush() if last else b"")
        if not data and not (last and self._empty):
            return b""
        # A stream for each piece: an open xz compressor holds 90 MB, too much to keep per shard.
        self._empty = False
        return bytes(self._module.compress(data, **self._options))
