"""Streams the items of a file that is one JSON array."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from aiodata.formats.base.blocks import END, Block, brief, too_large
from aiodata.formats.base.text import Text

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
# Each skips to the next byte that matters, or to the quote of a string that is not yet whole.
_SKIP_AT_TOP = re.compile(rb'(?:[^"\[\]{},]++|%s)*+' % _STRING, re.DOTALL)
_SKIP_NESTED = re.compile(rb'(?:[^"\[\]{}]++|%s)*+' % _STRING, re.DOTALL)
_SPACE = re.compile(rb"\s*+")

_BEFORE, _OPENED, _INSIDE, _AFTER = range(4)


def array_blocks(text: Text, parse: Callable[[bytes], Any], place: int | None) -> Iterator[Block]:
    """Yield the array's items. `place` is the last entry of the position to go on from."""
    place = place or _BEFORE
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
                    records.append(parse(data[used:end]))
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
