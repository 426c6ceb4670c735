"""A value that may cross to another process."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

_INLINE_BYTES = 8192  # a smaller array costs less to copy than to send apart
_LARGE_BYTES = 1 << 20


def dumps_apart(dumps: Callable[..., bytes], value: Any) -> tuple[bytes, list[memoryview]]:
    """The pickled value without its large arrays, and views of those."""
    views: list[memoryview] = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes > _INLINE_BYTES:
            views.append(view)
        return view.nbytes <= _INLINE_BYTES

    return dumps(value, protocol=5, buffer_callback=stays_inline), views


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
        return pickle.loads(self._data, buffers=arrays)


def pickled(value: Any) -> Payload:
    """A payload that is pickled now, once.

    Its large arrays stay apart, so that Ray or a worker's shared memory moves them uncopied.
    """
    from aiodata.codec.pickling import dumps

    data, views = dumps_apart(dumps, value)
    if not views:
        return _Pickled(data, ())
    import numpy as np  # a worker starts sooner without it

    return _Pickled(data, [np.frombuffer(view, np.uint8) for view in views])
