"""The stage of `distribute`: takes the copies' elements in turn, and asks for more in time."""

from collections import deque
from collections.abc import Sequence
from itertools import chain, cycle, islice
from time import perf_counter
from typing import Any

import numpy as np

from aiodata.distribute.copies import Copies, allows_replays, refuse_keys, shifting
from aiodata.distribute.crew import Crew
from aiodata.distribute.division import SHARD_EARLIER
from aiodata.distribute.feed import Feed
from aiodata.distribute.protocol import TO_THE_END, Checkpoint, Reply, is_pickled
from aiodata.elements.columns import as_rows, joined, taken
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context, Suspended
from aiodata.engine.core.resharding import REFUSAL, Resharder, reshard_inputs, reshards
from aiodata.engine.core.snapshot import Snapshot, needs_pickle
from aiodata.engine.core.stage import runs
from aiodata.engine.tasks.channel import ColumnChannel
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import CheckpointError
from aiodata.log import advise, logger
from aiodata.plan.node import State, Trait, walk
from aiodata.plan.nodes.calls import Map
from aiodata.plan.nodes.passing import Repeat
from aiodata.plan.nodes.shard import element_shards
from aiodata.plan.placing import Placed, last_node
from aiodata.plan.seeds import mix
from aiodata.plan.sharding import requests

_MOST_ASKED = 3  # replies of one copy
_READY_BYTES = 1 << 20  # wait in order, so that most reads need no other task
_MOST_READY = 8192
_MOST_HELD_LATER = 48  # by stages such as to_torch, for a checkpoint to leave them out


@runs(Copies)
class _DistributedStage(BufferedStage):
    node: Copies

    def __init__(self, node: Copies, context: Context) -> None:
        super().__init__(node, context)
        if node.columnar:
            self.channel = ColumnChannel()
        saved = context.state(node)
        placed = node.placed(0)
        placed.warn()
        refuse_keys(node)
        _warn_of_repeated_maps(placed)
        if node.division.advice:
            advise(node.division.advice)
        self._replays = allows_replays(node) and not (context.handlers or shifting(placed.plan))
        self._seed: int = saved.get("seed", mix(context.entropy["all"] ^ node.key % 2**64))
        self._given: int = saved.get("given", 0)
        self._is_redealt: bool = saved.get("redealt", False)
        self._to_redeal: list[State] = saved.get("ranks", [])
        count = len(saved.get("feeds", ())) or node.division.count
        is_elastic = node.has(Trait.VIRTUAL_SHARDS) and node.worker_shares() == {(1, 0)}
        if count != node.division.count and is_elastic and not node.balances:
            self._to_redeal = self._to_redeal or [saved]  # so that each actor has a copy
            count = node.division.count
        self._take_over({"feeds": [{}] * count} | ({} if self._to_redeal else saved))
        self._passed: deque[tuple[list[Feed], int]] = deque()  # who gave each chunk, in turn
        self._passed_count = 0
        self._crew: Crew | None = None
        self._workers = 1
        self._is_marked = False
        self.meter.copies = lambda: ([feed.stages for feed in self._feeds], self._workers)

    def _take_over(self, saved: State) -> None:
        self._feeds = [Feed(index, index, state) for index, state in enumerate(saved["feeds"])]
        self._turns = deque(self._feeds[i] for i in saved.get("turns", range(len(self._feeds))))

    async def _redeal(self, crew: Crew) -> None:
        """Brings each old copy to the consumer's place. The new ones share what is left."""
        ranks, count = self._to_redeal, len(self._feeds)
        states = [state for rank in ranks for state in rank["feeds"]]
        old = [Feed(n, count + n, _to_catch_up(state)) for n, state in enumerate(states)]
        behind = [feed for feed in old if not _is_own(feed.checkpoint)]
        crew.start(behind, only_catches_up=True)
        await self.channel.room.wait(lambda: all(feed.is_over for feed in behind))
        await crew.stop()
        for feed in old:
            if feed.error or feed.checkpoint is None:
                raise feed.error or CheckpointError(f"{REFUSAL}: a copy has no checkpoint")
        self._take_over({"feeds": [{"checkpoint": [feed.checkpoint for feed in old]}] * count})
        self._turns.rotate(-self._given)  # the old copies may have stopped within a round
        self._to_redeal = []

    # Taking turns.

    async def produce(self) -> None:
        if not self.drained:
            self.run.budget.buffers.add(self)
            own = {"feeds": self._feeds, "seed": self._seed, "redealt": self._is_redealt}
            self._crew = await in_thread(Crew, self, self.node, own, self._to_redeal, self._accept)
            self.meter.settings["num_workers"] = self._workers = self._crew.workers
            if self._to_redeal:
                await self._redeal(self._crew)
            self._crew.start(self._feeds)
        while self._turns:
            started, is_full = perf_counter(), self._room() <= 0
            await self.channel.room.wait(self._can_go_on)
            if is_full:
                self.meter.blocked += perf_counter() - started
            else:
                self.meter.starved += perf_counter() - started
            if self.drained and self.run.suspends:
                raise Suspended
            await self._report_failures()
            while self._turns and (room := self._room()) > 0 and self._pass_on(room):
                pass
            self._ask_for_more()

    def _accept(self, feed: Feed | None = None, reply: Reply | None = None) -> None:
        """Also called without a reply, when a worker has started or failed."""
        if feed is not None and reply is not None:
            for record in reply.log:
                if logger.isEnabledFor(record.levelno):
                    logger.handle(record)
            rows = reply.rows if self.node.columnar else as_rows(reply.rows)
            # Each feed has had at most this share of what is still unread.
            sharing = 1 if self.node.deterministic is False else len(self._turns) or 1
            feed.accept(reply, rows, self._may_be_unread() // sharing + 1)
        self._ask_for_more()
        if self._to_redeal or self._can_go_on():
            self.channel.room.notify()

    def capacity(self) -> int:
        """A mark after each element must find few unread."""
        fitting = _READY_BYTES // (self.meter.element_bytes or _READY_BYTES)
        return 1 if self._is_marked else max(min(fitting, _MOST_READY), 1)

    def _room(self) -> int:
        channel, capacity = self.channel, self.capacity()
        held = len(channel.items)
        return max(capacity - held if 2 * held <= capacity else 0, channel.wanted - channel.written)

    def _can_go_on(self) -> bool:
        if self.drained and self.run.suspends:
            return True
        if self.context.handlers and any(feed.failures for feed in self._feeds):
            return True
        feeds = self._turns if self.node.deterministic is False else islice(self._turns, 1)
        return self._room() > 0 and (self.drained or any(f.rows or f.is_over for f in feeds))

    async def _report_failures(self) -> None:
        while feed := next((feed for feed in self._feeds if feed.failures), None):
            position, failure = feed.failures[0]
            try:
                await self.report(
                    failure.element, failure.error, self.node.changed(name=failure.stage)
                )
            except Exception as error:
                feed.fail(error, position)
            else:
                feed.failures.popleft()

    def _pass_on(self, room: int) -> bool:
        """Moves one chunk to the channel, or ends one feed's turns. False if it has to wait."""
        turns = self._turns
        if self.node.deterministic is False:
            turns.rotate(-next((n for n, f in enumerate(turns) if f.rows or f.is_over), 0))
        if not turns[0].rows:
            if turns[0].error is not None:
                raise turns[0].error
            if is_done := turns[0].ended or self.drained:
                turns.popleft()
            return is_done
        feeds = [turns[0]] if self.node.deterministic is False else list(islice(turns, room))
        count = min(room, *[len(f.rows) * len(feeds) + at for at, f in enumerate(feeds)])
        feeds = feeds[:count]
        self.put(_in_turn(feeds, count))
        turns.rotate(-1 if self.node.deterministic is False else -count)
        self._given += count
        self._passed.append((feeds, count))
        self._passed_count += count
        while self._passed_count - self._passed[0][1] > self._may_be_unread():
            self._passed_count -= self._passed.popleft()[1]
        return True

    def _may_be_unread(self) -> int:
        return len(self.channel.items) + _MOST_HELD_LATER

    def _ask_for_more(self) -> None:
        """Keeps two large elements a worker on their way, or a few replies of small ones a copy."""
        count = 0 if self.drained or self._to_redeal else len(self._turns)
        is_ordered = self.node.deterministic is not False
        for at, feed in enumerate(islice(self._turns, count)):
            size = feed.reply_size
            ahead = (_MOST_ASKED - 1) * (size - 1) * count + 2 * self._workers - at * is_ordered
            while (len(feed.rows) + feed.asked * size) * count < ahead:
                if feed.post is None or feed.is_over or feed.asked == _MOST_ASKED:
                    break
                feed.fetch(self.run.budget.elements(2 * _MOST_ASKED * count))

    def drain(self) -> None:
        self.channel.room.notify()

    # Checkpoints.

    def state(self, snapshot: Snapshot) -> State:
        self._is_marked |= snapshot.copies
        state: State = {"seed": self._seed, "redealt": self._is_redealt, "given": self._given}
        if self._to_redeal:
            return state | {"ranks": self._to_redeal, "feeds": [{}] * len(self._feeds)}
        replays = self._replays or snapshot.copies
        rows = list(self.channel.items.copy())
        if later := self._held_later(snapshot):
            unread = self._by_feed([None] * sum(map(len, later)) + rows)
            if all(feed.needs_no_values(len(held), replays) for feed, held in unread.items()):
                rows = [None] * sum(map(len, later)) + rows
                for held in later:
                    held.clear()
        if not replays:
            snapshot.check(self)
        unread = self._by_feed(rows)
        feeds = [feed.state(snapshot, unread.get(feed, ()), replays) for feed in self._feeds]
        if not snapshot.allow_pickle and any(is_pickled(each.get("checkpoint")) for each in feeds):
            raise needs_pickle(self.node, "unknown here, inside its workers")
        turns = [feed.number for feed in dict.fromkeys([*unread, *self._turns])]
        return state | {"feeds": feeds, "turns": turns, "given": self._given - len(rows)}

    def _by_feed(self, last_rows: list[Any]) -> dict[Feed, list[Any]]:
        owners = [*chain.from_iterable(islice(cycle(f), count) for f, count in self._passed)]
        found: dict[Feed, list[Any]] = {}
        for feed, row in zip(owners[len(owners) - len(last_rows) :], last_rows, strict=True):
            found.setdefault(feed, []).append(row)
        return found

    def _held_later(self, snapshot: Snapshot) -> list[list[Any]]:
        """What the stages up to the consumer have saved, if they could simply get it again."""
        node = last_node(self.context.nodes)
        keys = {node.key}
        while node.has(Trait.ONE_TO_ONE) and node.has(Trait.STATELESS) and not node.varies():
            keys.add((node := node.input).key)
        if node.key != self.node.key or self.context.path or self.context.handlers:
            return []
        later = [held for key in keys if (held := snapshot.waiting.get(key))]
        known = min(self._passed_count - len(self.channel.items), _MOST_HELD_LATER)
        return later if sum(map(len, later)) <= known else []

    async def release(self) -> None:
        self.run.budget.buffers.discard(self)
        for feed in self._feeds:
            feed.post = None
            feed.stop_waiting()
            del feed.rows[: len(feed.rows)]
        if self._crew is not None:
            await self._crew.stop()


def _in_turn(feeds: list[Feed], count: int) -> Sequence[Any]:
    """Takes `count` rows, one from each feed in turn."""
    parts = []
    for at, feed in enumerate(feeds):
        parts.append(feed.rows[: len(range(at, count, len(feeds)))])
        del feed.rows[: len(parts[-1])]
    if len(feeds) in (1, count):
        return joined(parts)
    if all(type(part) is list for part in parts):
        rows: list[Any] = [None] * count
        for at, part in enumerate(parts):
            rows[at :: len(feeds)] = part
        return rows
    starts = np.cumsum([0, *map(len, parts[:-1])])
    return taken(joined(parts), (starts + np.arange(len(parts[0]))[:, None]).ravel()[:count])


def _is_own(checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and not isinstance(checkpoint, list)


def _to_catch_up(state: State) -> State:
    has_no_checkpoint = state.get("ended") and state.get("checkpoint") is None
    return {"skip": TO_THE_END} if has_no_checkpoint else state | {"ended": False}


def _warn_of_repeated_maps(placed: Placed) -> None:
    """auto_shard speaks only of parallel maps. Here any map is what the workers were wanted for."""
    for shard in element_shards(placed.plan):
        maps = [node for node in walk(shard) if isinstance(node, Map) and not node.internal]
        is_tiny = isinstance(shard.input, Repeat)  # it was put there for even shares
        if maps and not is_tiny and not any(node.is_parallel for node in maps):
            advise(
                f"every copy runs {maps[0].place} on all elements, as it comes before the shard. "
                + SHARD_EARLIER
            )


@reshards(Copies)
def _reshard(node: Copies, resharder: Resharder) -> None:
    """Only notes the old ranks' states: it takes workers to bring their copies up to date."""
    states = resharder.states(node)
    if not (begun := [state for state in states if state]):
        resharder.new.ended += [node.key] * (None in states)
        return
    if not requests(node.plan):
        reshard_inputs(node, resharder)
    if len({len(state["feeds"]) for state in begun}) > 1 or len({"ranks" in s for s in begun}) > 1:
        raise CheckpointError(f"{REFUSAL}: the ranks of {node.place} have different shards")
    if not allows_replays(node) and any(f.get("skip") for s in begun for f in s["feeds"]):
        raise CheckpointError(f"{REFUSAL}: a copy of {node.place} has to repeat work first")
    count = len(begun[0]["feeds"])
    ranks = [state or {"feeds": [{"ended": state is None}] * count} for state in states]
    held = [row for rank in ranks for feed in rank["feeds"] for row in feed.get("elements", ())]
    resharder.deal(node, held)
    ranks = [
        rank | {"feeds": [feed | {"elements": []} for feed in rank["feeds"]]} for rank in ranks
    ]
    count = max(count * len(ranks) // resharder.workers, 1)
    resharder.new.states[node.key] = {
        "ranks": begun[0].get("ranks", ranks),
        "feeds": [{}] * (node.division.count if node.has(Trait.VIRTUAL_SHARDS) else count),
        "given": sum(state["given"] for state in begun) // resharder.workers,
        "redealt": True,
    }
