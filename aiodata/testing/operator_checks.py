"""Runs one operator on a recording of its input, which is then made to fail, drain or move.

Nothing tells which inputs an output was really made from. So the checks follow the numbers and
texts that the operator passes on unchanged, and look at what `flush` gives.
"""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import AsyncIterator, Hashable, Iterable, Iterator, Mapping
from typing import Any

import anyio
import numpy as np

from aiodata.contract import Operator, defines
from aiodata.dataset import Dataset
from aiodata.elements.structure import detach
from aiodata.engine.stages.lookup import Copies, items
from aiodata.operators.through import Through, through
from aiodata.testing.comparing import Seen, difference, read, read_all

_MOST_CUTS = 12


class _Failed(Exception):
    """Raised by the recorded input."""


async def check_operator(node: Through, *, resumes: bool, limit: int) -> None:
    __tracebackhide__ = True
    source: Dataset[Any] = Dataset(node.input)
    inputs = [detach(element) async for element in source.take(limit)]
    subject = _Subject(node, inputs)
    await subject.check_nothing_stays()
    cuts = sorted({len(inputs) * step // _MOST_CUTS for step in range(_MOST_CUTS + 1)})
    for cut in cuts:
        await subject.check_stop_after(cut)
    # Last, because what a checkpoint finds depends on how far the pipeline has read ahead.
    if resumes and not node.operator_type.positional:
        for cut in cuts:
            await subject.check_change_of_workers(cut // 2)


@dataclasses.dataclass
class _Subject:
    node: Through
    inputs: list[Any]

    def over(self, source: Dataset[Any]) -> Dataset[Any]:
        return Dataset(through(source._node, self.node.make, None).changed(origin=self.node.origin))

    def fault(self, text: str) -> AssertionError:
        return AssertionError(f"{self.node.operator_type.__name__} {text}")

    async def check_stop_after(self, count: int) -> None:
        """After `count` inputs, the source fails as a kill would, or is drained."""
        __tracebackhide__ = True
        given = self.inputs[:count]
        whole = await read_all(self.over(Dataset(items(given, Copies))))
        drained, _ = await self._run_live(given, drains=True)
        if fault := difference(whole, drained, ordered=True):
            raise self.fault(f"gives another stream when drained after {count} inputs: {fault}")
        delivered, acknowledged = await self._run_live(given, drains=False)
        if delivered != whole[: len(delivered)]:
            raise self.fault(f"gives other outputs before an error after {count} inputs")
        later = _values(whole[len(delivered) :])
        lost = later.keys() & _values(acknowledged).keys() - _values(delivered).keys()
        if lost or (later and count and len(acknowledged) == count):
            raise self.fault(
                f"lets {len(acknowledged)} of {count} inputs be acknowledged, although flush() "
                f"still gives {whole[len(delivered)]!r}, so a kill would lose that. held() must "
                "return every input that a later output is made from"
            )

    async def _run_live(self, given: list[Any], *, drains: bool) -> tuple[list[Seen], list[Seen]]:
        """The outputs that arrive, and the inputs that are acknowledged."""
        __tracebackhide__ = True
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

        async with self.over(Dataset.from_generator(messages, ack=ack)).open() as outputs:
            with contextlib.suppress(_Failed):
                await read(outputs, delivered)
        unfinished = _values(map(Seen.of, given)).keys() - _values(acknowledged).keys()
        if drains and unfinished & _values(delivered).keys() and not await self._stops(given):
            raise self.fault(
                f"leaves {len(given) - len(acknowledged)} of {len(given)} inputs unacknowledged "
                "after a drain. After flush(), held() must not return what it has given"
            )
        return delivered, acknowledged

    async def _run_whole(self, given: list[Any]) -> tuple[Operator[Any, Any], list[Seen]]:
        """The operator as it is at the end, and its outputs."""
        made = self.node.make()
        plan = self.node.changed(inputs=(items(given, Copies),), make=lambda: made)
        return made, await read_all(Dataset(plan))

    async def _stops(self, given: list[Any]) -> bool:
        """Whether it calls `stop`, which leaves the rest of its input unacknowledged."""
        return (await self._run_whole(given))[0]._stopped

    async def check_nothing_stays(self) -> None:
        """Finds an operator that passes on all but its last inputs, and forgot to flush those."""
        __tracebackhide__ = True
        kind = self.node.operator_type
        if defines(kind, "held") or defines(kind, "flush"):
            return
        operator, outputs = await self._run_whole(self.inputs)
        given, passed = set(_leaves(self.inputs)), _values(outputs).keys()
        missing = given - passed
        if missing and missing != given and missing <= set(_leaves(vars(operator))):
            raise self.fault(
                f"still has {min(missing, key=repr)!r} at the end, and never gives it. Give it in "
                "flush(), and return it from held() until then"
            )

    async def check_change_of_workers(self, count: int) -> None:
        """Two workers stop after `count` outputs, and one or three go on."""
        __tracebackhide__ = True

        def share(workers: int, index: int) -> Dataset[Any]:
            return self.over(Dataset(items(self.inputs, Copies)).auto_shard(workers, index))

        async def values_on(workers: int, states: list[bytes] | None = None) -> Counter[Hashable]:
            parts = [
                await read_all(share(workers, index), resume=states) for index in range(workers)
            ]
            return _values(output for part in parts for output in part)

        expected = _values(map(Seen.of, self.inputs))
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
                raise self.fault(
                    f"gives {wrong[0]!r} {found[wrong[0]]} times instead of {expected[wrong[0]]} "
                    f"when 2 workers resume as {workers}. get_state() must return all that it "
                    "holds, and flush() must give it"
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
