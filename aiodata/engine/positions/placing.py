"""Puts the marks into an optimized plan."""

from aiodata.engine.positions.marks import Marks
from aiodata.engine.positions.working_ahead import AsOfReader, Copying, LastBuffer
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.blocks import PermutesBlocks
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.nodes.interleave import Interleave
from aiodata.plan.nodes.mix import Mix
from aiodata.plan.nodes.passing import Prefetch, Relay
from aiodata.plan.nodes.virtual import VirtualShards
from aiodata.plan.seeds import Seeded
from aiodata.plan.tree import rewrite, walk


def first_unordered(plan: Node) -> Node | None:
    """A stage that would not give the same sequence again. Checkpoints record unset seeds."""
    return next((n for n in walk(plan) if n.varies() and not isinstance(n, Seeded)), None)


def with_marks(plan: Node) -> Node:
    """The plan of a whole pipeline."""
    size = plan.size if type(plan) is Prefetch else None
    below = marked(plan if size is None else plan.input)
    shown = {"name": plan.name, "notes": plan.notes} if size is not None else {"internal": True}
    return LastBuffer(inputs=(below,), size=size or 0, key=plan.key, origin=plan.origin, **shown)


def marked(plan: Node) -> Node:
    """The plan of a part, such as an inner dataset. It ends in `Marks`."""
    return _marks(rewrite(plan, _prepared))


def _prepared(node: Node) -> Node | None:
    if isinstance(node, Calls) and node.is_parallel:
        return _one_to_one_parts(node)
    if isinstance(node, Relay):
        return _as_of_reader(node)
    if node.has(Trait.SHUFFLES) and not isinstance(node, PermutesBlocks):
        return _after(node, Copying)
    if isinstance(node, Mix | VirtualShards):  # so that its own marks cost little
        return node.over(*(each if _may_change(each) else _marks(each) for each in node.inputs))
    if _reads_in_a_task(node):
        return node.over(_marks(node.input))
    return None


def _one_to_one_parts(node: Calls) -> Node:
    """A filter that worked ahead could not tell which input its reader has come to."""
    if node.has(Trait.ONE_TO_ONE) and len(node.parts()) == 1:
        return _as_of_reader(node)
    plan = node.input
    for call in node.members():
        if call.is_filter:
            plan = call.changed(inputs=(plan,), calls=None)
        else:
            plan = _as_of_reader(call.changed(inputs=(plan,), **node.execution()))
    return plan


def _reads_in_a_task(node: Node) -> bool:
    """A mark must not find its input in the middle of a user's call."""
    if isinstance(node, Interleave):
        return node.calls is not None
    reads_names = node.has(Trait.READS_FILES)
    return reads_names and not all(each.has(Trait.SELF_CONTAINED) for each in walk(node))


def _as_of_reader(node: Node) -> Node:
    return _after(node.over(_marks(node.input)), AsOfReader)


def _may_change(plan: Node) -> bool:
    """Whether a resume may give it other weights, datasets or shards."""
    return any(isinstance(node, Mix | VirtualShards) for node in walk(plan))


def _marks(node: Node) -> Node:
    return _after(node, Marks, exact=_may_change(node))


def _after(node: Node, kind: type[Node], **fields: bool) -> Node:
    return kind(inputs=(node,), key=node.key, origin=node.origin, internal=True, **fields)  # type: ignore[arg-type]
