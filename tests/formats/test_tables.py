"""Values and types of Parquet and Arrow files, on the way in and on the way out."""

import datetime as dt
import gzip
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiodata
from aiodata import DataLossError, Dataset
from aiodata.codec import values
from aiodata.formats.base.format import Content
from aiodata.formats.tables.readers import Arrow, Parquet
from support.files import flatten, read_every_way
from support.tables import ON_AND_OFF, exact

ROWS = [{"n": n, "text": f"row {n}"} for n in range(30)]


@pytest.fixture
def saved(tmp_path):
    def save(columns, name="a.parquet", **settings):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, **settings)
        return path

    return save


def arrow_file(path, new, table=None):
    table = table or pa.Table.from_pylist(ROWS)
    with new(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=10)
    return path


async def written(dataset, folder, **settings):
    (path,) = await aiodata.write_parquet(dataset, folder / "out", None, overwrite=True, **settings)
    return pq.read_table(path)


async def column(path, **settings):
    return [row["x"] async for row in aiodata.read_parquet(path, **settings)]


INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}


async def test_int96_times_keep_their_years(saved):
    times = [
        dt.datetime(9999, 12, 31),
        None,
        dt.datetime(1, 1, 1),
        dt.datetime(2020, 1, 1, 0, 0, 0, 7),
    ]
    assert await column(saved({"x": times}, **INT96)) == times
    nested = [{"at": times}, None]
    assert await column(saved({"x": nested}, **INT96)) == nested


@pytest.mark.parametrize("first", [0, 20_000])
async def test_int96_times_keep_their_nanoseconds(saved, first):
    times = np.array([0] * first + [1_600_000_000_123_456_789], "M8[ns]")
    found = await column(saved({"x": times}, **INT96), values="numpy")
    assert found[-1] == times[-1] and found[-1].dtype == times.dtype


async def test_times_that_python_cannot_hold_are_read_and_are_not_damage(saved):
    days = pa.array([2**31 - 1, 0], pa.date32())
    assert await column(saved({"x": days})) == [np.datetime64(2**31 - 1, "D"), dt.date(1970, 1, 1)]
    times = pa.array([[86_400 * 10**9, 1, 1000]], pa.list_(pa.int64())).view(
        pa.list_(pa.time64("ns"))
    )
    assert await column(saved({"x": times})) == [
        [np.timedelta64(1, "D"), np.timedelta64(1, "ns"), dt.time(0, 0, 0, 1)]
    ]


async def test_numpy_values_keep_their_dtypes_in_rows_and_batches(saved):
    path = saved(
        {
            "f": pa.array([1.5, None], pa.float32()),
            "t": pa.array([5, None], pa.timestamp("ms", "UTC")),
            "ids": pa.array([[1, 2], [3, 4]], pa.list_(pa.int32())),
            "s": pa.array([{"a": 1}, {"a": 2}], pa.struct({"a": pa.uint8()})),
            "text": ["a", None],
        }
    )
    ds = aiodata.read_parquet(path, values="numpy")
    assert exact(await ds.batch(2).get_single_element()) == exact(
        {
            "f": np.array([1.5, np.nan], "f4"),
            "t": np.array([5, "NaT"], "M8[ms]"),
            "ids": np.array([[1, 2], [3, 4]], "i4"),
            "s": {"a": np.array([1, 2], "u1")},
            "text": ["a", None],
        }
    )
    first, second = await ds.batch(2, collate=list).get_single_element()
    assert type(first["f"]) is np.float32 and first["ids"].dtype == np.int32
    assert first["ids"].base is second["ids"].base is not None


@pytest.mark.parametrize(
    "cells", [[1, 2, None, 4], [[1], [], [2, None], []], [{"a": 1}] * 2 + [{"a": None}]]
)
async def test_a_null_integer_fails_in_its_place_and_cannot_be_ignored(saved, cells):
    seen = []
    with pytest.raises(
        ValueError, match=r"a\.parquet: column 'x' holds a null.*fill_null="
    ) as caught:
        async for row in aiodata.read_parquet(saved({"x": cells}), values="numpy").ignore_errors():
            seen.append(row)
    assert len(seen) == 2 and not isinstance(caught.value, DataLossError)


async def test_the_numbers_of_a_null_struct_or_list_are_not_nulls(saved):
    assert await column(saved({"x": [{"a": 1}, None]}), values="numpy") == [{"a": 1}, None]
    assert await column(saved({"x": [[1], None]}), values="numpy") == [[1], None]
    with pytest.raises(ValueError, match=r"\['x'\].*replace each None in a map"):
        await aiodata.read_parquet(saved({"x": [{"a": 1}, None]})).batch(2).to_list()


async def test_fill_null_is_one_value_or_one_for_each_column(saved):
    path = saved(
        {"n": pa.array([None], pa.uint8()), "l": [[1, None]], "t": pa.array([None], pa.string())}
    )

    async def row(fill_null):
        return await aiodata.read_parquet(path, fill_null=fill_null).get_single_element()

    assert await row(7) == {"n": 7, "l": [1, 7], "t": None}
    assert await row("") == {"n": None, "l": [1, None], "t": ""}
    assert await row({"l": -1, "t": "?"}) == {"n": None, "l": [1, -1], "t": "?"}
    for wrong, problem in [
        (-1, "'n'.*fill_null=-1"),
        (0.5, "fill_null=0.5"),
        ({"z": 1}, r"names \['z'\]"),
    ]:
        with pytest.raises(ValueError, match=problem):
            await row(wrong)


async def test_partition_folders_become_columns_of_one_type(saved, tmp_path):
    top = tmp_path / "run=7"
    saved({"x": [1]}, "run=7/n=1/zip=007/day=2024-01-31/a.parquet")
    saved({"x": [2]}, "run=7/n=__HIVE_DEFAULT_PARTITION__/zip=a%2Fb/day=2024-02-01/a.parquet")
    (top / "_SUCCESS").touch()
    (top / "README.md").touch()
    expected = [
        {"x": 1, "n": 1, "zip": "007", "day": dt.date(2024, 1, 31)},
        {"x": 2, "n": None, "zip": "a/b", "day": dt.date(2024, 2, 1)},
    ]
    assert await aiodata.read_parquet(top).to_list() == expected
    assert await aiodata.read_parquet(f"{top}/", ["zip"]).to_list() == [
        {"zip": "007"},
        {"zip": "a/b"},
    ]
    assert (await written(aiodata.read_parquet(top).filter(bool), tmp_path)).to_pylist() == expected
    pattern = top / "*/*/*/*.parquet"
    for plain in (aiodata.read_parquet(pattern), aiodata.read_parquet(top, partitioning=None)):
        assert await plain.to_list() == [{"x": 1}, {"x": 2}]
    for names in (pattern, Dataset.list_files(pattern)):
        found = await aiodata.read_parquet(names, partitioning="hive").to_list()
        assert found == [{**row, "run": 7} for row in expected]


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("encoded", [False, True])
def test_arrow_files_and_streams_resume_anywhere_also_when_compressed(tmp_path, new, encoded):
    table = pa.Table.from_pylist(ROWS)
    table = table.set_column(1, "text", table["text"].dictionary_encode()) if encoded else table
    path = arrow_file(tmp_path / "a", new, table)
    assert read_every_way(path, Arrow(), [64]) == ROWS
    assert read_every_way(path, Arrow(("text",)), [64]) == [{"text": row["text"]} for row in ROWS]
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert read_every_way(path, Arrow(), [64]) == ROWS


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream, None])
def test_each_part_can_be_read_alone(tmp_path, saved, new):
    path = (
        arrow_file(tmp_path / "a", new)
        if new
        else saved(pa.Table.from_pylist(ROWS), row_group_size=10)
    )
    table = Arrow() if new else Parquet()
    with open(path, "rb") as file:
        parts = table.parts(Content(file, "a"))
        assert [part.rows for part in parts] == [10, 10, 10]
        file.seek(0)
        assert flatten(table.decode(Content(file, "a"), parts[1].start, 2)) == ROWS[10:20]


@pytest.mark.parametrize(
    ("new", "good"), [(pa.ipc.new_file, ROWS[:10] + ROWS[20:]), (pa.ipc.new_stream, ROWS[:10])]
)
async def test_damage_costs_a_batch_of_a_file_and_the_rest_of_a_stream(tmp_path, new, good):
    path = arrow_file(tmp_path / "a", new)
    path.write_bytes(path.read_bytes().replace(b"row 15", b"row \xff\xff"))
    failures = []
    assert (
        await aiodata.read_arrow(path)
        .ignore_errors(DataLossError, on_error=failures.append)
        .to_list()
        == good
    )
    assert len(failures) == 1 and "batch 1" in str(failures[0].error)


async def test_files_that_are_not_one_arrow_stream_say_so(tmp_path, saved):
    with pytest.raises(ValueError, match="use read_parquet"):
        await aiodata.read_arrow(saved({"x": [1]})).to_list()
    path = arrow_file(tmp_path / "a", pa.ipc.new_stream)
    whole = path.read_bytes()
    for content, kind in [
        (whole * 2, ValueError),
        (whole[:-20], DataLossError),
        (b"a,b\n", DataLossError),
        (b"", DataLossError),
    ]:
        path.write_bytes(content)
        with pytest.raises(kind, match=str(path)):
            await aiodata.read_arrow(path).to_list()


@pytest.mark.parametrize("options", ON_AND_OFF)
async def test_the_schema_passes_stages_that_only_choose_rows(saved, tmp_path, options):
    sizes = pa.DictionaryArray.from_arrays(
        pa.array([2, 0], pa.int8()), ["S", "M", "L"], ordered=True
    )
    source = pq.read_table(saved({"x": pa.array([0.1, 2], pa.float32()), "size": sizes}))
    rows = aiodata.read_parquet(tmp_path / "a.parquet").with_options(options)
    chosen = rows.concatenate(rows).shuffle(3).filter(bool).cache().auto_shard(1, 0)
    for ds in (
        rows,
        chosen,
        rows.filter(lambda row: False),
        rows.batch(1, collate="arrow").unbatch(),
    ):
        assert (await written(ds, tmp_path)).schema == source.schema
    assert (await written(chosen, tmp_path))["size"].chunk(0).dictionary.to_pylist() == [
        "S",
        "M",
        "L",
    ]
    assert (await chosen.batch(2, key=lambda row: row["size"], collate="arrow").to_list())[
        0
    ].schema == source.schema
    assert (await written(rows.map(dict), tmp_path)).schema.types == [pa.float64(), pa.string()]


@pytest.mark.parametrize("options", ON_AND_OFF)
async def test_files_of_differing_types_get_a_schema_that_holds_all(saved, tmp_path, options):
    first = saved({"x": pa.array([1], pa.int8()), "y": pa.array([0.5], pa.float32())}, "0")
    second = saved({"x": pa.array([300], pa.int16()), "y": [0.1], "z": ["new"]}, "1")
    table = await written(aiodata.read_parquet([first, second]).with_options(options), tmp_path)
    assert table.schema.types == [pa.int16(), pa.float64(), pa.string()]
    assert table.to_pydict() == {"x": [1, 300], "y": [0.5, 0.1], "z": [None, "new"]}


async def test_a_row_that_a_predicate_changed_is_not_forced_into_its_old_type(saved, tmp_path):
    rows = aiodata.read_parquet(saved({"x": pa.array([1], pa.float32()), "y": [1]}))
    table = await written(rows.filter(lambda row: not row.update(x=0.1, y="2")), tmp_path)
    assert table.to_pylist() == [{"x": 0.1, "y": "2"}]


NOON = dt.datetime(2024, 1, 1, 12)
KEPT = [
    (1, 0.5),
    (np.int8(1), 1000),
    (np.float32(0.5), 0.1),
    (1, Decimal("2.50")),
    ([], [0.5, 1]),
    (np.zeros(1, "f4"), np.array([0.1])),
    (NOON.replace(tzinfo=dt.UTC), NOON.replace(tzinfo=dt.timezone(dt.timedelta(hours=2)))),
]
REFUSED = [
    (2**53 + 1, 0.5),
    (NOON.date(), NOON),
    (NOON, NOON.replace(tzinfo=dt.UTC)),
    (NOON, 5),
    ("a", b"a"),
    (True, 0.5),
    (Decimal("0.1"), 0.1),
    ([NOON.date()], [NOON]),
    ({"k": "a"}, {"k": b"a"}),
    (dt.time(1), dt.time(1, tzinfo=dt.UTC)),
]


@pytest.mark.parametrize("pair", KEPT + REFUSED, ids=range(len(KEPT + REFUSED)))
@pytest.mark.parametrize("counts", [(1, 1), (2, 1), (9, 30)])
async def test_mixed_values_are_always_kept_or_always_refused(tmp_path, pair, counts):
    for first, second in (pair, pair[::-1]):
        cells = [first] * counts[0] + [second] * counts[1]
        writing = written(Dataset.from_sequence([{"x": cell} for cell in cells]), tmp_path)
        if any(pair is kept for kept in KEPT):
            found = (await writing)["x"].to_pylist()
            assert found == [
                c.tolist() if isinstance(c, np.ndarray | np.generic) else c for c in cells
            ]
        else:
            with pytest.raises(ValueError, match=r"'x'.*schema="):
                await writing


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (NOON, pa.date32()),
        (2, pa.bool_()),
        (1e300, pa.float32()),
        (2**24 + 1, pa.float32()),
        ([1.5], pa.list_(pa.int8())),
    ],
)
async def test_a_given_schema_refuses_what_it_would_change(tmp_path, value, kind):
    with pytest.raises(ValueError, match=r"column 'x'.*schema="):
        await written(Dataset.from_tensors({"x": value}), tmp_path, schema=pa.schema({"x": kind}))


async def test_empty_dicts_are_nulls_among_others_and_an_error_alone(tmp_path):
    table = await written(Dataset.from_sequence([{}, {"s": {}}, {"s": {"a": 1}}]), tmp_path)
    assert table["s"].to_pylist() == [None, {"a": None}, {"a": 1}]
    for row, problem in [
        ({}, "every row is {}.*schema="),
        ({"s": [{}]}, "'s' holds only {}.*None"),
    ]:
        with pytest.raises(ValueError, match=problem):
            await written(Dataset.from_tensors(row), tmp_path)


@pytest.mark.parametrize("options", ON_AND_OFF)
async def test_arrow_tables_are_cut_joined_stored_and_written(tmp_path, options):
    table = pa.concat_tables([pa.table({"x": pa.array([n, n + 1], pa.int8())}) for n in (0, 2, 4)])
    tables = Dataset.from_sequence([table, table.slice(0, 0), table.to_batches()[0]]).with_options(
        options
    )
    assert await tables.unbatch().to_list() == [{"x": n} for n in (0, 1, 2, 3, 4, 5, 0, 1)]
    assert await tables.rebatch(5).to_list() == [
        pa.record_batch({"x": pa.array(numbers, pa.int8())})
        for numbers in ([0, 1, 2, 3, 4], [5, 0, 1])
    ]
    paths = await aiodata.write_parquet(tables, tmp_path / "a", 3)
    assert pq.read_table(paths[1]) == pa.table({"x": pa.array([1, 4, 1], pa.int8())})
    stored = await tables.to_list()
    assert exact(values.decode(values.encode(stored))) == exact(stored)
    with pytest.raises(ValueError, match=r"from_tensors\(table\).unbatch"):
        Dataset.from_tensor_slices(table)


@pytest.mark.parametrize("options", ON_AND_OFF)
async def test_arrays_reach_parquet_in_their_dtypes(tmp_path, options):
    data = {"m": np.ones((3, 2, 1), "f4"), "n": np.arange(3, dtype="u1"), "t": ["a", None, "c"]}
    table = await written(Dataset.from_tensor_slices(data).with_options(options), tmp_path)
    assert table.schema.types == [pa.list_(pa.list_(pa.float32())), pa.uint8(), pa.string()]
    assert table.to_pylist()[1] == {"m": [[1], [1]], "n": 1, "t": None}


def test_stored_arrow_values_still_open():
    batch = pa.record_batch({"x": pa.array([1, None], pa.int8())})
    stored = (Path(__file__).parents[1] / "data/arrow-values-v1.bin").read_bytes()
    assert values.decode(stored) == [batch, pa.table(batch)]


async def test_remote_folders_have_partitions_footers_and_schemas(tmp_path):
    import fsspec

    table, top = pa.table({"x": pa.array([1, 2], pa.int8())}), f"memory://{tmp_path.name}"
    writers = {"parquet": pq.ParquetWriter, "file": pa.ipc.new_file, "stream": pa.ipc.new_stream}
    for name, new in writers.items():
        with fsspec.open(f"{top}/{name}/k=7/a", "wb") as file, new(file, table.schema) as writer:
            writer.write_table(table)
        rows = (aiodata.read_parquet if name == "parquet" else aiodata.read_arrow)(f"{top}/{name}")
        assert await rows.count() == 2
        assert await written(rows.filter(bool), tmp_path) == table.append_column("k", [[7, 7]])
    fsspec.filesystem("memory").rm(top, recursive=True)


async def test_a_damaged_file_does_not_cost_the_others_their_schema(saved, tmp_path):
    (tmp_path / "0").write_bytes(b"PAR1")
    rows = aiodata.read_parquet([tmp_path / "0", saved({"x": pa.array([1], pa.int8())})])
    assert (await written(rows.ignore_errors().filter(bool), tmp_path)).schema.types == [pa.int8()]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 1, 3)])
@pytest.mark.parametrize("kind", ["python", "numpy"])
async def test_a_tensor_column_keeps_its_shape(saved, tmp_path, axes, kind):
    images = np.arange(48, dtype="f4").reshape(2, 2, 3, 4).transpose(axes)
    path = saved({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    rows = aiodata.read_parquet(path, values=kind)
    assert np.array_equal(await column(path, values=kind), images)
    assert np.array_equal((await rows.batch(2).get_single_element())["x"], images)
    assert await written(rows.filter(bool), tmp_path) == pq.read_table(path)


async def test_keys_of_the_footer_are_kept_unless_they_describe_other_columns(tmp_path):
    table, spark = pa.table({"x": [1], "y": [2]}), b"org.apache.spark.sql.parquet.row.metadata"
    with pq.ParquetWriter(tmp_path / "a", table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"origin": "survey", spark: "{}"})
    for columns, keys in [(None, {b"origin", spark}), (["x"], {b"origin"})]:
        copy = await written(aiodata.read_parquet(tmp_path / "a", columns), tmp_path)
        assert set(copy.schema.metadata) == keys


async def test_naive_times_do_not_join_zoned_ones_in_a_written_file(saved, tmp_path):
    naive, zoned = pa.table({"t": [NOON]}), pa.table({"t": [NOON.replace(tzinfo=dt.UTC)]})
    files = [aiodata.read_parquet(saved(table, str(n))) for n, table in enumerate([naive, zoned])]
    for rows in (files[0].concatenate(files[1]), Dataset.from_sequence([zoned, naive])):
        with pytest.raises(ValueError, match="do not share their types"):
            await written(rows, tmp_path)
