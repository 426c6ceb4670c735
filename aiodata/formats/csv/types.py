"""Turns the text of CSV cells into numbers and truth values, as people spell them."""

import re
from collections.abc import Callable
from decimal import Decimal
from math import isinf
from typing import Any

from aiodata.formats.base.format import brief

Converter = Callable[[str], Any]

TRUTH = {
    **dict.fromkeys(["true", "t", "yes", "y", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0"], False),
}
_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c", "--+.,")
_SPACED_GROUP = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f](?=\d{3}(?!\d))")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
_SPECIAL = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_MAX_INT_DIGITS = 4300


def readings(cell: str) -> dict[str, str]:
    """Map each decimal mark under which `cell` is a number to that number as Python spells it."""
    cell = _SPACED_GROUP.sub("", cell.strip()).translate(_SIGNS)
    return {
        mark: cell.replace(group, "").replace(mark, ".")
        for mark, group in (".,", ",.")
        if _NUMBERS[mark].fullmatch(cell) or _SPECIAL.fullmatch(cell)
    }


def converter(kind: Converter, decimal: str | None, usual: str | None) -> Converter:
    """Return the function that reads a cell of a typed column; an empty cell gives None.

    `decimal` is the mark that the user named. `usual` is the one that the file is seen to use,
    and settles only the cells that could be read either way.
    """

    def number(cell: str) -> str:
        found = readings(cell)
        if decimal is None and len(set(found.values())) > 1:
            # A point in a file of commas and tabs is a decimal point; 1,234 is never that sure.
            if usual is None or (usual == "?" and "," in cell):
                raise ValueError(
                    f"{cell!r} may be {found['.']} or {found[',']}; pass decimal='.' or decimal=','"
                )
            return found["," if usual == "," else "."]
        for mark in decimal or ".,":
            if mark in found:
                return found[mark]
        marked = f" with decimal={decimal!r}" if found else ""
        raise ValueError(f"{brief(cell)} is not a number{marked}; see types= and null_values=")

    points_are_decimal = (decimal or usual) in (".", "?")

    def to_float(cell: str) -> float:
        plain = "_" not in cell and (points_are_decimal or "." not in cell)
        try:
            value = float(cell) if plain else None
        except ValueError:
            value = None
        if value is None:
            value = float(number(cell))
        if isinf(value) and "inf" not in cell.lower():
            raise ValueError(f"{brief(cell)} is too large for a float; read it as a Decimal")
        return value

    def to_int(cell: str) -> int:
        if cell.isdecimal():
            return int(cell)
        value = to_decimal(cell)
        if not value.is_finite() or value.adjusted() > _MAX_INT_DIGITS or value != int(value):
            raise ValueError(f"{brief(cell)} is not a whole number; see types= and decimal=")
        return int(value)

    def to_decimal(cell: str) -> Decimal:
        try:
            return Decimal(number(cell))
        except ArithmeticError:
            raise ValueError(f"{brief(cell)} is out of range") from None

    def to_bool(cell: str) -> bool:
        try:
            return TRUTH[cell.strip().lower()]
        except KeyError:
            raise ValueError(f"{brief(cell)} is not true or false; see types=") from None

    built_in: dict[Any, Converter] = {
        float: to_float,
        int: to_int,
        Decimal: to_decimal,
        bool: to_bool,
    }
    return built_in.get(kind, kind) if isinstance(kind, type) else kind
