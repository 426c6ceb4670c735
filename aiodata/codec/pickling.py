"""cloudpickle, for the rest of what people write in a script or a notebook.

Such code cannot be imported, so it travels by value. Stored values may hold these pickles, and so
the names of the functions that load them.
"""

import contextlib
import dataclasses
import enum
import functools
import io
import os
import struct
import sys
import typing
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

import cloudpickle

from aiodata.codec.code_names import import_for

# Pickle looks these up by name, as it does classes and functions.
_TYPING_NAMES = (typing.NewType, typing.ParamSpec, typing.TypeVarTuple)
_TYPE_ALIAS = getattr(typing, "TypeAliasType", None)

# The classes that have travelled by value. Each has one token in all processes.
_classes: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
_homes: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()  # 0 for a copy


def dumps(value: Any, **settings: Any) -> bytes:
    Pickler(output := io.BytesIO(), **settings).dump(value)
    return output.getvalue()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, **settings: Any) -> None:
        super().__init__(file, **settings)
        self._cells: dict[int, tuple[CellType, CellType]] = {}

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if (reduce := _REDUCERS.get(kind)) is not None:
            return reduce(value)
        reduced = super().reducer_override(value)
        is_by_value = issubclass(kind, type) and reduced is not NotImplemented and len(reduced) > 2
        return _class_by_value(value, reduced) if is_by_value else reduced

    def _function(self, fn: FunctionType) -> Any:
        if _is_importable(fn):
            return super().reducer_override(fn)
        import_for(fn.__code__, fn.__globals__)
        reduced = super().reducer_override(_with_readable_annotations(fn))
        if reduced is NotImplemented or not fn.__closure__:
            return reduced
        # cloudpickle gives each function new cells, which would part those that share a `nonlocal`.
        make, (*arguments, new_cells), *rest = reduced
        pairs = zip(fn.__closure__, new_cells, strict=True)
        cells = tuple(self._cells.setdefault(id(pair[0]), pair)[1] for pair in pairs)
        return make, (*arguments, cells), *rest


def _is_importable(value: Any) -> bool:
    module = getattr(value, "__module__", None)
    found: Any = None if module in (None, "__main__") else sys.modules.get(module)
    for name in getattr(value, "__qualname__", getattr(value, "__name__", "")).split("."):
        found = getattr(found, name, None)
    return found is value


def _with_readable_annotations(fn: FunctionType) -> FunctionType:
    """From Python 3.14 on, an annotation may name what only a type checker knows."""
    if sys.version_info >= (3, 14):
        try:
            fn.__annotations__  # noqa: B018
        except Exception:
            from annotationlib import Format, get_annotations

            copy = FunctionType(
                fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
            )
            for name in ("__kwdefaults__", "__qualname__", "__module__", "__doc__", "__dict__"):
                setattr(copy, name, getattr(fn, name))
            copy.__annotations__ = get_annotations(fn, format=Format.STRING)
            return copy
    return fn


# Classes. cloudpickle makes an empty class, and then sets its attributes.


def _class_by_value(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    make, arguments, state, _, _, set_state = reduced
    token = _tokens.setdefault(cls, os.urandom(16))
    _classes[token] = cls
    if _homes.get(cls) != 0:
        _homes[cls] = os.getpid()
    members: dict[str, Any] = {}
    if issubclass(cls, enum.Enum):
        # The class is made from all its names, aliases too, and without calling its `__init__`.
        values = {name: member.value for name, member in cls.__members__.items()}
        arguments = (*arguments[:3], values, *arguments[4:])
        state = ({key: each for key, each in state[0].items() if key not in values}, *state[1:])
        members = {name: vars(member) for name, member in cls.__members__.items()}
    elif "__slots__" in vars(cls) and not issubclass(cls, tuple):  # NamedTuple sets its own
        arguments = (*arguments[:3], {**arguments[3], "__slots__": cls.__slots__}, *arguments[4:])  # type: ignore[attr-defined]
    creation = (token, type(cls), cls.__bases__, make, arguments)
    filling = (cls.__qualname__, set_state, state, members)
    return _class_with_token, creation, filling, None, None, _fill_class


def _class_with_token(
    token: bytes, meta: type, bases: tuple[type, ...], make: Callable[..., type], arguments: Any
) -> type:
    if (cls := _classes.get(token)) is None:
        with _hidden((meta,), "__new__", "__init__"), _hidden(bases, "__init_subclass__"):
            cls = _classes[token] = make(*arguments)
        _tokens.setdefault(cls, token)
        _homes.setdefault(cls, 0)
    return cls


@contextlib.contextmanager
def _hidden(classes: tuple[type, ...], *names: str) -> Iterator[None]:
    """Hooks that came by value have run where the class was written, and its state has their work.

    Here they would find it empty.
    """
    copies = {base for cls in classes for base in cls.__mro__ if _homes.get(base) == 0}
    hooks = [(cls, name, vars(cls)[name]) for cls in copies for name in names if name in vars(cls)]
    for cls, name, _ in hooks:
        delattr(cls, name)
    try:
        yield
    finally:
        for cls, name, hook in hooks:
            setattr(cls, name, hook)


def _fill_class(cls: Any, filling: tuple[Any, ...]) -> None:
    """Leaves a class alone that has come home: its methods would get copies of their globals."""
    if _homes.get(cls) != os.getpid():
        cls.__qualname__, set_state, state, members = filling
        set_state(cls, state)
        for name, attributes in members.items():
            vars(cls[name]).update(attributes)


# What pickle refuses, or looks for in a `__main__` that another process does not have.


def _by_value(reduce: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: NotImplemented if _is_importable(value) else reduce(value)


def _cached_function(settings: dict[str, Any], fn: Callable[..., Any]) -> Any:
    return functools.lru_cache(**settings)(fn)


def _reduce_cached_function(cached: Any) -> tuple[Any, ...]:
    attributes = {name: each for name, each in vars(cached).items() if name != "cache_parameters"}
    return _cached_function, (cached.cache_parameters(), cached.__wrapped__), attributes


def _reduce_typing_name(value: Any) -> tuple[Any, ...]:
    supertype = (value.__supertype__,) if isinstance(value, typing.NewType) else ()
    return type(value), (value.__name__, *supertype)


def _type_alias(name: str, value: Any, parameters: tuple[Any, ...]) -> Any:
    return _TYPE_ALIAS(name, value, type_params=parameters)  # type: ignore[misc, unused-ignore]


def _reduce_weak_mapping(mapping: Any) -> tuple[Any, ...]:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _missing() -> object:
    return dataclasses.MISSING


_REDUCERS: dict[Any, Callable[[Any], Any]] = {
    type(functools.cache(len)): _by_value(_reduce_cached_function),
    functools.cached_property: lambda it: (type(it), (it.func,), {"attrname": it.attrname}),
    weakref.WeakKeyDictionary: _reduce_weak_mapping,  # singledispatch has one
    weakref.WeakValueDictionary: _reduce_weak_mapping,
    struct.Struct: lambda it: (struct.Struct, (it.format,)),
    type(dataclasses.MISSING): lambda it: (
        (_missing, ()) if it is dataclasses.MISSING else NotImplemented
    ),
    **dict.fromkeys(_TYPING_NAMES, _by_value(_reduce_typing_name)),
    _TYPE_ALIAS: _by_value(
        lambda it: (_type_alias, (it.__name__, it.__value__, it.__type_params__))
    ),
}
if sys.version_info >= (3, 14):
    # A dataclass's field would bring all its globals along.
    _REDUCERS[typing.ForwardRef] = lambda it: (typing.ForwardRef, (it.__forward_arg__,))
