"""The number of a plan's elements, from the footers of its files."""

from aiodata.engine.tasks.threads import in_thread
from aiodata.formats.tables.format import TableFormat
from aiodata.io.reading.names import given_names
from aiodata.io.reading.stage import Read
from aiodata.io.tables.footers import ask_each, can_be_read_twice, elements_of
from aiodata.plan.node import UNKNOWN, Node, Trait, plan_node
from aiodata.plan.nodes.passing import DeclaredLength
from aiodata.plan.placing import place
from aiodata.plan.tree import find, rewrite, walk


@plan_node
class _Counted(Node):
    """Stands for a node whose length is known."""

    count: int

    def cardinality(self) -> int:
        return self.count


async def known_count(plan: Node) -> int:
    """The length, `INFINITE`, or `UNKNOWN` if only a pass over the elements can tell."""
    plan = place(plan).plan
    reads = [node for node in walk(plan) if isinstance(node, Read) and _has_footers(node)]
    if find(plan, Trait.VIRTUAL_SHARDS):  # the plan has the files of one of them only
        reads = [read for read in reads if not find(read, Trait.WORKER_SHARD)]
    if _count(plan, dict.fromkeys(reads, 1), trusting=True) == UNKNOWN:
        return UNKNOWN
    counts = {}
    for read in reads:
        paths = await elements_of(read.input)
        if not await in_thread(can_be_read_twice, given_names(read.input) or []):
            return UNKNOWN
        files = await ask_each(read, paths, TableFormat.parts)
        counts[read] = sum(part.rows for parts in files for part in parts)
    return _count(plan, counts, trusting=False)


def _has_footers(read: Read) -> bool:
    """Also whether its names are the same in every epoch, and come from none of the user's code."""
    names = read.input
    if not isinstance(read.file_format, TableFormat) or not given_names(names):
        return False
    if find(names, Trait.PER_EPOCH) and find(names, Trait.POSITIONAL):
        return False
    return names.cardinality() >= 0


def _count(plan: Node, counts: dict[Read, int], *, trusting: bool) -> int:
    by_key = {read.key: count for read, count in counts.items()}

    def counted(node: Node) -> Node | None:
        if isinstance(node, Read) and node.key in by_key:
            return _Counted(count=by_key[node.key])
        if isinstance(node, DeclaredLength):
            found = node.input.cardinality()
            return _Counted(count=found if trusting or found == node.count else UNKNOWN)
        return None

    return rewrite(plan, counted).cardinality()
