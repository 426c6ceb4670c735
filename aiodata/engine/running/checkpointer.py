"""Taking a checkpoint of a running pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from aiodata.codec import values
from aiodata.codec.registry import UnsupportedValue
from aiodata.engine.acks.tickets import Ticket
from aiodata.engine.checkpoint.copying import quick_copy
from aiodata.engine.checkpoint.moved_paths import with_moved_paths
from aiodata.engine.checkpoint.resharding import Passes
from aiodata.engine.checkpoint.snapshot import Snapshot, needs_pickle
from aiodata.engine.checkpoint.stored import refuse_unresumable, write_checkpoint
from aiodata.engine.core.run import Run
from aiodata.engine.positions.working_ahead import LastBufferStage
from aiodata.engine.running.host import Host
from aiodata.engine.running.signed_urls import stand_ins
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, State
from aiodata.plan.numbering import last_node


@dataclass(eq=False)
class CheckpointRequest:
    allow_pickle: bool
    wait: bool  # for running calls; else those that can be made again are saved by their inputs
    withdrawn: bool = False  # its caller was cancelled or interrupted
    covers: Ticket | None = None  # the last of `Run.uncommitted` that was read before it


def refuse_if_draining(run: Run) -> None:
    if run.draining and not run.suspends:
        raise CheckpointError("a drained pipeline has no checkpoint; take it before drain()")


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

    def refuse_if_unresumable(self) -> None:
        refuse_unresumable(self.nodes)

    async def take(self, host: Host, request: CheckpointRequest) -> bytes:
        await host.changed.wait(lambda: host.checked)
        run, root = host.run, host.root
        assert root is not None

        def is_calling() -> bool:
            waits = request.wait and not (run.draining and host.channel.closed)
            return run.calls > 0 or (waits and any(stage.is_calling() for stage in root.tree()))

        if not self._knows_files:  # this reads from each, and calls need not pause for it
            await in_thread(self.header)
            self._knows_files = True
        snapshot = Snapshot(allow_pickle=request.allow_pickle)
        if isinstance(root, LastBufferStage):  # marks are copies, so the stream need not pause
            refuse_if_draining(run)
            snapshot.add(root)
            return await in_thread(self._encode, snapshot)
        # No call starts until the state is copied or encoded: it might change what that holds.
        run.pauses += 1
        try:
            for stage in root.tree() if request.wait else ():
                stage.finish_begun_call()
            await run.call_ended.wait(
                lambda: request.withdrawn or (run.draining and not run.suspends) or not is_calling()
            )
            if request.withdrawn:
                raise CheckpointError("nobody waits for this checkpoint any more")
            refuse_if_draining(run)  # a stopped source would be saved as one that has ended
            snapshot.add(root)
            request.covers = run.uncommitted[-1] if run.uncommitted else None
            if request.wait or (copied := quick_copy(snapshot)) is None:
                return await in_thread(self._encode, snapshot)
        finally:
            run.pauses -= 1
            run.resumed.notify()
        return await in_thread(self._encode, copied)

    def at_end(self, allow_pickle: bool) -> bytes:
        snapshot = Snapshot(allow_pickle=allow_pickle)
        snapshot.ended.append(last_node(self.nodes).key)
        return self._encode(snapshot)

    def _encode(self, snapshot: Snapshot) -> bytes:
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
