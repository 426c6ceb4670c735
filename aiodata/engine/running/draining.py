"""A drain: the sources stop, and what they have given goes on to the consumer.

`Run.drain` begins it. A source that is asked for more then ends, in `Stage.take`. This file wakes
those that wait, and after the timeout cancels what still runs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeGuard

import anyio

from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Run, Suspended
from aiodata.engine.core.stage import Stage

_FLUSH_SECONDS = 0.02  # after the timeout, how long each stage gets to pass on its elements
_BRANCH_DELAY_SECONDS = 0.1  # the same for a route's source, before a branch is cut off


async def drain(root: BufferedStage | None, timeout: float) -> None:
    if root is None:
        return
    run = root.run
    run.call_ended.notify()  # a checkpoint that waits for calls gives up
    for stage in root.tree():
        stage.drain()
    if timeout == math.inf:
        return
    await anyio.sleep(timeout)
    if run.suspends:  # the last checkpoint has the inputs of the calls that still run
        root.channel.close(Suspended())
        run.call_ended.notify()
        return
    stages = list(root.tree())
    for stage in stages:  # first, since a reader may let go of a stage once that has ended
        stage.was_cut_off |= _can_cut(stage) or any(each.was_cut_off for each in stage.children())
    for stage in stages:
        if _can_cut(stage):
            _count_cut_off(stage)
            stage.cancel()
            # Its reader would wait for this clean-up too, and spend its own time on that.
            await stage.end_early()
            await anyio.sleep(_FLUSH_SECONDS)


def _can_cut(stage: Stage) -> TypeGuard[BufferedStage]:
    """Cutting an inner dataset would make the element that it came from look finished."""
    return isinstance(stage, BufferedStage) and not (stage.context.path or stage.channel.closed)


def _count_cut_off(stage: Stage) -> None:
    """For a stage whose tasks are about to be cancelled, and the stages that run in them."""
    if not stage.finished and (count := stage.in_work()) > 0:
        stage.meter.count("cut_off", count)
    for above in stage.inputs:
        if not isinstance(above, BufferedStage):
            _count_cut_off(above)


class LinkedDrains:
    """The pipelines of a route's source and branches. Draining one drains them all."""

    def __init__(self, source: Run) -> None:
        self._source = source
        self._listeners: dict[Run, Callable[[float], None]] = {}
        self._timeout: float | None = None
        self.join(source)

    def join(self, run: Run) -> None:
        self._listeners[run] = partial(self._spread, run)
        run.drain_listeners.append(self._listeners[run])
        if self._timeout is not None:
            self._drain(run, self._timeout)
        elif run.draining:
            self._spread(run, math.inf)

    def _spread(self, origin: Run, timeout: float) -> None:
        if self._timeout is None or timeout < self._timeout:  # or else it is an echo
            self._timeout = timeout
            for run in list(self._listeners):
                if run is not origin:
                    self._drain(run, timeout)

    def _drain(self, run: Run, timeout: float) -> None:
        run.drain(timeout + (0 if run is self._source else _BRANCH_DELAY_SECONDS))

    def close(self) -> None:
        while self._listeners:
            run, listener = self._listeners.popitem()
            run.drain_listeners.remove(listener)
