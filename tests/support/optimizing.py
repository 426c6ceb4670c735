"""Option sets and plan text for the tests of the optimizer."""

from aiodata import OptimizationOptions, Options

RULES = tuple(
    name for name in OptimizationOptions.__annotations__ if name != "apply_default_optimizations"
)


def only(*rules):
    """Options with these rules on, and all others off."""
    switches = OptimizationOptions(apply_default_optimizations=False, **dict.fromkeys(rules, True))
    return Options(optimization=switches)


def plan(dataset, *rules):
    return dataset.with_options(only(*rules)).explain().splitlines()


def fires(dataset, rule):
    return plan(dataset, rule) != plan(dataset)


OPTION_SETS = {"off": only(), "default": Options(), "on": only(*RULES)}
