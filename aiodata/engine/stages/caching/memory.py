"""cache, in memory."""

from dataclasses import field
from typing import Any

from aiodata.elements.structure import detach
from aiodata.engine.checkpoint.resharding import Resharder, reshards
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, runs
from aiodata.engine.stages.caching.filling import FillingStage, treatment_of_failures
from aiodata.fields import NO_EFFECT
from aiodata.plan.node import Node, State, Trait, plan_node
from aiodata.plan.nodes.shard import Shard, shard_identity
from aiodata.plan.tree import find, walk


@plan_node
class Cache(Node):
    kind = "cache"
    declares = Trait.SELECTS | Trait.UNTRACKABLE | Trait.KEEPS_GAPS
    # Finished passes. Workers in one process share this node, and each has its own elements.
    passes: dict[Any, Chunk] = field(default_factory=dict, metadata=NO_EFFECT)

    def cardinality(self) -> int:
        return self.input.cardinality()


@runs(Cache)
class _CacheStage(FillingStage):
    node: Cache

    def __init__(self, node: Cache, context: Context) -> None:
        # Another policy gives the worker other elements.
        shards = (n for n in walk(node) if isinstance(n, Shard) and n.count > 1)
        policy = tuple((type(n), n.of_files) for n in shards)
        # A pass that ignored errors may lack elements, so it is not shown to one that does not.
        self.identity = (shard_identity(node), policy, bool(context.handlers))
        state = context.state(node)
        self.treatment = treatment_of_failures(context)
        self.met_failures = bool(state and context.handlers)  # perhaps, before the checkpoint
        flawless = node.passes.get((self.identity, None))
        alike = node.passes.get((self.identity, self.treatment))
        stored = None if state else alike if flawless is None else flawless
        self.items: Chunk = list(state.get("items", ())) if stored is None else stored
        self.is_stored = stored is not None
        self.position: int = state.get("position", 0)
        self.whole: bool = state.get("whole", stored is not None)
        self.keeps: bool = state.get("keeps", True)  # a pass that was dealt anew is not a share
        super().__init__(node, context, inputs=() if self.whole else None)
        self._reads_once = find(node, Trait.ONE_SHOT) is not None  # no pass could do better
        if self.is_stored and flawless is None:
            self.serves_past_failures()

    async def generate(self) -> Chunks:
        while not self.whole and (chunk := await self.pull(self.want)):
            if self.keeps:
                self.items += map(detach, chunk)
                self.position = len(self.items)
            yield chunk
        if self.keeps and not (self.may_keep or self._reads_once):
            self.say_why_not_kept()
        elif self.keeps and not self.run.draining and not self.is_stored:
            treatment = self.treatment if self.met_failures else None
            self.node.passes[self.identity, treatment] = self.items
        while not self.drained and (chunk := self.items[self.position : self.position + self.want]):
            self.position += len(chunk)
            yield list(map(detach, chunk))

    def state(self, snapshot: Snapshot) -> State:
        snapshot.check(self)
        if self.whole:
            snapshot.ended.append(self.node.input.key)
        keeps = self.keeps and self.may_keep
        return {
            "items": list(self.items),
            "position": self.position,
            "whole": self.whole,
            "keeps": keeps,
        }


@reshards(Cache)
def _reshard_cache(node: Cache, resharder: Resharder) -> None:
    unread = resharder.share_held(node, lambda old: old["items"][old["position"] :])
    resharder.new.hold_at(node.key, unread)
    resharder.new.states[node.key] = {
        "items": [],
        "position": 0,
        "whole": False,
        "keeps": False,
    }
    resharder.visit(node.input)
