"""Runs an operator or stage on a recording of its input, which then fails, drains or moves.

Nothing tells which inputs an output was really made from. So the checks follow the numbers and
texts that it passes on unchanged, and look at what it gives at the end.
"""

import dataclasses
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Iterable, Iterator, Mapping
from typing import Any

import anyio
import numpy as np

from aiodata.contract import defines
from aiodata.dataset import Dataset
from aiodata.elements.structure import detach
from aiodata.engine.stages.lookup import Copies, items
from aiodata.migrations.moved import is_ours
from aiodata.operators.through import Through
from aiodata.options import Options
from aiodata.plan.node import Node, Trait
from aiodata.testing.comparing import Seen, difference, read, read_all, spread

_MOST_CUTS = 12
_STALL_SECONDS = 1.0


class _Failed(Exception):
    """Raised by the recorded input."""


async def check_stage(node: Node, *, resumes: bool, limit: int) -> None:
    """Passes over the built-in stages, and those whose inputs cannot be followed."""
    __tracebackhide__ = True
    can_be_followed = len(node.inputs) == 1 and not (
        node.unordered() or node.has(Trait.UNTRACKABLE)
    )
    if not isinstance(node, Through) and (is_ours(type(node).__module__) or not can_be_followed):
        return
    source: Dataset[Any] = Dataset(node.input)
    inputs = [detach(element) async for element in source.take(limit)]
    if isinstance(node, Through):
        await _check_nothing_stays(node, inputs)
    for cut in (cuts := spread(len(inputs), _MOST_CUTS)):
        await _check_stop_after(node, inputs[:cut])
    if not isinstance(node, Through):  # an operator's driver sees to this
        await _check_at_limit(node, inputs)
    # Last, because what a checkpoint finds depends on how far the pipeline has read ahead.
    if resumes and isinstance(node, Through) and not node.operator_type.positional:
        for cut in cuts:
            await _check_change_of_workers(node, inputs, cut // 2)


def _over(node: Node, source: Node) -> Dataset[Any]:
    return Dataset(node.over(source))


def _fault(node: Node, text: str) -> AssertionError:
    return AssertionError(f"{node.subject() or node.label} {text}")


async def _check_stop_after(node: Node, given: list[Any]) -> None:
    """After these inputs, the source is drained, or fails as a kill would."""
    __tracebackhide__ = True
    count, is_operator = len(given), isinstance(node, Through)
    whole = await read_all(_over(node, items(given, Copies)))
    drained, finished, _ = await _run_live(node, given, drains=True)
    delivered, acknowledged, has_failed = await _run_live(node, given, drains=False)
    unfinished = _values(map(Seen.of, given)).keys() - _values(finished).keys()
    # One that never meets the failure has stopped, and need not acknowledge the rest.
    if has_failed and unfinished & _values(drained).keys():
        rule = "After flush(), held() must not return what it has given"
        raise _fault(
            node,
            f"leaves {count - len(finished)} of {count} inputs unacknowledged after a drain. "
            + (rule if is_operator else "It must pass on, combine or discard each"),
        )
    if fault := difference(whole, drained, ordered=True):
        raise _fault(node, f"gives another stream when drained after {count} inputs: {fault}")
    if delivered != whole[: len(delivered)]:
        raise _fault(node, f"gives other outputs before an error after {count} inputs")
    later = _values(whole[len(delivered) :])
    lost = later.keys() & _values(acknowledged).keys() - _values(delivered).keys()
    if lost or (later and count and len(acknowledged) == count):
        end, rule = ("flush()", "held() must return") if is_operator else ("it", "It must keep")
        raise _fault(
            node,
            f"lets {len(acknowledged)} of {count} inputs be acknowledged, although {end} still "
            f"gives {whole[len(delivered)]!r}, so a kill would lose that. {rule} every input that "
            "a later output is made from",
        )


async def _run_live(
    node: Node, given: list[Any], *, drains: bool
) -> tuple[list[Seen], list[Seen], bool]:
    """The outputs that arrive, the inputs that are acknowledged, and whether the run failed."""
    delivered: list[Seen] = []
    acknowledged: list[Seen] = []

    async def messages() -> AsyncIterator[Any]:
        for element in given:
            yield detach(element)
        if not drains:
            raise _Failed
        outputs.drain()
        await anyio.sleep_forever()

    def ack(elements: list[Any]) -> None:
        acknowledged.extend(map(Seen.of, elements))

    async with _over(node, Dataset.from_generator(messages, ack=ack)._node).open() as outputs:
        try:
            await read(outputs, delivered)
        except _Failed:
            return delivered, acknowledged, True
    return delivered, acknowledged, False


async def _check_at_limit(node: Node, given: list[Any]) -> None:
    """The source may have only one element unacknowledged, and the stage must still read on."""
    __tracebackhide__ = True

    async def values_at(most: int) -> set[Hashable]:
        source = Dataset.from_generator(lambda: map(detach, given), ack=lambda _: None)
        limited = _over(node, source._node).with_options(Options(max_unacked=most))
        return _values(await read_all(limited)).keys() & set(_leaves(given))

    started = anyio.current_time()
    passed_on = await values_at(len(given) + 1)
    with anyio.move_on_after(_STALL_SECONDS + 10 * (anyio.current_time() - started)):
        if await values_at(1) >= passed_on:  # it may flush early, and so give others too
            return
    raise _fault(
        node,
        "hangs or ends early when its source has reached Options.max_unacked. While it keeps "
        "inputs, it must read with pull_holding",
    )


async def _check_nothing_stays(node: Through, inputs: list[Any]) -> None:
    """Finds an operator that passes on all but its last inputs, and forgot to flush those."""
    __tracebackhide__ = True
    if defines(node.operator_type, "held") or defines(node.operator_type, "flush"):
        return
    operator = node.make()
    outputs = await read_all(_over(node.changed(make=lambda: operator), items(inputs, Copies)))
    given = set(_leaves(inputs))
    missing = given - _values(outputs).keys()
    if missing and missing != given and missing <= set(_leaves(vars(operator))):
        raise _fault(
            node,
            f"still has {min(missing, key=repr)!r} at the end, and never gives it. Give it in "
            "flush(), and return it from held() until then",
        )


async def _check_change_of_workers(node: Node, inputs: list[Any], count: int) -> None:
    """Two workers stop after `count` outputs, and one or three go on."""
    __tracebackhide__ = True

    def share(workers: int, index: int) -> Dataset[Any]:
        return _over(node, Dataset(items(inputs, Copies)).auto_shard(workers, index)._node)

    async def values_on(workers: int, states: list[bytes] | None = None) -> Counter[Hashable]:
        parts = [await read_all(share(workers, at), resume=states) for at in range(workers)]
        return _values(output for part in parts for output in part)

    expected = _values(map(Seen.of, inputs))
    for workers in (1, 2, 3):
        found = await values_on(workers)
        expected = Counter({x: n for x, n in expected.items() if found[x] == n})
    before: list[Seen] = []
    states = []
    for index in range(2):
        async with share(2, index).open() as outputs:
            await read(outputs, before, len(before) + count // (2 + index))
            states.append(await outputs.checkpoint())
    for workers in (1, 3):
        found = _values(before) + await values_on(workers, states)
        if wrong := [x for x, n in expected.items() if found[x] != n]:
            raise _fault(
                node,
                f"gives {wrong[0]!r} {found[wrong[0]]} times instead of {expected[wrong[0]]} "
                f"when 2 workers resume as {workers}. get_state() must return all that it "
                "holds, and flush() must give it",
            )


def _values(elements: Iterable[Seen]) -> Counter[Hashable]:
    return Counter(_leaves([seen.element for seen in elements]))


def _leaves(value: Any) -> Iterator[Hashable]:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, int | float | str | bytes) and value == value:  # NaN equals nothing
        yield value
