"""Elements on their way from an actor to the consumer."""

import pickle
from typing import Any

import numpy as np

_INLINE_BYTES = 8192
_LARGE_BYTES = 1 << 20


class Shipment:
    """Pickled apart from its large arrays, which Ray then moves without further copies."""

    def __init__(self, elements: list[Any]) -> None:
        import cloudpickle

        self._buffers: list[Any] = []
        self._data: bytes = cloudpickle.dumps(elements, 5, buffer_callback=self._stays_inline)

    def _stays_inline(self, buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes > _INLINE_BYTES:
            self._buffers.append(np.frombuffer(view, np.uint8))
        return view.nbytes <= _INLINE_BYTES

    @property
    def is_large(self) -> bool:
        return len(self._data) + sum(map(len, self._buffers)) > _LARGE_BYTES

    def open(self) -> list[Any]:
        # Ray's own arrays are read-only, and each would pin the whole reply in its object store.
        elements: list[Any] = pickle.loads(self._data, buffers=[b.copy() for b in self._buffers])
        return elements
