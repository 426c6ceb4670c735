"""The nodes that select elements by position: slices, and the kinds of shard."""

from collections.abc import Mapping
from typing import Any, Literal

from aiodata.errors import ShardingError
from aiodata.plan.node import (
    INFINITE,
    UNKNOWN,
    Node,
    Trait,
    argument,
    find,
    of_kind,
    rewrite,
    total_cardinality,
    tuning,
    walk,
)
from aiodata.plan.nodes.passing import CHOOSES_ROWS, NOOP


class Slicing(Node):
    """A node that does to its input what a slice does to a list."""

    declares = CHOOSES_ROWS | Trait.POSITIONAL | Trait.KEEPS_GAPS
    # Whether it reads inputs only to drop them. Its stage then makes rows of the others.
    passes_over_rows = True

    @property
    def is_slice(self) -> bool:
        return True

    def sliced(self, numbers: range) -> range:
        raise NotImplementedError


class VirtualShards(Node):
    """Its input is the plan of the worker's first shard. The others differ only in their index."""

    kind = "virtual_shards"
    declares = Trait.POSITIONAL | Trait.REDEALT | Trait.VIRTUAL_SHARDS | Trait.PASSES_COLUMNS
    count: int = argument("virtual_shards")
    workers: int = tuning("num_workers")
    index: int = tuning()

    @property
    def own(self) -> range:
        return range(self.index, self.count, self.workers)

    def cardinality(self) -> int:
        return total_cardinality(for_shard(self.input, shard) for shard in self.own)

    def rows(self) -> int | None:
        return self.input.rows()


def for_shard(plan: Node, index: int) -> Node:
    """The same plan for another virtual shard."""
    return rewrite(plan, lambda n: n.changed(index=index) if n.has(Trait.WORKER_SHARD) else None)


def copies_of(node: Node, nodes: Mapping[int, Node]) -> int:
    """How many virtual shards of this worker run the node, given all nodes of its plan."""
    for each in nodes.values():
        if isinstance(each, VirtualShards) and any(n.key == node.key for n in walk(each)):
            return len(each.own)
    return 1


SHARD_HINT = -1

Even = Literal["drop", "pad"] | None


class Shard(Slicing):
    """Deals blocks of `block` elements in turn. A last block below `least` does not count."""

    kind = "shard"
    count: int
    index: int
    require_non_empty: bool = False
    even: Even = None
    block: int = 1
    least: int = 1
    batches: int = 0  # how many it was moved above
    automatic: bool = False  # placed by auto_shard; a checkpoint may resume on another count
    of_files: bool = False
    copies: int = 1  # of `distribute`: `even` holds among the ranks, each of which has so many

    @property
    def is_hint(self) -> bool:
        return self.count == SHARD_HINT

    @property
    def is_slice(self) -> bool:
        return not (self.is_hint or self.require_non_empty)

    def sliced(self, numbers: range) -> range:
        return numbers[self.index :: self.count]

    def traits(self) -> Trait:
        if self.automatic:
            return self.declares | Trait.WORKER_SHARD
        return NOOP if self.count == 1 and not self.require_non_empty else self.declares

    def cardinality(self) -> int:
        size = self.input.cardinality()
        if self.is_hint or size < 0:
            return UNKNOWN if self.is_hint else size
        rest = size % self.round
        whole = self.own_before(size - rest)
        if self.even == "drop" and rest < self.round - self.block + self.least:
            return whole
        return whole + min(self.block, size) if self.pads(size) else self.own_before(size)

    @property
    def round(self) -> int:
        """So many elements give each rank a block."""
        return self.count // self.copies * self.block

    def own_before(self, position: int) -> int:
        turns, rest = divmod(position, self.count * self.block)
        return turns * self.block + min(max(rest - self.index * self.block, 0), self.block)

    def pads(self, size: int) -> bool:
        """Whether the last round of an input of this size is this shard's to fill."""
        rounds, rest = divmod(size, self.round)
        is_due = rounds % self.copies == self.index * self.block // self.round
        own = self.own_before(size) - self.own_before(size - rest)
        return self.even == "pad" and is_due and own < self.least <= rest

    def arguments(self) -> Mapping[str, Any]:
        share = {} if self.automatic else self._share()
        return {"block": self.block if self.block > 1 else None, **share}

    def tuning(self) -> Mapping[str, Any]:
        return {**self._share(), "even": self.even}

    def _share(self) -> Mapping[str, Any]:
        if self.is_hint:
            return {"num_shards": "SHARD_HINT"}
        return {"num_shards": self.count, "index": self.index}

    def too_few(self, found: int) -> ShardingError:
        if self.of_files:
            return ShardingError(
                f"the FILE policy needs a file for each of {self.count} workers, but there are "
                f"only {found}. Write more files, or use the AUTO or DATA policy"
            )
        return ShardingError(
            f"require_non_empty: {found} elements are too few for {self.count} shards"
        )


class SourceShard(Shard):
    """Its input is a source that reads only this share, so it passes everything on."""

    passes_over_rows = is_slice = False

    def cardinality(self) -> int:
        return UNKNOWN


def element_shards(plan: Node) -> list[Shard]:
    """Those of auto_shard that deal out elements, so that every worker runs all above them."""
    return [s for s in of_kind(plan, Shard) if s.automatic and s.count > 1 and not s.of_files]


def shard_identity(plan: Node) -> tuple[int, ...]:
    """Tells apart the workers that run `plan`."""
    identity: list[int] = []
    for node in walk(plan):
        if isinstance(node, Shard) and node.count > 1:
            identity += node.count, node.index
        elif isinstance(node, VirtualShards):
            identity += node.workers, node.index
    return tuple(identity)


class PermutesBlocks(Node):
    """Its input is a reader, whose work it does itself."""


class BlockShard(Shard):
    """Its input is a reader or the `PermutesBlocks` after one, whose work it does itself."""

    passes_over_rows = is_slice = False

    def cardinality(self) -> int:
        return self.input.cardinality() if self.count == 1 else UNKNOWN


def why_no_blocks(reader: Node) -> str | None:
    """Blocks are listed beforehand, and again on a resume."""
    names = reader.input
    if stream := find(names, Trait.LIVE | Trait.ONE_SHOT | Trait.STREAMS):
        return f"the file names come from {stream.place}; give the reader a list of them"
    if names.cardinality() == INFINITE:
        return "the file names have no end; repeat the rows, not the names"
    return None
