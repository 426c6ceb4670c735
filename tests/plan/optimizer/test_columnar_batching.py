"""Rows that stay in columns give what rows would, also across a checkpoint."""

import os
import random
import weakref
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiodata
from aiodata import AUTOTUNE, Dataset
from aiodata.elements.arrow.values import ArrowColumns
from aiodata.elements.batches import ArrayColumns
from support.tables import ON_AND_OFF, ROWS_ONLY, exact, outcome

CASES = int(os.environ.get("AIODATA_TABLE_CASES", "20"))
Pair = namedtuple("Pair", "left right")


@dataclass
class Sample:
    image: object
    label: object


def table(first, count):
    numbers = np.arange(first, first + count)
    return pa.table(
        {
            "id": numbers.astype("i4"),
            "text": list(map(str, numbers)),
            "pair": [[n, -n] for n in numbers],
        }
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    for number in range(3):
        pq.write_table(table(40 * number, 40), folder / f"{number}.parquet", row_group_size=15)
    return folder


def arrays(count=120):
    return {
        "id": np.arange(count, dtype="i2"),
        "m": np.ones((count, 2), "f4"),
        "l": list(range(count)),
    }


def random_pipeline(rng, folder):
    ds = rng.choice(
        [
            lambda: aiodata.read_parquet(folder),
            lambda: aiodata.read_parquet(folder, values="numpy"),
            lambda: Dataset.from_tensor_slices(arrays()),
            lambda: Dataset.from_tensor_slices(arrays(5000)).global_shuffle(1, False).take(120),
            lambda: Dataset.from_sequence([arrays(50), arrays(0), arrays(70)]).unbatch(),
        ]
    )()
    stages = [
        lambda ds: ds.shard(3, 1),
        lambda ds: ds.auto_shard(2, 1, even=rng.choice(["pad", "drop", None])),
        lambda ds: ds.skip(11),
        lambda ds: ds.take(77),
        lambda ds: ds.repeat(2),
        lambda ds: ds.shuffle(rng.choice([2, 30, 500]), 3, reshuffle_each_iteration=False),
        lambda ds: ds.prefetch(rng.choice([0, 5, AUTOTUNE])),
    ]
    for stage in rng.sample(stages, rng.randrange(5)):
        ds = stage(ds)
    return rng.choice(
        [
            lambda: ds.batch(7),
            lambda: (
                ds.batch(4, drop_remainder=True).shard(2, 0)
                if "auto_shard" not in repr(ds)
                else ds.batch(1)
            ),
            lambda: ds.ignore_errors().batch(9).rebatch([2, 5]),
            lambda: ds.batch(9, collate="arrow").rebatch(4),
            lambda: ds.skip(1),
        ]
    )()


@pytest.mark.filterwarnings("ignore:auto_shard splits again")
@pytest.mark.parametrize("seed", range(CASES))
async def test_a_checkpoint_resumes_with_the_rule_on_or_off(seed, folder):
    rng = random.Random(seed)
    ds = random_pipeline(rng, folder)
    expected = await outcome(ds.with_options(ROWS_ONLY), epoch=0)
    assert await outcome(ds, epoch=0) == expected
    ds = ds.with_options(aiodata.Options(checkpoint=rng.choice(["values", "positions"])))
    found, state = [], None
    for _ in range(3):
        async with ds.with_options(rng.choice(ON_AND_OFF)).open(resume=state, epoch=0) as it:
            for _ in range(rng.randrange((len(expected) - len(found)) // 2 + 1)):
                found.append(exact(await anext(it)))
            state = await it.checkpoint()
    assert found + await outcome(ds.with_options(rng.choice(ON_AND_OFF)), resume=state) == expected


@pytest.mark.parametrize("policy", ["file", "data"])
async def test_columns_resume_on_another_number_of_workers(folder, policy):
    def worker(count, index):
        options = aiodata.Options(distribute=aiodata.DistributeOptions(auto_shard_policy=policy))
        rows = aiodata.read_parquet(folder).auto_shard(count, index).shuffle(9, 1)
        return rows.batch(4).with_options(options)

    seen, states = [], []
    for index in range(2):
        async with worker(2, index).open() as it:
            for _ in range(2 + index):
                seen += (await anext(it))["id"].tolist()
            states.append(await it.checkpoint())
    for index in range(3):
        seen += [n async for batch in worker(3, index).open(resume=states) for n in batch["id"]]
    assert sorted(seen) == list(range(120))


LEAVES = {
    "big-endian": np.arange(12, dtype=">i4"),
    "strided": np.arange(72.0).reshape(3, 24).T[::2],
    "text": np.array(["a", "bbb"] * 6),
    "objects": np.array([{"k": 1}, None] * 6),
    "times": np.arange(12).astype("M8[s]"),
    "records": np.zeros(12, "i1,f4"),
    "no width": np.zeros((12, 0), "f2"),
    "masked": np.ma.masked_less(np.arange(24).reshape(12, 2), 3),
    "ragged": [[1], [2, 3]] * 6,
    "dicts": [{"k": n} for n in range(12)],
    "too large": [2**70] * 12,
    "structure": Pair(Sample(np.eye(12), ["x"] * 12), (np.arange(12) > 4,)),
}


@pytest.mark.parametrize("name", LEAVES)
@pytest.mark.parametrize("source", ["slices", "batches"])
async def test_every_kind_of_leaf_stacks_as_its_rows_do(name, source):
    data = {"x": LEAVES[name]}
    rows = (
        Dataset.from_tensor_slices(data)
        if source == "slices"
        else Dataset.from_tensors(data).repeat(2).unbatch()
    )
    for ds in (rows.batch(5), rows.batch(12), rows.shuffle(7, 1).batch(5)):
        assert await outcome(ds, epoch=0) == await outcome(ds.with_options(ROWS_ONLY), epoch=0)


@pytest.mark.heavy
async def test_tensors_and_series_stack_as_their_rows_do():
    import pandas as pd
    import torch

    data = {
        "t": torch.arange(24.0).reshape(2, 12).T,
        "s": pd.Series(range(12), index=range(12, 0, -1)),
    }
    slices = Dataset.from_tensor_slices(data).global_shuffle(0).batch(5)
    for ds in (slices, slices.rebatch(3), slices.unbatch().shuffle(4, 1).batch(7)):
        assert "[columnar_batching]" in ds.explain()
        assert await outcome(ds, epoch=0) == await outcome(ds.with_options(ROWS_ONLY), epoch=0)


async def test_rows_are_made_only_for_a_stage_that_needs_them(folder, tmp_path, monkeypatch):
    made = []
    for kind in (ArrowColumns, ArrayColumns):
        monkeypatch.setattr(
            kind, "rows", lambda self, rows=kind.rows: (made.append(len(self)), rows(self))[1]
        )
    for rows in (aiodata.read_parquet(folder), Dataset.from_tensor_slices(arrays())):
        chosen = rows.shard(2, 0).skip(2).shuffle(9, 0).repeat(2).prefetch(8).take(100)
        assert len(await chosen.batch(10).rebatch(20).to_list()) == 5
        await aiodata.write_parquet(chosen, tmp_path / "out", overwrite=True)
    assert set(made) == {1}  # Statistics look at one row now and then.
    made.clear()
    await aiodata.read_parquet(folder).shard(4, 0).map(str).to_list()
    assert sum(count for count in made if count > 1) <= 30


def test_explain_shows_how_far_the_columns_go(folder):
    ds = aiodata.read_parquet(folder).shard(2, 0).map(dict).shuffle(4).batch(2)
    marked = ["[columnar_batching]" in line for line in ds.explain().splitlines()]
    assert marked == [True, True, False, False, False, False]


async def test_changing_a_batch_reaches_neither_its_source_nor_the_next_epoch(folder):
    def doubled(batch):
        batch["id"] *= 2
        return int(batch["id"].sum())

    data = {"id": np.arange(120)}
    for ds in (
        Dataset.from_tensor_slices(data).batch(120),
        Dataset.from_sequence([data]).rebatch(120),
        aiodata.read_parquet(folder, values="numpy").batch(120),
    ):
        assert await ds.map(doubled).repeat(2).to_list() == [120 * 119] * 2


async def test_rebatch_copies_rows_before_their_buffer_is_filled_again():
    buffer = np.zeros(3, int)

    def refill(number):
        buffer[:] = number
        return buffer

    batches = await Dataset.range(3).map(refill).rebatch(2).to_list()
    assert np.concatenate(batches).tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("through_arrow", [False, True])
async def test_a_generator_may_refill_the_buffer_behind_its_batches(through_arrow):
    def refill():
        buffer = np.zeros(20_000, int)
        for number in range(8):
            buffer[:] = number
            yield {"n": pa.array(buffer).to_numpy() if through_arrow else buffer}

    batches = await Dataset.from_generator(refill).rebatch(64).to_list()
    numbers = np.concatenate([batch["n"] for batch in batches])
    assert np.array_equal(numbers, np.repeat(np.arange(8), 20_000))


async def test_rebatch_frees_a_batch_before_the_next_is_made():
    made, alive = [], []

    def make():
        alive.append(sum(earlier() is not None for earlier in made))
        made.append(weakref.ref(array := np.zeros(10)))
        return {"x": array}

    assert await Dataset.from_generator(lambda: (make() for _ in range(6))).rebatch(4).count() == 15
    assert alive == [0] * 6


@pytest.mark.parametrize("shards", [1, 3])
async def test_many_shuffled_batches_are_those_of_rows_and_share_nothing(shards):
    data = {"id": np.arange(20_000 * shards), "x": np.arange(40_000.0 * shards).reshape(-1, 2)}
    rows = Dataset.from_tensor_slices(data).global_shuffle(1, False).shard(shards, shards - 1)
    batches = await rows.batch(96).to_list()
    assert list(map(exact, batches)) == await outcome(rows.batch(96).with_options(ROWS_ONLY))
    assert all(leaf.flags.owndata for batch in batches for leaf in batch.values())


async def test_a_batch_that_fails_among_many_does_so_in_its_turn():
    pairs = [{"n": n} if n not in (601, 777) else {"other": n} for n in range(1000)]
    batches = Dataset.from_tensor_slices(pairs).batch(4)
    for ds in (batches.prefetch(64), batches.ignore_errors().prefetch(64)):
        found = await outcome(ds)
        assert found == await outcome(ds.with_options(ROWS_ONLY))
    assert len(found) == 248


async def test_a_batch_that_fails_gives_ignore_errors_its_rows():
    failures = []
    rows = Dataset.from_tensor_slices({"x": [[1], [2, 3], [4], [5]]})
    (batch,) = await rows.batch(2).ignore_errors(on_error=failures.append).to_list()
    assert batch["x"].tolist() == [[4], [5]]
    assert failures[0].element == [{"x": [1]}, {"x": [2, 3]}]


async def test_a_shuffle_keeps_only_its_own_rows_alive(tmp_path):
    blobs = pa.table({"blob": [bytes([n]) * 8192 for n in range(64)]})
    with pq.ParquetWriter(tmp_path / "a", blobs.schema) as writer:
        for _ in range(100):
            writer.write_table(blobs)
    before, most = pa.total_allocated_bytes(), 0
    async for _ in aiodata.read_parquet(tmp_path / "a").shuffle(256, 0).batch(16):
        most = max(most, pa.total_allocated_bytes() - before)
    assert most < 24 << 20  # The file holds 50 MiB.


async def test_files_with_other_columns_meet_in_one_batch_as_rows_do(tmp_path):
    pq.write_table(pa.table({"x": pa.array([1, 2], pa.int8())}), tmp_path / "0")
    pq.write_table(pa.table({"x": [0.5]}), tmp_path / "1")
    pq.write_table(pa.table({"x": [1], "y": [2]}), tmp_path / "2")
    ds = aiodata.read_parquet(tmp_path).repeat(2).batch(3)
    first, second, _ = found = await outcome(ds)
    assert first == exact({"x": np.array([1, 2, 0.5]), "y": [None] * 3})
    assert second == exact({"x": np.array([1, 1, 2]), "y": [2, None, None]})
    assert found == await outcome(ds.with_options(ROWS_ONLY))


class Bulk:
    def __init__(self):
        self.calls = []

    def __len__(self):
        return 500

    def __getitem__(self, position):
        self.calls.append(1)
        return 12 // (position - 300)

    def __getitems__(self, positions):
        self.calls.append(len(positions))
        return [12 // (position - 300) for position in positions]


async def test_from_sequence_fetches_in_bulk_and_fails_one_by_one():
    source = Bulk()
    expected = [12 // (position - 300) for position in range(500) if position != 300]
    assert await Dataset.from_sequence(source).take(300).batch(300, collate=list).to_list() == [
        expected[:300]
    ]
    assert sum(source.calls) == 300 and len(source.calls) < 100
    assert await Dataset.from_sequence(source).ignore_errors().to_list() == expected


async def test_an_inherited_bulk_lookup_does_not_pass_over_a_subclass():
    class Own(Bulk):
        def __getitem__(self, position):
            return position

    assert await Dataset.from_sequence(Own()).to_list() == list(range(500))
