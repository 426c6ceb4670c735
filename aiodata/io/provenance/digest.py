"""A digest of any Python value, functions included, that is the same in every process."""

import copyreg
import dataclasses
import functools
import gc
import hashlib
import inspect
import io
import json
import os
import random
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from importlib.resources import files
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from aiodata.codec import values
from aiodata.codec.code_names import import_for, names_in
from aiodata.codec.wire import PlainPacker
from aiodata.elements.structure import IMMUTABLE, is_tensor_type
from aiodata.migrations.moved import is_ours
from aiodata.plan.functions import Function

# A constant of the stored format, so that our own code may move. tests/compat shows when a change
# needs an edit there, such as the new name of a closure.
# - digests: the digest of each class and function that a pipeline can hold, by qualified name.
# - closures: the `module:name` that stands for each closure, by its present qualified name.
# - fields: the fields that always count, by the kind of a node or the name of a dataclass.
_OWN = json.loads(files(__package__).joinpath("own_names.json").read_bytes())

_MAX_DEPTH = 100
_PIECE_BYTES = 16 << 20
_NOTHING: frozenset[str] = frozenset()
# The methods through which a pipeline uses an object.
ENTRY_POINTS = ("__call__", "__getitem__", "__iter__", "__aiter__")
_RESOURCE_METHODS = ("close", "aclose", "__aenter__", "acquire", "shutdown")
# What objects of these packages hold is the passing state of a process, not a setting.
_RUNTIME_PACKAGES = {
    *("_asyncio", "_pytest", "_thread", "anyio", "asyncio", "concurrent", "logging"),
    *("multiprocessing", "os", "queue", "threading", "trio", "unittest", "weakref"),
}


@functools.cache
def installed_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib"))


def is_users(module_name: str | None) -> bool:
    """Whether a module is the user's own, as opposed to installed or part of Python."""
    package = (module_name or "").partition(".")[0]
    if package == "__main__":
        return True
    if package == "aiodata" or package in sys.builtin_module_names:
        return False
    file = str(getattr(sys.modules.get(module_name or ""), "__file__", ""))
    return not (file.startswith(installed_folders()) or f"-packages{os.sep}" in file)


class Digester:
    """Follows functions into the user's own modules, and objects into their state.

    `stand_in` may give another value to digest in place of an object, or None.
    """

    fewest_rows = 64  # A list of so many is packed in runs, where it is plain data.
    unpacked_runs = 0

    def __init__(self, stand_in: Callable[[Any], Any], *, without_code: bool = False) -> None:
        """`without_code` leaves out the user's code and all that it holds."""
        self._stand_in = stand_in
        self._without_code = without_code
        self._seen: dict[Any, tuple[Any, bytes]] = {}  # Holds each value, so that ids stay unique.
        self._depth = 0

    def digest(self, value: Any, without: frozenset[str] = _NOTHING) -> bytes:
        """`without` names attributes of the value to leave out."""
        if type(value) in IMMUTABLE:
            return hash_of([values.encode(value)])
        if self._without_code and _is_users_code(value):
            return b"code"
        if (name := _own_name(value)) is not None:
            pinned = bytes.fromhex(_OWN["digests"].get(name, ""))
            return pinned or hash_of([f"aiodata.{name}".encode()])
        key = (id(value), without)
        if key not in self._seen:
            self._seen[key] = (value, b"cycle")
            self._depth += 1
            parts = self._parts(value, without) if self._depth < _MAX_DEPTH else [b"deep"]
            self._seen[key] = (value, hash_of(parts))
            self._depth -= 1
        return self._seen[key][1]

    def _all(self, items: Iterable[Any]) -> bytes:
        items = list(items)
        if IMMUTABLE.issuperset(map(type, items)):
            return hash_of([values.encode(items)])
        return self._rows(items) if len(items) >= self.fewest_rows else self._each(items)

    def _rows(self, items: list[Any]) -> bytes:
        parts = []
        for run, packed in PlainPacker().runs(items):
            self.unpacked_runs += packed is None
            parts.append(hash_of([b"".join(packed)]) if packed else self._each(run))
        return hash_of(parts)

    def _each(self, items: list[Any]) -> bytes:
        return hash_of([self.digest(item) for item in items])

    def _parts(self, value: Any, without: frozenset[str]) -> Iterable[Any]:
        cls = type(value)
        if cls is list or cls is tuple:
            return [cls.__name__.encode(), self._all(value)]
        if cls is dict:
            copy = value.copy()
            return [b"dict", self._all(copy), self._all(copy.values())]
        if isinstance(value, (set, frozenset)):
            return [b"set", *sorted(map(self.digest, list(value)))]
        if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            return self._array(value)
        if is_tensor_type(cls) and not values.foreign_type(tensor := value.detach()):
            return [b"tensor", values.encode(tensor.cpu())]
        if cls is CodeType:
            flags = value.co_flags & ~inspect.CO_NESTED
            counts = (value.co_argcount, value.co_kwonlyargcount, flags)
            rest = self._all([value.co_consts, value.co_names, counts])
            return [value.co_code, value.co_exceptiontable, rest]
        if cls is FunctionType:
            return self._function(value)
        if cls is MethodType or cls is BuiltinMethodType:
            return self._method(value)
        if isinstance(value, ModuleType):
            return [value.__name__.encode()]
        if isinstance(value, type):
            return self._class(value)
        if (stand_in := self._stand_in(value)) is not None:
            return [self.digest(stand_in)]
        return [self.digest(cls), self._state(value, without)]

    def _array(self, array: Any) -> Iterator[Any]:
        yield f"array {array.dtype!r} {array.shape}".encode()
        if isinstance(array, np.memmap) and array.filename and array.mode in ("r", "r+"):
            whole: Any = array
            while isinstance(whole.base, np.ndarray):
                whole = whole.base
            place = (whole.offset, array.ctypes.data - whole.ctypes.data, array.strides)
            if os.path.exists(array.filename):
                found = os.stat(array.filename)
                yield repr((str(array.filename), found.st_size, found.st_mtime_ns, place)).encode()
                return
        if array.dtype.hasobject:
            yield self._all(array.reshape(-1).tolist())
        elif array.nbytes:
            rows = np.atleast_1d(array)
            step = max(1, _PIECE_BYTES * len(rows) // array.nbytes)
            for start in range(0, len(rows), step):
                yield np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8)

    def _function(self, function: Any) -> Iterator[bytes]:
        module, qualified_name = function.__globals__.get("__name__") or "", function.__qualname__
        if own := is_ours(module):
            pinned = _OWN["closures"].get(qualified_name, f"aiodata:{qualified_name}")
            module, qualified_name = pinned.split(":")
        yield self.digest(qualified_name if own else function.__code__)
        yield self._all(self._defaults(function))
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                content = cell.cell_contents
            except ValueError:
                continue
            yield self._variable(name, content, code)
        if not is_users(module):
            yield f"{module}.{qualified_name}".encode()
            return
        import_for(code, function.__globals__)
        for name in names_in(code).read:
            if name in function.__globals__:
                yield self._variable(name, function.__globals__[name], code)

    def _defaults(self, function: Any) -> list[Any]:
        return [function.__defaults__, function.__kwdefaults__]

    def _variable(self, name: str, value: Any, code: CodeType) -> bytes:
        if isinstance(value, ModuleType):
            return self._module(value, code, {value.__name__})
        if name == "repr_running":  # The recursion guard in every dataclass's __repr__.
            return b"changed"
        return self.digest(value)

    def _module(self, module: ModuleType, code: CodeType, visited: set[str]) -> bytes:
        """The module's name and, if it is the user's, the members that the code may take."""
        parts = [module.__name__.encode()]
        for name in names_in(code).attributes if is_users(module.__name__) else ():
            member = vars(module).get(name)
            if not isinstance(member, ModuleType):
                parts.append(self._member(name, member, code))
            elif member.__name__ not in visited:
                parts.append(self._module(member, code, visited | {member.__name__}))
        return hash_of(parts)

    def _member(self, name: str, value: Any, code: CodeType) -> bytes:
        return self.digest(value)

    def _method(self, method: Any) -> list[bytes]:
        if isinstance(function := getattr(method, "__func__", None), FunctionType):
            return [self.digest(function), self._owner(method)]
        return [method.__name__.encode(), self._owner(method)]

    def _owner(self, method: Any) -> bytes:
        return self.digest(method.__self__)

    def _class(self, cls: type) -> Iterator[bytes]:
        if not is_users(cls.__module__):
            yield f"{cls.__module__}.{cls.__qualname__}".encode()
            return
        yield self._all([cls.__name__, *cls.__bases__])
        for name, member in list(vars(cls).items()):
            if isinstance(member, (staticmethod, classmethod)):
                member = member.__func__
            elif isinstance(member, property):
                member = member.fget
            elif isinstance(member, functools.cached_property):
                member = member.func
            private = name.startswith(("__", "_abc_")) or name.endswith("_")
            if isinstance(member, FunctionType) or not private:
                yield from self._class_member(name, member)

    def _class_member(self, name: str, member: Any) -> Iterator[bytes]:
        # Since Python 3.14 a class with annotations has this function, which holds the class's
        # whole namespace: its line number, and whatever pickle and others have noted there so far.
        if name != "__annotate_func__":
            yield self._all([name, member])

    def _state(self, value: Any, without: frozenset[str]) -> bytes:
        """What pickle would keep of an object; nothing, for a connection or the like."""
        cls = type(value)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return self.digest(wrapped)
        if isinstance(value, memoryview):
            return hash_of([value.tobytes()])
        if _is_generator(value):
            return self._generator(value)
        if isinstance(value, io.IOBase) and not isinstance(value, (io.BytesIO, io.StringIO)):
            return self.digest(_file_read_by(value))
        if not is_users(cls.__module__) and _is_resource(value):
            return b"resource"
        try:
            reducer: Any = copyreg.dispatch_table.get(cls)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            wraps = cls.__module__ in ("builtins", "itertools")  # As a dict's view does.
            reduced = (None, gc.get_referents(value) * wraps, getattr(value, "__dict__", None))
        if isinstance(reduced, str):
            return self.digest(reduced)
        _, arguments, state, items, pairs = (list(reduced) + [None] * 3)[:5]
        if is_ours(cls.__module__) and dataclasses.is_dataclass(value):
            fields = deciding_fields(cls.__qualname__, value)
            state = list(fields.values()) if isinstance(state, list) else fields
        elif isinstance(state, dict):
            state = {
                name: part
                for name, part in state.copy().items()
                if name not in without or is_tensor_type(type(part))
            }
        return self._all([arguments, state or None, list(items or ()), list(pairs or ())])

    def _generator(self, generator: Any) -> bytes:
        frame = getattr(generator, "gi_frame", None) or getattr(generator, "ag_frame", None)
        if frame is None:
            return b"finished"
        code = frame.f_code
        import_for(code, frame.f_globals)
        names = {name: frame.f_globals.get(name) for name in names_in(code).read}
        names.update(frame.f_locals)
        held = [self._variable(name, value, code) for name, value in names.items()]
        return hash_of([self.digest(code), *held])


def _is_users_code(value: Any) -> bool:
    if isinstance(value, Function):
        return _is_users_code(value.given)
    if isinstance(value, functools.partial):
        return _is_users_code(value.func)
    if isinstance(value, type):
        return is_users(value.__module__)
    if callable(value):
        return not is_ours(getattr(value, "__module__", None))
    cls = type(value)
    runs = any(isinstance(getattr(cls, name, None), FunctionType) for name in ENTRY_POINTS)
    return _is_generator(value) or (runs and is_users(cls.__module__))


def _is_generator(value: Any) -> bool:
    return inspect.isgenerator(value) or inspect.isasyncgen(value)


def deciding_fields(owner: str, instance: Any) -> dict[str, Any]:
    """The fields of a dataclass that affect results. A newer one counts once it is set."""
    fields = {
        field.name: field
        for field in dataclasses.fields(instance)
        if field.metadata.get("affects_results", True)
    }
    pinned = [name for name in _OWN["fields"].get(owner, "").split() if name in fields]
    found = {name: getattr(instance, name) for name in pinned}
    for name in sorted(fields.keys() - found.keys()):
        value, make_default = getattr(instance, name), fields[name].default_factory
        default = fields[name].default if make_default is dataclasses.MISSING else make_default()
        if type(value) is not type(default) or value != default:
            found[name] = (name, value)  # A class with slots is digested without the keys.
    return found


def _own_name(value: Any) -> str | None:
    """The name of a class or function of ours. A closure has none: what it holds counts too."""
    if isinstance(value, type):
        return value.__qualname__ if is_ours(value.__module__) else None
    if type(value) is FunctionType and is_ours(value.__globals__.get("__name__")):
        name = value.__code__.co_qualname
        return None if "<locals>" in name else name
    return None


def _file_read_by(stream: Any) -> str:
    name = getattr(stream, "name", None)
    if not (isinstance(name, str) and os.path.isfile(name)) or stream.closed or stream.writable():
        return ""
    status = os.stat(name)
    return f"{name} {status.st_size} {status.st_mtime_ns}"


def _is_resource(value: Any) -> bool:
    cls = type(value)
    if cls.__module__ == "builtins" or hasattr(cls, "__array_interface__"):
        return False
    # Methods of the generators behind `random.random()` and `numpy.random.random()`.
    shared = (random.getstate, getattr(sys.modules.get("numpy.random"), "get_state", None))
    return (
        cls.__module__.partition(".")[0] in _RUNTIME_PACKAGES
        or (any(hasattr(cls, name) for name in _RESOURCE_METHODS) and cls.__module__ != "_io")
        or any(value is getattr(method, "__self__", None) for method in shared)
    )


def hash_of(parts: Iterable[Any]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.digest()
