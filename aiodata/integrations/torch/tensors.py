"""to_torch: arrays become tensors, and move to a device ahead of the reader."""

from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any, ClassVar

import numpy as np
import torch

from aiodata.arguments import AUTOTUNE
from aiodata.dataset import Dataset
from aiodata.elements.allocator import allocating_with
from aiodata.elements.structure import map_instances
from aiodata.engine.calls.inline import SequentialStage
from aiodata.engine.core.buffered import RelayStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Stage, runs
from aiodata.engine.tasks.threads import join, settled
from aiodata.integrations.torch.cuda import CudaCopier, pinned_memory
from aiodata.options import Options
from aiodata.plan.functions import Function
from aiodata.plan.node import Node, Trait, past_transparent, walk
from aiodata.plan.nodes.batch import Batching
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.passing import Prefetch, Relay
from aiodata.plan.optimizer import loses_read_ahead
from aiodata.storage.calls import DaemonThread

_ELEMENTS_AHEAD = 2
_MOST_AHEAD = 32
_AHEAD_BYTES = 2 << 20
_KEEP_NOTHING = ("auto_shard", "repeat", "shard", "skip", "take")
# By kind and size, since NumPy has several names for one type, and torch knows only some.
_SIZES = {"b": (1,), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8, 16)}
_DTYPES = {(kind, size): np.dtype(f"{kind}{size}") for kind in _SIZES for size in _SIZES[kind]}
_USUAL = "?bBhilefd"


class _ToTensors(Map):
    kind = "to_torch"
    stands_alone = has_key_or_resource = True  # it shares memory, so threads would only slow it

    def traits(self) -> Trait:
        return super().traits() | Trait.SELECTS  # whoever keeps a tensor keeps the array


@runs(_ToTensors)
class _ToTensorsStage(SequentialStage):
    gives_users_objects = False


def to_torch(
    device: torch.device | str | int | None = None, *, name: str | None = None
) -> Callable[[Dataset[Any]], Dataset[Any]]:
    """For `Dataset.apply`: NumPy values become tensors that share their memory.

    With a `device`, a thread moves them there, two elements or 2 MiB ahead of the reader;
    for CUDA from pinned memory, on a stream of its own. A large batch needs no copy on the host
    if it comes straight from `batch` or from a worker process.

    >>> list(Dataset.range(4).batch(2).apply(to_torch()))
    [tensor([0, 1]), tensor([2, 3])]
    """
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int | None):
        raise TypeError(
            f"device must be a torch.device, its name or None, got {device!r}; "
            "the call is ds.apply(to_torch())"
        )
    try:
        target = None if device is None else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must name a torch device, got {device!r}: {error}") from error

    def apply(ds: Dataset[Any]) -> Dataset[Any]:
        convert = Function(given=_as_tensors, call=_as_tensors, stateless=True)
        plan: Node = _ToTensors(inputs=(ds._node,), fn=convert, name=name)
        if target is None:
            return Dataset(plan)
        pins = target.type == "cuda" and _only_batches_at_its_end(ds._node)
        if not (loses_read_ahead(plan) or past_transparent(ds._node).kind == "distribute"):
            plan = Prefetch(inputs=(plan,), size=AUTOTUNE)  # to make the next one during a copy
        return Dataset(
            ToDevice(inputs=(plan,), size=_ELEMENTS_AHEAD, device=target, pins=pins, name=name)
        )

    return apply


def _as_tensors(element: Any) -> Any:
    return map_instances((np.ndarray, np.generic), _as_tensor, element)


def _as_tensor(leaf: Any) -> Any:
    if (
        type(leaf) is np.ndarray
        and leaf.flags.carray
        and leaf.dtype.char in _USUAL
        and leaf.dtype.isnative
    ):
        return torch.from_numpy(leaf)
    if hasattr(leaf, "mask"):  # a tensor would lose a masked array's mask
        return leaf
    array = np.asarray(leaf)
    if array.dtype.type.__module__ == "ml_dtypes":
        return _from_ml_dtype(leaf)
    if (dtype := _DTYPES.get((array.dtype.kind, array.dtype.itemsize))) is None:
        return leaf
    shareable = (
        array.flags.writeable
        and array.flags.aligned
        and array.dtype.isnative
        and all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)
    )
    return torch.from_numpy((array if shareable else array.astype(dtype, order="C")).view(dtype))


def _from_ml_dtype(leaf: Any) -> Any:
    """bfloat16 and the 8-bit floats, which have the same names and bits in torch."""
    name = leaf.dtype.name
    if not name.startswith(("bfloat16", "float8")) or (dtype := vars(torch).get(name)) is None:
        return leaf
    return _as_tensor(np.asarray(leaf).view(f"i{leaf.dtype.itemsize}")).view(dtype)


def _only_batches_at_its_end(plan: Node) -> bool:
    """Other batches never reach the device, or may be kept in far more than should be pinned."""
    while plan.has(Trait.TRANSPARENT) or plan.kind in _KEEP_NOTHING:
        plan = plan.input
    return isinstance(plan, Batching) and sum(isinstance(n, Batching) for n in walk(plan)) == 1


class ToDevice(Relay):
    """As with any relay, auto_shard goes ahead of it and a checkpoint does not know of it.

    So restored elements pass through it again, and reach the device of whoever resumes them.
    """

    kind = "to_device"
    declares = Relay.declares | Trait.CONCURRENT
    is_parallel: ClassVar[bool] = True  # auto_shard warns if every worker would copy everything

    device: torch.device
    reader_stream: Any = None
    pins: bool = False  # the batches before it are stacked in pinned memory

    def tuning(self) -> Mapping[str, Any]:
        return {"device": self.device}

    def configured(self, options: Options) -> Node:
        # The current device and stream belong to a thread, and this is the one that opens.
        if self.device.type != "cuda" or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call, unused-ignore]
            return self
        stream = torch.cuda.current_stream(self.device)
        return self.changed(device=stream.device, reader_stream=stream)


@runs(ToDevice)
class _ToDeviceStage(RelayStage):
    def __init__(self, node: ToDevice, context: Context) -> None:
        super().__init__(node, context)
        self._device, self._reader_stream = node.device, node.reader_stream
        self._allocate = partial(pinned_memory, node.device) if node.pins else None
        self._reads_ahead = not loses_read_ahead(node)
        self._moving: Chunk = []
        # One for all moves: torch starts a new team of threads for each new caller.
        self._mover = DaemonThread("to_device")
        self._is_busy = False
        self._copier: CudaCopier | None = None

    def capacity(self) -> int:
        """Small elements are moved several at a time."""
        fitting = _AHEAD_BYTES // (self.meter.element_bytes or _AHEAD_BYTES)
        return max(min(fitting, _MOST_AHEAD) * self._reads_ahead, _ELEMENTS_AHEAD)

    def room(self) -> int:
        capacity, held = self.capacity(), len(self.channel.items)
        return capacity - held if 2 * held <= capacity else 0

    async def pull(self, want: int, stage: Stage | None = None) -> Chunk:
        with allocating_with(self._allocate):  # the tasks of earlier stages start in here
            self._moving = chunk = await super().pull(min(want, self.capacity() // 2), stage)
        if chunk and not _is_on(self._device, elements := self.values(chunk)):
            self._is_busy = True
            await settled(moved := self._mover.submit(self._moved, elements))
            self._is_busy = False
            chunk = self.replaced(chunk, moved.result())
        self._moving = []
        return chunk

    def _moved(self, element: Any) -> Any:
        if self._device.type != "cuda":
            return map_instances(torch.Tensor, lambda tensor: tensor.to(self._device), element)
        self._copier = self._copier or CudaCopier(self._device, self._reader_stream)
        return self._copier.copy(element)

    async def release(self) -> None:
        await super().release()
        if (thread := self._mover.thread) is not None:
            self._mover.shutdown()
            await join(thread, busy=self._is_busy, told_at=monotonic())

    def state(self, snapshot: Snapshot) -> None:
        super().state(snapshot)
        snapshot.hold(self.upstream, self._moving)
        if held := snapshot.waiting.get(self.node.key):  # a later prefetch's elements too
            snapshot.blocking_steps.append(partial(_bring_back, held))


def _is_on(device: torch.device, element: Any) -> bool:
    devices: set[torch.device] = set()
    map_instances(torch.Tensor, lambda tensor: devices.add(tensor.device), element)
    return devices <= {device}


def _bring_back(held: list[Any]) -> None:
    held[:] = map_instances(torch.Tensor, lambda tensor: tensor.cpu(), held)
