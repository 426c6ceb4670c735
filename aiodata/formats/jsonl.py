"""JSON Lines, and files that are one JSON array."""

import codecs
import contextlib
import datetime
import decimal
import io
import itertools
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from aiodata import arguments
from aiodata.formats.base.encoder import RecordEncoder, as_row
from aiodata.formats.base.format import (
    BLOCK_BYTES,
    DESCRIPTIONS,
    END,
    MAX_RECORD_BYTES,
    Block,
    Content,
    Deferred,
    blocks_of,
    brief,
    too_large,
)
from aiodata.formats.base.rows import Partitions, RowFormat
from aiodata.formats.base.text import LINE_END, LineFormat, Overflow, Text, check_encoding

MAX_DEPTH = 256

# With few values alive at once, they stay in the cache and the garbage collector stays asleep.
# A little under the largest AUTOTUNE buffer, so that a run is handed over whole.
_RUN_LINES = 250
_FIRST_RUN_BYTES = 16 << 10
_LONGEST_RUN_BYTES = 256 << 10
_IN_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+'
_STRING = re.compile(_IN_STRING + b'"?', re.DOTALL)
# Each skips to the next byte that matters, or to the quote of a string that is not yet whole.
_SKIP_AT_TOP = re.compile(rb'(?:[^"\[\]{},]++|%s")*+' % _IN_STRING, re.DOTALL)
_SKIP_NESTED = re.compile(rb'(?:[^"\[\]{}]++|%s")*+' % _IN_STRING, re.DOTALL)
_SPACE = re.compile(rb"\s*+")
_BEFORE, _OPENED, _INSIDE, _AFTER = range(4)  # where in an array a position is
_TABLE = re.compile(rb"\[\s*\{")
_OPEN_OBJECT = re.compile(rb"\s*\{[^\r\n]*(?<![}\s])[ \t]*[\r\n]+")
_MEMBER = re.compile(rb'\s*"[^"\r\n]*"\s*:|[ \t]+["{]')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_decoder = msgspec.json.Decoder()


@dataclass(frozen=True)
class Jsonl(LineFormat, RowFormat):
    name: ClassVar[str] = "jsonl"
    others = re.compile(
        rf"dataset_(infos?|dict)\.json|(?!.*\.(?i:json)$)(?:{DESCRIPTIONS.pattern})"
    )
    encoding: str | None = None
    json_array: bool | None = None
    max_record_bytes: int = MAX_RECORD_BYTES
    partitions: Partitions = ()

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        arguments.optional_flag("json_array", self.json_array)

    def has_lines(self) -> bool:
        return not self.json_array

    def may_end_record(self, last: bytes) -> bool:
        return last.endswith(b"}")

    def decode(self, content: Content, start: Any) -> Iterator[Block | Deferred]:
        steps = self._values(content, start)
        if not (columns := self.partition_columns(content.path)):
            return steps
        added = {key: value for key, (value, _) in columns.items()}
        return (_with_columns(blocks_of(step), added) for step in steps)

    def _values(self, content: Content, start: Any) -> Iterator[Block | Deferred]:
        if self.json_array:
            text = Text(content, self.encoding, self.max_record_bytes, start and start[:-1])
            return _array_blocks(text, start[-1] if start else _BEFORE)
        text = Text(content, self.encoding, self.max_record_bytes, start)
        runs = text.runs()
        if start is None and self.json_array is None:
            runs = _refusing_plain_json(text, runs)
        text.run_bytes = BLOCK_BYTES
        return (_deferred(text, run) for run in runs)


def _with_columns(blocks: Iterator[Block], added: dict[str, Any]) -> Iterator[Block]:
    for block in blocks:
        for key, value in added.items():
            for record in block.records:
                if type(record) is dict:
                    record.setdefault(key, value)
        yield block


def _deferred(text: Text, run: bytes | Overflow) -> Deferred:
    """The line ends are found at once, on the thread that reads: that needs no GIL."""
    if isinstance(run, Overflow):
        return text.step_over(run)
    ends = _ends_of_objects(run) if text.encoding == "utf-8" else None
    return _line_by_line(text, run) if ends is None else _objects(text, run, ends)


def _objects(text: Text, whole: bytes, ends: NDArray[np.intp]) -> Iterator[Block]:
    step = max(1, min(_RUN_LINES, _LONGEST_RUN_BYTES * len(ends) // len(whole)))
    view, start = memoryview(whole), 0
    for first in range(0, len(ends), step):
        count = min(step, len(ends) - first)
        end = int(ends[first + count - 1])
        try:
            records = _decoder.decode_lines(view[start:end])
        except (ValueError, RecursionError):
            records = []
        if len(records) == count:
            text.advance(end - start, count)
            yield Block(records, text.position())
        else:
            yield from _line_by_line(text, whole[start:end])
        start = end
        del records  # the next ones are then made in memory that is still in the cache


def _ends_of_objects(whole: bytes) -> NDArray[np.intp] | None:
    """Where the lines end, if each is `{...}` and none is too deep.

    decode_lines also takes one value on two lines, or two on one. But no value can hold `}`, a
    line end and `{`, so if such lines give as many values as they are, each gave its own.
    """
    if len(whole) < _FIRST_RUN_BYTES or whole[:1] + whole[-2:] != b"{}\n" or b"\r" in whole:
        return None
    if whole.find(b"\n") > 2 * MAX_DEPTH:  # Only short lines gain, by an eighth.
        return None
    data = np.frombuffer(whole, np.uint8)
    ends = np.flatnonzero(data == ord("\n")) + 1
    starts = np.concatenate(([0], ends[:-1]))
    if (data[starts] != ord("{")).any() or (data[ends - 2] != ord("}")).any():
        return None
    long = ends - starts > 2 * MAX_DEPTH
    spans = zip(starts[long].tolist(), ends[long].tolist(), strict=True)
    return None if any(_too_deep(whole[start:end]) for start, end in spans) else ends


def _line_by_line(text: Text, whole: bytes) -> Iterator[Block]:
    def parse(line: bytes, records: list[Any]) -> None:
        line = line.removeprefix(codecs.BOM_UTF8)  # Files joined with cat keep their marks.
        if line.strip():
            records.append(_parse(line, text.encoding))

    end, size = 0, _FIRST_RUN_BYTES
    while (start := end) < len(whole):
        line_end = LINE_END.search(whole, start + size)
        end = line_end.end() if line_end else len(whole)
        run, records = whole[start:end], None
        if text.encoding == "utf-8" or run.isascii():
            # readlines is several times faster than split, but knows only LF.
            lines = run.splitlines(True) if b"\r" in run else io.BytesIO(run).readlines()
            records = _parse_clean(lines)
        if records is None:
            yield from text.one_by_one(run, parse)
        else:
            text.advance(len(run), len(lines))
            size = min(len(run) // len(lines) * _RUN_LINES, _LONGEST_RUN_BYTES)
            yield Block(records, text.position())


def _parse_clean(lines: list[bytes]) -> list[Any] | None:
    """Parse lines of strict JSON, or return None if one of them needs a closer look."""
    if max(map(len, lines)) > 2 * MAX_DEPTH and any(map(_too_deep, lines)):
        return None
    for attempt in (lines, itertools.filterfalse(bytes.isspace, lines)):  # blank lines are rare
        with contextlib.suppress(ValueError, RecursionError):
            return list(map(_decoder.decode, attempt))
    return None


def _parse(data: bytes, encoding: str) -> Any:
    if encoding != "utf-8":
        data = data.decode(encoding).encode()
    if _too_deep(data):
        raise ValueError(f"the value is nested more than {MAX_DEPTH} deep")
    try:
        return _decoder.decode(data)
    except ValueError:
        pass
    try:  # Python's own parser takes NaN and Infinity, and words its complaints well.
        return json.loads(data.decode())
    except json.JSONDecodeError as error:
        found = brief(error.doc[error.pos : error.pos + 80].rstrip())
        column = min(error.pos, len(error.doc.rstrip())) + 1
        reason = error.msg.removesuffix(" at")
        raise ValueError(f"not valid JSON: {reason} at column {column}, before {found}") from None


def _too_deep(data: bytes) -> bool:
    if len(data) <= MAX_DEPTH:
        return False
    # Counts up to a limit at the speed of memchr, which bytes.count does not use.
    half = MAX_DEPTH // 2
    if len(data) - len(data.replace(b"[", b"", half).replace(b"{", b"", half)) < half:
        return False
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    depth = 0
    for bracket in _STRING.sub(b"", data).translate(None, _NOT_BRACKETS):
        depth += 1 if bracket in b"[{" else -1
        if depth > MAX_DEPTH:
            return True
    return False


def _refusing_plain_json(
    text: Text, runs: Iterator[bytes | Overflow]
) -> Iterator[bytes | Overflow]:
    """Pass `runs` on, unless they are one array or indented objects, not a value on each line."""
    for run in runs:
        if isinstance(run, Overflow) or run.strip():
            break
        yield run
    else:
        return
    seen = [run]
    if isinstance(run, Overflow) and text.first_byte == b"[":
        raise ValueError(
            f"{text.path}, line {text.line}: {too_large(text.limit)}; if the file is one JSON "
            "array, pass json_array=True to read its items"
        )
    if isinstance(run, bytes) and (opening := _OPEN_OBJECT.match(run)):
        below = run[opening.end() :]
        if not below and isinstance(following := next(runs, None), bytes | Overflow):
            seen.append(following)
            below = following if isinstance(following, bytes) else b""
        if _MEMBER.match(below):
            raise ValueError(
                f"{text.path}: the file is indented JSON, not a value on each line; `jq -c .` "
                "puts each object on a line, and `jq -c '.name[]'` each item of its list \"name\""
            )
    if isinstance(run, bytes) and run.lstrip().startswith(b"["):
        body = run.lstrip()
        first = body.splitlines(keepends=True)[0]
        suspect = not first.rstrip().endswith(b"]") and not _too_deep(first[:4096])
        # A lone line is a record if it ends as lines do and does not look like a table.
        if not suspect and (_TABLE.match(first) or first == first.rstrip(b"\r\n")):
            suspect = not body[len(first) :].strip() and not _too_deep(first[:4096])
            while suspect and (following := next(runs, None)) is not None:
                seen.append(following)
                suspect = isinstance(following, bytes) and not following.strip()
        if suspect:
            line = text.line + len((run[: len(run) - len(body)] + b"[").splitlines()) - 1
            raise ValueError(
                f"{text.path}, line {line}: the file looks like one JSON array, not a value on "
                "each line; pass json_array=True to read the array's items, or json_array=False "
                "to read each line as it is"
            )
    yield from itertools.chain(seen, runs)


def _array_blocks(text: Text, place: int) -> Iterator[Block]:
    """Yield the array's items. `place` is the last entry of the position to go on from."""
    content = text.content
    data = b""
    while True:
        # Doubling keeps the work on an item of many pieces linear.
        wanted = len(data) + 1 if content.live else min(2 * len(data), text.limit + 1) + 1
        grown = content.extend(data, wanted)
        if len(grown) == len(data):
            break
        data, used = grown, 0
        records: list[Any] = []
        while (first := _end(_SPACE, data, used)) < len(data):
            used = _advance(text, data, used, first)
            if place == _BEFORE and data.startswith(b"[", used):
                place, used = _OPENED, _advance(text, data, used, used + 1)
                continue
            if place == _BEFORE:
                raise ValueError(
                    f"{text.path}, line {text.line}: the file starts with "
                    f"{brief(data[used:][:40].splitlines()[0].decode(errors='replace'))}, not "
                    "'['; for a value on each line, leave out json_array=True"
                )
            if place == _AFTER:
                yield Block(records, END, text.error("there is more text after the array"))
                return
            end = _item_end(data, used)
            if (len(data) if end is None else end) - used > text.limit:
                yield Block(records, END, text.error(too_large(text.limit)))
                return
            if end is None:
                break
            closes = data.startswith(b"]", end)
            error = None
            if end == used and not (closes and place == _OPENED):
                error = text.error("not valid JSON: the array has a comma too many")
            elif end > used:
                try:
                    records.append(_parse(data[used:end], text.encoding))
                except ValueError as fault:
                    error = text.error(fault)
            place, used = _AFTER if closes else _INSIDE, _advance(text, data, used, end + 1)
            if error:
                yield Block(records, [*text.position(), place], error, lost_one=True)
                records = []
        if records:
            yield Block(records, [*text.position(), place])
        data = data[used:]
    if place in (_OPENED, _INSIDE):
        yield Block([], END, content.damage or text.error("the file ends inside the array"))
    elif content.damage:
        yield Block([], END, content.damage)


def _end(pattern: re.Pattern[bytes], data: bytes, start: int) -> int:
    match = pattern.match(data, start)
    return match.end() if match else start


def _item_end(data: bytes, position: int) -> int | None:
    """Find the comma or bracket that ends the item at `position`, if `data` has it."""
    depth = 0
    while True:
        position = _end(_SKIP_NESTED if depth else _SKIP_AT_TOP, data, position)
        if position == len(data) or data.startswith(b'"', position):
            return None
        if data[position] in b"[{":
            depth += 1
        elif depth:
            depth -= 1
        elif data[position] in b",]":
            return position
        position += 1


def _advance(text: Text, data: bytes, start: int, end: int) -> int:
    text.advance(end - start, data.count(b"\n", start, end))
    return end


# A key that may have been a number, a bool or None.
_CONVERTED_KEY = re.compile(r'"(?:[-\d][-+.\de]*+|true|false|null)":')


def _plain(value: Any) -> Any:
    """What JSON stores for a value that it has no type for."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping) or (is_dataclass(value) and not isinstance(value, type)):
        return dict(as_row(value, "JSON"))
    # tolist would give times in nanoseconds as bare integers.
    kind = value.dtype.kind if isinstance(value, np.ndarray | np.generic) else None
    if kind == "M":
        return np.where(np.isnat(value), np.array(None), value.astype(str)).tolist()
    if kind != "m" and hasattr(value, "tolist") and not isinstance(value, memoryview):
        plain = value.tolist()
        if type(plain) is not type(value):
            return plain
    hint = ""
    if isinstance(value, bytes | bytearray):
        hint = "; decode it to text first"
    elif kind == "m" or isinstance(value, datetime.timedelta):
        hint = "; convert it to a number of seconds first"
    raise TypeError(f"JSON cannot hold the {type(value).__name__} {brief(value)}{hint}")


# Not msgspec, which would silently write NaN as null and bytes as base64.
to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode


class JsonlEncoder(RecordEncoder):
    def encode(self, records: list[Any], *, starts_file: bool) -> bytes:
        text = "\n".join([*map(to_json, records), ""])
        if _CONVERTED_KEY.search(text):
            self._check_keys(records)
        return text.encode("utf-8", "backslashreplace")  # JSON's own escape, \udc80.

    def _check_keys(self, container: Any) -> None:
        """JSON's keys are text. Others become text, and so two may become one."""
        items = container
        if isinstance(container, dict):
            items = container.values()
            for key in (key for key in container if not isinstance(key, str)):
                if (text := to_json(key)) in container:
                    raise ValueError(f"the keys {key!r} and {text!r} would be one key in JSON")
        for item in items:
            if isinstance(item, dict | list | tuple):
                self._check_keys(item)
