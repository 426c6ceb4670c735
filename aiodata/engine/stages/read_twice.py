"""Finds a live source that is read twice, as if each reader got all of its elements.

Each gets only some. That is right for readers that share the work. But what one reader's filter
drops counts as finished, so the reader that wanted it never sees it.
"""

import pickle
import weakref
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from aiodata.engine.core.context import Run
from aiodata.engine.stages.joins import Concatenate
from aiodata.errors import AiodataError
from aiodata.plan.functions import identity_of
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.calls import Call, Filter, Interleave
from aiodata.plan.nodes.operator import ExpressionFilter
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.text import signature

_FIX = "To send each element to the branches that want it, read the source once, with aiodata.route"


class _Reading(NamedTuple):
    """One way from a live source down to the consumer."""

    source: Node
    path: tuple[Node, ...]  # the consumer's end first

    def selection(self) -> list[Hashable]:
        kinds = Filter, ExpressionFilter, Shard
        return [_behaviour(node) for node in self.path if isinstance(node, kinds)]

    def functions(self) -> list[Hashable]:
        return [_behaviour(node) for node in self.path if isinstance(node, Call | Interleave)]


_of_open_pipelines: weakref.WeakKeyDictionary[Run, dict[Hashable, _Reading]]
_of_open_pipelines = weakref.WeakKeyDictionary()


def check_live_sources(plan: Node, run: Run) -> None:
    """For the plan of a pipeline, and then that of each inner dataset."""
    own: dict[Hashable, list[_Reading]] = {}
    for reading in _readings(plan):
        own.setdefault(reading.source.queue(), []).append(reading)
    for queue, (first, *others) in own.items():
        for other in others:
            _compare_branches(first, other)
        for pipeline, readings in list(_of_open_pipelines.items()):
            known = None if pipeline.stopping else readings.get(queue)
            if known is not None and known.selection() != first.selection():
                raise AiodataError(_split_up(first, "is also read elsewhere"))
        _of_open_pipelines.setdefault(run, {}).setdefault(queue, first)


def _readings(node: Node, *path: Node) -> Iterator[_Reading]:
    if node.has(Trait.LIVE) and not node.inputs:
        yield _Reading(node, path)
    for each in node.inputs:
        yield from _readings(each, *path, node)


def _compare_branches(one: _Reading, other: _Reading) -> None:
    if _is_read_in_phases(one):
        return
    if one.selection() != other.selection():
        raise AiodataError(_split_up(one, "is read twice"))
    if one.functions() != other.functions():
        raise AiodataError(
            f"{one.source.place} is read twice, so each of its elements would go through only "
            f"one of the branches. {_FIX}"
        )


def _is_read_in_phases(first: _Reading) -> bool:
    """As in `source.take(1).concatenate(source)`, where the first reader stops for the next."""
    joins = [at for at, node in enumerate(first.path) if isinstance(node, Concatenate)]
    return bool(joins) and any(
        node.has(Trait.POSITIONAL) and not isinstance(node, Shard)
        for node in first.path[joins[-1] :]
    )


def _split_up(reading: _Reading, how: str) -> str:
    return (
        f"{reading.source.place} {how}, with other filters. Each of its elements goes to only "
        f"one reader, and is lost if that reader's filter drops it. {_FIX}"
    )


def _behaviour(node: Node) -> Hashable:
    if isinstance(node, ExpressionFilter):
        return pickle.dumps(node.expression)  # Its text leaves out most of a long list.
    fn = identity_of(node.fn.given) if isinstance(node, Call | Interleave) else None
    return signature(node), fn
