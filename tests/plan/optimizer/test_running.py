"""What the rules change in a running pipeline, and what they do not."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aiodata import AutotuneOptions, Dataset, Options, ShardingError, stateless
from aiodata.elements import stacking
from aiodata.elements.batches import PackedRows
from support.optimizing import OPTION_SETS, RULES, only

every_option_set = pytest.mark.parametrize("options", OPTION_SETS.values(), ids=OPTION_SETS)
FUSIONS = only("map_fusion", "filter_fusion", "map_and_filter_fusion", "map_and_batch_fusion")


def inc(x):
    return x + 1


def not_five(x):
    if x == 5:
        raise ValueError("five")
    return x + 0


async def run(dataset, options):
    async with dataset.with_options(options).open() as it:
        return [x async for x in it], it.stats()


@every_option_set
async def test_take_counts_the_outputs_of_the_stage_before_it(options):
    twice = Dataset.range(10).flat_map(lambda x: [x, x]).take(3)
    assert (await run(twice, options))[0] == [0, 0, 1]


@every_option_set
async def test_batches_after_a_filter_are_full(options):
    batches, _ = await run(Dataset.range(20).filter(lambda x: x % 2 == 0).batch(4), options)
    assert list(map(len, batches)) == [4, 4, 2]


@every_option_set
@pytest.mark.parametrize("calls", [None, 3])
@pytest.mark.parametrize("ignored_last", [False, True])
async def test_an_ignored_failure_costs_one_element_not_its_batch(options, calls, ignored_last):
    mapped = Dataset.range(10).map(not_five, calls)
    dataset = mapped.batch(4).ignore_errors() if ignored_last else mapped.ignore_errors().batch(4)
    batches, _ = await run(dataset, options)
    assert [batch.tolist() for batch in batches] == [[0, 1, 2, 3], [4, 6, 7, 8], [9]]


@pytest.mark.parametrize("calls", [None, 2])
async def test_a_fused_stage_blames_the_users_own_stage_and_line(calls):
    first = Dataset.range(9).map(inc, calls, name="first")
    second = first.map(not_five, calls, name="second")
    dataset = second.map(inc, calls, name="third").batch(2)
    assert dataset.with_options(FUSIONS).explain().count(" + ") == 3
    with pytest.raises(ValueError, match="five") as caught:
        await run(dataset, FUSIONS)
    assert caught.value.__notes__ == [
        f"aiodata: raised in stage 'second' (created at {second._node.origin})"
    ]


async def test_on_error_gets_the_input_of_the_fused_step_that_failed():
    failures = []
    dataset = Dataset.range(9).map(inc).filter(not_five, name="check").map(inc)
    await run(dataset.ignore_errors(on_error=failures.append), FUSIONS)
    assert [(each.stage, each.element) for each in failures] == [("check", 5)]


async def test_statistics_tell_fused_stages_apart():
    def slow(x):
        time.sleep(0.01)
        return x

    dataset = Dataset.range(20).map(inc).filter(lambda x: x % 4 == 0).map(slow).map(str)
    _, stats = await run(dataset, FUSIONS)
    assert [(stage.name, stage.elements) for stage in stats.stages] == [
        ("range", 20),
        ("map(inc)", 20),
        ("filter", 5),
        ("map(slow)", 5),
        ("map(str)", 5),
    ]
    assert stats.bottleneck == "map(slow)"


async def test_fused_filters_stop_at_the_first_that_says_no():
    dataset = Dataset.range(4).filter(bool).filter(lambda x: 6 % x == 0)
    assert (await run(dataset, FUSIONS))[0] == [1, 2, 3]


@pytest.mark.parametrize(("rules", "trips"), [((), 2), (("map_fusion",), 1)])
async def test_fused_maps_make_one_trip_to_a_worker(rules, trips):
    submitted = []

    class Counting(ThreadPoolExecutor):
        def submit(self, *args):
            submitted.append(args)
            return super().submit(*args)

    with Counting(1) as pool:
        dataset = Dataset.range(1).map(inc, executor=pool).map(inc, executor=pool)
        assert (await run(dataset, only(*rules)))[0] == [2]
    assert len(submitted) == trips


@pytest.mark.parametrize("rules", [(), ("map_and_batch_fusion",)])
async def test_workers_stack_their_results_only_when_fused_with_the_batch(rules, monkeypatch):
    packed, pack = [], PackedRows.of
    monkeypatch.setattr(PackedRows, "of", lambda rows: packed.append(1) or pack(rows))
    with ThreadPoolExecutor(1) as pool:
        dataset = Dataset.range(200).map(lambda x: np.full(2, x), executor=pool).batch(50)
        batches, _ = await run(dataset, only(*rules))
    assert np.concatenate(batches)[:, 1].tolist() == list(range(200))
    assert bool(packed) == bool(rules)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x if x // 4 % 2 else x + 0.5,
        lambda x: np.zeros(2, np.int8 if x // 4 % 2 else np.int64),
        lambda x: np.zeros(x // 4 % 3),
        lambda x: {"text": "a" * (x % 3), "flag": x % 2 == 0, "none": None, "pair": (x, [x])},
    ],
)
async def test_stacking_in_workers_changes_no_batch(make):
    with ThreadPoolExecutor(1) as pool:
        dataset = Dataset.range(120).map(make, executor=pool).batch(4)
        fused, _ = await run(dataset, only("map_and_batch_fusion"))
        assert repr(fused) == repr((await run(dataset, only()))[0])


@pytest.mark.parametrize(("size", "rules", "off_loop"), [(2**18, 1, 1), (2**18, 0, 0), (2, 1, 0)])
async def test_only_large_batches_are_copied_off_the_loop(size, rules, off_loop):
    threads = set()

    def stack(rows):
        threads.add(threading.current_thread())
        return stacking.stack(rows)

    batches = Dataset.range(4).map(lambda _: np.zeros(size)).batch(2)
    await run(Dataset(batches._node.changed(stacker=stack)), only(*["parallel_batch"] * rules))
    assert (threads != {threading.current_thread()}) == bool(off_loop)


@pytest.mark.parametrize("kind", ["map", "filter"])
async def test_stateless_async_calls_overlap(kind):
    both = asyncio.Barrier(2)

    @stateless
    async def meet(x):
        if x > 6:  # the first calls are made inline
            await both.wait()
        return x

    dataset = getattr(Dataset.range(1, 9), kind)(meet)
    async with asyncio.timeout(20):
        assert (await run(dataset, only(f"{kind}_parallelization")))[0] == list(range(1, 9))


async def test_a_slow_stateless_function_moves_to_threads_and_a_cheap_one_starts_inline():
    def threads_of(seconds):
        @stateless
        def where(_):
            if seconds:
                time.sleep(seconds)
            return threading.current_thread()

        return Dataset.range(12).map(where)

    options = Options(autotune=AutotuneOptions(cpu_budget=2))
    assert (await run(threads_of(0), options))[0][0] is threading.current_thread()
    assert set((await run(threads_of(0.003), options))[0]) - {threading.current_thread()}


async def test_the_next_epoch_fills_while_this_one_drains():
    next_epoch_began = asyncio.Event()
    reads = 0

    def count(x):
        nonlocal reads
        if (reads := reads + 1) > 8:
            next_epoch_began.set()
        return x + 0

    dataset = Dataset.range(8).map(count).shuffle(8, seed=0).repeat(2)
    async with dataset.with_options(only("shuffle_and_repeat_fusion")).open() as it:
        first = [await anext(it) for _ in range(6)]
        await asyncio.wait_for(next_epoch_began.wait(), 20)
        elements = first + [x async for x in it]
    assert sorted(elements[:8]) == sorted(elements[8:]) == list(range(8))


@pytest.mark.parametrize("rule", ["inject_prefetch", "seq_interleave_prefetch"])
async def test_rule_reads_ahead_of_an_idle_consumer(rule):
    made = asyncio.Event()

    async def pair(_):
        yield 0
        made.set()
        yield 1

    dataset = Dataset.range(1).interleave(pair, 1, num_parallel_calls=1 if "seq" in rule else None)
    async with dataset.with_options(only(rule)).open() as it:
        assert await anext(it) == 0
        await asyncio.wait_for(made.wait(), 20)


async def test_a_final_prefetch_of_zero_keeps_every_call_on_demand():
    called = []
    async with Dataset.counter().map(called.append).prefetch(0).skip(0).open() as it:
        for _ in range(50):
            await anext(it)
    assert len(called) == 50


async def test_a_break_loses_nothing_of_a_one_shot_iterator():
    source = iter(range(9))
    dataset = Dataset.from_iterable(source).map(stateless(inc)).filter(stateless(bool))
    async with dataset.with_options(OPTION_SETS["on"]).open() as it:
        assert [await anext(it), await anext(it)] == [1, 2]
    assert next(source) == 2


@pytest.mark.parametrize(
    ("rules", "computed"), [((), range(12)), (("shard_pushdown",), (2, 3, 8, 9))]
)
@pytest.mark.parametrize("nested", [False, True])
async def test_a_worker_computes_only_its_own_batches(rules, computed, nested):
    seen = []
    sharded = Dataset.range(12).map(stateless(lambda x: seen.append(x) or x)).batch(2).shard(3, 1)
    dataset = Dataset.range(1).flat_map(lambda _: sharded) if nested else sharded
    batches, _ = await run(dataset, only(*rules))
    assert [batch.tolist() for batch in batches] == [[2, 3], [8, 9]]
    assert seen == list(computed)


@every_option_set
async def test_an_inner_shard_stays_where_the_pipeline_ignores_errors(options):
    inner = Dataset.range(12).map(stateless(not_five)).batch(2).shard(2, 1)
    with pytest.raises(ShardingError, match="Shard before the stage that fails"):
        await run(Dataset.range(1).flat_map(lambda _: inner).ignore_errors(), options)


def inner_notes(stats):
    return {note for stage in stats.stages if stage.inner for note in stage.notes}


async def test_rules_apply_inside_nested_datasets():
    def inner(n):
        return Dataset.range(n).skip(0).map(inc).map(inc).batch(2)

    dataset = Dataset.range(2, 4).flat_map(lambda n: Dataset.from_sequence([n]).interleave(inner))
    batches, stats = await run(dataset, only(*RULES))
    assert [batch.tolist() for batch in batches] == [[2, 3], [2, 3], [4]]
    expected = {"noop_elimination", "map_fusion", "map_and_batch_fusion", "parallel_batch"}
    assert inner_notes(stats) == expected
    assert inner_notes((await run(dataset, only()))[1]) == set()


async def test_an_inner_datasets_own_options_apply_to_it():
    inner = Dataset.range(2).map(inc).map(inc).with_options(only("map_fusion"))
    _, stats = await run(Dataset.range(2).flat_map(lambda _: inner), Options())
    assert inner_notes(stats) == {"map_fusion"}


@pytest.mark.parametrize("where", ["inner", "outer", "outer, with inner options"])
async def test_no_inner_stage_runs_ahead_under_a_limit_on_errors(where):
    inner = Dataset.range(3).map(stateless(inc))
    if where == "inner":
        inner = inner.ignore_errors(limit=1)
    elif "options" in where:
        inner = inner.with_options(Options())
    dataset = Dataset.range(2).flat_map(lambda _: inner)
    _, stats = await run(dataset if where == "inner" else dataset.ignore_errors(limit=1), Options())
    assert "map_parallelization" not in inner_notes(stats)


async def test_a_thread_that_returns_its_coroutine_last_is_not_forgotten():
    both_began, first_done = threading.Barrier(2), threading.Event()

    async def later(x):
        first_done.set()
        return x

    def returns_a_coroutine(x):
        both_began.wait(20)
        if x:
            first_done.wait(20)  # the stage has moved from threads to tasks by then
            time.sleep(0.02)
        return later(x)

    async with asyncio.timeout(5):
        assert await Dataset.range(2).map(returns_a_coroutine, 2).to_list() == [0, 1]
