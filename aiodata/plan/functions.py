"""What the plan knows about a user's function."""

import inspect
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, TypeVar, cast

from aiodata.elements.structure import IMMUTABLE

_F = TypeVar("_F", bound=Callable[..., Any])

_IDENTITY = (lambda x: x).__code__.co_code
_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):  # Evaluating an annotation may fail, and none is needed.
    from annotationlib import Format

    _UNEVALUATED["annotation_format"] = Format.STRING


class _Stateless:
    def __init__(self, fn: Callable[..., Any]) -> None:
        update_wrapper(self, fn, updated=())
        self.fn = fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> "_Stateless":
        is_method = instance is not None and isinstance(self.fn, FunctionType)
        return _Stateless(MethodType(self.fn, instance)) if is_method else self


def stateless(fn: _F) -> _F:
    """Says that `fn` is pure and thread-safe, so that it may be parallelized or skipped.

    >>> @stateless
    ... def double(x):
    ...     return 2 * x
    >>> double(4)
    8
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r}")
    return fn if isinstance(fn, _Stateless) else cast("_F", _Stateless(fn))


def is_awaitable(value: Any) -> bool:
    return hasattr(type(value), "__await__")


def then(result: Any, use: Callable[[Any], Any]) -> Any:
    """`use(result)`, or a coroutine for it if the function that gave `result` was async."""
    if not is_awaitable(result):
        return use(result)

    async def later() -> Any:
        return use(await result)

    return later()


class _Unpacking:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def __call__(self, element: Any) -> Any:
        return self.fn(*element) if isinstance(element, tuple) else self.fn(element)


def _required_positionals(fn: Callable[..., Any]) -> int:
    if type(fn) is FunctionType and not fn.__dict__:
        return fn.__code__.co_argcount - len(fn.__defaults__ or ())
    try:
        parameters = inspect.signature(fn, **_UNEVALUATED).parameters.values()
    except (TypeError, ValueError):  # some builtins have no signature
        return 1
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return sum(p.kind in positional and p.default is p.empty for p in parameters)


@dataclass(frozen=True, slots=True)
class Function:
    """A user's function. `call` takes one element; `given` is the function itself."""

    given: Callable[..., Any]
    call: Callable[..., Any]
    name: str | None = None
    is_async: bool = False  # known beforehand; any other function may still return an awaitable
    stateless: bool = False

    @classmethod
    def of(cls, argument: str, fn: Any) -> "Function":
        if not callable(fn):
            raise TypeError(f"{argument} must be callable, got {fn!r}")
        given = fn.fn if isinstance(fn, _Stateless) else fn
        core, marked = fn, False
        while isinstance(core, partial | _Stateless):
            marked = marked or isinstance(core, _Stateless)
            core = core.fn if isinstance(core, _Stateless) else core.func
        name = str(getattr(core, "__name__", type(core).__name__))
        return cls(
            given=given,
            call=_Unpacking(given) if _required_positionals(given) >= 2 else given,
            name=None if name == "<lambda>" else name,
            is_async=any(map(inspect.iscoroutinefunction, (core, type(core).__call__))),
            stateless=marked,
        )

    @classmethod
    def optional(cls, argument: str, fn: Any) -> "Function | None":
        return None if fn is None else cls.of(argument, fn)

    @classmethod
    def plain(cls, argument: str, fn: Any) -> "Function | None":
        """An optional function whose result is needed at once."""
        if (function := cls.optional(argument, fn)) is not None and function.is_async:
            raise TypeError(f"{argument} must be a plain function, not an async one, got {fn!r}")
        return function

    def __str__(self) -> str:
        return self.name or "<lambda>"

    @property
    def spreads_beside_another(self) -> bool:
        """For a function that takes one more argument: whether a tuple element is unpacked."""
        return _required_positionals(self.given) >= 3

    @property
    def is_identity(self) -> bool:
        code = self.call.__code__ if type(self.call) is FunctionType else None
        return code is not None and code.co_code == _IDENTITY and code.co_argcount >= 1


def identity_of(value: object, depth: int = 4) -> Hashable:
    """Equal for the lambdas that one line makes in a loop, unless they hold different values."""
    if type(value) in IMMUTABLE:
        return type(value), value
    if isinstance(value, BuiltinMethodType):
        return value
    held: list[object]
    if isinstance(value, partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        held = [value.__func__, value.__self__]
    elif isinstance(value, FunctionType):
        held = [value.__code__, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # its variable has no value yet
                held.append(cell.cell_contents)
    else:
        return id(value)
    return tuple(identity_of(each, depth - 1) for each in held) if depth else id(value)
