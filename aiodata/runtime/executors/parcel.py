"""A value that may cross to another process."""

import contextlib
import os
import pickle
from typing import Any

_SPILL_BYTES = 256 * 1024  # above this, shared memory beats the pipe
_MOST_KEPT = 4  # nobody tells another's process that a pass has ended

_kept: dict[bytes, Any] = {}


class Parcel:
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
            return SealedParcel, (cloudpickle.dumps(self._value, protocol=5),)
        buffers: list[memoryview] = []

        def keeps_inline(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= 4096:
                buffers.append(view)
            return view.nbytes < 4096

        data = cloudpickle.dumps(self._value, protocol=5, buffer_callback=keeps_inline)
        sizes = [view.nbytes for view in buffers]
        if sum(sizes) >= _SPILL_BYTES and _spill(self._spill_to, buffers):
            return SealedParcel, (data, (), self._spill_to, sizes)
        return SealedParcel, (data, [bytearray(view) for view in buffers])

    @property
    def is_large(self) -> bool:
        return False

    def open(self) -> Any:
        return self._value


class SealedParcel(Parcel):
    def __init__(
        self, data: bytes, buffers: Any = (), path: str | None = None, sizes: Any = ()
    ) -> None:
        self._data, self._buffers, self._path, self._sizes = data, buffers, path, sizes

    def __reduce__(self) -> tuple[Any, ...]:
        return SealedParcel, (self._data, self._buffers, self._path, self._sizes)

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


class KeptParcel(Parcel):
    """Goes with every call to a pool that is not ours, and is loaded once by each process.

    A new copy for each call would forget what the function keeps, such as a generator's state.
    """

    def __init__(self, value: Any, *, by_name: bool) -> None:
        super().__init__(value)
        self._by_name = by_name
        self._forms: list[bytes] = []
        self._token = os.urandom(16)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._forms:
            import cloudpickle

            forms = []
            if self._by_name:  # cloudpickle would send the globals of our __main__ along
                with contextlib.suppress(Exception):
                    forms.append(pickle.dumps(self._value, 5))
            try:
                forms.append(cloudpickle.dumps(self._value, 5))
            except Exception:
                if not forms:
                    raise
            self._forms = forms
        return _ArrivedParcel, (self._token, self._forms)


class _ArrivedParcel(Parcel):
    def __init__(self, token: bytes, forms: list[bytes]) -> None:
        self._token, self._forms = token, forms

    def open(self) -> Any:
        value = _kept.pop(self._token, None) or self._load()
        _kept[self._token] = value
        for token in list(_kept)[:-_MOST_KEPT]:
            _kept.pop(token, None)
        return value

    def _load(self) -> Any:
        for form in self._forms[:-1]:
            with contextlib.suppress(Exception):  # the worker has nothing of that name
                return pickle.loads(form)
        return pickle.loads(self._forms[-1])


def sealed(value: Any) -> Parcel:
    """A parcel that is pickled now, once."""
    kind, arguments = Parcel(value).__reduce__()
    parcel: Parcel = kind(*arguments)
    return parcel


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
