"""Text with one record on each line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from aiodata.formats.base.blocks import MAX_RECORD_BYTES, Block, brief
from aiodata.formats.base.content import Content
from aiodata.formats.base.encoder import RecordEncoder
from aiodata.formats.base.line_ranges import LineFormat
from aiodata.formats.base.text import (
    LINE_END,
    LONE_CR,
    Overflow,
    Text,
    check_encoding,
    unmistakable,
)
from aiodata.log import advise


@dataclass(frozen=True)
class Lines(LineFormat):
    name: ClassVar[str] = "lines"
    encoding: str | None = None
    max_record_bytes: int = MAX_RECORD_BYTES
    newline: str | None = None

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if self.newline not in (None, "\n", "\r\n", "\r"):
            raise ValueError(rf"newline must be None, '\n', '\r\n' or '\r', got {self.newline!r}")

    def line_end(self) -> re.Pattern[bytes]:
        return re.compile(self.newline.encode()) if self.newline else LINE_END

    def decode(self, content: Content, start: Any) -> Iterator[Block]:
        text = Text(content, self.encoding, self.max_record_bytes, start, self.newline)

        def parse(line: bytes, records: list[str]) -> None:
            records += self._split(line.decode(text.encoding))

        runs = text.runs()
        for run in runs if self.newline else _watching_line_ends(text, runs):
            if isinstance(run, Overflow):
                yield from text.step_over(run)
                continue
            try:
                lines = self._split(run.decode(text.encoding))
            except UnicodeError:
                yield from text.one_by_one(run, parse)
                continue
            text.advance(len(run), len(lines))
            yield Block(lines, text.position())

    def _split(self, run: str) -> list[str]:
        if self.newline is None and "\r" in run:
            run = run.replace("\r\n", "\n").replace("\r", "\n")
        # splitlines would also split at a form feed or U+2028.
        lines = run.split(self.newline or "\n")
        if not lines[-1]:
            lines.pop()
        return lines


def _watching_line_ends(text: Text, runs: Iterator[bytes | Overflow]) -> Iterator[bytes | Overflow]:
    """Pass `runs` on, and warn once if a file with LFs also has a lone CR, which may be text."""
    has_lf, lone_cr_line = False, 0
    for run in runs:
        if isinstance(run, bytes):
            has_lf = has_lf or b"\n" in run
            if not lone_cr_line and b"\r" in run and (found := LONE_CR.search(run)):
                lone_cr_line = text.line + run.count(b"\n", 0, found.start())
            if has_lf and lone_cr_line:
                advise(
                    f"{text.path}, line {lone_cr_line}: a lone CR ends this line, but other lines "
                    r"end in LF; if the CR is part of the text, pass newline='\n' or newline='\r\n'"
                )
                yield run
                break
        yield run
    yield from runs


class LinesEncoder(RecordEncoder):
    def encode(self, records: list[Any], *, starts_file: bool) -> bytes:
        try:
            text = "\n".join(records) + "\n"
        except TypeError:
            records = [_as_text(record) for record in records]
            text = "\n".join(records) + "\n"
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
