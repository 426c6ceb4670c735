"""The stage that moves tensors to a device, ahead of the reader."""

from collections.abc import Mapping
from functools import partial
from time import monotonic
from typing import Any, ClassVar

import torch

from aiodata.arguments import AUTOTUNE
from aiodata.elements.allocator import allocating_with
from aiodata.elements.structure import map_instances
from aiodata.engine.core.buffered import RelayStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Stage, runs
from aiodata.engine.tasks.threads import join, settled
from aiodata.integrations.torch.cuda import CudaCopier, pinned_memory
from aiodata.options import Options
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.batch import Batching
from aiodata.plan.nodes.passing import Prefetch, Relay
from aiodata.plan.optimizer.rule import loses_read_ahead
from aiodata.plan.tree import past_transparent, walk
from aiodata.storage.calls import DaemonThread

_ELEMENTS_AHEAD = 2
_MOST_AHEAD = 32
_AHEAD_BYTES = 2 << 20
_KEEP_NOTHING = ("auto_shard", "repeat", "shard", "skip", "take")


def to_device(plan: Node, device: torch.device) -> Node:
    """`plan` ends with the stage that makes tensors."""
    name = plan.name
    pins = device.type == "cuda" and _only_batches_at_its_end(plan.input)
    if not (loses_read_ahead(plan) or _works_ahead(plan.input)):
        # So that the next element is made during a copy.
        plan = Prefetch(inputs=(plan,), size=AUTOTUNE)
    return ToDevice(inputs=(plan,), size=_ELEMENTS_AHEAD, device=device, pins=pins, name=name)


def _works_ahead(plan: Node) -> bool:
    return past_transparent(plan).kind == "distribute"


def _only_batches_at_its_end(plan: Node) -> bool:
    """Other batches never reach the device, or may be kept in far more than should be pinned."""
    while plan.has(Trait.TRANSPARENT) or plan.kind in _KEEP_NOTHING:
        plan = plan.input
    return isinstance(plan, Batching) and sum(isinstance(n, Batching) for n in walk(plan)) == 1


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
        self._device = node.device
        self._allocate = partial(pinned_memory, node.device) if node.pins else None
        self._moving: Chunk = []
        self._mover = _Mover(node.device, node.reader_stream)
        self._reads_ahead = not loses_read_ahead(node)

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
            chunk = self.replaced(chunk, await self._mover.move(elements))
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
    """One thread for all moves: torch starts a new team of threads for each new caller."""

    def __init__(self, device: torch.device, reader_stream: Any) -> None:
        self._device = device
        self._reader_stream = reader_stream
        self._copier: CudaCopier | None = None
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
        self._copier = self._copier or CudaCopier(self._device, self._reader_stream)
        return self._copier.copy(element)


def _is_on(device: torch.device, element: Any) -> bool:
    devices: set[torch.device] = set()
    map_instances(torch.Tensor, lambda tensor: devices.add(tensor.device), element)
    return devices <= {device}


def _bring_back(held: list[Any]) -> None:
    held[:] = map_instances(torch.Tensor, lambda tensor: tensor.cpu(), held)
