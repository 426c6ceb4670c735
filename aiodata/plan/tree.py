"""Walking and rewriting plans. That recurses, so a chain of stages has a limit."""

import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from aiodata.errors import AiodataError, CheckpointError
from aiodata.plan.node import Node, Trait

_N = TypeVar("_N")

_MOST_STAGES = 500
_FRAMES_A_STAGE = 14
_SPARE_FRAMES = 500  # for the program around the pipeline, and for the user's functions


def walk(plan: Node) -> Iterator[Node]:
    """Every node, each before its inputs."""
    stack = [plan]
    while stack:
        node = stack.pop()
        yield node
        stack += node.inputs[::-1]


def find(plan: Node, traits: Trait) -> Node | None:
    for node in walk(plan):
        if node.has(traits):
            return node
    return None


def of_kind(plan: Node, kind: type[_N]) -> list[_N]:
    return [node for node in walk(plan) if isinstance(node, kind)]


def is_self_contained(plan: Node) -> bool:
    """Whether reading it early runs none of the user's code."""
    return all(node.has(Trait.SELF_CONTAINED) for node in walk(plan))


def rewrite(plan: Node, change: Callable[[Node], Node | None]) -> Node:
    """Applies `change` to every node, sources first. None leaves a node as it is."""
    if len(plan.inputs) == 1:  # most nodes, and every rule passes each of them
        inputs: tuple[Node, ...] = (rewrite(plan.inputs[0], change),)
    else:
        inputs = tuple([rewrite(node, change) for node in plan.inputs])
    if inputs != plan.inputs:
        plan = plan.over(*inputs)
    return change(plan) or plan


def first_varying(plan: Node) -> str | None:
    """Says which stage makes the sequence differ between workers, if one does."""
    return next((f"{node.place} {why}" for node in walk(plan) if (why := node.varies())), None)


def past_transparent(node: Node) -> Node:
    while node.has(Trait.TRANSPARENT):
        node = node.input
    return node


def refuse_unresumable(nodes: dict[int, Node]) -> None:
    for node in nodes.values():
        if reason := node.cannot_resume():
            raise CheckpointError(f"{node.place} cannot be resumed: {reason}")


def make_room(depth: int) -> None:
    """Raises Python's recursion limit, if a chain of this many stages would reach it."""
    needed = _SPARE_FRAMES + _FRAMES_A_STAGE * depth
    if needed <= sys.getrecursionlimit():
        return
    if depth > _MOST_STAGES:
        raise AiodataError(
            f"a pipeline may have {_MOST_STAGES} stages in a row, those of inner datasets "
            "included, and this one has more. Join neighbouring functions into one"
        )
    sys.setrecursionlimit(needed)
