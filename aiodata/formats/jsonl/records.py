"""JSON Lines: one JSON value on each line."""

import codecs
import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from aiodata import arguments
from aiodata.formats.base.blocks import (
    BLOCK_BYTES,
    MAX_RECORD_BYTES,
    Block,
    Deferred,
    blocks_of,
    brief,
    too_large,
)
from aiodata.formats.base.content import Content
from aiodata.formats.base.format import DESCRIPTIONS
from aiodata.formats.base.line_ranges import LineFormat
from aiodata.formats.base.rows import Partitions, RowFormat
from aiodata.formats.base.text import LINE_END, Overflow, Text, check_encoding
from aiodata.formats.jsonl.array import array_blocks

MAX_DEPTH = 256

# With few values alive at once, they stay in the cache and the garbage collector stays asleep.
# A little under the largest AUTOTUNE buffer, so that a run is handed over whole.
_RUN_LINES = 240
_FIRST_RUN_BYTES = 16 << 10
_LONGEST_RUN_BYTES = 256 << 10
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_TABLE = re.compile(rb"\[\s*\{")
_OPEN_OBJECT = re.compile(rb"\s*\{[^\r\n]*(?<![}\s])[ \t]*[\r\n]+")
_MEMBER = re.compile(rb'\s*"[^"\r\n]*"\s*:|[ \t]+["{]')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_decoder = msgspec.json.Decoder()
_decode = _decoder.decode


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

    def line_end(self, content: Content) -> re.Pattern[bytes] | None:
        return None if self.json_array else LINE_END

    def decode(self, content: Content, start: Any) -> Iterator[Block | Deferred]:
        steps = self._values(content, start)
        if not (columns := self.partition_columns(content.path)):
            return steps
        added = {key: value for key, (value, _) in columns.items()}
        return (_with_columns(blocks_of(step), added) for step in steps)

    def _values(self, content: Content, start: Any) -> Iterator[Block | Deferred]:
        if self.json_array:
            text = Text(content, self.encoding, self.max_record_bytes, start and start[:-1])
            return array_blocks(text, lambda item: _parse(item, text.encoding), start and start[-1])
        text = Text(content, self.encoding, self.max_record_bytes, start)
        runs = text.runs()
        if start is None and self.json_array is None:
            runs = _refusing_plain_json(text, runs)
        text.run_bytes = BLOCK_BYTES
        return (
            text.step_over(run) if isinstance(run, Overflow) else _blocks(text, run) for run in runs
        )


def _with_columns(blocks: Iterator[Block], added: dict[str, Any]) -> Iterator[Block]:
    for block in blocks:
        for key, value in added.items():
            for record in block.records:
                if type(record) is dict:
                    record.setdefault(key, value)
        yield block


def _blocks(text: Text, whole: bytes) -> Iterator[Block]:
    ends = _ends_of_objects(whole) if text.encoding == "utf-8" else None
    if ends is None:
        yield from _line_by_line(text, whole)
        return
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
            return list(map(_decode, attempt))
    return None


def _parse(data: bytes, encoding: str) -> Any:
    if encoding != "utf-8":
        data = data.decode(encoding).encode()
    if _too_deep(data):
        raise ValueError(f"the value is nested more than {MAX_DEPTH} deep")
    try:
        return _decode(data)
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
