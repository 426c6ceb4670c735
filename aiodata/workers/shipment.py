"""The user's code, with all that it captured, on its way to workers."""

import contextvars
import itertools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from aiodata.codec.code_names import names_in
from aiodata.workers import generators, memory, messages

_ALIGNMENT = 64
_SAMPLED_BYTES = 64
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_numbers = itertools.count(1)
_numbering = threading.Lock()


def new_number() -> int:
    """For `Delivery.open`: one that this process has not given before."""
    with _numbering:
        return next(_numbers)


class Shipment:
    """A value that is pickled once for any number of workers.

    Its large arrays are written once to memory that the workers share. A worker that changes one
    gets its own copy of those pages.
    """

    def __init__(self, value: Any) -> None:
        """Raises what pickling raises. May block."""
        pickler = _Pickler()
        # The two lists are filled while the value is pickled, and are pickled after it.
        pickler.pack((value, pickler.generators, pickler.definitions))
        self.modules = list(dict.fromkeys(pickler.modules))
        # A connection sends these by number, so a reply does not bring new copies of them.
        self.definitions = messages.Definitions(pickler.definitions)
        self.delivery = Delivery(messages.Pickled(b"".join(pickler.pieces), pickler.buffers))
        self._shared: tuple[list[memory.Place], int] | None = None
        self._sharing = threading.Lock()

    def share(self) -> tuple["Delivery | list[memory.Place]", int | None]:
        """For a process: the delivery itself, or its places in a file, and that file. May block."""
        parts = [self.delivery.pickled.data, *self.delivery.pickled.buffers]
        with self._sharing:
            is_large = sum(map(len, parts)) > messages.SMALL_BYTES
            if is_large and self._shared is None and (file := memory.new_file()) is not None:
                self._close_file: Callable[[], object] = weakref.finalize(self, os.close, file)
                self._shared = _write(parts, file), file
            return self._shared or (self.delivery, None)

    def close(self) -> None:
        """Frees this process's hold on the shared memory. Workers that have started keep theirs."""
        with self._sharing:
            if self._shared is not None:
                self._shared = None
                self._close_file()


def _write(parts: list[Any], file: int) -> list[memory.Place]:
    places = []
    with open(file, "wb", closefd=False) as writer:
        for part in parts:
            places.append((writer.seek(-writer.tell() % _ALIGNMENT, os.SEEK_CUR), len(part)))
            writer.write(part)
    return places


class Delivery:
    """A shipment as one worker gets it."""

    def __init__(self, pickled: messages.Pickled) -> None:
        self.pickled = pickled
        self.definitions = messages.Definitions()

    @classmethod
    def mapped(cls, places: list[memory.Place], descriptor: int) -> "Delivery":
        with open(descriptor, "rb") as file:
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        data, *buffers = (whole[offset : offset + size] for offset, size in places)
        return cls(messages.Pickled(data, buffers))

    def open(self, number: int | None = None) -> Any:
        """The value.

        With a `number`, each random generator in it draws a sequence of that number's. Without
        one, they are exact copies, and every worker draws the same.
        """
        value, captured, definitions = self.pickled.open()
        self.definitions.use(definitions)
        if number is not None:
            generators.reseed(captured, number)
        if vars(main := sys.modules["__main__"]).get("__worker__"):
            # Pickle, type hints and dataclasses look for a script's classes in its module.
            for each in definitions:
                if getattr(each, "__module__", None) == "__main__":
                    setattr(main, each.__qualname__, each)
        return value

    def install(self, number: int) -> Any:
        """`open`, in a process that is ours: it also reseeds the generators of its modules."""
        value = self.open(number)
        if generators.find_imported():
            generators.reseed_imported(number)
        return value


class _Pickler(messages.Pickler):
    """Notes what the value is made of, and gives a worker what a fork of this process would."""

    def __init__(self) -> None:
        super().__init__()
        self.modules: list[str] = []
        self.generators: list[Any] = []
        self.definitions: list[Any] = []
        self._generator_types = generators.generator_types()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, self._generator_types):
            if library := generators.library_of(value):  # as in `from random import choice`
                return generators.global_generator, (library,)
            self.generators.append(value)
        elif kind is contextvars.ContextVar:
            return _context_variable, (value.name, *contextvars.Context().run(_default_of, value))
        elif kind in _LOCKS:
            return _LOCKS[kind], ()
        elif kind is threading.Condition:  # in a Queue or an Event, whose copy would reach nobody
            raise TypeError("a Queue, Event, Semaphore or Condition works only within its process")
        elif kind is threading.local:
            return kind, ()
        elif self._ndarray and issubclass(kind, self._ndarray) and (mapped := _in_a_file(value)):
            return mapped
        reduced = super().reducer_override(value)
        is_named = issubclass(kind, type | FunctionType | BuiltinFunctionType)
        if kind is object or (is_named and reduced is not NotImplemented):
            self.definitions.append(value)
        elif is_named:
            self._needs(value.__module__)
        elif issubclass(kind, ModuleType):
            self._needs(value.__name__)
        elif kind is CodeType:  # it may import them when it is called
            self._needs(*names_in(value).imported)
        return reduced

    def _needs(self, *names: Any) -> None:
        self.modules += [name for name in names if name in sys.modules and name != "__main__"]


def _default_of(variable: contextvars.ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return []


def _context_variable(name: str, *default: Any) -> contextvars.ContextVar[Any]:
    settings = {"default": default[0]} if default else {}
    return contextvars.ContextVar(name, **settings)


def _in_a_file(array: Any) -> tuple[Any, ...] | None:
    """An array over a `np.memmap` may be larger than the memory. Workers map its file too."""
    whole = array
    while hasattr(whole.base, "base"):
        whole = whole.base
    np = sys.modules["numpy"]
    if type(array) not in (np.ndarray, np.memmap) or not isinstance(whole, np.memmap):
        return None
    if whole.mode == "c" or not whole.filename:
        return None
    mode = "r" if whole.mode == "r" else "r+"
    file = (os.fspath(whole.filename), np.uint8, mode, whole.offset, whole.nbytes)
    sample = slice(None, None, whole.nbytes // _SAMPLED_BYTES or 1)
    try:
        found = np.memmap(file[0], np.uint8, "r", *file[3:])[sample]
    except (OSError, ValueError):  # it was deleted
        return None
    if not np.array_equal(found, whole.ravel("K").view(np.uint8)[sample]):  # or replaced
        return None
    start = array.ctypes.data - whole.ctypes.data
    return _mapped, (type(array), file, (array.shape, array.dtype, start, array.strides))


def _mapped(kind: type, file: tuple[Any, ...], layout: tuple[Any, ...]) -> Any:
    import numpy as np

    whole = np.memmap(*file)
    shape, dtype, start, strides = layout
    array: Any = np.ndarray(shape, dtype, whole, start, strides).view(kind)
    if kind is np.memmap:  # so that it has `filename`, and `flush` works
        vars(array).update(vars(whole))
    return array
