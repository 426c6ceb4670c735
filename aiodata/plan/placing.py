"""Gives the user's plan its options, its shards and the keys of its nodes in a checkpoint."""

from dataclasses import dataclass
from itertools import count

from aiodata.errors import CheckpointError
from aiodata.log import advise
from aiodata.options import Options
from aiodata.plan.node import Node, State, Trait, find, rewrite, walk
from aiodata.plan.nodes.mix import Mix
from aiodata.plan.nodes.passing import WithOptions
from aiodata.plan.optimizer import SHARD_PUSHDOWN, lower_shards
from aiodata.plan.sharding import Sharder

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


def first_unordered(plan: Node) -> Node | None:
    return next((node for node in walk(plan) if node.unordered()), None)


def options_of(plan: Node, base: Options | None = None) -> Options:
    options = base or Options()
    for node in plan.inputs:
        options = options_of(node, options)
    return options.merge(plan.options) if isinstance(plan, WithOptions) else options


@dataclass(frozen=True, eq=False, repr=False)
class Placed:
    """The plan with its shards in place and its keys given, but not yet optimized."""

    plan: Node
    nodes: dict[int, Node]
    options: Options
    placement: State  # what decided where the shards went
    worker: tuple[int, int]  # how many workers auto_shard was told of, and which this is
    advice: list[str]

    @property
    def by_position(self) -> bool:
        """Whether its checkpoints hold positions, and not what was read ahead."""
        chosen: str | None = self.options._chosen("checkpoint")
        if chosen is None:
            return bool(find(self.plan, Trait.VIRTUAL_SHARDS)) and not first_unordered(self.plan)
        if chosen == "positions" and (node := first_unordered(self.plan)):
            raise CheckpointError(
                f'Options(checkpoint="positions") needs the same order in every run, but '
                f"{node.place} {node.unordered()}"
            )
        return chosen == "positions"

    def warn(self) -> None:
        for message in self.advice:
            advise(message)


def place(plan: Node, placement: State | None = None, base: Options | None = None) -> Placed:
    """`placement` is a checkpoint's: the pass that it was taken in ends as it began."""
    options = options_of(plan, base)
    plan = rewrite(plan, lambda node: node.configured(options))
    workers = {share for node in walk(plan) for share in node.worker_shares()}
    saved_policies = placement["policies"] if placement else None
    sharder = Sharder(options.distribute.auto_shard_policy, saved_policies)
    plan = lower_shards(sharder.apply(plan), only_lookups=True)  # whatever the options say
    pushes = placement["pushdown"] if placement else SHARD_PUSHDOWN.is_on(options.optimization)
    if pushes:
        plan = SHARD_PUSHDOWN.apply(plan)
    sharder.check_placed(plan)
    plan, nodes = numbered(plan)
    placement = {"policies": sharder.chosen, "pushdown": pushes}
    # Requests that disagree do not describe one worker, and cannot be dealt anew.
    worker = min(workers) if len(workers) == 1 else (1, 0)
    if len(workers) > 1:
        placement["fixed"] = sorted(workers)
    return Placed(plan, nodes, options, placement, worker, sharder.advice)
