"""The resource of a map whose calls run in this process."""

from collections.abc import Callable
from typing import Any

import anyio

from aiodata.engine.calls.pool.resources import LEAVING_SECONDS, CallWithResource, entered
from aiodata.engine.core.stage import Stage
from aiodata.engine.failures import blame
from aiodata.errors import AiodataError
from aiodata.plan.nodes.calls import Call


class LocalResource:
    """One task enters and leaves it, as a task group inside it needs.

    All passes of a stage share it until the pipeline closes. That of an inner dataset ends with
    that dataset, or there would be no bound on how many are open.
    """

    def __init__(self, stage: Stage, node: Call, make: Callable[[], Any]) -> None:
        self.call = CallWithResource(node.fn)
        self._run = stage.run
        self._node = node
        self._make = make
        self._lasts = not stage.context.path
        self._users: set[Stage] = set()
        self._scope: anyio.CancelScope | None = None
        self._is_entered = self._is_over = False
        self._failure: BaseException | None = None

    async def acquire(self, user: Stage) -> None:
        run = self._run
        self._users.add(user)
        if self._scope is None:
            self._scope = anyio.CancelScope(shield=True)
            run.group.start_soon(self._keep, self._scope)
            run.group.start_soon(self._interrupt_entry, self._scope)
        await run.changed.wait(self._has_answer)
        if self._failure is not None:
            raise self._failure
        if self._is_over:  # the pipeline is closing, and will cancel this
            await anyio.sleep_forever()

    async def release(self, user: Stage) -> None:
        self._users.discard(user)
        self._run.changed.notify()
        if self._scope is not None and not (self._lasts or self._users):
            await self._run.changed.wait(lambda: self._is_over)

    def _has_answer(self) -> bool:
        return self._is_entered or self._is_over

    def _is_unwanted(self) -> bool:
        return self._run.stopping or not (self._lasts or self._users)

    async def _interrupt_entry(self, scope: "anyio.CancelScope") -> None:
        await self._run.changed.wait(lambda: self._has_answer() or self._is_unwanted())
        if not self._is_entered:
            scope.cancel()

    async def _keep(self, scope: "anyio.CancelScope") -> None:
        run = self._run
        try:
            # A cancelled scope stays so, and an entry may end well all the same.
            with scope, anyio.CancelScope() as entry:
                async with entered(self._make()) as self.call.resource:
                    self._is_entered = entry.shield = True
                    run.changed.notify()
                    await run.changed.wait(self._is_unwanted)
                    with anyio.move_on_after(LEAVING_SECONDS):  # cancelled calls may still use it
                        await run.changed.wait(lambda: not self._users)
                    entry.deadline = anyio.current_time() + LEAVING_SECONDS
            if entry.cancel_called:
                raise AiodataError(f"a resource did not exit within {LEAVING_SECONDS:g} s")
        except Exception as error:
            self._failure = blame(error, self._node)
            if self._is_entered:
                run.abort(self._failure)
        finally:
            self.call.resource, self._is_over = None, True
            run.changed.notify()
