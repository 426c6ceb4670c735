"""mix: takes from whichever dataset is furthest behind its share."""

import zlib
from typing import Any

from aiodata import arguments
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshard_inputs, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, runs
from aiodata.engine.stages.joins import JoiningStage
from aiodata.plan.node import State
from aiodata.plan.nodes.mix import Mix, checked_weights
from aiodata.plan.nodes.shard import shard_identity
from aiodata.plan.seeds import mix as scramble
from aiodata.plan.seeds import raw_numbers


@runs(Mix)
class _MixStage(JoiningStage):
    """Each element credits every dataset with its share of the cost, and debits its own in full.

    The next element comes from the largest balance, blurred by up to one mean cost so that shards
    differ. That choice follows from the state alone, so a checkpoint need not record it.
    """

    node: Mix

    def __init__(self, node: Mix, context: Context) -> None:
        super().__init__(node, context)
        state = context.state(node)
        self.balances: list[float] = [state.get("balances", {}).get(n, 0.0) for n in node.names]
        self.delivered: float = state.get("delivered", 0)  # the sum of all costs
        self.count: int = state.get("count", 0)
        self.unweighed: tuple[int, Chunk] = (0, [])  # an input, and its element
        # Until an input is known to have ended, it takes a share of every cost.
        ended = () if node.stops else state.get("ended", ())
        self._ended = {number for number, name in enumerate(node.names) if name in ended}
        self._scheduled: Any = None
        self._weights = () if callable(node.weights) else node.weights
        self._until: int = state.get("until", 0)  # so many elements come by the earlier weights
        self._earlier: dict[str, float] = state.get("earlier", {})
        if self.count < self._until:
            self._weights = tuple(self._earlier.get(name, 0) for name in node.names)
        self._shares = self._open_shares()
        common = [node.seed % 2**64, *shard_identity(node), *context.path]
        self._salts = [
            int(raw_numbers([zlib.crc32(name.encode(errors="surrogatepass")), *common], 1)[0])
            for name in node.names
        ]

    def _open_shares(self) -> list[tuple[int, float]]:
        """The inputs that may be read, and their parts of the whole."""
        weights = [(n, w) for n, w in enumerate(self._weights) if w and n not in self._ended]
        total = sum(weight for _, weight in weights)
        return [(number, weight / total) for number, weight in weights]

    def _follow_schedule(self) -> None:
        if not callable(schedule := self.node.weights):
            if self._until and self.count >= self._until:
                self._until, self._weights = 0, schedule
                self._shares = self._open_shares()
            return
        if (given := schedule(self.delivered)) != self._scheduled or given is None:
            self._weights = checked_weights(self.node.names, given)
            self._scheduled, self._shares = dict(given), self._open_shares()

    def _choose(self) -> int:
        balances, salts, count = self.balances, self._salts, self.count
        blur = (self.delivered / count if self.delivered else 1) / 2**64
        return max((balances[n] + blur * scramble(salts[n] ^ count), n) for n, _ in self._shares)[1]

    async def generate(self) -> Chunks:
        while True:
            self._follow_schedule()
            if not self._shares:
                return
            number = self._choose()
            if chunk := await self.pull(1, self.inputs[number]):
                if (cost := await self._cost_of(number, chunk)) is not None:
                    self._book(number, cost)
                    yield chunk
            elif self.node.stops and not self.run.draining:
                return
            else:
                self._ended.add(number)
                self._shares = self._open_shares()

    async def _cost_of(self, number: int, chunk: Chunk) -> float | None:
        """None if that failed, and the failure is ignored."""
        if self.node.cost is None:
            return 1
        element, self.unweighed = self.value(chunk[0]), (number, chunk)
        try:
            cost = await self.call(self.node.cost.call, element)
            if type(cost) is not int or cost < 0:
                cost = arguments.real("the result of cost", cost, allow_zero=True)
        except Exception as error:
            await self.report(element, error, items=chunk)
            self.discard(chunk)
            cost = None
        self.unweighed = (0, [])
        return cost  # type: ignore[no-any-return]

    def _book(self, number: int, cost: float) -> None:
        for other, share in self._shares:
            self.balances[other] += share * cost
        self.balances[number] -= cost
        self.delivered += cost
        self.count += 1
        self.meter.count(self.node.names[number], round(cost))

    def may_go_on(self) -> bool:
        return self.node.may_grow

    def state(self, snapshot: Snapshot) -> State:
        number, chunk = self.unweighed
        snapshot.hold_at(self.node.inputs[number].key, chunk)
        balances = dict(zip(self.node.names, self.balances, strict=True))
        ended = [self.node.names[number] for number in sorted(self._ended)]
        return {
            "balances": balances,
            "delivered": self.delivered,
            "count": self.count,
            "ended": ended,
            "weights": self.node.weights_at(self.delivered),
        } | ({"until": self._until, "earlier": self._earlier} if self.count < self._until else {})


@reshards(Mix)
def _reshard(node: Mix, resharder: Resharder) -> None:
    """The new workers share what the old ones had delivered, so a schedule goes on for the job."""
    states = [state for state in resharder.states(node) if state]
    delivered, count = (sum(state[name] for state in states) for name in ("delivered", "count"))
    workers = resharder.workers
    resharder.new.states[node.key] = {
        "delivered": delivered / workers,
        "count": -(-count // workers),
    }
    reshard_inputs(node, resharder)
