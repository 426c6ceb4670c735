"""Copies tensors to a GPU, where possible without a copy on the host.

Only pinned memory moves at the bus's full speed. A batch is stacked there, or arrives in a worker's
shared memory, which is pinned once. Anything else is first copied there, small tensors together.
"""

import threading
import weakref
from functools import cache
from typing import Any

import numpy as np
import torch

from aiodata.elements.structure import map_instances
from aiodata.engine.tasks.threads import start_call
from aiodata.workers.memory import Block, block_at

_LARGE_BYTES = 1 << 20  # a smaller batch is copied in less time than it takes to hand it on
_SMALL_BYTES = 256 << 10
_HALVED_BYTES = 4 << 20  # one thread copies no faster than a plain `.cuda()` does
_SERIAL_ITEMS = 32768  # torch copies more than these on all its threads
_PORTABLE = 1  # cudaHostRegister's flag: pinned for every device
_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_OF_NUMPY = {torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64}
_OF_NUMPY |= {torch.float16, torch.float32, torch.float64}

_cuda: Any = torch.cuda
_transferring = threading.RLock()  # no block is unpinned while a transfer may read it
_tried: weakref.WeakSet[Block] = weakref.WeakSet()


def pinned_memory(device: torch.device, size: int) -> Any:
    """For `allocating_with`. torch keeps the memory of a dropped batch for the next one."""
    if size < _LARGE_BYTES:
        return None
    try:
        with _cuda.device(device.index or 0):
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
    except Exception:  # if there is no such device, the transfer says so
        return None


@cache
def _side_stream(index: int) -> Any:
    """One for all passes, since the allocator reuses memory only on the stream that it is of."""
    return _cuda.Stream(index)


class CudaCopier:
    def __init__(self, device: torch.device, reader_stream: Any) -> None:
        self._stream = _side_stream(device.index or 0)
        self._device = self._stream.device
        self._done = _cuda.Event(blocking=True)  # the waiting thread sleeps, and does not spin
        self._readers = {_cuda.default_stream(self._device), reader_stream} - {None}

    def copy(self, element: Any) -> Any:
        """Returns once the data has arrived.

        So no reader needs to wait for the stream, and the element's memory may be used again.
        """
        with _transferring, _cuda.device(self._device):
            try:
                tensors: list[torch.Tensor] = []
                map_instances(torch.Tensor, tensors.append, element)
                moved = iter(self._start_copies(tensors))
                return map_instances(torch.Tensor, lambda _: next(moved), element)
            finally:
                self._done.record(self._stream)
                self._done.synchronize()

    def _start_copies(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Small tensors of one dtype share a transfer. Each call of torch's lets go of the GIL,
        and a trainer that launches small kernels then waits for it."""
        small: dict[torch.dtype, list[int]] = {}
        moved = list(tensors)
        for at, tensor in enumerate(tensors):
            if _is_small(tensor):
                small.setdefault(tensor.dtype, []).append(at)
            else:
                moved[at] = self._start_copy(tensor)
        for dtype, places in small.items():
            arrays = [tensors[at].numpy() for at in places]
            sizes = [array.size for array in arrays]
            staged = torch.empty(sum(sizes), dtype=dtype, pin_memory=True)
            np.concatenate(arrays, None, out=staged.numpy())
            # Unlike other views, one of these can be changed without autograd's blaming the rest.
            parts = self._start_copy(staged).unsafe_split_with_sizes(sizes)
            for at, array, part in zip(places, arrays, parts, strict=True):
                moved[at] = part if array.ndim == 1 else part.view(array.shape)
        return moved

    def _start_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            moved = tensor.to(self._device)
            if moved is not tensor:
                _cuda.current_stream().synchronize()
            return moved
        _pin_shared_memory(tensor, self._device)
        if not (tensor.is_pinned() and _is_dense(tensor)):
            tensor = _copied(tensor, torch.empty_like(tensor, pin_memory=True))
        with _cuda.stream(self._stream):
            moved = tensor.to(self._device, non_blocking=True)
        # Else a later copy could overwrite a dropped batch that queued kernels have yet to read.
        for stream in self._readers:
            moved.record_stream(stream)
        return moved


def _is_small(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.dtype not in _OF_NUMPY or tensor.requires_grad:
        return False
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    return (
        is_plain
        and 0 < tensor.nbytes <= _SMALL_BYTES
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it fills its memory, in any order. If not, torch would copy it on the host."""
    if tensor.is_contiguous():
        return True
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return bool(tensor.permute(by_stride).is_contiguous())


def _pin_shared_memory(tensor: torch.Tensor, device: torch.device) -> None:
    """Pinning costs more than one copy, so it waits until a block has come a second time."""
    block = block_at(tensor.untyped_storage().data_ptr())
    if block is None or block.arrivals < 2 or block in _tried:
        return
    _tried.add(block)

    def pin() -> bool:
        with _cuda.device(device):
            return not int(_cuda.cudart().cudaHostRegister(block.address, block.size, _PORTABLE))

    def unpin(_: object) -> None:
        with _transferring, _cuda.device(device):
            _cuda.cudart().cudaHostUnregister(block.address)

    # CUDA remembers a failure for each thread, and torch would blame it on that thread's next call.
    if start_call("pin", pin).result():
        block.retired.add_done_callback(unpin)


def _copied(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """`target.copy_(source)`, without the threads of OpenMP, which spin on every core."""
    is_plain = type(source) is torch.Tensor and not (source.requires_grad or source.is_quantized)
    if not is_plain or source.numel() <= _SERIAL_ITEMS or source.is_conj() or source.is_neg():
        return target.copy_(source)
    bits = _BY_SIZE[source.element_size()]  # NumPy lacks some of torch's types
    into, out_of = target.view(bits).numpy(), source.view(bits).numpy()
    if into.nbytes < _HALVED_BYTES:
        np.copyto(into, out_of)
        return target
    axis = max(range(into.ndim), key=lambda axis: (into.shape[axis] > 1, into.strides[axis]))
    first, second = zip(*(np.array_split(each, 2, axis) for each in (into, out_of)), strict=True)
    other = start_call("copy", np.copyto, *second)
    np.copyto(*first)
    other.result()
    return target
