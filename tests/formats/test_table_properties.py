"""Every Arrow type, alone and nested, with nulls, empty tables and extreme values.

AIODATA_TABLE_CASES sets the number of random nested types, and reads each in every way.
"""

import os
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiodata
from support.tables import (
    LEAVES,
    NESTINGS,
    NOT_IN_PARQUET,
    ROWS_ONLY,
    exact,
    outcome,
    random_array,
    random_type,
    stored,
)

CASES = int(os.environ.get("AIODATA_TABLE_CASES", "8"))
SETTINGS = [{}, {"values": "numpy"}, {"values": "numpy", "fill_null": 1}]
TYPES = [
    *LEAVES,
    *(nesting(pa.float32()) for nesting in NESTINGS),
    pa.list_view(pa.list_(pa.time32("ms"), 2)),
    *(random_type(random.Random(seed)) for seed in range(CASES)),
]


def random_table(rng, kind, rows):
    fields = [pa.field("n", pa.int16(), False), pa.field("x", kind, metadata={"unit": "m"})]
    columns = [
        pa.array(range(rows), pa.int16()),
        random_array(rng, kind, rows, rng.choice([0, 0.25])),
    ]
    return pa.Table.from_arrays(columns, schema=pa.schema(fields, {"made by": "a test"}))


def write_arrow(table, path, rng):
    with rng.choice([pa.ipc.new_file, pa.ipc.new_stream])(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=9)


def choose_rows(dataset, rng):
    stages = [
        lambda ds: ds.shard(2, 1),
        lambda ds: ds.skip(3),
        lambda ds: ds.take(20),
        lambda ds: ds.repeat(2),
        lambda ds: ds.shuffle(7, 1, reshuffle_each_iteration=False),
        lambda ds: ds.prefetch(3),
    ]
    for stage in rng.sample(stages, rng.randrange(4)):
        dataset = stage(dataset)
    return dataset


@pytest.mark.parametrize("case", range(len(TYPES)), ids=lambda case: f"{case} {TYPES[case]}")
async def test_parquet_to_parquet_keeps_schema_and_values(case, tmp_path):
    rng = random.Random(case)
    try:
        pq.write_table(
            random_table(rng, TYPES[case], 0 if case % 9 == 8 else 24),
            tmp_path / "a",
            row_group_size=10,
        )
        source = pq.ParquetFile(tmp_path / "a").read()
        pq.write_table(source, tmp_path / "again")
        again = pq.ParquetFile(tmp_path / "again").read()
    except pa.ArrowException:
        pytest.skip("pyarrow itself cannot keep these values in Parquet")
    assert exact(again) == exact(source)
    rows = aiodata.read_parquet(tmp_path / "a")
    for name, dataset in {
        "columns": rows,
        "rows": rows.filter(lambda row: True),
        "batches": rows.batch(7, collate="arrow").rebatch(5),
    }.items():
        (path,) = await aiodata.write_parquet(dataset, tmp_path / name, None)
        copy = pq.ParquetFile(path).read()
        assert copy.schema.equals(source.schema, check_metadata=True), name
        assert list(map(stored, copy.columns)) == list(map(stored, source.columns)), name


ALL_TYPES = [*TYPES, *NOT_IN_PARQUET]


@pytest.mark.parametrize(
    "case", range(len(ALL_TYPES)), ids=lambda case: f"{case} {ALL_TYPES[case]}"
)
async def test_the_rule_changes_neither_values_nor_types_nor_order_nor_errors(case, tmp_path):
    rng, kind = random.Random(case), ALL_TYPES[case]
    write_arrow(random_table(rng, kind, 24), tmp_path / "a", rng)
    for settings in SETTINGS if "AIODATA_TABLE_CASES" in os.environ else [SETTINGS[case % 3]]:
        rows = choose_rows(aiodata.read_arrow(tmp_path / "a", **settings), rng)
        for collate in (None, "arrow") if kind in TYPES else (None,):
            batches = rows.batch(rng.choice([1, 2, 5, 30]), collate=collate)
            assert "[columnar_batching]" in batches.explain()
            found = await outcome(batches, epoch=0)
            assert found == await outcome(batches.with_options(ROWS_ONLY), epoch=0), settings
            if found[-1][0] in (ValueError, TypeError):
                assert re.search("fill_null=|collate=list|mixes the dtypes", found[-1][1])
