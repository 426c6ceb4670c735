"""Virtual shards: a copy of the plan for each, read in turn."""

import heapq

from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunks, Stage, build, runs
from aiodata.errors import ShardingError
from aiodata.plan.node import State, Trait
from aiodata.plan.nodes.shard import VirtualShards, for_shard
from aiodata.plan.tree import find, walk


@runs(VirtualShards)
class _VirtualShardsStage(Stage):
    """A shard's state is whole in itself, so it can move to any worker.

    The next element comes from the shard that has given the fewest, so the turns go on rightly
    whichever shards a new worker gets.
    """

    node: VirtualShards

    def __init__(self, node: VirtualShards, context: Context) -> None:
        super().__init__(node, context, inputs=())
        if live := find(node, Trait.LIVE | Trait.ONE_SHOT):
            raise ShardingError(
                f"each virtual shard reads its input anew, which {live.place} cannot"
            )
        saved: dict[int, State] = context.state(node).get("shards", {})
        self.shards = {shard: self._copy(shard, saved.get(shard, {})) for shard in node.own}
        self.inputs = list(self.shards.values())
        self.given = {shard: saved.get(shard, {}).get("given", 0) for shard in node.own}

    def _copy(self, shard: int, saved: State) -> Stage:
        context = self.input_context()
        written = for_shard(context.nodes[self.node.key].input, shard)
        nodes = {node.key: node for node in walk(written) if not node.has(Trait.TRANSPARENT)}
        context = context.but(nodes={**context.nodes, **nodes})
        return build(for_shard(self.node.input, shard), context.resuming(saved.get("snapshot")))

    async def generate(self) -> Chunks:
        turns = sorted((given, shard) for shard, given in self.given.items())
        while turns:
            given, shard = turns[0]
            if chunk := await self.pull(1, self.shards[shard]):
                self.given[shard] = given + 1
                heapq.heapreplace(turns, (given + 1, shard))
                yield chunk
            else:
                heapq.heappop(turns)

    def save(self, snapshot: Snapshot) -> None:
        shards = {
            shard: {"given": self.given[shard], "snapshot": snapshot.nested(stage)}
            for shard, stage in self.shards.items()
        }
        snapshot.states[self.node.key] = {"shards": shards}


@reshards(VirtualShards)
def _reshard(node: VirtualShards, resharder: Resharder) -> None:
    states = resharder.states(node)
    ended = {"snapshot": {"states": {}, "waiting": {}, "ended": [node.input.key]}}
    shards = {}
    for shard in range(resharder.index, node.count, resharder.workers):
        state = states[shard % len(states)]
        shards[shard] = ended if state is None else state.get("shards", {}).get(shard, {})
    resharder.new.states[node.key] = {"shards": shards}
