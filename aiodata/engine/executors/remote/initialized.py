"""Lets functions from the main script see the globals that their pool's initializer has set.

cloudpickle sends such a function with this process's globals, where a model is still None.
"""

import contextlib
import pickle
from types import FunctionType
from typing import Any

from aiodata.codec.code_names import names_in
from aiodata.engine.executors.remote.payload import Payload
from aiodata.plan.calls.released_guess import seeming_changes


def with_initialized_globals(value: Any, executor: object) -> Payload:
    initializer = getattr(executor, "_initializer", None)  # no executor has it public
    initializer = getattr(initializer, "func", initializer)
    if isinstance(initializer, FunctionType) and initializer.__module__ == "__main__":
        with contextlib.suppress(pickle.PicklingError, AttributeError):  # it has no name
            return _Initialized(value, initializer)
    return Payload(value)


class _Initialized(Payload):
    def __init__(self, value: Any, initializer: FunctionType) -> None:
        super().__init__(value)
        self._initializer = pickle.dumps(initializer)
        # Functions that share their globals here still share them when they are loaded.
        self._neighbour = FunctionType((lambda: None).__code__, initializer.__globals__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Arrived, (Payload((self._value, self._neighbour)), self._initializer)


class _Arrived(Payload):
    def __init__(self, payload: Payload, initializer: bytes) -> None:
        self._payload, self._initializer = payload, initializer

    def open(self) -> Any:
        value, neighbour = self._payload.open()
        with contextlib.suppress(AttributeError):  # the pool sent its initializer by value
            _take_initialized(pickle.loads(self._initializer), neighbour.__globals__)
        return value


def _take_initialized(initializer: FunctionType, sent: dict[str, Any]) -> None:
    """Puts in the worker's own globals: those that it assigns, or seems to fill."""
    code, own = initializer.__code__, initializer.__globals__
    filled = {name for name, _ in seeming_changes(code)}.intersection(names_in(code).read)
    sent.update({name: own[name] for name in own.keys() & {*names_in(code).assigned, *filled}})
