"""How a worker's end is reported, and how an exception crosses to another process as itself."""

import contextlib
import copyreg
import pickle
import sys
import traceback
from concurrent.futures import BrokenExecutor
from types import FunctionType, MemberDescriptorType
from typing import Any

from aiodata.errors import WorkerError, add_note
from aiodata.workers.messages import dumps

_MOST_CAUSES = 8


class ConnectionClosed(EOFError):
    """The worker's function has returned, or its consumer has stopped it."""


class WorkerDied(BrokenExecutor):
    """The process ended while its function ran."""


class CarriedError:
    """Put this in a message. Its `error` arrives with its type, attributes and cause.

    Its traceback arrives as a note, and a part that cannot be pickled as a `LeftBehind`.
    """

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        _let_headers_cross()
        text = "".join(traceback.format_exception(self.error)).rstrip()
        return _arrived, (_Parts(self.error, _MOST_CAUSES), text)


class LeftBehind:
    """Stands for a part of an exception, such as a lock or a client, that cannot be pickled."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        return f"<a {self._kind} that stayed in the worker process>"


def _let_headers_cross() -> None:
    """aiohttp's errors hold their headers in a read-only view that refuses to be pickled."""
    if (multidict := sys.modules.get("multidict")) is not None:
        copyreg.pickle(multidict.CIMultiDictProxy, lambda view: (type(view), (view.copy(),)))


def _arrived(parts: "_Parts", text: str) -> CarriedError:
    try:
        error = parts.joined()
    except Exception:
        return CarriedError(
            WorkerError(f"a worker raised an exception that cannot be pickled:\n{text}")
        )
    add_note(error, f"in the worker process:\n{text}")
    return CarriedError(error)


class _Part:
    """A value that is pickled by itself, so that its failure spoils nothing else."""

    def __init__(self, value: Any) -> None:
        self._kind, self._data = type(value).__name__, b""
        with contextlib.suppress(Exception):
            self._data = dumps(value)

    def joined(self) -> Any:
        try:
            return pickle.loads(self._data)
        except Exception:
            return LeftBehind(self._kind)


class _Parts:
    """Pickle calls an exception's class with `args`, which suits few `__init__`s. This does not."""

    def __init__(self, error: BaseException, depth: int) -> None:
        def part(value: Any) -> _Part | _Parts:
            is_error = isinstance(value, BaseException) and depth > 0
            return _Parts(value, depth - 1) if is_error else _Part(value)

        kind = type(error)
        reducer = next(base for base in kind.__mro__ if "__reduce__" in vars(base))
        has_own_way = reducer.__module__ != "builtins" or kind in copyreg.dispatch_table
        self._whole = _Part(error if has_own_way else None)
        self._kind = _Part(kind)
        self._args = [*map(part, error.args)]
        self._attributes = {name: part(value) for name, value in vars(error).items()}
        self._slots = {name: part(value) for name, value in _slots_of(error).items()}
        self._cause = part(error.__cause__ if depth > 0 else None)
        self._group = None
        if isinstance(error, BaseExceptionGroup):
            self._args = []
            self._group = error.message, [_Parts(each, depth) for each in error.exceptions]

    def joined(self) -> Any:
        if not isinstance(error := self._whole.joined(), BaseException):
            error = self._rebuilt()
        with contextlib.suppress(Exception):  # its class cannot be loaded here
            object.__setattr__(error, "__cause__", self._cause.joined())
        return error

    def _rebuilt(self) -> Any:
        kind = native = self._kind.joined()
        while isinstance(native.__new__, FunctionType):
            native = native.__base__
        if self._group is None:
            error, args = native.__new__(kind), tuple(part.joined() for part in self._args)
        else:
            args = self._group[0], [member.joined() for member in self._group[1]]
            error = native.__new__(kind, *args)
        BaseException.__init__(error, *args)
        vars(error).update({name: part.joined() for name, part in self._attributes.items()})
        for name, part in self._slots.items():
            with contextlib.suppress(AttributeError):  # it is read-only
                object.__setattr__(error, name, part.joined())
        return error


def _slots_of(error: BaseException) -> dict[str, Any]:
    """What it keeps outside its `__dict__`, such as `errno`."""
    slots = {}
    for base in type(error).__mro__:
        # An AttributeError holds the whole object, and a group's members are sent already.
        if base not in (BaseException, BaseExceptionGroup, AttributeError):
            for name, slot in vars(base).items():
                is_set = isinstance(slot, MemberDescriptorType) and hasattr(error, name)
                # An OSError prints a file name that was set to None.
                if is_set and (getattr(error, name) is not None or base.__module__ != "builtins"):
                    slots[name] = getattr(error, name)
    return slots
