"""filter(expression), and the rule that skips what it cannot match."""

import datetime
import math
import random
from operator import and_, eq, ge, gt, le, lt, ne, or_

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyarrow.compute import field

import aiodata
from aiodata import Dataset, Inbox, OptimizationOptions, Options
from support.ingestion import Broker
from support.optimizing import fires, only
from support.web_server import web_server

OFF = Options(optimization=OptimizationOptions(filter_pushdown=False))
VALUES = {
    "n": (pa.int32(), [None, -1, 0, 1, 2]),
    "x": (pa.float64(), [None, math.nan, -0.0, 0.0, 1.0, 2.5]),
    "y": (pa.float32(), [None, math.nan, 0.1, 1.0]),
    "s": (pa.string(), [None, "", "a", "b"]),
    "c": (pa.dictionary(pa.int8(), pa.string()), [None, "a", "b"]),
    "b": (pa.bool_(), [None, False, True]),
    "t": (pa.timestamp("ms"), [None, datetime.datetime(2020, 1, 1), datetime.datetime(2021, 1, 1)]),
}
PARTITIONS = [None, 1, 2]


def write_table(folder, rng):
    """Each row group draws from one to three values, so that its statistics say much."""
    schema = pa.schema({"id": pa.int64()} | {name: kind for name, (kind, _) in VALUES.items()})
    first = 0
    for part in PARTITIONS:
        (own := folder / f"p={part or '__HIVE_DEFAULT_PARTITION__'}").mkdir()
        with pq.ParquetWriter(own / "a.parquet", schema) as writer:
            for _ in range(5):
                count = rng.randint(1, 5)
                columns = {"id": range(first, first := first + count)}
                for name, (_, values) in VALUES.items():
                    columns[name] = rng.choices(rng.choices(values, k=rng.randint(1, 3)), k=count)
                writer.write_table(pa.table(columns, schema))


def expression(rng, depth=2):
    if depth and (choice := rng.choice([and_, or_, "not", None])):
        left, right = expression(rng, depth - 1), expression(rng, depth - 1)
        return ~left if choice == "not" else choice(left, right)
    name = rng.choice([*VALUES, "p", "x"])
    values = PARTITIONS if name == "p" else VALUES[name][1]
    known = rng.choice(values[1:])
    choices = [test(field(name), known) for test in (eq, ne, lt, le, gt, ge)]
    choices += [field(name).is_null(), field(name).is_null(nan_is_null=True)]
    choices += [field(name).is_valid(), field(name).isin([known, rng.choice(values)])]
    return rng.choice(choices + [field(name).is_nan(), field("x") < field("y")] * (name in "xy"))


def ids(rows):
    return [row["id"] for row in rows]


def one_by_one(table, wanted):
    """pyarrow's own answer, from a table in memory, which has no statistics."""
    return table.filter(wanted)["id"].to_pylist()


@pytest.mark.parametrize("seed", range(4))
def test_it_keeps_the_rows_that_pyarrow_keeps(seed, tmp_path):
    write_table(tmp_path, rng := random.Random(seed))
    for settings in ({}, {"fill_null": 1}):
        rows = aiodata.read_parquet(tmp_path, **settings)
        table = pa.Table.from_batches(rows.batch(1000, collate="arrow"))
        for _ in range(12):
            wanted = expression(rng, rng.randint(0, 2))
            assert ids(rows.filter(wanted)) == one_by_one(table, wanted), wanted
        assert ids(rows.filter(wanted).with_options(only())) == one_by_one(table, wanted)


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        (pa.array([1.0, math.nan]), field("x") != 1),
        (pa.array([1.0, math.nan]), ~(field("x") < 5)),
        (pa.array([1.0, math.nan]), field("x").is_null(nan_is_null=True)),
        (pa.array([{"y": 1.0}, {"y": math.nan}]), field("x", "y") != 1),
        (pa.array([None, 0.0]), field("x").isin([0.0])),
        (pa.array([1, 0.1], pa.float32()), field("x").isin([0.1])),
    ],
)
def test_floats_that_statistics_misjudge_are_found(values, wanted, tmp_path):
    pq.write_table(pa.table({"id": [0, 1], "x": values}), path := tmp_path / "a.parquet")
    assert ids(aiodata.read_parquet(path).filter(wanted)) == [1]


SHAPES = {
    "plain": lambda ds: ds,
    "files": lambda ds: ds.auto_shard(2, 1),
    "rows": lambda ds: ds.auto_shard(4, 1),
    "virtual": lambda ds: ds.auto_shard(1, 0, virtual_shards=3),
    "blocks": lambda ds: ds.auto_shard(2, 0).with_options(
        Options(distribute=aiodata.DistributeOptions(auto_shard_policy="block"))
    ),
    "shuffled": lambda ds: ds.shuffle(4, 0).filter(field("id") != 9).repeat(2),
    "positions": lambda ds: ds.with_options(Options(checkpoint="positions")),
    "in step": lambda ds: ds.prefetch(0),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(2))
async def test_a_checkpoint_resumes_with_the_rule_switched_the_other_way(shape, seed, tmp_path):
    write_table(tmp_path, rng := random.Random(f"{shape}{seed}"))
    wanted = expression(rng) | (field("n") == 1)

    def make(options):
        return SHAPES[shape](aiodata.read_parquet(tmp_path).filter(wanted)).with_options(options)

    whole = ids(await make(OFF).to_list())
    for before, after in [(Options(), OFF), (OFF, Options())]:
        async with make(before).open() as it:
            states = [await it.checkpoint()]
            async for row in it:
                assert row["id"] == whole[len(states) - 1]
                states.append(await it.checkpoint())
        assert len(states) == len(whole) + 1
        for at in rng.sample(range(len(states)), min(len(states), 6)):
            assert [row["id"] async for row in make(after).open(resume=states[at])] == whole[at:]


async def test_a_position_inside_a_skipped_row_group_loses_no_later_row(tmp_path):
    pq.write_table(pa.table({"id": range(30)}), path := tmp_path / "a.parquet", row_group_size=10)
    rows = aiodata.read_parquet(path)
    # The expression may change at a resume, as a function may.
    async with rows.filter(field("id") >= 0).with_options(only()).open() as it:
        assert [(await anext(it))["id"] for _ in range(13)] == list(range(13))
        state = await it.checkpoint()
    found = [row["id"] async for row in rows.filter(field("id") >= 20).open(resume=state)]
    assert found == list(range(20, 30))


@pytest.mark.parametrize("values", ["python", "numpy"])
def test_only_the_row_groups_that_can_match_are_fetched(values):
    noise = np.random.default_rng(0).random(size := 16 * 50_000)
    table = pa.table({"id": np.arange(size), "x": np.arange(size) + noise})
    pq.write_table(table, sink := pa.BufferOutputStream(), row_group_size=50_000)
    data = sink.getvalue().to_pybytes()
    footer = pq.read_metadata(pa.BufferReader(data))
    starts = [footer.row_group(n).column(0).dictionary_page_offset for n in range(16)]
    with web_server() as server:
        server.files["/a.parquet"] = data
        rows = aiodata.read_parquet(f"{server.url}/a.parquet", values=values)
        wanted = (field("id") == 160_000) | ((field("x") > 400_000) & (field("x") < 400_002))
        assert ids(rows.filter(wanted)) == [160_000, 400_000, 400_001]
    middles = [start + starts[1] // 4 for start in starts[:14]]  # The tail comes with the footer.
    fetched = [n for n, at in enumerate(middles) if any(a <= at < b for _, a, b in server.sent)]
    assert fetched == [3, 8]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_a_partition_that_cannot_match_is_not_opened(kind, tmp_path):
    for day in range(3):
        (tmp_path / f"day={day}").mkdir()
        table, path = pa.table({"id": [day, day + 10]}), tmp_path / f"day={day}/a.{kind}"
        if kind == "parquet":
            pq.write_table(table, path)
        else:
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)
    rows = getattr(aiodata, f"read_{kind}")(tmp_path)
    (tmp_path / f"day=1/a.{kind}").write_bytes(b"damaged")
    wanted = rows.filter(field("id") > 5).filter(field("day") != 1)
    assert ids(wanted) == [10, 12]
    with pytest.raises(aiodata.DataLossError):
        list(wanted.with_options(OFF))


def test_a_damaged_index_is_an_error_and_not_a_crash(tmp_path):
    pq.write_table(pa.table({"id": [1, 2]}), path := tmp_path / "a.parquet", row_group_size=1)
    before, found, after = path.read_bytes().rpartition(b"\x1c\x15\x04\x19")  # a chunk of INT64
    assert found
    path.write_bytes(before + b"\x1c\x15\x02\x19" + after)
    with pytest.raises(aiodata.DataLossError, match="row group 1"):
        list(aiodata.read_parquet(path).filter(field("id") > 1))


def test_skipping_hides_neither_a_wrong_name_nor_a_refused_null(tmp_path):
    table = pa.table({"id": [1, 2], "n": [None, 1]})
    pq.write_table(table, path := tmp_path / "a.parquet", row_group_size=1)
    with pytest.raises(ValueError, match=r"No match for FieldRef.Name\(id\)"):
        list(aiodata.read_parquet(path, ["n"]).filter(field("id") > 5))
    with pytest.raises(ValueError, match="holds a null"):
        list(aiodata.read_parquet(path, values="numpy").filter(field("id") > 1))


def test_it_passes_no_stage_that_counts_or_buffers_rows(tmp_path):
    pq.write_table(pa.table({"id": [1]}), path := tmp_path / "a.parquet")
    rows, wanted = aiodata.read_parquet(path), field("id") > 0
    assert "filter(where=(id > 0))  [filter_pushdown" in rows.filter(wanted).explain()
    for between in (rows.take(1), rows.shuffle(2), rows.shard(2, 0), rows.map(dict)):
        assert not fires(between.filter(wanted), "filter_pushdown")


@pytest.mark.parametrize("options", [Options(), only()])
def test_rows_are_judged_in_the_types_of_their_file(options, tmp_path):
    table = pa.table({"id": [0, 1], "y": pa.array([0.1, 0.5], pa.float32())})
    pq.write_table(table, path := tmp_path / "a.parquet")
    wanted = field("y") * field("y") == pc.multiply(table["y"], table["y"])[0]
    assert ids(aiodata.read_parquet(path).filter(wanted).with_options(options)) == [0]


ROWS = [
    {"id": 0, "n": 3, "s": "ab", "image": object()},
    {"id": 1, "n": 3.0, "s": None},
    {"id": 2, "n": None, "s": "b"},
]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (field("n") / 2 > 1, [1]),
        (field("n").is_null(), [2]),
        (pc.match_substring(field("s"), "a"), [0]),
        (~field("s").isin(["b"]), [0, 1]),
        (field("s") != "image", [0, 2]),
        (pc.scalar(True), [0, 1, 2]),
    ],
)
def test_each_dict_is_judged_by_its_own_values(wanted, expected):
    rows = Dataset.from_sequence(ROWS)
    assert ids(rows.filter(wanted)) == ids(rows.filter(wanted).prefetch(0)) == expected


async def test_other_sources_of_columns_are_filtered_too(tmp_path):
    slices = Dataset.from_tensor_slices({"id": np.arange(6), "s": list("aabbab")})
    rows = Dataset.from_sequence([{"id": n, "s": s} for n, s in enumerate("aabbab")])
    lines = aiodata.read_jsonl(await aiodata.write_jsonl(rows, tmp_path / "a.jsonl"))
    table = aiodata.read_csv(await aiodata.write_csv(rows, tmp_path / "a.csv"), types={"id": int})
    for source in (slices, lines, table):
        [batch] = await source.filter((field("s") == "b") & (field("id") > 2)).batch(9).to_list()
        assert list(map(int, batch["id"])) == [3, 5]


def test_a_row_that_cannot_be_judged_fails_alone():
    rows = Dataset.from_sequence([{"n": 1}, {"m": 1}, 7, {"n": "1"}, {"n": 0}, {"n": 2}])
    kept = rows.filter(pc.scalar(2) / field("n") > 0).ignore_errors(Exception)
    assert list(kept) == [{"n": 1}, {"n": 2}]
    with pytest.raises(TypeError, match="must be true or false"):
        list(rows.filter(field("n") + 1))
    with pytest.raises(ValueError, match="by name"):
        rows.filter(field(0) > 1)


async def test_dropped_rows_are_acknowledged():
    broker = Broker(range(6))
    kept = broker.dataset().map(lambda n: {"id": n}).filter(field("id") > 3)
    assert [row["id"] async for row in kept] == [4, 5]
    assert sorted(broker.acked) == list(range(6))


def test_a_live_source_is_not_read_through_two_different_expressions():
    rows = Inbox(4).dataset()
    with pytest.raises(aiodata.AiodataError, match="with other filters"):
        list(Dataset.merge(rows.filter(field("n") > 1), rows.filter(field("n") < 1)))


def test_a_cache_is_made_again_for_another_expression(tmp_path):
    rows = Dataset.from_sequence([{"id": n} for n in range(99)])
    for last in (50, 51, 51):
        wanted = field("id").isin([*range(20), last, *range(70, 90)])
        assert last in ids(rows.filter(wanted).snapshot(tmp_path))


def test_workers_filter_their_own_files(tmp_path):
    write_table(tmp_path, random.Random(0))
    kept = aiodata.read_parquet(tmp_path).filter(field("n") > 0)
    assert sorted(ids(kept.distribute(2))) == sorted(ids(kept))
