"""Walking and rewriting plans."""

from collections.abc import Callable, Iterator

from aiodata.plan.node import Node, Trait


def walk(plan: Node) -> Iterator[Node]:
    """Every node, each before its inputs."""
    stack = [plan]
    while stack:
        node = stack.pop()
        yield node
        stack.extend(reversed(node.inputs))


def find(plan: Node, traits: Trait) -> Node | None:
    return next((node for node in walk(plan) if node.has(traits)), None)


def rewrite(plan: Node, change: Callable[[Node], Node | None]) -> Node:
    """Applies `change` to every node, sources first. None leaves a node as it is."""
    inputs = tuple([rewrite(node, change) for node in plan.inputs])
    if inputs != plan.inputs:
        plan = plan.over(*inputs)
    return change(plan) or plan


def first_varying(plan: Node) -> str | None:
    """Says which stage makes the sequence differ between workers, if one does."""
    for node in walk(plan):
        if reason := node.varies():
            return f"{node.place} {reason}"
    return None


def past_transparent(node: Node) -> Node:
    while node.has(Trait.TRANSPARENT):
        node = node.input
    return node
