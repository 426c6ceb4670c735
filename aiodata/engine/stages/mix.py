"""mix: takes from whichever dataset is furthest behind its share."""

import math
import zlib
from time import perf_counter
from typing import Any, Self

import numpy as np

from aiodata import arguments
from aiodata.engine.core.resharding import Resharder, reshard_inputs, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, Saver, runs
from aiodata.engine.stages.positions import MarksStage
from aiodata.engine.stages.turns import TurnTakingStage
from aiodata.plan.functions import is_awaitable
from aiodata.plan.node import State
from aiodata.plan.nodes.mix import Mix, checked_weights
from aiodata.plan.nodes.shard import shard_identity
from aiodata.plan.seeds import mix as scramble
from aiodata.plan.seeds import raw_numbers

_FEWEST_FOR_NUMPY = 20  # datasets
_NOISE_AT_ONCE = 8192


class _Ledger:
    """Each element credits every dataset with its share of the cost, and debits its own in full.

    The next element comes from the largest balance, blurred by up to one mean cost so that shards
    differ. That choice follows from the state alone, so a checkpoint need not record it.
    """

    def __init__(self, balances: Any, delivered: float, count: int, salts: list[int]) -> None:
        self.balances = balances
        self.delivered = delivered  # the sum of all costs
        self.count = count
        self.shares: list[tuple[int, float]] = []  # of the inputs that may be read
        self._salts = np.array(salts, np.uint64)
        self._noise: Any = []  # a row for each count, up to `_noise_end`
        self._noise_end = count

    def set_weights(self, weights: list[tuple[int, float]]) -> None:
        total = sum(weight for _, weight in weights)
        self.shares = [(number, weight / total) for number, weight in weights]

    def _more_noise(self) -> Any:
        self._noise_end = self.count + min(self.count + 16, _NOISE_AT_ONCE // len(self._salts) + 1)
        counts = np.arange(self.count, self._noise_end, dtype=np.uint64)
        return scramble(counts[:, None] ^ self._salts).astype(np.float64)

    def choose(self) -> int:
        if (count := self.count) >= self._noise_end:
            self._noise = self._more_noise().tolist()
        blur = (self.delivered / count if self.delivered else 1) / 2**64
        balances, noise, best = self.balances, self._noise[count - self._noise_end], -math.inf
        for number, _ in self.shares:
            if (balance := balances[number] + blur * noise[number]) >= best:
                best, chosen = balance, number
        return chosen

    def book(self, number: int, cost: float) -> None:
        balances = self.balances
        for other, share in self.shares:
            balances[other] += share * cost
        balances[number] -= cost
        self.delivered += cost
        self.count += 1

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), balances=self.balances.copy())
        return twin


class _WideLedger(_Ledger):
    """The same sums in arrays: at 200 datasets, a tenth of the time."""

    def set_weights(self, weights: list[tuple[int, float]]) -> None:
        super().set_weights(weights)
        self.balances = np.asarray(self.balances, np.float64)
        self._shares, self._closed = np.zeros(len(self._salts)), np.full(len(self._salts), -np.inf)
        for number, share in self.shares:
            self._shares[number], self._closed[number] = share, 0

    def choose(self) -> int:
        if (count := self.count) >= self._noise_end:
            self._noise = self._more_noise()
        blur = (self.delivered / count if self.delivered else 1) / 2**64
        blurred = self._noise[count - self._noise_end] * blur
        blurred += self.balances
        blurred += self._closed
        return len(blurred) - 1 - int(blurred[::-1].argmax())

    def book(self, number: int, cost: float) -> None:
        self.balances += self._shares if cost == 1 else self._shares * cost
        self.balances[number] -= cost
        self.delivered += cost
        self.count += 1


@runs(Mix)
class _MixStage(TurnTakingStage):
    node: Mix

    def setup(self, node: Mix, saved: State) -> None:
        super().setup(node, saved)
        common = [node.seed % 2**64, *shard_identity(node), *self.context.path]
        salts = [
            int(raw_numbers([zlib.crc32(name.encode(errors="surrogatepass")), *common], 1)[0])
            for name in node.names
        ]
        balances = [saved.get("balances", {}).get(name, 0.0) for name in node.names]
        kind = _Ledger if len(salts) < _FEWEST_FOR_NUMPY else _WideLedger
        self.ledger = kind(balances, saved.get("delivered", 0), saved.get("count", 0), salts)
        # Until an input is known to have ended, it takes a share of every cost.
        self._ended = frozenset(() if node.stops else saved.get("ended", ()))
        self._scheduled: Any = None
        self._weights: tuple[float, ...] = ()
        # Weights from before a resume, each with the count up to which they hold.
        self._earlier: list[Any] = saved.get("earlier", [])
        self._until = 0
        self._next_weights()
        self._is_marked = isinstance(self.upstream, MarksStage)
        self._begin_chunk()

    def _weigh(self) -> None:
        weights = enumerate(zip(self._weights, self.node.names, strict=False))
        self.ledger.set_weights(
            [(n, w) for n, (w, name) in weights if w and name not in self._ended]
        )

    def _next_weights(self) -> None:
        node = self.node
        if pending := self._pending(self.ledger):
            self._until, weights = pending[0]
            self._weights = tuple(weights.get(name, 0) for name in node.names)
        else:
            self._until, self._weights = 0, () if callable(node.weights) else node.weights
        self._weigh()

    def _pending(self, ledger: _Ledger) -> list[Any]:
        return [each for each in self._earlier if ledger.count < each[0]]

    def _follow_schedule(self) -> None:
        if not callable(schedule := self.node.weights):
            if self._until and self.ledger.count >= self._until:
                self._next_weights()
        elif (given := schedule(self.ledger.delivered)) != self._scheduled or given is None:
            self._weights, self._scheduled = checked_weights(self.node.names, given), dict(given)
            self._weigh()

    def _begin_chunk(self) -> None:
        self._before = self.ledger.copy() if self._is_marked else self.ledger
        self.turns: list[int] = []
        self._costs: list[float] = []

    async def generate(self) -> Chunks:
        while True:
            if self.node.cost is not None:
                await self.run.before_calls()
            self._follow_schedule()
            self._begin_chunk()
            if not self.ledger.shares:
                return
            items: Chunk = []
            number, error = await self._take_turns(items)
            if items:
                yield self.gathered(items, self.turns)
            if error is not None:
                item = self.queues[number][0]
                await self.report(self.value(item), error, items=[item])
                self.queues[number].popleft()
            elif not self.turns and not await self.refill(number, self._likely_needed(number)):
                if self.node.stops and not self.inputs[number].cut_short:
                    return
                self._ended |= {self.node.names[number]}
                self._weigh()

    async def _take_turns(self, items: Chunk) -> tuple[int, Exception | None]:
        """Goes on while the weights hold and nothing has to be waited for. Returns the input that
        it stopped at, and the failure of `cost` there."""
        ledger, queues, names, counts = self.ledger, self.queues, self.node.names, self.meter.counts
        cost_of, schedule, until = self.node.cost, self.node.weights, self.run.next_turn
        cost, is_scheduled = 1, callable(schedule)
        for _ in range(min(self.want, self._until - ledger.count) if self._until else self.want):
            if not (queue := queues[number := ledger.choose()]):
                break
            if cost_of is not None:
                try:
                    if type(cost := cost_of.call(self.value(queue[0]))) is not int or cost < 0:
                        if is_awaitable(cost):
                            cost, until = await self.run.calling(cost), 0
                        cost = _checked(cost)
                except Exception as error:
                    return number, error
            ledger.book(number, cost)
            counts[names[number]] = counts.get(names[number], 0) + round(cost)
            items.append(queue.popleft())
            self.turns.append(number)
            self._costs.append(cost)
            if (cost_of or is_scheduled) and (perf_counter() > until or self._has_new_weights()):
                break
        return number, None

    def _has_new_weights(self) -> bool:
        try:
            schedule = self.node.weights
            return callable(schedule) and schedule(self.ledger.delivered) != self._scheduled
        except Exception:  # it is asked again, after the elements before have gone on
            return True

    def _likely_needed(self, number: int) -> int:
        """An input's usual part of what is wanted, or more where reading early does no harm."""
        stage = self.inputs[number]
        usual = self.want * stage.meter.elements // (self.meter.elements + 1)
        early = self.early_inputs(stage) // len(self.inputs)
        if not self._is_marked:  # or a checkpoint would grow by them
            early = min(early, self.want)
        return max(min(usual, self.want), early)

    def may_go_on(self) -> bool:
        return self.node.may_grow

    def state(self, snapshot: Snapshot) -> State:
        self.hold_queues(snapshot)
        return self._state(self.ledger, self._ended)

    def _state(self, ledger: _Ledger, ended: frozenset[str]) -> State:
        return {
            "balances": dict(zip(self.node.names, map(float, ledger.balances), strict=True)),
            "delivered": ledger.delivered,
            "count": ledger.count,
            "ended": [name for name in self.node.names if name in ended],
            "weights": self.node.weights_at(ledger.delivered),
        } | ({"earlier": pending} if (pending := self._pending(ledger)) else {})

    def saver(self) -> Saver | None:
        if not self._is_marked:
            return None
        before, turns, costs = self._before, self.turns, self._costs
        ended, inputs = self._ended, self.input_savers()

        def save(snapshot: Snapshot, unread: int) -> None:
            ledger, read = before.copy(), len(turns) - unread
            for number, cost in zip(turns[:read], costs, strict=False):
                ledger.book(number, cost)
            snapshot.states[self.node.key] = self._state(ledger, ended)
            for save_input in inputs(turns[read:]):
                save_input(snapshot)

        return save


def _checked(cost: Any) -> Any:
    is_count = type(cost) is int and cost >= 0
    return cost if is_count else arguments.real("the result of cost", cost, allow_zero=True)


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
