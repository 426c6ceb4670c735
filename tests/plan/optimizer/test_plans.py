"""Each rule's plan before and after, and the places where it must leave a plan alone."""

import pytest

from aiodata import AUTOTUNE, Dataset, Inbox, OptimizationOptions, Options, stateless
from support.optimizing import RULES as ALL_RULES
from support.optimizing import fires, only, plan

RULES = [
    rule for rule in ALL_RULES if rule != "filter_pushdown"
]  # It needs files: see its own tests.
NUMBERS = Dataset.range(8)
RANGE = "range(start=0, stop=8)"
SLICES = Dataset.from_tensor_slices(list(range(8)))


def inc(x):
    return x + 1


def even(x):
    return x % 2 == 0


async def fetch(x):
    return x + 1


def few(n):
    return range(n)


def one_shot():
    return Dataset.from_iterable(iter(range(8)))


PURE_INC, PURE_EVEN = stateless(inc), stateless(even)
INTERLEAVE = "interleave(cycle_length=2, block_length=1, fn=few, {})"

REWRITES = {
    "noop_elimination": (
        NUMBERS.take(-1).skip(0).repeat(1).shard(1, 0).prefetch(0).map(lambda x: x),
        [
            "take(count=-1)",
            "skip(count=0)",
            "repeat(count=1)",
            "shard(num_shards=1, index=0)",
            "prefetch(buffer_size=0)",
            "map()",
        ],
        None,
    ),
    "shuffle_and_repeat_fusion": (
        NUMBERS.shuffle(4, seed=1).repeat(2),
        ["shuffle(seed=1, buffer_size=4)", "repeat(count=2)"],
        ["shuffle(seed=1, buffer_size=4) + repeat(count=2)  [shuffle_and_repeat_fusion]"],
    ),
    "shard_pushdown": (
        NUMBERS.map(PURE_INC).shard(2, 1),
        ["map(fn=inc)", "shard(num_shards=2, index=1)"],
        ["shard(num_shards=2, index=1)  [shard_pushdown]", "map(fn=inc)"],
    ),
    "map_fusion": (
        NUMBERS.map(inc).map(inc, name="again").map(str),
        ["map(fn=inc)", "map(fn=inc) 'again'", "map(fn=str)"],
        ["map(fn=inc) + map(fn=inc) 'again' + map(fn=str)  [map_fusion]"],
    ),
    "filter_fusion": (
        NUMBERS.filter(even).filter(bool),
        ["filter(fn=even)", "filter(fn=bool)"],
        ["filter(fn=even) + filter(fn=bool)  [filter_fusion]"],
    ),
    "map_and_filter_fusion": (
        NUMBERS.map(inc).map(abs).filter(even).map(str),
        ["map(fn=inc)", "map(fn=abs)", "filter(fn=even)", "map(fn=str)"],
        ["map(fn=inc) + map(fn=abs) + filter(fn=even) + map(fn=str)  [map_and_filter_fusion]"],
    ),
    "map_parallelization": (
        NUMBERS.map(PURE_INC),
        ["map(fn=inc)"],
        ["map(fn=inc, num_parallel_calls=AUTOTUNE, deterministic=True)  [map_parallelization]"],
    ),
    "filter_parallelization": (
        NUMBERS.filter(PURE_EVEN),
        ["filter(fn=even)"],
        [
            (
                "filter(fn=even, num_parallel_calls=AUTOTUNE, deterministic=True)"
                "  [filter_parallelization]"
            )
        ],
    ),
    "map_and_batch_fusion": (
        NUMBERS.map(inc).batch(2),
        ["map(fn=inc)", "batch(batch_size=2)"],
        ["map(fn=inc) + batch(batch_size=2)  [map_and_batch_fusion]"],
    ),
    "columnar_batching": (
        SLICES.repeat(2).batch(2),
        ["repeat(count=2)", "batch(batch_size=2)"],
        ["repeat(count=2)  [columnar_batching]", "batch(batch_size=2)  [columnar_batching]"],
    ),
    "parallel_batch": (
        NUMBERS.batch(2),
        ["batch(batch_size=2)"],
        ["batch(batch_size=2)  [parallel_batch]"],
    ),
    "seq_interleave_prefetch": (
        NUMBERS.interleave(few, 2, num_parallel_calls=2),
        [INTERLEAVE.format("num_parallel_calls=2")],
        [INTERLEAVE.format("prefetched_inputs=True") + "  [seq_interleave_prefetch]"],
    ),
    "inject_prefetch": (
        NUMBERS.map(inc),
        ["map(fn=inc)"],
        ["map(fn=inc)", "prefetch(buffer_size=AUTOTUNE)  [inject_prefetch]"],
    ),
}

LEFT_ALONE = {
    "noop_elimination": {
        "take(0)": NUMBERS.take(0),
        "skip(-1)": NUMBERS.skip(-1),
        "repeat(0)": NUMBERS.repeat(0),
        "a shard that checks for an element": NUMBERS.shard(1, 0, require_non_empty=True),
        "a map that picks the first of a pair": NUMBERS.enumerate().map(lambda i, x: i),
        "a map that returns its default": NUMBERS.map(lambda x, y=1: y),
        "a filter that returns its argument": NUMBERS.filter(lambda x: x),
    },
    "shuffle_and_repeat_fusion": {
        "repeat before shuffle": NUMBERS.repeat(2).shuffle(4),
        "a stage between": NUMBERS.shuffle(4).map(inc).repeat(2),
        "a one-shot iterator": one_shot().shuffle(4).repeat(2),
        "an inbox": Inbox(4).dataset().shuffle(4).repeat(2),
        "a limit on errors": NUMBERS.shuffle(4).repeat(2).ignore_errors(limit=1),
    },
    "shard_pushdown": {
        "a function that may have state": NUMBERS.map(inc).shard(2, 0),
        "a filter": NUMBERS.filter(PURE_EVEN).shard(2, 0),
        "a shuffle": NUMBERS.shuffle(4, seed=0).shard(2, 0),
        "ignored errors": NUMBERS.map(PURE_INC).batch(2).shard(2, 0).ignore_errors(),
        "a collate that may have state": NUMBERS.batch(2, collate=sum).shard(2, 0),
    },
    "map_fusion": {
        "other calls": NUMBERS.map(inc, 2).map(inc, 4),
        "parallel and sequential": NUMBERS.map(inc, 2).map(inc),
        "other executors": NUMBERS.map(inc, 2, executor="process").map(inc, 2),
        "other orders": NUMBERS.map(inc, 2, deterministic=False).map(inc, 2),
        "other windows": NUMBERS.map(inc, 2, window=4).map(inc, 2),
        "threads and tasks": NUMBERS.map(inc, 2).map(fetch, 2),
        "retries": NUMBERS.map(inc).map(inc, retries=1),
        "a timeout": NUMBERS.map(fetch, timeout=1).map(fetch),
        "a filter": NUMBERS.map(inc).filter(even),
    },
    "filter_fusion": {
        "a map between": NUMBERS.filter(even).map(inc).filter(even),
        "two maps": NUMBERS.map(inc).map(inc),
    },
    "map_and_filter_fusion": {
        "a parallel map": NUMBERS.map(inc, 2).filter(even),
        "retries": NUMBERS.map(inc, retries=1).filter(even),
        "ignore_errors between": NUMBERS.map(inc).ignore_errors().filter(even),
        "only maps": NUMBERS.map(inc).map(inc),
    },
    "map_parallelization": {
        "a function that may have state": NUMBERS.map(inc),
        "a limit on the calls": NUMBERS.map(PURE_INC, 1),
        "a one-shot iterator": one_shot().map(PURE_INC),
        "an inbox": Inbox(4).dataset().map(PURE_INC),
        "a rate limit": NUMBERS.rate_limit(5).map(PURE_INC),
        "a limit on errors": NUMBERS.map(PURE_INC).ignore_errors(limit=1),
        "a filter": NUMBERS.filter(PURE_EVEN),
    },
    "filter_parallelization": {
        "a function that may have state": NUMBERS.filter(even),
        "a one-shot iterator": one_shot().filter(PURE_EVEN),
        "a map": NUMBERS.map(PURE_INC),
    },
    "map_and_batch_fusion": {
        "a collate function": NUMBERS.map(inc).batch(2, collate=list),
        "a filter": NUMBERS.filter(even).batch(2),
        "ignore_errors between": NUMBERS.map(inc).ignore_errors().batch(2),
    },
    "columnar_batching": {
        "a source of rows": NUMBERS.batch(2),
        "a map between": SLICES.map(inc).batch(2),
        "a collate function": SLICES.batch(2, collate=sum),
        "a timeout": SLICES.batch(2, timeout=1),
        "padding": SLICES.padded_batch(2),
        "a live source": Inbox(4).dataset().rebatch(2),
    },
    "parallel_batch": {
        "a collate function, which may need the loop": NUMBERS.batch(2, collate=sum)
    },
    "seq_interleave_prefetch": {
        "sequential": NUMBERS.interleave(few, 2),
        "unordered": NUMBERS.interleave(few, 2, num_parallel_calls=2, deterministic=False),
        "fewer calls than inputs": NUMBERS.interleave(few, 4, num_parallel_calls=2),
    },
    "inject_prefetch": {
        "a prefetch": NUMBERS.prefetch(2),
        "a parallel map": NUMBERS.map(fetch, AUTOTUNE),
        "a one-shot iterator": one_shot().map(inc),
        "an inbox": Inbox(4).dataset().map(inc),
        "a rate limit": NUMBERS.rate_limit(5),
        "a limit on errors": NUMBERS.map(inc).ignore_errors(limit=1),
    },
}

OFF_BY_DEFAULT = {
    "map_fusion",
    "filter_fusion",
    "map_and_filter_fusion",
    "filter_parallelization",
    "seq_interleave_prefetch",
}


@pytest.mark.parametrize("rule", RULES)
def test_rule_rewrites_the_plan(rule):
    dataset, before, after = REWRITES[rule]
    source = "from_tensor_slices(length=8)" if rule == "columnar_batching" else RANGE
    noted = f"{source}  [{rule}]" if rule == "columnar_batching" or not after else source
    assert plan(dataset) == [source, *before]
    assert plan(dataset, rule) == [noted, *(after or ())]


@pytest.mark.parametrize("rule", RULES)
async def test_rewritten_plan_gives_the_same_elements(rule):
    dataset = REWRITES[rule][0]
    expected = await dataset.with_options(only()).to_list()
    assert expected
    assert repr(await dataset.with_options(only(rule)).to_list()) == repr(expected)


@pytest.mark.parametrize(
    ("rule", "case"), [(rule, case) for rule in RULES for case in LEFT_ALONE[rule]]
)
def test_rule_leaves_alone(rule, case):
    assert not fires(LEFT_ALONE[rule][case], rule)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("wish", [True, False, None])
@pytest.mark.parametrize("defaults", [True, False, None])
def test_option_has_three_states(rule, wish, defaults):
    switches = OptimizationOptions(apply_default_optimizations=defaults, **{rule: wish})
    text = REWRITES[rule][0].with_options(Options(optimization=switches)).explain()
    by_default = rule not in OFF_BY_DEFAULT and defaults is not False
    assert (f"[{rule}]" in text) == (by_default if wish is None else wish)


def test_a_fused_stage_is_parallelized_only_if_every_function_is_stateless():
    rules = "map_fusion", "map_parallelization"
    assert "AUTOTUNE" in plan(NUMBERS.map(PURE_INC).map(PURE_INC), *rules)[1]
    assert "AUTOTUNE" not in plan(NUMBERS.map(PURE_INC).map(inc), *rules)[1]


def test_maps_on_the_same_kind_of_executor_fuse():
    assert fires(
        NUMBERS.map(inc, 2, executor="process").map(inc, 2, executor="process"), "map_fusion"
    )


def test_rules_apply_in_every_branch():
    left, right = NUMBERS.map(inc).map(inc), NUMBERS.skip(0)
    assert plan(Dataset.zip(left, right), "map_fusion", "noop_elimination") == [
        f"+ {RANGE}",
        "| map(fn=inc) + map(fn=inc)  [map_fusion]",
        f"+ {RANGE}  [noop_elimination]",
        "zip(inputs=2)",
    ]


def test_an_odd_name_stays_on_its_own_line():
    dataset = NUMBERS.map(inc, name="a\nb  [c]").batch(2)
    assert plan(dataset, "map_and_batch_fusion")[1:] == [
        "map(fn=inc) 'a\\nb  [c]' + batch(batch_size=2)  [map_and_batch_fusion]"
    ]
