"""Codecs for the user's enums, named tuples, dataclasses and mappings, stored by name."""

import enum
import gc
import sys
from collections import OrderedDict
from collections.abc import Mapping
from functools import lru_cache, partial
from types import MemberDescriptorType
from typing import Any

from aiodata.codec.registry import Codec, type_name
from aiodata.elements.structure import field_names, is_pure_python, kind_of, kind_with_mappings
from aiodata.migrations.moved import gained_fields, present_module

TAG_PREFIX = "class "


@lru_cache(maxsize=1024)
def codec_of(cls: type) -> Codec | None:
    """The codec of a class that can be found again by its name, or None."""
    tag = f"{TAG_PREFIX}{_module_of(cls)}:{cls.__qualname__}"
    kind = kind_of(cls)
    if issubclass(cls, enum.Enum):
        return Codec(tag, _member_to_plain, partial(_member_from_plain, cls))
    if kind == "namedtuple":
        return Codec(tag, _tuple_to_plain, partial(_tuple_from_plain, cls))
    if kind == "dataclass":
        return Codec(tag, _record_to_plain, partial(_record_from_plain, cls))
    # Stored data must not be able to make an object whose finalizer then acts on its attributes.
    if not issubclass(cls, Mapping) or hasattr(cls, "__del__"):
        return None
    # Pickle asks the class which of its attributes to leave out.
    codec = Codec(tag, _mapping_to_plain, partial(_mapping_from_plain, cls), prefers_pickle=True)
    return codec if is_pure_python(cls, _storage(cls)) else None


def codec_named(tag: str) -> Codec:
    """The codec of the class that a tag names. No module but ours is imported to find it."""
    module, _, qualname = tag.removeprefix(TAG_PREFIX).partition(":")
    module = present_module(module, qualname.partition(".")[0])
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        # Not getattr: a module's own __getattr__ may import.
        found = vars(found).get(name) if isinstance(found, (type, type(sys))) else None
    codec = codec_of(found if isinstance(found, type) else _only_live_class(module, qualname))
    if codec is None:
        raise ValueError(
            f"{module}.{qualname} is not a dataclass, a named tuple or an enum, nor a mapping"
        )
    return codec


def _module_of(cls: type) -> str:
    module = getattr(cls, "__module__", "")
    return "__main__" if module == "__mp_main__" else module


def _only_live_class(module: str, qualname: str) -> type:
    matches = _live_classes(module, qualname)
    if len(matches) > 1:  # Classes are cycles, so dead ones linger until collected.
        matches.clear()
        for cache in (codec_of, kind_of, kind_with_mappings, field_names):
            cache.cache_clear()
        gc.collect()
        matches = _live_classes(module, qualname)
    if len(matches) == 1:
        return matches[0]
    problem = f", and {len(matches)} classes have that name: define it once, at the top of a module"
    if not matches:
        problem = ": import or define that class before reading it"
    raise ValueError(f"the data holds instances of {module}.{qualname}{problem}")


def _live_classes(module: str, qualname: str) -> list[type]:
    seen: dict[int, type] = {}
    waiting: list[type] = [object]
    while waiting:
        if id(cls := waiting.pop()) not in seen:
            seen[id(cls)] = cls
            waiting += type.__subclasses__(cls)
    return [c for c in seen.values() if c.__qualname__ == qualname and _module_of(c) == module]


def _member_to_plain(member: Any) -> Any:
    # A combination of flags has no name of its own.
    return member._name_ if member._name_ in type(member).__members__ else [member._value_]


def _member_from_plain(cls: Any, plain: Any) -> Any:
    if isinstance(plain, list):
        return cls(plain[0])
    if plain not in cls.__members__:
        raise ValueError(f"{type_name(cls)} has no member {plain!r} any more")
    return cls.__members__[plain]


def _check_fields(cls: type, stored: str) -> None:
    if set(stored.split()) != set(field_names(cls)):
        raise ValueError(
            f"{type_name(cls)} was stored with the fields {stored.split()}, but now has "
            f"{list(field_names(cls))}"
        )


def _attributes(instance: Any) -> dict[str, Any]:
    """Everything in the instance's dict and slots, fields or not."""
    state: Any = object.__getstate__(instance)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    attributes = {**(in_dict or {}), **(in_slots or {})}
    attributes.pop("__orig_class__", None)  # Left by calling a subscripted generic.
    return attributes


def _restore(instance: Any, attributes: dict[str, Any]) -> Any:
    for name, value in attributes.items():
        slot = getattr(type(instance), name, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(instance, value)
        else:
            vars(instance)[name] = value
    return instance


def _tuple_to_plain(value: Any) -> list[Any]:
    return [" ".join(value._fields), tuple(value), getattr(value, "__dict__", {})]


def _tuple_from_plain(cls: Any, plain: Any) -> Any:
    names, items, attributes = plain
    _check_fields(cls, names)
    by_name = dict(zip(names.split(), items, strict=True))
    return _restore(tuple.__new__(cls, [by_name[name] for name in cls._fields]), attributes)


def _record_to_plain(value: Any) -> list[Any]:
    return [" ".join(field_names(value.__class__)), _attributes(value)]


def _record_from_plain(cls: type, plain: Any) -> Any:
    names, attributes = plain
    gained = gained_fields(cls, attributes)
    _check_fields(cls, " ".join([names, *gained]))
    # __init__ does not run: __post_init__ would change values that it has changed before.
    return _restore(object.__new__(cls), attributes | gained)


def _storage(cls: type) -> Any:
    """The built-in class that holds a mapping's items. With `object`, its attributes do."""
    return next(base for base in (OrderedDict, dict, object) if issubclass(cls, base))


def _mapping_to_plain(value: Any) -> list[Any]:
    base = _storage(type(value))
    return [{} if base is object else dict(base.items(value)), _attributes(value)]


def _mapping_from_plain(cls: type, plain: Any) -> Any:
    items, attributes = plain
    base = _storage(cls)
    mapping = base.__new__(cls)
    for key, item in items.items():
        base.__setitem__(mapping, key, item)
    return _restore(mapping, attributes)
