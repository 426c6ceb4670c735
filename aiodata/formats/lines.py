"""Text with one record on each line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from aiodata.formats.base.encoder import RecordEncoder
from aiodata.formats.base.format import MAX_RECORD_BYTES, Block, Content, brief
from aiodata.formats.base.text import (
    LF_OR_CRLF,
    LINE_END,
    LONE_CR,
    LineFormat,
    Overflow,
    Text,
    check_encoding,
    unmistakable,
)

_NAMED = {"any": LINE_END} | {end: re.compile(end.encode()) for end in ("\n", "\r\n", "\r")}
_HEAD_BYTES = (512, 8 << 10, 128 << 10, 2 << 20)  # More is looked at only while there is no LF.
_FEWEST_COUNTED_BYTES = 8 << 10
_MIXED = (
    r"some lines end in LF and others in CR; if a CR is part of the text, pass newline='\n' or "
    r"newline='\r\n', and if it ends a line, newline='any'"
)


@dataclass(frozen=True)
class Lines(LineFormat):
    name: ClassVar[str] = "lines"
    encoding: str | None = None
    max_record_bytes: int = MAX_RECORD_BYTES
    newline: str | None = None

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if self.newline not in (None, *_NAMED):
            raise ValueError(f"newline must be None or one of {[*_NAMED]}, got {self.newline!r}")

    def line_end(self, content: Content) -> re.Pattern[bytes]:
        """Scraped text has CRs inside its lines. Splitting there would shift a parallel corpus."""
        if known := self.known_line_end or _NAMED.get(self.newline or ""):
            return known
        for size in _HEAD_BYTES:
            head = content.peek(size)
            if (first := head.find(b"\n")) >= 0 and b"\r" not in head[: max(first - 1, 0)]:
                return LF_OR_CRLF
            if first >= 0 and size >= _FEWEST_COUNTED_BYTES:
                if len(LONE_CR.findall(head)) >= head.count(b"\n"):
                    raise ValueError(f"{content.path}: {_MIXED}")
                return LF_OR_CRLF
        is_whole = len(head) < size and not content.live  # Else an LF may follow the last byte.
        return _NAMED["\r"] if b"\r" in (head if is_whole else head[:-1]) else LF_OR_CRLF

    def decode(self, content: Content, start: Any) -> Iterator[Block]:
        text = Text(content, self.encoding, self.max_record_bytes, start, self.line_end)

        def parse(line: bytes, records: list[str]) -> None:
            records += _split(line.decode(text.encoding), text.line_end)

        for run in text.runs():
            if isinstance(run, Overflow):
                yield from text.step_over(run)
                continue
            if self.newline is None and text.line_end is not LF_OR_CRLF and b"\n" in run:
                raise ValueError(f"{text.path}, from line {text.line}: {_MIXED}")
            try:
                lines = _split(run.decode(text.encoding), text.line_end)
            except UnicodeError:
                yield from text.one_by_one(run, parse)
                continue
            text.advance(len(run), len(lines))
            yield Block(lines, text.position())


def _split(run: str, line_end: re.Pattern[bytes]) -> list[str]:
    only = "\n"
    if line_end is not LF_OR_CRLF and line_end is not LINE_END:
        only = line_end.pattern.decode()
    elif "\r" in run:
        run = run.replace("\r\n", "\n")
        run = run.replace("\r", "\n") if line_end is LINE_END else run
    lines = run.split(only)  # splitlines would also split at a form feed or U+2028.
    if not lines[-1]:
        lines.pop()
    return lines


class LinesEncoder(RecordEncoder):
    def encode(self, records: list[Any], *, starts_file: bool) -> bytes:
        try:
            text = "\n".join(records) + "\n"
        except TypeError:
            return self.encode(list(map(_as_text, records)), starts_file=starts_file)
        if "\r" in text or text.count("\n") != len(records):
            broken = next(line for line in records if "\n" in line or "\r" in line)
            raise ValueError(
                f"a line cannot hold a line break, got {brief(broken)}; write_jsonl keeps them"
            )
        return unmistakable(text.encode()) if starts_file else text.encode()


def _as_text(record: object) -> str:
    if isinstance(record, str):
        return record
    if isinstance(record, bytes | bytearray):
        return record.decode()
    raise TypeError(f"write_lines takes strings, got {brief(record)}; add .map(str) before it")
