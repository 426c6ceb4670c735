"""Where the FILE and BLOCK policies put their shards."""

import re
from dataclasses import dataclass, field

from aiodata.errors import ShardingError
from aiodata.plan.node import UNKNOWN, Node, Trait
from aiodata.plan.nodes.interleave import Interleave
from aiodata.plan.nodes.passing import DeclaredLength
from aiodata.plan.nodes.shard import BlockShard, PermutesBlocks, Shard, why_no_blocks
from aiodata.plan.random_access import Fetching
from aiodata.plan.tree import find, first_varying, walk

_LOOKS_LIKE_A_FILE = re.compile(r"\S*[/\\]|\S+\.[A-Za-z]\S*$")


@dataclass(eq=False, repr=False)
class FilePlacement:
    """Puts `shard` before each stage that opens file names, and notes what AUTO must know."""

    shard: Shard
    takes_lists: bool = False  # whether a plain list of text before an interleave counts too
    positional: list[Node] = field(default_factory=list)  # stages that now apply per worker
    counts: list[int] = field(default_factory=list)  # the names that reach each shard

    def place(self, node: Node) -> Node:
        if _gives_names(node):
            return self._shard_names(node)
        if node.has(Trait.READS_FILES) or (self.takes_lists and _listed_name(node)):
            return node.over(self._shard_names(node.input))
        if self.takes_lists and isinstance(node, Fetching):
            return node.over(self._shard_names(node.input))
        if not node.inputs or node.has(Trait.LOOKUP):
            raise ShardingError(
                f"the FILE policy needs files in every branch, but {node.place} has 0 files for "
                f"{self.shard.count} workers. Use the AUTO or DATA policy"
            )
        if node.has(Trait.POSITIONAL):
            self.positional.append(node)
        if isinstance(node, DeclaredLength):  # It is not true of one worker's files.
            return self.place(node.input)
        return node.over(*map(self.place, node.inputs))

    def _shard_names(self, names: Node) -> Node:
        if (reason := first_varying(names)) is None:
            self.counts.append(names.cardinality())
            return self.shard.over(names)
        # Each worker may shuffle its own names in its own way, as long as it keeps all of them.
        permutes = names.has(Trait.LOOKUP) and names.varies()  # so it picks other names for a share
        if names.has(Trait.POSITIONAL | Trait.LIVE) or permutes or not names.inputs:
            raise ShardingError(f"cannot shard the file names before {names.place}: {reason}")
        return names.over(*map(self._shard_names, names.inputs))

    def too_few(self) -> int | None:
        return next((count for count in self.counts if 0 <= count < self.shard.count), None)

    def obstacle(self) -> str | None:
        """Why this placement might not give every record exactly once."""
        if self.positional:
            return f"'{self.positional[0].label}' depends on position"
        if (count := self.too_few()) is not None:
            return f"{count} files are too few for {self.shard.count} workers"
        return "the number of files is not known" if UNKNOWN in self.counts else None


def _gives_names(node: Node) -> bool:
    if node.has(Trait.LISTS_FILES):
        return True
    return node.has(Trait.SELECTS) and all(map(_gives_names, node.inputs))


def _listed_name(node: Node) -> str:
    """For the first interleave after a plain list of text, the list's first item. Else ""."""
    if not isinstance(node, Interleave) or find(node.input, Trait.LISTS_FILES | Trait.READS_FILES):
        return ""
    before = list(walk(node.input))
    if any(isinstance(each, Interleave) for each in before):
        return ""
    return next(filter(None, (each.first_name() for each in before)), "")


def opener_of_unlisted_files(plan: Node) -> Node | None:
    """A stage that seems to open files from a plain list of names, which AUTO leaves whole."""
    return next((n for n in walk(plan) if _LOOKS_LIKE_A_FILE.match(_listed_name(n)[:1000])), None)


class BlockPlacement(FilePlacement):
    """Shards each reader by blocks. Files that a function opens can only be dealt out whole."""

    def place(self, node: Node) -> Node:
        if not isinstance(node, PermutesBlocks) and not node.has(Trait.READS_FILES):
            if not find(node, Trait.READS_FILES | Trait.LISTS_FILES):
                raise ShardingError(
                    f"the BLOCK policy needs files in every branch, but {node.place} reads none. "
                    "Use the AUTO or DATA policy"
                )
            return super().place(node)
        reader = node.input if isinstance(node, PermutesBlocks) else node
        if reason := why_no_blocks(reader) or first_varying(node):
            raise ShardingError(f"cannot deal out the blocks of {reader.place}: {reason}")
        return BlockShard(**vars(self.shard)).over(node)
