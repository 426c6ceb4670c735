"""The stage that moves tensors to a device, ahead of the reader."""

from collections.abc import Mapping
from functools import cache, partial
from time import monotonic
from typing import Any, ClassVar

import torch

from aiodata.arguments import AUTOTUNE
from aiodata.elements.structure import map_instances
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.buffered import RelayStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Stage, runs
from aiodata.engine.tasks.threads import join, settled
from aiodata.options import Options
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.passing import Prefetch, Relay
from aiodata.plan.optimizer.rule import loses_read_ahead
from aiodata.storage.calls import DaemonThread

_ELEMENTS_AHEAD = 2


def to_device(plan: Node, device: torch.device) -> Node:
    name = plan.name
    if not loses_read_ahead(plan):  # so that the next element is made during a copy
        plan = Prefetch(inputs=(plan,), size=AUTOTUNE)
    return ToDevice(inputs=(plan,), size=_ELEMENTS_AHEAD, device=device, name=name)


@plan_node
class ToDevice(Relay):
    """As with any relay, auto_shard goes ahead of it and a checkpoint does not know of it.

    So restored elements pass through it again, and reach the device of whoever resumes them.
    """

    kind = "to_device"
    declares = Relay.declares | Trait.CONCURRENT
    is_parallel: ClassVar[bool] = True  # auto_shard warns if every worker would copy everything

    device: torch.device
    reader_stream: Any = None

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
        self._device = node.device
        self._moving: Chunk = []
        self._mover = _Mover(node.device, node.reader_stream)

    async def pull(self, want: int, stage: Stage | None = None) -> Chunk:
        self._moving = chunk = await super().pull(1, stage)
        if chunk and not _is_on(self._device, element := self.value(chunk[0])):
            chunk = self.replaced(chunk, [await self._mover.move(element)])
        self._moving = []
        return chunk

    async def release(self) -> None:
        await super().release()
        await self._mover.stop()

    def state(self, snapshot: Snapshot) -> None:
        super().state(snapshot)
        snapshot.hold(self.upstream, self._moving)
        if held := snapshot.waiting.get(self.node.key):  # a later prefetch's elements too
            snapshot.blocking_steps.append(partial(_bring_back, held))


class _Mover:
    """One thread for all moves: torch starts a new team of copying threads for each new caller."""

    def __init__(self, device: torch.device, reader_stream: Any) -> None:
        self._device = device
        self._reader_stream = reader_stream
        self._copier: _CudaCopier | None = None
        self._busy = False
        self._calls = DaemonThread("to_device")

    async def move(self, element: Any) -> Any:
        self._busy = True
        await settled(moved := self._calls.submit(self._moved, element))
        self._busy = False
        return moved.result()

    async def stop(self) -> None:
        if (thread := self._calls.thread) is not None:
            self._calls.shutdown()
            await join(thread, busy=self._busy, told_at=monotonic())

    def _moved(self, element: Any) -> Any:
        if self._device.type != "cuda":
            return map_instances(torch.Tensor, lambda tensor: tensor.to(self._device), element)
        self._copier = self._copier or _CudaCopier(self._device, self._reader_stream)
        return self._copier.copy(element)


@cache
def _side_stream(index: int) -> Any:
    """One for all passes, since the allocator reuses memory only on the stream that it is of."""
    cuda: Any = torch.cuda
    return cuda.Stream(index)


class _CudaCopier:
    def __init__(self, device: torch.device, reader_stream: Any) -> None:
        cuda: Any = torch.cuda
        self._stream = _side_stream(device.index or 0)
        self._device = self._stream.device
        self._done = cuda.Event(blocking=True)  # the waiting thread sleeps, and does not spin
        self._readers = {cuda.default_stream(self._device), reader_stream} - {None}

    def copy(self, element: Any) -> Any:
        """Returns once the data has arrived, so that no reader needs to wait for the stream."""
        with torch.cuda.device(self._device):
            moved = map_instances(torch.Tensor, self._start_copy, element)
            self._done.record(self._stream)
            self._done.synchronize()
        return moved

    def _start_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            moved = tensor.to(self._device)
            if moved is not tensor:
                torch.cuda.current_stream().synchronize()
            return moved
        if not tensor.is_pinned():
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(self._stream):
            moved = tensor.to(self._device, non_blocking=True)
        # Else a later copy could overwrite a dropped batch that queued kernels have yet to read.
        for stream in self._readers:
            moved.record_stream(stream)
        return moved


def _is_on(device: torch.device, element: Any) -> bool:
    devices: set[torch.device] = set()
    map_instances(torch.Tensor, lambda tensor: devices.add(tensor.device), element)
    return devices <= {device}


def _bring_back(held: list[Any]) -> None:
    held[:] = map_instances(torch.Tensor, lambda tensor: tensor.cpu(), held)
