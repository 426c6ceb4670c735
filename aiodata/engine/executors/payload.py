"""A value that may cross to another process."""

import contextlib
import os
import pickle
from typing import Any

_SPILL_BYTES = 256 * 1024  # above this, shared memory beats the pipe


class Payload:
    """Pickled only if an executor sends it away, and unpickled only by `open`.

    So lambdas cross any process pool, a thread pool copies nothing, and a value that cannot be
    loaded fails its own call instead of breaking the pool.
    """

    def __init__(self, value: Any, spill_to: str | None = None) -> None:
        self._value = value
        self._spill_to = spill_to

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        if self._spill_to is None:
            return PickledPayload, (cloudpickle.dumps(self._value, protocol=5),)
        buffers: list[memoryview] = []

        def keeps_inline(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= 4096:
                buffers.append(view)
            return view.nbytes < 4096

        data = cloudpickle.dumps(self._value, protocol=5, buffer_callback=keeps_inline)
        sizes = [view.nbytes for view in buffers]
        if sum(sizes) >= _SPILL_BYTES and _spill(self._spill_to, buffers):
            return PickledPayload, (data, (), self._spill_to, sizes)
        return PickledPayload, (data, [bytearray(view) for view in buffers])

    @property
    def is_large(self) -> bool:
        return False

    def open(self) -> Any:
        return self._value


class PickledPayload(Payload):
    def __init__(
        self, data: bytes, buffers: Any = (), path: str | None = None, sizes: Any = ()
    ) -> None:
        self._data, self._buffers, self._path, self._sizes = data, buffers, path, sizes

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledPayload, (self._data, self._buffers, self._path, self._sizes)

    @property
    def is_large(self) -> bool:
        return self._path is not None or len(self._data) > 4 * _SPILL_BYTES

    def open(self) -> Any:
        buffers = self._buffers
        if self._path is not None:
            import numpy as np

            # Read, not mapped: a map would hold a file descriptor for as long as its array lives.
            with open(self._path, "rb") as file:
                buffers = [np.fromfile(file, np.uint8, size) for size in self._sizes]
        return pickle.loads(self._data, buffers=buffers)


def pickled(value: Any) -> Payload:
    """A payload that is pickled now, once."""
    kind, arguments = Payload(value).__reduce__()
    payload: Payload = kind(*arguments)
    return payload


def remove_spill(path: str | None) -> None:
    if path is not None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)


def _spill(path: str, buffers: list[memoryview]) -> bool:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.writelines(buffers)
    except OSError:  # containers often have little shared memory; the pipe still works
        remove_spill(path)
        return False
    return True
