"""A value that crosses to another process through Ray or a user's executor, or may stay here."""

import threading
from collections.abc import Sequence
from typing import Any

from aiodata.workers import messages
from aiodata.workers.shipment import Shipment, new_number

_LARGE_BYTES = 1 << 20


class Payload:
    """Pickled only if an executor sends it away, and unpickled only by `open`.

    So lambdas cross any process pool, a thread pool copies nothing, and a value that cannot be
    loaded fails its own call instead of breaking the pool.
    """

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled(self._value).__reduce__()

    @property
    def is_large(self) -> bool:
        """Whether `open` takes too long for the event loop."""
        return False

    def open(self) -> Any:
        return self._value


class _Pickled(Payload):
    def __init__(self, data: bytes, arrays: Sequence[Any]) -> None:
        self._data, self._arrays = data, arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pickled, (self._data, self._arrays)

    @property
    def is_large(self) -> bool:
        to_copy = sum(array.nbytes for array in self._arrays if not array.flags.writeable)
        return len(self._data) + to_copy > _LARGE_BYTES

    def open(self) -> Any:
        # Ray's own arrays are read-only, and each would pin the whole reply in its object store.
        arrays = [array if array.flags.writeable else array.copy() for array in self._arrays]
        return messages.loads(self._data, arrays)


def pickled(value: Any) -> Payload:
    """A payload that is pickled now, once. Its large arrays stay apart, for Ray to move."""
    packed = messages.Pickler().pack(value)
    return _Pickled(b"".join(packed.pieces), messages.as_arrays(packed.buffers))


class StepsPayload(Payload):
    """Functions for a user's executor. Each copy's random generators draw other numbers."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._shipment: Shipment | None = None
        self._packing = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._packing:
            self._shipment = self._shipment or Shipment(self._value)
        return _Shipped, (self._shipment, new_number())


class _Shipped(Payload):
    def __init__(self, shipment: Shipment, number: int) -> None:
        self._shipment, self._number = shipment, number

    def open(self) -> Any:
        return self._shipment.open(self._number)
