"""The structure of an element, and how much memory it holds.

Tuples, named tuples, dicts and dataclasses are structure. Everything else is a leaf, lists,
arrays and None included. Other mappings, such as a tokenizer's output, are structure for the
callers that ask `kind_with_mappings`: `batch` gathers them in a list, for a collator to take.
"""

import copy
import dataclasses
import enum
import functools
import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import attrgetter, itemgetter
from typing import Any, Literal

import numpy as np

_SMALL_OBJECT_BYTES = 32
_SAMPLED_ITEMS = 8
_SAMPLED_FIELDS = 64
_VISITS = 512

Kind = Literal["leaf", "tuple", "namedtuple", "dict", "dataclass"]
KindOf = Callable[[type], Kind]
FieldPath = tuple[Any, ...]
LeafMaker = Callable[[list[Any], set[type], FieldPath], Any]

IMMUTABLE = frozenset({int, float, bool, complex, str, bytes, type(None)})


class PerDocument(list[Any]):
    """A value for each segment of a packed row. Rows differ in their number, so none is stacked."""

    __slots__ = ()


@functools.lru_cache(maxsize=1024)
def kind_of(cls: type) -> Kind:
    """Which kind of structure the instances of `cls` are."""
    if cls is tuple:
        return "tuple"
    if issubclass(cls, enum.Enum):
        return "leaf"
    if issubclass(cls, dict):
        return "dict"
    if issubclass(cls, tuple):
        return "namedtuple" if hasattr(cls, "_fields") else "leaf"
    return "dataclass" if dataclasses.is_dataclass(cls) and is_pure_python(cls) else "leaf"


@functools.lru_cache(maxsize=1024)
def kind_with_mappings(cls: type) -> Kind:
    """`kind_of`, except that any mapping counts as a dict."""
    kind = kind_of(cls)
    return "dict" if kind == "leaf" and issubclass(cls, Mapping) else kind


def is_pure_python(cls: type, base: type = object) -> bool:
    """Whether `cls` adds only attributes to `base`, unlike one that extends `str`, say."""
    makers = (vars(each).get("__new__") for each in cls.__mro__ if each not in base.__mro__)
    return all(maker is None or isinstance(maker, staticmethod) for maker in makers)


@functools.lru_cache(maxsize=1024)
def field_names(cls: Any) -> tuple[str, ...]:
    """The fields of a named tuple class or a dataclass."""
    if issubclass(cls, tuple):
        return tuple(cls._fields)
    return tuple(field.name for field in dataclasses.fields(cls))


def is_tensor_type(cls: type) -> bool:
    """Whether `cls` is a torch tensor. Torch is never imported to find out."""
    return issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_arrow_batch(cls: type) -> bool:
    """Whether `cls` is a record batch or a table of pyarrow, which is not imported to find out."""
    return cls.__module__ == "pyarrow.lib" and cls.__name__ in ("RecordBatch", "Table")


def items_of(node: Any, kind: Kind) -> Iterable[tuple[Any, Any]]:
    """A structure's children, each with its key, name or position."""
    if kind == "tuple":
        return enumerate(node)
    keys = node if kind == "dict" else field_names(node.__class__)
    return zip(keys, children_of(node, kind), strict=True)


def children_of(node: Any, kind: Kind) -> Iterable[Any]:
    if kind == "dataclass":
        return [getattr(node, name) for name in field_names(node.__class__)]
    children: Iterable[Any] = node.values() if kind == "dict" else node
    return children


def rebuild(template: Any, kind: Kind, children: Iterable[Any]) -> Any:
    """A structure like `template` with other children.

    A constructor that checks or converts a single element would refuse a batch, so only a
    mapping that cannot be copied has its constructor run.
    """
    cls = template.__class__
    if cls is dict:
        return dict(zip(template, children, strict=True))
    if cls is tuple:
        return tuple(children)
    if kind == "namedtuple":
        return tuple.__new__(cls, children)
    if kind == "dict":
        return _mapping_like(template, dict(zip(template, children, strict=True)))
    node = object.__new__(cls)
    for name, child in zip(field_names(cls), children, strict=True):
        object.__setattr__(node, name, child)
    return node


def _mapping_like(template: Any, items: dict[Any, Any]) -> Any:
    """A mapping of the template's class if that can be made from `items`, or else `items`."""
    if isinstance(template, dict | UserDict):  # A copy of any other would share its storage.
        node = copy.copy(template)
        for key, child in items.items():
            node[key] = child
        return node
    try:
        if all(template[key] is child for key, child in items.items()):
            return template
        node = template.__class__(items)
        if len(node) == len(items) and all(node[key] is child for key, child in items.items()):
            return node
    except Exception:  # The constructor may want anything.
        pass
    return items


def describe_field(path: FieldPath) -> str:
    """A field as errors name it: `field ['image'][0]`, or `the element` for the root."""
    return "field " + "".join(f"[{key!r}]" for key in path) if path else "the element"


def map_leaves(fn: Callable[[Any], Any], element: Any, kinds: KindOf = kind_of) -> Any:
    """The element with `fn` applied to each leaf.

    >>> map_leaves(len, {"text": "abc", "pair": ([1, 2], "")})
    {'text': 3, 'pair': (2, 0)}
    """
    if type(element) is dict:
        return {
            key: fn(child) if type(child) is np.ndarray else map_leaves(fn, child, kinds)
            for key, child in element.items()
        }
    if (kind := kinds(element.__class__)) == "leaf":
        return fn(element)
    return rebuild(element, kind, [map_leaves(fn, x, kinds) for x in children_of(element, kind)])


def map_instances(cls: Any, fn: Callable[[Any], Any], element: Any) -> Any:
    """The element with `fn` applied to each instance of `cls`, in lists and any mapping too."""

    def visit(leaf: Any) -> Any:
        if type(leaf) is list:
            return [x if type(x) in (str, bytes) else map_instances(cls, fn, x) for x in leaf]
        return fn(leaf) if isinstance(leaf, cls) else leaf

    return map_leaves(visit, element, kind_with_mappings)


def fields_of(element: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Each leaf with its path.

    >>> list(fields_of({"id": 1, "pair": ([2], "")}))
    [(('id',), 1), (('pair', 0), [2]), (('pair', 1), '')]
    """
    if (kind := kind_of(element.__class__)) == "leaf":
        yield path, element
    else:
        for key, child in items_of(element, kind):
            yield from fields_of(child, (*path, key))


def transpose(elements: list[Any], make_leaf: Callable[[list[Any]], Any]) -> Any:
    """The elements' shared structure, each leaf being `make_leaf` of that field's values.

    >>> transpose([{"a": 1, "b": 2}, {"b": 4, "a": 3}], sum)
    {'a': 4, 'b': 6}
    """
    return transpose_fields(elements, lambda values, _types, _path: make_leaf(values))


def transpose_fields(
    elements: list[Any], make_leaf: LeafMaker, path: FieldPath = (), kinds: KindOf = kind_of
) -> Any:
    """`transpose` for a `make_leaf` that also takes the values' types and the field's path."""
    types, first = set(map(type, elements)), elements[0]
    kind = kinds(first.__class__)
    if len(types) > 1:
        _check_same_kind(elements, kind, path, kinds)
    if kind == "leaf":
        return make_leaf(elements, types, path)
    columns = _columns(elements, kind, types, path)
    fields = [transpose_fields(each, make_leaf, (*path, key), kinds) for key, each in columns]
    return rebuild(first, kind, fields)


def mismatch(path: FieldPath, what: str, first: Any, other: Any, at: int, fix: str) -> ValueError:
    return ValueError(
        f"{describe_field(path)} differs in {what}: {first} at position 0, {other} at position "
        f"{at}; {fix}, or use batch(..., collate=list)"
    )


def _check_same_kind(elements: list[Any], kind: Kind, path: FieldPath, kinds: KindOf) -> None:
    first = elements[0].__class__
    for at, element in enumerate(elements):
        cls = element.__class__
        if cls is not first and (kinds(cls) != kind or kind not in ("leaf", "dict")):
            fix = "give all elements one structure"
            if type(None) in (cls, first):
                fix = "replace each None in a map first"
            raise mismatch(path, "structure", first.__name__, cls.__name__, at, fix)


def _columns(
    elements: list[Any], kind: Kind, types: set[type], path: FieldPath
) -> list[tuple[Any, list[Any]]]:
    """Each key of these structures, with its values."""
    first = elements[0]
    if kind == "dataclass":
        return [(n, list(map(attrgetter(n), elements))) for n in field_names(first.__class__)]
    has_one_length = len(set(map(len, elements))) == 1
    if kind != "dict":
        if has_one_length:
            keys = range(len(first)) if kind == "tuple" else first._fields
            return [(key, list(map(itemgetter(at), elements))) for at, key in enumerate(keys)]
        at, other = next((at, len(e)) for at, e in enumerate(elements) if len(e) != len(first))
        raise mismatch(path, "length", len(first), other, at, "give all elements one length")
    # A dict subclass may invent a missing key, so its keys are compared outright.
    if has_one_length and (types == {dict} or all(e.keys() == first.keys() for e in elements)):
        try:
            return [(key, list(map(itemgetter(key), elements))) for key in first]
        except KeyError:
            pass
    at, odd = next((at, odd) for at, e in enumerate(elements) if (odd := set(e) ^ set(first)))
    fix = f"only one has {', '.join(sorted(map(repr, odd)))}. Fill in missing keys in a map first"
    raise mismatch(path, "keys", list(first), list(elements[at]), at, fix)


def detach(element: Any) -> Any:
    """A copy that can be changed in place without reaching the original.

    Immutable values and objects of unknown classes are shared, not copied.

    >>> original = {"tokens": [1, 2]}
    >>> detach(original)["tokens"].append(3)
    >>> original
    {'tokens': [1, 2]}
    """
    cls = element.__class__
    if cls in IMMUTABLE:
        return element
    if cls is np.ndarray and not element.dtype.hasobject:
        return element.copy("K")
    if cls is dict:
        return {k: v if type(v) in IMMUTABLE else detach(v) for k, v in element.items()}
    if cls is list or cls is tuple:
        items = [item if type(item) in IMMUTABLE else detach(item) for item in element]
        return items if cls is list else tuple(items)
    if (kind := kind_of(cls)) == "dataclass":
        twin = copy.copy(element)  # Keeps the attributes that are not fields.
        for name in field_names(cls):
            if hasattr(element, name):
                object.__setattr__(twin, name, detach(getattr(element, name)))
        return twin
    if kind != "leaf":
        return rebuild(element, kind, map(detach, children_of(element, kind)))
    if isinstance(element, np.ndarray):
        twin = element.copy("K")
        if twin.dtype == object:
            for index, item in np.ndenumerate(twin):
                twin[index] = detach(item)
        return twin
    if isinstance(element, (bytearray, set, np.void)):
        return element.copy()
    if isinstance(element, (list, deque)):
        twin = copy.copy(element)
        twin.clear()
        twin.extend(map(detach, element))
        return twin
    return element.clone() if is_tensor_type(type(element)) else element


def nbytes(value: Any, visits: int = _VISITS, ancestors: tuple[int, ...] = ()) -> int:
    """An estimate of the memory that a value holds. It never raises.

    `visits` is shared out among the children, which bounds both breadth and depth.

    >>> 4000 <= nbytes({"image": np.zeros(1000, np.float32)}) < 4500
    True
    """
    cls = type(value)
    if cls is int or cls is float or cls is bool or value is None:
        return _SMALL_OBJECT_BYTES
    if cls is bytes or cls is str or cls is bytearray:
        return sys.getsizeof(value)
    if cls is np.ndarray and not value.dtype.hasobject:
        return int(value.nbytes) + 112
    try:
        if isinstance(value, np.number):
            return value.nbytes + _SMALL_OBJECT_BYTES
        if visits < 1 or id(value) in ancestors:
            return _SMALL_OBJECT_BYTES
        own, count, sample = _contents(value)
        share, ancestors = visits // max(len(sample), 2), (*ancestors, id(value))
        sampled = sum([nbytes(child, share, ancestors) for child in sample])
        return own + sampled * count // max(len(sample), 1)
    except Exception:  # A user's property may raise anything; the other fields still count.
        return _SMALL_OBJECT_BYTES


def _contents(value: Any) -> tuple[int, int, Sequence[Any]]:
    """The bytes of the value itself, how many children it has, and some of them."""
    if isinstance(value, dict):
        return sys.getsizeof(value), len(value), list(islice(value.values(), _SAMPLED_FIELDS))
    if isinstance(value, (list, tuple)):
        limit = _SAMPLED_ITEMS if isinstance(value, list) else _SAMPLED_FIELDS
        return sys.getsizeof(value), len(value), value[:: len(value) // (limit + 1) + 1]
    if isinstance(value, (set, frozenset, deque)):
        return sys.getsizeof(value), len(value), list(islice(value, _SAMPLED_ITEMS))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return value.nbytes + 112, value.size, list(value.flat[:_SAMPLED_ITEMS])
    if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        image: Any = value
        depth = 1 if image.mode in ("1", "L", "P") else 4
        return image.width * image.height * depth + 256, 0, ()
    if hasattr(type(value), "nbytes"):
        return int(value.nbytes) + _SMALL_OBJECT_BYTES, 0, ()
    if isinstance(value, (type, type(sys), enum.Enum)):
        return 0, 0, ()
    attributes = list(islice(getattr(value, "__dict__", {}).values(), _SAMPLED_FIELDS))
    for base in type(value).__mro__:
        attributes += [getattr(value, name, None) for name in vars(base).get("__slots__", ())]
    return object.__sizeof__(value) + _SMALL_OBJECT_BYTES, len(attributes), attributes
