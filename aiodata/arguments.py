"""Argument checks. Every message gives the argument, the rule and the value."""

import math
import numbers
import operator
import os
from typing import Any, TypeVar

_T = TypeVar("_T")

AUTOTUNE = -1

# `field(metadata=NO_EFFECT)` keeps a field out of a disk cache's fingerprint. Any other field
# counts, so a missing mark can at worst cause a needless refill.
NO_EFFECT = {"affects_results": False}


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def optional_integer(name: str, value: Any, minimum: int | None = None) -> int | None:
    return None if value is None else integer(name, value, minimum)


def integers(name: str, values: Any, minimum: int) -> tuple[int, ...]:
    if not hasattr(values, "__len__"):
        raise TypeError(f"{name} must be a list of integers, got {values!r}")
    return tuple(integer(name, value, minimum) for value in values)


def tunable(name: str, value: Any, minimum: int) -> int:
    number = integer(name, value)
    if number < minimum and number != AUTOTUNE:
        raise ValueError(f"{name} must be at least {minimum}, or AUTOTUNE, got {number}")
    return number


def parallelism(value: Any, name: str = "num_parallel_calls") -> int | None:
    return None if value is None else tunable(name, value, 1)


def real(name: str, value: Any, *, allow_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        rule = "at least 0" if allow_zero else "above 0"
        raise ValueError(f"{name} must be a finite number {rule}, got {value!r}")
    return number


def optional_seconds(name: str, value: Any, *, allow_zero: bool = False) -> float | None:
    return None if value is None else real(name, value, allow_zero=allow_zero)


def weights(name: str, values: Any) -> tuple[float, ...]:
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise TypeError(f"{name} must be a list of numbers, got {values!r}")
    checked = tuple(real(f"{name}[{i}]", v, allow_zero=True) for i, v in enumerate(values))
    if not any(checked):
        raise ValueError(f"{name} must hold a number above 0, got {values!r}")
    return checked


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def optional_flag(name: str, value: Any) -> bool | None:
    return None if value is None else flag(name, value)


def path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a path, got {value!r}")
    return os.fsdecode(value)


def choice(name: str, value: _T, options: tuple[str | None, ...]) -> _T:
    if value not in options:
        *others, last = (f'"{each}"' if each else "None" for each in options)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, got {value!r}")
    return value


def either(name: str, value: Any, alias: str, aliased: Any) -> Any:
    """The value of a required argument that has two names."""
    if value is not None and aliased is not None:
        raise TypeError(f"{name} and {alias} are one argument, so pass only one of them")
    return aliased if value is None else value


def exception_types(name: str, values: Any) -> tuple[type[Exception], ...]:
    types = tuple(values) if isinstance(values, tuple | list) else (values,)
    for value in types:
        if not (isinstance(value, type) and issubclass(value, Exception)):
            raise TypeError(f"{name} must be subclasses of Exception, got {value!r}")
    return types


def shard_index(count_name: str, count: Any, index: Any, name: str = "index") -> tuple[int, int]:
    total, own = integer(count_name, count, 1), integer(name, index, 0)
    if own >= total:
        raise ValueError(f"{name} must be below {count_name} ({total}), got {own}")
    return total, own


def names(name: str, value: Any) -> tuple[str, ...] | None:
    """A list of column names, or None."""
    if value is None:
        return None
    is_list = hasattr(value, "__iter__") and not isinstance(value, str | set)
    given = tuple(value) if is_list else ()
    if not is_list or not all(isinstance(item, str) for item in given):
        raise TypeError(f"{name} must be a list of names, got {value!r}")
    if not given or len(set(given)) != len(given):
        raise ValueError(f"{name} must hold one or more names, all different, got {value!r}")
    return given


def shown(size: int | None) -> int | str | None:
    return "AUTOTUNE" if size == AUTOTUNE else size
