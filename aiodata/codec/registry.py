"""What a codec is, and the table of those that are known by a tag."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

MAX_DEPTH = 128  # of an encoded value


class UnsupportedValue(TypeError):
    """A value cannot be stored without pickle. `type_name` is its qualified type."""

    def __init__(self, type_name: str, reason: str = "cannot be stored without pickle") -> None:
        super().__init__(type_name, reason)
        self.type_name = type_name

    def __str__(self) -> str:
        return f"a value of type {self.args[0]} {self.args[1]}"


class Codec(NamedTuple):
    """Turns the instances of one class into simpler values and back."""

    tag: str
    to_plain: Callable[[Any], Any]
    from_plain: Callable[[Any], Any]
    prefers_pickle: bool = False  # where pickle is allowed


class Items(NamedTuple):
    """In a plain form: values that are stored as a list, without a copy being made first."""

    values: Iterable[Any]


class Raw(NamedTuple):
    """In a plain form: a flat buffer of bytes, made only when written."""

    make: Callable[[], Any]


BY_CLASS: dict[type, Codec] = {}
BY_TAG: dict[str, Codec] = {}


def type_name(cls: type) -> str:
    """The class's name, qualified by its module unless it is a builtin."""
    if cls.__module__ == "builtins":
        return cls.__qualname__
    return f"{cls.__module__}.{cls.__qualname__}"
