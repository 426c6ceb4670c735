"""Which share of the data each copy reads. No process is started here."""

import gzip
import json
import re
from collections import Counter
from itertools import chain, islice

import pytest

import aiodata
from aiodata import Dataset, ShardingError
from aiodata.distribute.copies import shifting
from aiodata.plan.placing import place

numbers = Dataset.range(100)


def copies(ds):
    node = place(ds._node).plan
    return [Dataset(node.division.share(index)) for index in range(node.division.count)]


def shares(ds):
    return list(map(list, copies(ds)))


def files(folder, counts, *, suffix=".jsonl", padding=0):
    first = 0
    for number, count in enumerate(counts):
        rows = (
            {"id": f"{n:06}", "pad": f"{n**9:x}"[:9] * padding} for n in range(first, first + count)
        )
        text = "".join(json.dumps(row) + "\n" for row in rows).encode()
        data = gzip.compress(text, 0) if suffix.endswith(".gz") else text
        (folder / f"{number:03}{suffix}").write_bytes(data)
        first += count
    return aiodata.read_jsonl(folder)


def ids(ds):
    return ds.map(lambda row: int(row["id"]))


def test_copies_divide_a_ranks_own_share_and_keep_its_order():
    ds = Dataset.range(60).auto_shard(3, 1)
    assert [x for turn in zip(*shares(ds.distribute(4)), strict=True) for x in turn] == list(ds)


@pytest.mark.parametrize("even", ["drop", "pad"])
@pytest.mark.parametrize("batch", [1, 3])
def test_even_holds_among_ranks_and_costs_no_more_than_without_copies(even, batch):
    for size in range(1, 40, 2 if batch > 1 else 3):
        for rank in range(3):
            ds = Dataset.range(size).batch(batch).auto_shard(3, rank, even=even).map(list)
            assert sorted(chain(*shares(ds.distribute(4)))) == sorted(ds), (size, rank)
            assert ds.distribute(4).cardinality() == ds.cardinality()


def test_even_drops_nothing_where_only_copies_divide_the_work():
    ds = Dataset.range(5).auto_shard(1, 0, even="drop").distribute(2)
    assert shares(ds) == [[0, 2, 4], [1, 3]]


@pytest.mark.parametrize("counts", [[5000] * 8, [40_000, 300, 20, 9000], [30_000]])
@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_files_of_any_sizes_give_equal_shares_of_the_ranks_own(tmp_path, counts, suffix, ranks):
    rows = ids(files(tmp_path, counts * ranks, suffix=suffix, padding=2))
    own = rows.auto_shard(ranks, ranks - 1)
    passes = [
        list(islice(copy, 2 * sum(counts) // 3)) for copy in copies(own.repeat().distribute(4))
    ]
    found = [set(each) for each in passes]
    assert sorted(x for each in found for x in each) == sorted(own)
    assert max(map(len, found)) < 1.12 * min(map(len, found))


@pytest.mark.parametrize("source", ["files", "list"])
def test_no_row_of_a_tiny_source_is_favoured_under_repeat(tmp_path, source):
    rows = ids(files(tmp_path, [7, 1, 2])) if source == "files" else Dataset.range(10).map(abs)
    seen = Counter(x for copy in copies(rows.repeat().distribute(4)) for x in islice(copy, 50))
    assert seen == dict.fromkeys(range(10), 20)


@pytest.mark.parametrize(
    ("build", "count", "why"),
    [
        (lambda folder: files(folder, [9] * 32), 16, "never takes more"),
        (lambda folder: files(folder, [9] * 20), 10, "equal shares|only"),
        (lambda folder: files(folder, [9] * 3), 3, "only 3 parts"),
        (lambda folder: files(folder, [200_000], padding=9), 16, "never takes more"),
        (lambda folder: files(folder, [20_000], suffix=".jsonl.gz").map(str), 16, "never"),
        (lambda folder: files(folder, [9] * 32).skip(1).map(str), 4, "read all the files"),
        (lambda _: numbers.batch(30), 4, "only 4 parts"),
        (lambda _: numbers.take(50).map(str), 16, "never takes more"),
        (lambda _: numbers.map(str).take(50), 1, "run 'map\\(str\\)' on all"),
        (lambda _: numbers.map(str, 4, key=str), 1, "run 'map\\(str\\)' on all"),
        (lambda _: Dataset.from_generator(list), 1, "run 'from_generator"),
        (lambda _: numbers.auto_shard(2, 0, virtual_shards=48), 24, "virtual"),
    ],
)
def test_autotune_chooses_shards_by_the_data_and_says_why(tmp_path, build, count, why):
    text = build(tmp_path).distribute().explain()
    assert f"shards={count}," in text and re.search(why, text), text


def test_copies_shuffle_in_different_ways():
    first, second = shares(Dataset.range(200).shuffle(200, seed=0).distribute(2))
    assert [x + 1 for x in first] != second


@pytest.mark.parametrize(
    ("ds", "reason"),
    [
        (numbers.auto_shard(1, 0).take(5), "'take'.* each copy's own"),
        (numbers.auto_shard(1, 0).concatenate(numbers), "only other branches"),
        (numbers.global_shuffle().auto_shard(2, 0), "no seed"),
        (numbers.map(str, 4, key=str), "one key in order"),
        (Dataset.from_generator(list, ack=print), 'map\\(executor="process"\\)'),
        (Dataset.from_iterable(iter([1, 2])), 'map\\(executor="process"\\)'),
    ],
)
def test_what_copies_cannot_divide_is_refused(ds, reason):
    with pytest.raises(ShardingError, match=reason):
        ds.distribute(2).open()


def test_a_later_auto_shard_that_would_lose_elements_is_refused():
    with pytest.raises(ShardingError, match="keep one auto_shard"):
        numbers.auto_shard(2, 0).distribute(2).auto_shard(2, 0).open()
    with pytest.raises(ShardingError, match="no seed"):
        numbers.shuffle(9).distribute(2).auto_shard(2, 0).open()


@pytest.mark.parametrize(
    "settings", [{"num_workers": 0}, {"shards": 0}, {"executor": "thread"}, {"deterministic": 1}]
)
def test_a_bad_argument_fails_at_the_call(settings):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(settings))} must .* got"):
        numbers.distribute(**settings)


@pytest.mark.parametrize(
    ("then", "keeps_places"),
    [
        (lambda ds: ds.map(str, 4).shuffle(10).batch(3).repeat(), True),
        (lambda ds: ds.map(str, 4, deterministic=False), False),
        (lambda ds: ds.filter(bool), False),
        (lambda ds: ds.flat_map(range), False),
        (lambda ds: ds.ignore_errors(), False),
        (lambda ds: ds.batch(3, timeout=1), False),
        (lambda ds: ds.unique(), False),
    ],
)
def test_a_replay_is_trusted_only_where_no_function_or_clock_chooses_elements(then, keeps_places):
    assert (not shifting(place(then(numbers.auto_shard(2, 0))._node).plan)) is keeps_places
