"""One parallel map in several virtual shards: a window for each, and one set of lanes for all."""

from aiodata.engine.calls.lanes import CallQueue, Lanes, Work
from aiodata.engine.calls.parallel import ParallelStage
from aiodata.engine.calls.slot import DROPPED, FAILED, Slot
from aiodata.engine.core.context import Context
from aiodata.engine.tasks.channel import pop_many
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.nodes.shard import copies_of


class _CallServer(ParallelStage):
    """Has no input or reader of its own: it hands each finished slot back to whoever sent it."""

    def __init__(self, node: Calls, context: Context) -> None:
        super().__init__(node.changed(deterministic=False), context, inputs=())
        self.clients: set[Work] = set()
        self._senders: dict[Slot, Work] = {}
        self._has_lanes = False

    def submit(self, work: Work) -> None:
        slots = pop_many(work.todo, len(work.todo))
        self._senders.update(dict.fromkeys(slots, work))
        self._enter(slots, all_pending=True)
        if self._has_lanes:
            self.lanes.dispatch()

    async def _feed(self) -> None:
        self._has_lanes = True
        self.lanes.dispatch()

    async def produce(self) -> None:
        try:
            await super().produce()
        except Exception as error:
            self.work.fault = error
            for work in self.clients:
                work.fault = error
                work.changed.notify()

    def _deliver(self) -> bool:
        while self.slots:
            slot = self.slots.popleft()
            if slot.outcome == FAILED:
                slot.outcome = DROPPED  # frees its key; the sender deals with the failure
                self.queue.finished([slot])
                slot.outcome = FAILED
                self._failures -= 1
            slot.collected, slot.seconds = False, 0.0  # the time is counted here
            work = self._senders.pop(slot)
            work.completed.append(slot)
            work.changed.notify()
        return False


class _ServerLanes(Lanes):
    def __init__(self, work: Work, server: _CallServer) -> None:
        super().__init__(work)
        self.server = server

    def dispatch(self) -> None:
        self.server.submit(self.work)


class SharingStage(ParallelStage):
    """Keeps one shard's order, within its part of the window."""

    def __init__(self, node: Calls, context: Context) -> None:
        super().__init__(node, context)
        self._copies = copies_of(node, context.nodes)
        window = node.window and max(node.window // self._copies, 1)
        self.settings = node.changed(calls=1, window=window)
        self.queue = CallQueue(self.work)  # keys take turns at the server
        self._whole = node
        self._server: _CallServer | None = None

    async def _first_lanes(self) -> Lanes:
        shared, name = self.run.shared, (self.sharing_key, _CallServer)
        if name not in shared or shared[name].work.fault is not None:
            shared[name] = _CallServer(self._whole, self.context)
        self._server = server = shared[name]
        server.clients.add(self.work)
        server.begin()
        return _ServerLanes(self.work, server)

    def tune(self) -> None:
        assert self._server is not None
        lanes = self._server.lanes
        self.lanes.limit = -(-lanes.limit // self._copies)
        self.lanes.elements_per_call = lanes.elements_per_call
        super().tune()

    async def _feed(self) -> None:
        self.tune()
        await super()._feed()

    def is_calling(self) -> bool:
        return self._server is not None and self._server.is_calling()

    async def release(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.clients.discard(self.work)
            if not server.clients:
                self.run.shared.pop((self.sharing_key, _CallServer), None)
                await server.close()
        await super().release()
