"""Dataset.mix: shares of a cost, schedules, and edits on a resume."""

import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiodata.testing
from aiodata import CheckpointError, Dataset, Options
from support.streams import head

MODES = ["values", "positions"]


def named(name, count=None):
    numbers = Dataset.counter() if count is None else Dataset.range(count)
    return numbers.map(lambda n: (name, n))


def length(document):
    name, number = document
    return random.Random(f"{name}{number}").randint(1, {"long": 2000, "short": 150}.get(name, 500))


async def first(ds, count, state=None):
    async with ds.open(resume=state) as it:
        return [await anext(it) for _ in range(count)], await it.checkpoint()


def in_order(found):
    """Whether each dataset has given 0, 1, 2 and so on."""
    counts = Counter()
    for name, number in found:
        if number != counts[name]:
            return False
        counts[name] += 1
    return True


@pytest.mark.parametrize("seed", range(3))
async def test_shares_of_the_cost_stay_near_the_weights_at_every_point(seed):
    weights = {"long": 0.5, "short": 0.3, "other": 0.2}
    sources = {name: named(name) for name in weights}
    found = await Dataset.mix(sources, weights, cost=length, seed=seed).take(2000).to_list()
    assert in_order(found)
    costs = Counter()
    for document in found:
        costs[document[0]] += length(document)
        assert all(abs(costs[n] - w * costs.total()) < 2 * 2000 for n, w in weights.items())
    assert costs["long"] / costs.total() == pytest.approx(0.5, abs=0.005)


async def test_the_seed_and_the_shard_decide_the_order_and_the_dict_does_not():
    async def order(names, seed, index=0):
        sources = {
            name: Dataset.counter().shard(2, index).map(lambda _, n=name: n) for name in names
        }
        ds = Dataset.mix(sources, dict.fromkeys(names, 1), seed=seed)
        return "".join(await ds.take(30).to_list())

    assert await order("abc", 0) == await order("cba", 0) == await order("abc", None)
    assert len({await order("abc", 0), await order("abc", 1), await order("abc", 0, 1)}) == 3


async def test_an_exhausted_dataset_is_left_out_or_ends_the_mix():
    sources, weights = {"a": named("a", 3), "b": named("b", 20)}, {"a": 1, "b": 1}
    whole = Dataset.mix(sources, weights)
    assert whole.cardinality() == len(await whole.to_list()) == 23
    stopped = await Dataset.mix(sources, weights, exhausted="stop").to_list()
    assert 6 <= len(stopped) <= 8 and in_order(stopped)


async def test_a_schedule_follows_the_cost_delivered():
    def schedule(delivered):
        return {"a": 1, "b": 0} if delivered < 50 else {"a": 0, "b": 1}

    ds = Dataset.mix({"a": named("a"), "b": named("b")}, schedule, cost=lambda _: 10)
    assert [name for name, _ in await ds.take(8).to_list()] == [*"aaaaabbb"]


@pytest.mark.parametrize("mode", MODES)
async def test_weights_and_datasets_may_change_on_a_resume(mode):
    def make(**weights):
        sources = {name: named(name).prefetch(3) for name in weights}
        ds = Dataset.mix(sources, weights).map(lambda x: x, 2, window=4).prefetch(4)
        return ds.with_options(Options(checkpoint=mode))

    found, state = await first(make(a=1, b=1, c=1), 31)
    for weights in ({"a": 9, "b": 1, "c": 0}, {"b": 1, "c": 1, "d": 2}, {"d": 1}):
        more, state = await first(make(**weights), 100, state)
        shares, read_ahead = Counter(name for name, _ in more), 8 if mode == "values" else 0
        for name in "abcd":
            share = 100 * weights.get(name, 0) / sum(weights.values())
            assert abs(shares[name] - share) <= 3 + read_ahead
        found += more
    assert in_order(found)


@pytest.mark.parametrize("mode", MODES)
async def test_a_resume_after_one_dataset_has_ended_gives_the_same_sequence(mode):
    sources = {"a": named("a", 2), "b": named("b", 25), "c": named("c", 25)}
    ds = Dataset.mix(sources, {"a": 5, "b": 3, "c": 1}, cost=length)
    ds = ds.prefetch(0).with_options(Options(checkpoint=mode))
    whole = await ds.to_list()
    for cut in range(4, 30):
        _, state = await first(ds, cut)
        assert [x async for x in ds.open(resume=state)] == whole[cut:]


async def test_a_changed_dataset_of_the_same_name_is_refused():
    _, state = await first(Dataset.mix({"a": named("a", 9)}, {"a": 1}), 2)
    with pytest.raises(CheckpointError, match="another pipeline"):
        Dataset.mix({"a": named("a", 8)}, {"a": 1}).open(resume=state)


async def test_a_change_of_workers_gives_each_element_once():
    def share(workers, index):
        sources = {name: named(name, 40).auto_shard(workers, index) for name in "ab"}
        return Dataset.mix(sources, {"a": 3, "b": 1}, cost=length)

    cuts = [await first(share(2, index), 7 + 9 * index) for index in range(2)]
    found = [x for given, _ in cuts for x in given]
    for index in range(3):
        found += [x async for x in share(3, index).open(resume=[state for _, state in cuts])]
    assert sorted(found) == [(name, n) for name in "ab" for n in range(40)]


async def test_a_bad_cost_is_a_failure_of_its_element():
    ds = Dataset.mix({"a": Dataset.from_iterable([1, -1, "x", 2.5])}, {"a": 1}, cost=lambda x: x)
    assert await ds.ignore_errors().to_list() == [1, 2.5]
    with pytest.raises(ValueError, match="the result of cost must be a finite number at least 0"):
        await ds.to_list()


@pytest.mark.parametrize(
    ("datasets", "weights", "message"),
    [
        ([named("a")], [1], "datasets must be a dict"),
        ({"a": named("a")}, {"b": 1}, r"must have the names \['a'\]"),
        ({"a": named("a")}, {"a": 0}, "a number above 0"),
        ({"a": [1]}, {"a": 1}, "must be Dataset objects"),
    ],
)
def test_wrong_arguments_are_named(datasets, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset.mix(datasets, weights)


@pytest.mark.parametrize("cost", [None, lambda document: document[1] % 5 / 3])
async def test_many_datasets_are_mixed_as_few_are(monkeypatch, cost):
    sources = {f"s{n}": named(f"s{n}", 3 * n) for n in range(30)}
    ds = Dataset.mix(sources, {name: int(name[1:]) % 4 for name in sources}, cost=cost)
    found = await ds.to_list()
    _, state = await first(ds, 300)
    monkeypatch.setattr("aiodata.engine.stages.mix._FEWEST_FOR_NUMPY", 1000)
    assert await ds.to_list() == found
    assert [x async for x in ds.open(resume=state)] == found[300:]


async def test_the_elements_before_a_failing_cost_or_schedule_come_first():
    sources = {"a": Dataset.range(1000)}
    for ds in (
        Dataset.mix(sources, {"a": 1}, cost=lambda n: 1 // (700 - n)),
        Dataset.mix(sources, lambda delivered: {"a": (700 - delivered) / (700 - delivered)}),
    ):
        found = []
        with pytest.raises(ZeroDivisionError):
            async for n in ds:
                found.append(n)
        assert found == list(range(700))


JOINS = {
    "mix": lambda a, b: Dataset.mix({"a": a, "b": b}, {"a": 1, "b": 3}),
    "sample": lambda a, b: Dataset.sample_from_datasets([a, b], seed=0),
    "concatenate": Dataset.concatenate,
    "split": lambda a, b: a.split([0.6, 0.4])[0],
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", JOINS)
async def test_blocks_of_columns_pass_through_and_change_nothing(tmp_path, name, mode):
    def table(first):
        numbers = pa.array(range(first, first + 600), pa.int32())
        path = tmp_path / f"{first}.parquet"
        pq.write_table(pa.table({"n": numbers, "text": numbers.cast(pa.string())}), path, 128)
        return aiodata.read_parquet(path)

    rows = JOINS[name](table(0), table(1000)).with_options(Options(checkpoint=mode))
    ds = rows.batch(100).map(
        lambda batch: list(zip(batch["n"].tolist(), batch["text"], strict=True))
    )
    whole = await ds.to_list()
    assert ds.explain().count("columnar_batching") >= 3
    assert [pair for batch in whole for pair in batch] == [(r["n"], r["text"]) async for r in rows]
    async with ds.open(epoch=0) as it:
        await head(it, 2)
        state = await it.checkpoint()
    assert [batch async for batch in ds.open(resume=state)] == whole[2:]
    typed = rows.batch(100, collate="arrow").map(lambda b: (str(b["n"].type), b.to_pydict()))
    assert {kind for kind, _ in await typed.to_list()} == {"int32"}
    await aiodata.testing.assert_optimizer_safe(lambda: typed)
