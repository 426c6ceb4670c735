"""Gives each node the key that names it in a checkpoint."""

from itertools import count

from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.mix import Mix

_SCOPE_SHIFT = 20


def numbered(plan: Node) -> tuple[Node, dict[int, Node]]:
    """The plan with keys, and its nodes by key, sources first.

    A transparent node shares its input's key. Each dataset of a mix is numbered on its own, in a
    scope that follows from its name, so that no key changes when others come or go.
    """
    nodes: dict[int, Node] = {}

    def number_scope(top: Node, scope: int) -> Node:
        keys = count(scope << _SCOPE_SHIFT)

        def visit(node: Node) -> Node:
            if isinstance(node, Mix):
                key = next(keys)
                scopes = [_scope(key, name) for name in node.names]
                inputs = tuple(map(number_scope, node.inputs, scopes))
            else:
                inputs = tuple(map(visit, node.inputs))
                if node.has(Trait.TRANSPARENT):
                    return node.changed(inputs=inputs, key=inputs[0].key)
                key = next(keys)
            nodes[key] = node = node.changed(inputs=inputs, key=key)
            return node

        return visit(top)

    return number_scope(plan, 0), nodes


def _scope(mix_key: int, name: str) -> int:
    from hashlib import blake2b

    text = f"{mix_key} {name}".encode(errors="surrogatepass")
    return int.from_bytes(blake2b(text, digest_size=5).digest()) + 1


def scope_of(key: int) -> int:
    return key >> _SCOPE_SHIFT


def last_node(nodes: dict[int, Node]) -> Node:
    """The one that the consumer reads."""
    return next(reversed(nodes.values()))
