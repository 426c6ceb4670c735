"""Taking a checkpoint of a running pipeline."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from aiodata.codec import values
from aiodata.codec.registry import BY_CLASS, UnsupportedValue
from aiodata.elements.structure import IMMUTABLE, detach, field_names, is_tensor_type, kind_of
from aiodata.engine.checkpoint.manifest import stand_ins, write_checkpoint
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Run
from aiodata.engine.core.resharding import Passes
from aiodata.engine.core.snapshot import Snapshot, needs_pickle
from aiodata.engine.stages.positions import LastBufferStage
from aiodata.engine.stages.signing import with_moved_paths
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, State, refuse_unresumable
from aiodata.plan.placing import last_node

# About 5 ms of the loop's time, in units of copying one small container.
_BUDGET = 10_000
_ITEMS_A_UNIT = 16
_BYTES_A_UNIT = 2048


class _NotCheap(Exception):
    pass


def quick_copy(snapshot: Snapshot) -> Snapshot | None:
    """None if it is too large, or holds an object that might change and cannot be copied."""
    copier = _Copier()
    try:
        twin = Snapshot(copier.copy(snapshot.plain), allow_pickle=snapshot.allow_pickle)
    except (_NotCheap, RecursionError):
        return None
    for step in snapshot.blocking_steps:  # each fills in a part of the state that it was given
        if not isinstance(step, partial):
            return None
        arguments = [copier.twins.get(id(argument), argument) for argument in step.args]
        twin.blocking_steps.append(partial(step.func, *arguments, **step.keywords))
    return twin


class _Copier:
    def __init__(self) -> None:
        self.twins: dict[int, Any] = {}
        self._left = _BUDGET

    def _spend(self, units: int) -> None:
        self._left -= 1 + units
        if self._left < 0:
            raise _NotCheap

    def copy(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls is dict or cls is list:
            self._spend(len(value) // _ITEMS_A_UNIT)
            parts = self._all(value.values() if cls is dict else value)
            twin = self.twins[id(value)] = (
                dict(zip(value, parts, strict=True)) if cls is dict else parts
            )
            return twin
        if cls is tuple or kind_of(cls) == "namedtuple":
            self._spend(len(value) // _ITEMS_A_UNIT)
            return tuple.__new__(cls, self._all(value))
        if (cls is np.ndarray and not value.dtype.hasobject) or is_tensor_type(cls):
            self._spend(value.nbytes // _BYTES_A_UNIT)
            return detach(value)
        if cls is set or cls is bytearray:
            self._spend(len(value) // _ITEMS_A_UNIT)
            return value.copy()
        self._spend(0)
        if kind_of(cls) == "dataclass":
            twin = copy.copy(value)
            for name in field_names(cls):
                if hasattr(value, name):
                    object.__setattr__(twin, name, self.copy(getattr(value, name)))
            return twin
        if cls.__hash__ in (None, object.__hash__):  # what hashes by its value does not change
            # The engine's own wrappers are copied as the codec would take them apart.
            if (codec := BY_CLASS.get(cls)) is None or not cls.__module__.startswith("aiodata."):
                raise _NotCheap
            return codec.from_plain(self.copy(codec.to_plain(value)))
        return value

    def _all(self, parts: Any) -> list[Any]:
        return [part if type(part) in IMMUTABLE else self.copy(part) for part in parts]


@dataclass(eq=False)
class CheckpointRequest:
    allow_pickle: bool
    wait: bool  # for running calls; else those that can be made again are saved by their inputs
    on_snapshot: Callable[[], Callable[[], None]]  # gives the `on_delivery` for that moment
    on_delivery: Callable[[], None] = lambda: None
    withdrawn: bool = False  # its caller was cancelled or interrupted


def _is_drained(run: Run) -> bool:
    """If so, a source that was stopped would be saved as one that has ended."""
    return run.draining and not run.suspends


@dataclass(eq=False, repr=False)
class Checkpointer:
    nodes: dict[int, Node]
    epoch: int
    later_epochs: Passes  # begun by old workers before a change of the worker count
    header: Callable[[], State]  # what identifies the pipeline and its files; may block
    _knows_files = False

    @cached_property
    def _stand_ins(self) -> dict[str, str]:
        return stand_ins(self.nodes)

    def refuse_if_impossible(self, run: Run) -> None:
        refuse_unresumable(self.nodes)
        if _is_drained(run):
            raise CheckpointError("a drained pipeline has no checkpoint; take it before drain()")

    async def take(self, root: BufferedStage, request: CheckpointRequest) -> bytes:
        run = root.run

        def is_calling() -> bool:
            waits = request.wait and not (run.draining and root.channel.closed)
            return run.calls > 0 or (waits and any(stage.is_calling() for stage in root.tree()))

        if not self._knows_files:  # this reads from each, and calls need not pause for it
            await in_thread(self.header)
            self._knows_files = True
        snapshot = Snapshot(allow_pickle=request.allow_pickle)
        if isinstance(root, LastBufferStage):  # marks are copies, so the stream need not pause
            self.refuse_if_impossible(run)
            snapshot.add(root)
            return await in_thread(self.encode, snapshot)
        # No call starts until the state is copied or encoded: it might change what that holds.
        run.pauses += 1
        try:
            for stage in root.tree() if request.wait else ():
                stage.finish_begun_call()
            await run.call_ended.wait(
                lambda: request.withdrawn or _is_drained(run) or not is_calling()
            )
            if request.withdrawn:
                raise CheckpointError("nobody waits for this checkpoint any more")
            self.refuse_if_impossible(run)
            snapshot.add(root)
            request.on_delivery = request.on_snapshot()
            if request.wait or (copied := quick_copy(snapshot)) is None:
                return await in_thread(self.encode, snapshot)
        finally:
            run.pauses -= 1
            run.resumed.notify()
        return await in_thread(self.encode, copied)

    def at_end(self, allow_pickle: bool) -> bytes:
        snapshot = Snapshot(allow_pickle=allow_pickle)
        snapshot.ended.append(last_node(self.nodes).key)
        return self.encode(snapshot)

    def encode(self, snapshot: Snapshot) -> bytes:
        for step in snapshot.blocking_steps:
            step()
        epochs = {**self.later_epochs, self.epoch: snapshot.plain}
        if self._stand_ins:
            epochs = with_moved_paths(epochs, self._stand_ins)
        state = {**self.header(), "epoch": self.epoch, "epochs": epochs}
        if self._stand_ins:
            state["stand_ins"] = True
        state["entropy"] = dict(state["entropy"])  # the loop may add to it meanwhile
        try:
            return write_checkpoint(state, snapshot.allow_pickle)
        except UnsupportedValue as error:
            raise self._locate(snapshot, error) from error

    def _locate(self, snapshot: Snapshot, error: UnsupportedValue) -> CheckpointError:
        for key, held in (*snapshot.waiting.items(), *snapshot.states.items()):
            try:
                values.encode(held, allow_pickle=snapshot.allow_pickle)
            except UnsupportedValue:
                if not snapshot.allow_pickle:
                    return needs_pickle(self.nodes[key], error.type_name)
                return CheckpointError(f"cannot store what {self.nodes[key].place} holds: {error}")
        return CheckpointError(f"cannot store the state: {error}")
