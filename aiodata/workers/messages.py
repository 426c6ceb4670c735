"""Pickles a value for another process. Large arrays, tensors and Arrow buffers stay apart."""

import marshal
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any, NamedTuple

from aiodata.codec import pickling

SMALL_BYTES = 16 << 10  # a smaller buffer costs less to copy than to keep track of
LONG_BYTES = 1 << 20  # loading a longer pickle would hold up the event loop


class Definitions:
    """Objects that both ends have. They travel as numbers, and so arrive as themselves."""

    def __init__(self, objects: Sequence[Any] = ()) -> None:
        self.use(objects)

    def use(self, objects: Sequence[Any]) -> None:
        self.objects = objects
        self.numbers = {id(each): number for number, each in enumerate(objects)}


_NONE = Definitions()
_definitions = ContextVar("definitions", default=_NONE)  # of the message that is at work


def _defined(number: int) -> Any:
    return _definitions.get().objects[number]


class _Pieces(list[Any]):
    """Pickle hands long bytes to its file as they are, so this saves a copy of them."""

    write = list.append


class Pickler(pickling.Pickler):
    """For one value. `pieces` are its pickle, and `buffers` what was left out of that."""

    def __init__(self, *, apart: bool = True) -> None:
        self.pieces: list[Any] = _Pieces()
        self.buffers: list[memoryview] = []
        self._stand_ins: dict[int, tuple[Any, memoryview]] = {}
        self._numbers = _definitions.get().numbers
        self._apart = apart
        self._ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
        # Not a method: that cycle would keep the value alive until a collection.
        callback = _collector(self.buffers, self._stand_ins) if apart else None
        super().__init__(self.pieces, protocol=5, buffer_callback=callback)

    def pack(self, value: Any, definitions: Definitions = _NONE) -> "Pickler":
        self._numbers = definitions.numbers
        before = _definitions.set(definitions)
        try:
            self.dump(value)
        finally:
            _definitions.reset(before)
        return self

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is self._ndarray:
            return self._array(value)
        if (number := self._numbers.get(id(value))) is not None:
            return _defined, (number,)
        if kind is CodeType:  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if (torch := sys.modules.get("torch")) and issubclass(kind, getattr(torch, "Tensor", ())):
            return self._tensor(value, torch)
        if (arrow := sys.modules.get("pyarrow")) and issubclass(kind, getattr(arrow, "Array", ())):
            # A slice would bring all that it was cut from.
            if value.get_total_buffer_size() > 2 * value.nbytes + 1024:
                return arrow.concat_arrays([value]).__reduce_ex__(5)
            return NotImplemented
        return super().reducer_override(value)

    def _array(self, array: Any) -> Any:
        """NumPy's own way is slower to load, keeps it read-only, and copies a view twice."""
        dtype = array.dtype
        if dtype.kind not in "biufcmMSUV" or dtype.hasobject or not dtype.itemsize:
            return NotImplemented
        if array.flags.fnc:
            data = self._writable(array.T)
            return self._ndarray, (array.shape, dtype, data, 0, None, "F")
        return self._ndarray, (array.shape, dtype, self._writable(array))

    def _writable(self, array: Any) -> Any:
        """What arrives as a writable buffer with the array's bytes, in C order."""
        if array.nbytes < SMALL_BYTES or not self._apart:
            return bytearray(array.tobytes())
        stand_in = pickle.PickleBuffer(bytearray())  # pickle would mark the real one as read-only
        self._stand_ins[id(stand_in)] = stand_in, array.ravel().view("u1").data
        return stand_in

    def _tensor(self, tensor: Any, torch: Any) -> Any:
        """torch's own way copies the whole storage that a view is of, several times."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return NotImplemented
        size, stored = tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes()
        if not size or size > stored or isinstance(tensor, torch.nn.Parameter):  # it wraps another
            return NotImplemented if size or not stored else _compacted(tensor)
        if type(tensor) is not torch.Tensor or not tensor.is_cpu or vars(tensor):
            return _compacted(tensor) if 2 * size <= stored else NotImplemented
        dense = tensor.detach().resolve_conj().resolve_neg()
        if not dense.is_contiguous() and torch.empty_like(dense).stride() != dense.stride():
            dense = dense.contiguous()
        memory = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        layout = (dense.dtype, tuple(dense.shape), dense.stride(), tensor.requires_grad)
        return _tensor_over, (self._writable(memory), *layout)


def _collector(
    buffers: list[memoryview], stand_ins: dict[int, tuple[Any, memoryview]]
) -> Callable[[pickle.PickleBuffer], bool]:
    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        view = stand_ins[id(buffer)][1] if id(buffer) in stand_ins else buffer.raw()
        if view.nbytes >= SMALL_BYTES:
            buffers.append(view)
        return view.nbytes < SMALL_BYTES

    return stays_inside


def _compacted(tensor: Any) -> Any:
    copy = tensor.detach().clone().as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
    vars(copy).update(vars(tensor))
    return copy.__reduce_ex__(5)


def _tensor_over(data: Any, dtype: Any, shape: Any, strides: Any, requires_grad: bool) -> Any:
    flat = sys.modules["torch"].frombuffer(data, dtype=dtype)
    return flat.as_strided(shape, strides).detach().requires_grad_(requires_grad)


def dumps(value: Any) -> bytes:
    """One plain pickle, which may lie inside a message."""
    (pickler := Pickler(apart=False)).dump(value)
    return b"".join(pickler.pieces)


def loads(data: Any, buffers: Iterable[Any], definitions: Definitions = _NONE) -> Any:
    before = _definitions.set(definitions)
    try:
        if len(data) > LONG_BYTES:
            return pickle.load(_Reader(data), buffers=buffers)
        return pickle.loads(data, buffers=buffers)
    finally:
        _definitions.reset(before)


class _Reader:
    """`pickle.loads` keeps the GIL to its end. With each call of this, other threads get a turn."""

    def __init__(self, data: Any) -> None:
        self._data, self._position = memoryview(data), 0

    def read(self, count: int) -> bytes:
        return self._next(count).tobytes()

    def readinto(self, target: Any) -> int:
        target[:] = self._next(len(target))
        return len(target)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("protocol 5 has no lines")

    def _next(self, count: int) -> memoryview:
        self._position += count
        return self._data[self._position - count : self._position]


# For Ray and users' executors, whose own picklers move the values. A value that cannot be loaded
# then fails its own call, in `open`, and does not break their worker.


class Pickled(NamedTuple):
    data: Any
    buffers: Sequence[Any]

    @classmethod
    def of(cls, value: Any) -> "Pickled":
        packed = Pickler().pack(value)
        return cls(b"".join(packed.pieces), packed.buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        """Ray moves arrays without a copy."""
        if not self.buffers:
            return Pickled, (self.data, ())
        import numpy as np  # a worker starts sooner without it

        return Pickled, (self.data, [np.frombuffer(each, np.uint8) for each in self.buffers])

    @property
    def is_long(self) -> bool:
        to_copy = sum(len(each) for each in self.buffers if memoryview(each).readonly)
        return len(self.data) + to_copy > LONG_BYTES

    def open(self) -> Any:
        # Ray's own arrays are read-only, and each would pin the whole reply in its object store.
        own = [each.copy() if memoryview(each).readonly else each for each in self.buffers]
        return loads(self.data, own)


class Payload:
    """Pickled only if an executor sends it away, so a pool of threads copies nothing."""

    is_long = False

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Pickled.of(self._value).__reduce__()

    def open(self) -> Any:
        return self._value
