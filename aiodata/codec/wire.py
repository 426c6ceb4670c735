"""The bytes of an encoded value: MessagePack, with long content moved out into blocks.

Blocks keep every call into C short, so that a thread that encodes a large state lets an event
loop run beside it. This module is slow to import, so `values` does that on first use.
"""

import io
import struct
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain
from operator import iadd, length_hint
from typing import Any

import numpy as np
from msgspec import DecodeError, msgpack
from msgspec import Raw as Verbatim

from aiodata.codec.lookup import codec_for, codec_tagged
from aiodata.codec.registry import MAX_DEPTH, Codec, Items, Raw, UnsupportedValue, type_name
from aiodata.migrations.moved import unpickle

_MAGIC = b"AV"
_VERSION = 1
_ROOT_LENGTH = struct.Struct("<Q")
# MessagePack extension codes.
_TUPLE, _TAGGED, _DICT, _INTEGER, _TEXT, _BYTES, _BLOCK, _LONG_LIST, _PICKLE, _VALUE = range(1, 11)
_HEADER = _MAGIC + bytes([_VERSION])

_INLINE_BYTES = 1 << 14
_PIECE_BYTES = 1 << 20
_ITEM_WEIGHT = 64  # An item takes about as long to pack as this many bytes take to copy.
_BLOCK_WEIGHT = 1 << 19

_NUMBERS = frozenset({type(None), bool, int, float})
_LEAVES = _NUMBERS | {str, bytes, np.ndarray}
_PLAIN = _LEAVES | {dict, list}
_ROWS = frozenset({dict, list, tuple, np.ndarray})
_PLAIN_DEPTH = 16
_FEWEST_ROWS = 8
_MOST_ROWS = 1024
_MOST_WEIGHT = 4 << 20  # of one run


class PlainPacker:
    """Packs many values at the speed of C, if they are plain: numbers, text, bytes and numeric
    arrays, in lists and in dicts with text keys. A value itself may also be a tuple of such.
    It makes `save` of small rows 2.4x as fast."""

    def __init__(self) -> None:
        self._pack = msgpack.Encoder(enc_hook=self._array).encode
        self._weight = 0

    def runs(self, values: list[Any]) -> Iterator[tuple[list[Any], list[bytes] | None]]:
        """Successive parts of the list, each with its packed values or, failing that, None."""
        start, count = 0, _FEWEST_ROWS
        while run := values[start : start + count]:
            start += count
            packed = self.packed(run)
            fitting = _BLOCK_WEIGHT * count // max(self._weight, 1)
            count = max(1, min(fitting, 8 * count, _MOST_ROWS))
            yield run, packed

    def packed(self, values: list[Any]) -> list[bytes] | None:
        self._weight = 0
        are_tuples = type(values[0]) is tuple and set(map(type, values)) == {tuple}
        if not self._are_plain(list(chain.from_iterable(values)) if are_tuples else values):
            return None
        try:
            packed = list(map(self._pack, values))
        except (OverflowError, UnicodeEncodeError, UnsupportedValue):
            return None  # a huge integer, a lone surrogate, or another kind of array
        return [self._pack(msgpack.Ext(_TUPLE, p)) for p in packed] if are_tuples else packed

    def _are_plain(self, level: list[Any]) -> bool:
        """msgspec takes other types too, but would not give them back as they were."""
        for _ in range(_PLAIN_DEPTH):
            kinds = set(map(type, level))
            if not kinds <= _PLAIN:
                return False
            self._weight += _ITEM_WEIGHT * len(level)
            if kinds <= _NUMBERS:
                return self._weight <= _MOST_WEIGHT
            self._weight += (lengths := sum(map(length_hint, level)))
            if self._weight > _MOST_WEIGHT or not lengths or kinds <= _LEAVES:
                return self._weight <= _MOST_WEIGHT
            dicts, lists = _only(dict, level, kinds), _only(list, level, kinds)
            if not set(map(type, chain.from_iterable(dicts))) <= {str}:
                return False
            level = list(chain.from_iterable(chain(map(dict.values, dicts), lists)))
        return False

    def _array(self, array: Any) -> Any:
        dtype = array.dtype
        self._weight += array.nbytes
        if dtype.kind not in "biuf" or dtype.isbuiltin == 2 or self._weight > _MOST_WEIGHT:
            raise UnsupportedValue("numpy.ndarray")
        return _wrap(_TAGGED, ("ndarray", (dtype.str, array.tobytes(), *array.shape)))


def _wrap(code: int, content: Any) -> msgpack.Ext:
    return msgpack.Ext(code, msgpack.encode(content))


def _only(cls: type, values: list[Any], kinds: set[type]) -> list[Any]:
    if cls not in kinds:
        return []
    return values if len(kinds) == 1 else [value for value in values if type(value) is cls]


def joined(packed: list[bytes]) -> bytes:
    """The encoded list of these packed values."""
    lists = b"\x91\xdd" + len(packed).to_bytes(4, "big")  # the root, and the list in it
    length = len(lists) + sum(map(len, packed))
    return b"".join((_HEADER, lists, *packed, _ROOT_LENGTH.pack(length)))


class _Packed(list[bytes]):
    """Among the values of a list: several that are packed already."""


def write_each(values: list[Any], allow_pickle: bool) -> list[bytes]:
    """Each as one MessagePack value that refers to nothing outside itself."""
    packer, found = PlainPacker(), []
    for run, packed in packer.runs(values):
        # A value's bytes must not depend on its neighbours, which follow from the timing.
        found += packed or [
            (packer.packed([each]) or [Writer(each, allow_pickle).piece()])[0] for each in run
        ]
    return found


def _in_runs(rows: list[Any]) -> Iterator[Any]:
    for run, packed in PlainPacker().runs(rows):
        yield from run if packed is None else [_Packed(packed)]


class Writer:
    """Encodes one value."""

    def __init__(self, value: Any, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self._output = io.BytesIO()
        self._output.write(_HEADER)
        self._weight = 0  # Of what has been converted but not yet written.
        self._root = self._items([value], 0)

    def whole(self) -> bytes:
        self._output.write(_ROOT_LENGTH.pack(self._output.write(msgpack.encode(self._root))))
        return self._output.getvalue()

    def piece(self) -> bytes:
        has_blocks = self._output.tell() > len(_HEADER)
        return msgpack.encode(msgpack.Ext(_VALUE, self.whole()) if has_blocks else self._root[0])

    def _items(self, values: Iterable[Any], depth: int) -> Any:
        """A list of packable values, or a reference to the blocks that hold a long one."""
        outer, weight = self._weight, 0
        items: list[Any] = []
        blocks: list[Any] = []
        for value in values:
            cls = type(value)
            if (cls is int and -(2**63) <= value < 2**64) or cls is float or value is None:
                weight += _ITEM_WEIGHT
            elif cls is _Packed:
                weight += sum(map(len, value)) + _ITEM_WEIGHT * len(value)
                items += map(Verbatim, value)
                value = items.pop()
            elif (cls is bytes or (cls is str and value.isascii())) and len(value) < _INLINE_BYTES:
                weight += _ITEM_WEIGHT + len(value)
            else:
                self._weight = 0
                value = self._convert(value, depth)
                weight += _ITEM_WEIGHT + self._weight
            items.append(value)
            if weight > _BLOCK_WEIGHT:
                blocks.append(self._block([msgpack.encode(items)]))
                items, weight = [], 0
        self._weight = outer + weight
        return _wrap(_LONG_LIST, [blocks, items]) if blocks else items

    def _block(self, pieces: Iterable[Any]) -> Any:
        start = self._output.tell()
        for piece in pieces:
            self._output.write(piece)
        return _wrap(_BLOCK, [start, self._output.tell() - start])

    def _buffer(self, data: Any) -> Any:
        view = memoryview(data)
        if len(view) < _INLINE_BYTES:
            self._weight += len(view)
            return view
        return self._block(view[i : i + _PIECE_BYTES] for i in range(0, len(view), _PIECE_BYTES))

    def _convert(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls is bool:
            return value
        if cls is Raw:
            return self._buffer(value.make())
        if cls is str:
            return self._text(value)
        if cls is bytes:
            return _wrap(_BYTES, self._buffer(value))
        if cls is int:
            size = value.bit_length() // 8 + 1
            return _wrap(_INTEGER, self._buffer(value.to_bytes(size, "little", signed=True)))
        if depth >= MAX_DEPTH:
            reason = f"contains itself or is nested more than {MAX_DEPTH} deep"
            raise UnsupportedValue(type_name(cls), reason)
        depth += 1
        if cls is list:
            has_rows = len(value) >= _FEWEST_ROWS and type(value[0]) in _ROWS
            is_shallow = depth + _PLAIN_DEPTH < MAX_DEPTH
            return self._items(_in_runs(value) if has_rows and is_shallow else value, depth)
        if cls is tuple:
            return _wrap(_TUPLE, self._items(value, depth))
        if cls is dict:
            return self._dict(value, depth)
        if cls is Items:
            return self._items(value.values, depth)
        try:
            codec = codec_for(cls)
            if codec is None or (codec.prefers_pickle and self._allow_pickle):
                raise UnsupportedValue(type_name(cls))
            plain = codec.to_plain(value)
        except UnsupportedValue:
            if not self._allow_pickle:
                raise
            return _wrap(_PICKLE, self._buffer(_pickled(value)))
        return _wrap(_TAGGED, self._items((codec.tag, plain), depth))

    def _text(self, text: str) -> Any:
        if len(text) < _INLINE_BYTES:
            try:
                self._weight += len(text.encode())
            except UnicodeEncodeError:
                pass  # Lone surrogates are no valid MessagePack text.
            else:
                return text
        pieces = (text[i : i + _PIECE_BYTES] for i in range(0, len(text), _PIECE_BYTES))
        return _wrap(_TEXT, self._block(p.encode("utf-8", "surrogatepass") for p in pieces))

    def _dict(self, mapping: dict[Any, Any], depth: int) -> Any:
        keys = self._items(mapping, depth)
        values = self._items(mapping.values(), depth)
        if type(keys) is list and type(values) is list and set(map(type, keys)) <= {str}:
            return dict(zip(keys, values, strict=True))
        return _wrap(_DICT, [keys, values])


def _pickled(value: Any) -> bytes:
    from aiodata.codec.pickling import dumps

    try:
        return dumps(value, protocol=5)
    except Exception as error:
        raise UnsupportedValue(type_name(type(value)), f"cannot be pickled: {error}") from error


class Reader:
    """Decodes one value."""

    def __init__(self, data: bytes | memoryview, allow_pickle: bool) -> None:
        self._data = memoryview(data)
        self._allow_pickle = allow_pickle
        self._unread = len(self._data)
        self._codecs: dict[str, Codec] = {}
        self._unpack: Any = None

    def read(self) -> Any:
        data = self._data
        start, end = len(_HEADER), len(data) - _ROOT_LENGTH.size
        if end < start or data[: len(_MAGIC)] != _MAGIC:
            raise ValueError("the data is not an encoded value")
        if (version := data[len(_MAGIC)]) != _VERSION:
            raise ValueError(
                f"the value has format version {version}, but this aiodata reads "
                f"version {_VERSION}; upgrade aiodata"
            )
        (length,) = _ROOT_LENGTH.unpack_from(data, end)
        if length > end - start:
            raise ValueError("the encoded value is cut short or damaged")
        self._unpack = msgpack.Decoder(ext_hook=self._extension).decode
        try:
            (value,) = self._unpack(data[end - length : end])
        except Exception as error:
            if isinstance(error, ValueError) and not isinstance(error, DecodeError):
                raise
            raise ValueError(f"the value cannot be decoded: {error!r}") from error
        finally:
            self._unpack = None  # A cycle would keep the data alive until a collection.
        return value

    def _extension(self, code: int, payload: memoryview) -> Any:
        if code == _VALUE:
            return Reader(payload, self._allow_pickle).read()
        content = self._unpack(payload)
        if code == _TAGGED:
            tag, plain = content
            codec = self._codecs.get(tag) or self._codecs.setdefault(tag, codec_tagged(tag))
            return codec.from_plain(plain)
        if code == _TUPLE:
            return tuple(content)
        if code == _BLOCK:
            start, length = content
            self._unread -= length  # Each block is read once, which bounds the work.
            if min(start, length, self._unread) < 0 or start + length > len(self._data):
                raise ValueError("the encoded value is damaged: a block lies outside it")
            return self._data[start : start + length]
        if code == _DICT:
            return dict(zip(*content, strict=True))
        if code == _LONG_LIST:
            blocks, last = content
            return reduce(iadd, chain(map(self._unpack, blocks), [last]), [])
        buffer = memoryview(content)
        if code == _BYTES:
            return buffer.tobytes()
        if code == _TEXT:
            return str(buffer, "utf-8", "surrogatepass")
        if code == _INTEGER:
            return int.from_bytes(buffer, "little", signed=True)
        if code != _PICKLE:
            raise ValueError(f"the encoded value is damaged: unknown extension {code}")
        if not self._allow_pickle:
            raise ValueError(
                "the data holds pickled values: pass allow_pickle=True if you trust it"
            )
        return unpickle(buffer)
