"""Text with one record on each line."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from aiodata import arguments
from aiodata.formats.base.blocks import MAX_RECORD_BYTES, Block, RecordEncoder, brief
from aiodata.formats.base.content import Content
from aiodata.formats.base.format import Format
from aiodata.formats.base.text import Overflow, Text, check_encoding, unmistakable


@dataclass(frozen=True)
class Lines(Format):
    name: ClassVar[str] = "lines"
    encoding: str | None = None
    max_record_bytes: int = MAX_RECORD_BYTES

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        arguments.integer("max_record_bytes", self.max_record_bytes, 1)

    def decode(self, content: Content, start: Any) -> Iterator[Block]:
        text = Text(content, self.encoding, self.max_record_bytes, start)

        def parse(line: bytes, records: list[str]) -> None:
            records.append(line.rstrip(b"\r\n").decode(text.encoding))

        for run in text.runs():
            if isinstance(run, Overflow):
                yield from text.step_over(run)
                continue
            try:
                decoded = run.decode(text.encoding)
            except UnicodeError:
                yield from text.one_by_one(run, parse)
                continue
            if "\r" in decoded:
                decoded = decoded.replace("\r\n", "\n").replace("\r", "\n")
            lines = decoded.split("\n")  # splitlines would also split at a form feed or U+2028.
            if not lines[-1]:
                lines.pop()
            text.advance(len(run), len(lines))
            yield Block(lines, text.position())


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
