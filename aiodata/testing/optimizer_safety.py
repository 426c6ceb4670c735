"""assert_optimizer_safe."""

from collections.abc import Callable
from typing import Any

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.options import OptimizationOptions, Options
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.optimizer.rules import RULES
from aiodata.plan.optimizer.shard_pushdown import SHARD_PUSHDOWN
from aiodata.plan.sharding.policies import AutoShard
from aiodata.plan.tree import walk
from aiodata.testing.comparing import Seen, check_complete, difference, keeps_order, made, read

_RULES = (SHARD_PUSHDOWN, *RULES)


async def assert_optimizer_safe(
    make_dataset: Callable[[], Dataset[Any]], *, ordered: bool | None = None, limit: int = 1000
) -> None:
    """Check that the optimizer changes neither the first `limit` elements nor the error.

    It compares no rule with each rule alone, the default ones and all of them. That finds a
    function that is marked `stateless` and is not, or functions that share a state.

    >>> import asyncio
    >>> asyncio.run(assert_optimizer_safe(lambda: Dataset.range(10).map(abs).map(str).batch(3)))
    """
    __tracebackhide__ = True
    limit = arguments.integer("limit", limit, 1)
    ordered = arguments.optional_flag("ordered", ordered)
    first = made(make_dataset)
    ordered = keeps_order(first) if ordered is None else ordered
    sharded = any(isinstance(node, Shard | AutoShard) for node in walk(first._node))
    entropy: dict[Any, int] = {}  # so that unseeded stages draw the same in every run

    async def outcome(rules: set[str]) -> tuple[list[Seen], str | None]:
        switches: dict[str, Any] = {rule.name: rule.name in rules for rule in _RULES}
        options = Options(optimization=OptimizationOptions(**switches))
        dataset = made(make_dataset).with_options(options)
        dataset._opener.entropy = entropy
        found: list[Seen] = []
        async with dataset.open() as elements:
            try:
                await read(elements, found, limit)
            except Exception as error:
                return found, f"{type(error).__name__}: {error}"
        return found, None

    expected, error = await outcome(set())
    check_complete(expected, limit, ordered=ordered)
    trials = {rule.name: {rule.name} for rule in _RULES}
    trials["the default rules"] = {rule.name for rule in _RULES if rule.on_by_default}
    trials["all rules"] = {rule.name for rule in _RULES}
    for name, rules in trials.items():
        found, found_error = await outcome(rules)
        if error and sharded and SHARD_PUSHDOWN.name in rules:
            # The error may have been that of another worker's element.
            found, found_error = found[: len(expected)], error
        # Without an order, it is open which elements come before an error.
        fault = None if error and not ordered else difference(expected, found, ordered=ordered)
        if found_error != error:
            fault = f"it ends with {found_error or 'no error'} instead of {error or 'no error'}"
        if fault:
            raise AssertionError(f"the stream changes with {name}: {fault}")
