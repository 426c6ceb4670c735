"""Taking a checkpoint of a running pipeline."""

from collections.abc import Callable
from dataclasses import dataclass

from aiodata.codec import values
from aiodata.engine.checkpoint.resharding import Passes
from aiodata.engine.checkpoint.snapshot import Snapshot, needs_pickle
from aiodata.engine.checkpoint.stored import refuse_unresumable, write_checkpoint
from aiodata.engine.running.host import Host
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, State


@dataclass(eq=False, repr=False)
class Checkpointer:
    nodes: dict[int, Node]
    epoch: int
    later_epochs: Passes  # begun by old workers before a change of the worker count
    header: Callable[[], State]  # what identifies the pipeline and its files; may block

    def refuse_if_unresumable(self) -> None:
        refuse_unresumable(self.nodes)

    async def take(self, host: Host, allow_pickle: bool) -> bytes:
        await host.changed.wait(lambda: host.checked)
        run, root = host.run, host.root
        assert root is not None
        run.pauses += 1
        try:
            await run.call_ended.wait(
                lambda: not run.calls and not any(stage.is_calling() for stage in root.tree())
            )
            snapshot = Snapshot(allow_pickle=allow_pickle)
            snapshot.add(root)
            return await in_thread(self._encode, snapshot)
        finally:
            run.pauses -= 1
            run.resumed.notify()

    def at_end(self, allow_pickle: bool) -> bytes:
        snapshot = Snapshot(allow_pickle=allow_pickle)
        snapshot.ended.append(max(self.nodes))
        return self._encode(snapshot)

    def _encode(self, snapshot: Snapshot) -> bytes:
        for step in snapshot.blocking_steps:
            step()
        epochs = {**self.later_epochs, self.epoch: snapshot.plain}
        state = {**self.header(), "epoch": self.epoch, "epochs": epochs}
        state["entropy"] = dict(state["entropy"])  # the loop may add to it meanwhile
        try:
            return write_checkpoint(state, snapshot.allow_pickle)
        except values.UnsupportedValue as error:
            raise self._locate(snapshot, error) from error

    def _locate(self, snapshot: Snapshot, error: values.UnsupportedValue) -> CheckpointError:
        for key, held in (*snapshot.waiting.items(), *snapshot.states.items()):
            try:
                values.encode(held, allow_pickle=snapshot.allow_pickle)
            except values.UnsupportedValue:
                if not snapshot.allow_pickle:
                    return needs_pickle(self.nodes[key], error.type_name)
                return CheckpointError(f"cannot store what {self.nodes[key].place} holds: {error}")
        return CheckpointError(f"cannot store the state: {error}")
