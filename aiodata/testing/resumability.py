"""assert_resumable."""

from collections.abc import Callable
from typing import Any

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.operators.through import Through
from aiodata.plan.nodes.operator import FromSource
from aiodata.plan.tree import walk
from aiodata.testing.comparing import (
    Seen,
    check_complete,
    difference,
    keeps_order,
    made,
    read,
    read_all,
)

_MOST_CUTS = 32


async def assert_resumable(
    make_dataset: Callable[[], Dataset[Any]],
    *,
    ordered: bool | None = None,
    limit: int = 1000,
    allow_pickle: bool = False,
) -> None:
    """Check that a new dataset, resumed from a checkpoint, gives the rest of the elements.

    It tries every position of a short stream, and 33 spread over the first `limit` elements of a
    longer one. The order must be the same too, unless the plan gives it up or `ordered` is False.

    >>> import asyncio
    >>> asyncio.run(assert_resumable(lambda: Dataset.range(10).shuffle(4).batch(3)))
    """
    __tracebackhide__ = True
    limit = arguments.integer("limit", limit, 1)
    ordered = arguments.optional_flag("ordered", ordered)
    ordered = keeps_order(made(make_dataset)) if ordered is None else ordered
    trial = await read_all(made(make_dataset), limit)
    check_complete(trial, limit, ordered=ordered)

    # One pass gives all the states and what must follow them, so unseeded stages can be checked.
    expected: list[Seen] = []
    states: dict[int, bytes] = {}
    async with made(make_dataset).open() as elements:
        for cut in sorted({len(trial) * step // _MOST_CUTS for step in range(_MOST_CUTS + 1)}):
            await read(elements, expected, cut)
            states[len(expected)] = await elements.checkpoint(allow_pickle=allow_pickle)
        await read(elements, expected, limit)

    for cut, state in states.items():
        rest = await read_all(
            made(make_dataset), limit - cut, resume=state, allow_pickle=allow_pickle
        )
        if fault := difference(expected, expected[:cut] + rest, ordered=ordered):
            raise AssertionError(
                f"resuming after {cut} elements changes the stream: {fault}. "
                + _suspect(make_dataset)
            )


def _suspect(make_dataset: Callable[[], Dataset[Any]]) -> str:
    for node in walk(made(make_dataset)._node):
        if node.kind in (Through.kind, FromSource.kind):
            return (
                f"Does get_state() of {node.place} return all that it remembers, also at its end, "
                "and does nothing undo set_state(), such as open()?"
            )
    return "Does a function keep a state of its own, or draw from a global random generator?"
