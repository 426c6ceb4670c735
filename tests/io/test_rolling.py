"""Writers with `roll=`: parts, their schema, and going on after an earlier run."""

import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiodata
from aiodata import AiodataWarning, CheckpointError, DataLossError, Dataset, Roll
from aiodata.codec.envelope import seal
from aiodata.storage.files import LocalFolder

SAMPLES = Path(__file__).parents[1] / "data"
FORMATS = [
    ("lines", ".txt.gz", str),
    ("jsonl", ".jsonl", lambda i: {"i": i}),
    ("csv", ".csv", lambda i: {"i": str(i), "b": "é"}),
    ("parquet", ".parquet", lambda i: {"i": i}),
    ("tfrecord", "", lambda i: b"%d" % i),
    ("webdataset", ".tar", lambda i: {"__key__": str(i), "txt": b"x"}),
]


class Boom(Exception):
    pass


def failing_at(number, make=lambda i: i):
    def call(i):
        if i == number:
            raise Boom
        return make(i)

    return call


async def write(ds, folder, rows=4, writer=aiodata.write_jsonl, **options):
    return await writer(ds, f"{folder}/p", roll=Roll(rows=rows), **options)


async def interrupted(folder, make=lambda i: i, **options):
    """Leaves two parts of `range(10).map(make)`."""
    with pytest.raises(Boom):
        await write(Dataset.range(10).map(failing_at(9, make)), folder, **options)


async def parts(paths, read=aiodata.read_jsonl):
    return [await read(path).to_list() for path in paths]


def hidden(folder):
    return sorted(name for name in os.listdir(folder) if name.startswith("."))


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(("kind", "suffix", "make"), FORMATS)
async def test_every_format_rolls_and_goes_on(tmp_path, kind, suffix, make, remote):
    folder = f"memory://{tmp_path.name}" if remote else tmp_path
    options = {"writer": getattr(aiodata, f"write_{kind}"), "suffix": suffix}
    read, made = getattr(aiodata, f"read_{kind}"), []
    await interrupted(folder, make, **options)
    assert await read(f"{folder}/").to_list() == [make(i) for i in range(8)]

    ds = Dataset.range(10).map(lambda i: made.append(i) or make(i))
    paths = await write(ds, folder, **options)
    assert paths == [f"{folder}/p-0000000{number}{suffix}" for number in range(3)]
    assert await parts(paths, read) == [[make(i) for i in range(10)[n : n + 4]] for n in (0, 4, 8)]
    assert set(made) <= {8, 9}
    if remote:
        fsspec.filesystem("memory").rm(folder, recursive=True)


@pytest.mark.parametrize("count", [0, 8, 9])
async def test_a_finished_job_returns_its_paths_and_does_nothing(tmp_path, count, no_leaks):
    paths = await write(Dataset.range(count).map(abs), tmp_path)
    assert len(paths) == -(-count // 4)
    times = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert await write(Dataset.range(count).map(abs), tmp_path) == paths
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == times


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("fails", [3, 4, 5, 17, 39])
async def test_an_error_that_was_read_ahead_loses_no_row(tmp_path, deterministic, fails):
    def job(fn):
        async def call(i):
            await anyio.sleep(i % 3 / 1000)
            return fn(i)

        return Dataset.range(40).shuffle(5, seed=0).map(call, 8, deterministic).prefetch(8)

    with pytest.raises(Boom):
        await write(job(failing_at(fails)), tmp_path)
    rows = await aiodata.read_jsonl(await write(job(abs), tmp_path)).to_list()
    assert sorted(rows) == list(range(40))
    assert not deterministic or rows == await job(abs).to_list()


async def test_a_roll_does_not_wait_for_a_slow_call(tmp_path):
    async def call(i):
        while i == 0 and not (tmp_path / "p-00000001").exists():
            await anyio.sleep(0.005)
        return i

    paths = await write(Dataset.range(9).map(call, 4, deterministic=False), tmp_path)
    assert (await parts(paths))[-1] == [0]


@pytest.mark.parametrize("step", range(4))
async def test_a_commit_that_breaks_off_at_any_step_is_finished_or_undone(
    tmp_path, monkeypatch, step
):
    calls = iter(range(-4, 100))  # A commit makes four. The second one breaks off.

    def breaking(method):
        async def call(*args):
            if next(calls) == step:
                raise Boom
            await method(*args)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "sync"):
            patch.setattr(LocalFolder, name, breaking(getattr(LocalFolder, name)))
        with pytest.raises(Boom):
            await write(Dataset.range(10), tmp_path)
    assert await aiodata.read_jsonl(tmp_path).to_list() == list(range(8 if step == 3 else 4))
    assert await aiodata.read_jsonl(await write(Dataset.range(10), tmp_path)).to_list() == [
        *range(10)
    ]
    assert hidden(tmp_path) == [".p.aiodata-manifest"]


async def test_a_part_streams_to_a_hidden_file_that_cancelling_removes(tmp_path, no_leaks):
    async def generate():
        for _ in range(3):
            yield "x" * 2**20
        while sum(path.stat().st_size for path in tmp_path.iterdir()) < 3 << 20:
            await anyio.sleep(0.005)
        assert hidden(tmp_path) == sorted(os.listdir(tmp_path))
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await write(Dataset.from_generator(generate), tmp_path)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("writer", [aiodata.write_jsonl, aiodata.write_parquet])
async def test_parts_end_near_their_bytes(tmp_path, writer):
    ds = Dataset.range(2000).map(lambda i: {"text": f"{i:0100d}"})
    paths = await writer(ds, tmp_path / "p", roll=Roll(bytes=30_000))
    if writer is aiodata.write_jsonl:
        sizes = [os.path.getsize(path) for path in paths]
    else:
        sizes = [104 * pq.read_metadata(path).num_rows for path in paths]
    assert len(sizes) > 5
    assert all(29_500 < size < 30_500 for size in sizes[:-1])


async def test_arrow_batches_count_as_their_rows(tmp_path):
    ds = Dataset.range(50).map(lambda i: {"i": i}).batch(5, collate="arrow")
    paths = await write(ds, tmp_path, 18, aiodata.write_parquet)
    assert [pq.read_metadata(path).num_rows for path in paths] == [20, 20, 10]


async def test_columns_keep_their_types_across_parts_and_runs(tmp_path, monkeypatch):
    table = pa.table({"x": pa.array(range(3000), pa.int16()), "s": [None] * 2999 + ["a"]})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=700)
    ds, options = aiodata.read_parquet(tmp_path / "in.parquet"), (1000, aiodata.write_parquet)
    with monkeypatch.context() as patch:
        patch.setattr(LocalFolder, "sync", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await write(ds, tmp_path / "out", *options)
    assert len(await write(ds, tmp_path / "out", *options)) == 3
    assert pq.read_table(tmp_path / "out") == table


async def test_a_column_that_turns_null_keeps_its_type_in_the_next_run(tmp_path):
    def make(i):
        return {"note": "text" if i < 4 else None, "x": 0.5 if i < 4 else i}

    await interrupted(tmp_path, make, writer=aiodata.write_parquet)
    paths = await write(Dataset.range(10).map(make), tmp_path, writer=aiodata.write_parquet)
    assert {pq.read_schema(path) for path in paths} == {
        pa.schema({"note": pa.string(), "x": pa.float64()})
    }


async def test_a_column_that_starts_null_needs_a_schema(tmp_path, caplog):
    ds = Dataset.range(8).map(lambda i: {"note": None if i < 4 else "text"})
    with pytest.warns(AiodataWarning, match="note"), pytest.raises(ValueError, match="schema="):
        await write(ds, tmp_path, writer=aiodata.write_parquet)
    assert pq.read_table(tmp_path).num_rows == 4
    options = {"writer": aiodata.write_parquet, "schema": pa.schema({"note": pa.string()})}
    paths = await write(ds, tmp_path, **options)
    assert await aiodata.read_parquet(paths).to_list() == await ds.to_list()


@pytest.mark.parametrize(
    ("later", "fields"),
    [({"x": 0.5}, {"x": pa.float64()}), ({"x": 1, "y": "a"}, {"x": pa.int64(), "y": pa.string()})],
)
async def test_a_job_goes_on_with_a_wider_schema_but_not_with_another(tmp_path, later, fields):
    ds = Dataset.range(10).map(lambda i: {"x": i} if i < 4 else later)
    job = partial(write, ds, tmp_path, writer=aiodata.write_parquet)
    with pytest.raises(ValueError, match="schema="):
        await job()
    with pytest.raises(ValueError, match=r"schema= differs .*x: int64"):
        await job(schema=pa.schema({"x": pa.string()}))
    paths = await job(schema=pa.schema(fields))
    assert [row for path in paths for row in pq.read_table(path).to_pylist()] == await ds.to_list()


async def test_csv_parts_share_their_columns(tmp_path):
    await interrupted(tmp_path, lambda i: {"a": i, "b": 0}, writer=aiodata.write_csv)
    ds = Dataset.range(10).map(lambda i: {"b": 0, "a": i})
    with pytest.raises(ValueError, match="earlier parts have delimiter=','"):
        await write(ds, tmp_path, writer=aiodata.write_csv, delimiter=";")
    await write(ds, tmp_path, writer=aiodata.write_csv)
    assert (tmp_path / "p-00000002").read_text().splitlines()[0] == "a,b"


async def test_samples_are_numbered_through_all_parts_and_runs(tmp_path):
    await interrupted(tmp_path, lambda i: {"cls": i}, writer=aiodata.write_webdataset)
    ds = Dataset.range(10).map(lambda i: {"cls": i})
    samples = aiodata.read_webdataset(await write(ds, tmp_path, writer=aiodata.write_webdataset))
    assert [int(sample["__key__"]) async for sample in samples] == list(range(10))


@pytest.mark.parametrize("finished", [False, True])
async def test_a_changed_pipeline_is_refused_by_name(tmp_path, finished):
    await (write(Dataset.range(10).map(abs), tmp_path) if finished else interrupted(tmp_path))
    changed = Dataset.range(10).skip(1).map(abs)
    with pytest.raises(
        CheckpointError, match=r"(?s)this one has skip.*keep its stages.*overwrite=True"
    ):
        await write(changed, tmp_path)
    with pytest.raises(CheckpointError, match=r"holds jsonl, .* writes jsonl with gzip"):
        await write(Dataset.range(10).map(abs), tmp_path, compression="gzip")
    assert await parts(await write(changed, tmp_path, 9, overwrite=True)) == [[*range(1, 10)]]
    assert sorted(os.listdir(tmp_path)) == [".p.aiodata-manifest", "p-00000000"]


async def test_a_finished_job_notices_that_its_input_has_changed(tmp_path):
    (source := tmp_path / "in.jsonl").write_text("1\n2\n")
    await write(aiodata.read_jsonl(source), tmp_path / "out")
    source.write_text("1\n2\n3\n")
    with pytest.raises(CheckpointError, match=r"(?s)in\.jsonl.*overwrite=True"):
        await write(aiodata.read_jsonl(source), tmp_path / "out")


async def test_a_job_that_cannot_resume_is_not_written_twice(tmp_path):
    ds = Dataset.from_generator(lambda: map(failing_at(6), range(10)))
    with pytest.raises(Boom):
        await write(ds, tmp_path)
    assert await aiodata.read_jsonl(tmp_path).to_list() == list(range(6))
    with pytest.raises(FileExistsError, match=r"replayable=True.*overwrite=True"):
        await write(ds, tmp_path)


@pytest.mark.parametrize("opened", [False, True])
async def test_a_job_goes_on_from_the_parts_of_an_open_iterator(tmp_path, opened):
    with pytest.raises(Boom):
        await write(Dataset.range(10).map(failing_at(9)).open(), tmp_path)
    ds = Dataset.range(10).map(abs)
    await anext(begun := ds.open())
    with pytest.raises(FileExistsError, match="has already been read"):
        await write(begun, tmp_path)
    await begun.aclose()
    paths = await write(ds.open() if opened else ds, tmp_path)
    assert await aiodata.read_jsonl(paths).to_list() == list(range(10))


class Opaque:
    def __init__(self, number):
        self.number = number


async def test_a_state_that_needs_pickle_says_so(tmp_path):
    def job(fails):
        shuffled = Dataset.range(20).map(Opaque).shuffle(5, seed=0).enumerate()
        return shuffled.map(lambda i, each: failing_at(fails)(i) * 0 + each.number)

    with pytest.raises(CheckpointError, match=r"(?s)Opaque.*Roll takes allow_pickle="):
        await write(job(None), tmp_path)
    assert os.listdir(tmp_path) == []
    roll = Roll(rows=4, allow_pickle=True)
    with suppress(Boom):
        await aiodata.write_jsonl(job(10), tmp_path / "p", roll=roll)
    paths = await aiodata.write_jsonl(job(None), tmp_path / "p", roll=roll)
    assert sorted(await aiodata.read_jsonl(paths).to_list()) == list(range(20))


async def test_parts_that_the_manifest_does_not_match_are_refused(tmp_path):
    ds = Dataset.range(10)
    paths = await write(ds, tmp_path)
    with pytest.raises(ValueError, match="which this pipeline reads"):
        await write(aiodata.read_jsonl(tmp_path), tmp_path, overwrite=True)
    os.remove(paths[1])
    with pytest.raises(FileNotFoundError, match=r"missing.*p-00000001"):
        await write(ds, tmp_path)
    manifest = tmp_path / ".p.aiodata-manifest"
    for data, problem in [
        (manifest.read_bytes()[:-1], "cut"),
        (seal(b"manifest", 99, b""), "newer"),
    ]:
        manifest.write_bytes(data)
        with pytest.raises(DataLossError, match=rf"aiodata-manifest.*{problem}"):
            await write(ds, tmp_path)
    manifest.unlink()
    with pytest.raises(FileExistsError, match=r"no manifest lists.*p-00000000"):
        await write(ds, tmp_path)


@pytest.mark.parametrize("remote", [False, True])
async def test_of_two_writers_one_is_refused(tmp_path, remote):
    folder = f"memory://{tmp_path.name}" if remote else tmp_path

    async def start_another(i):
        if i == 0:
            await write(Dataset.range(3), folder)
        return i

    with pytest.raises(FileExistsError, match="Another writer"):
        await write(Dataset.range(10).map(start_another), folder)
    if remote:
        fsspec.filesystem("memory").rm(folder, recursive=True)


async def test_a_writer_does_not_commit_over_a_manifest_that_another_has_changed(tmp_path):
    folder = f"memory://{tmp_path.name}"

    def call(i):
        fsspec.filesystem("memory").pipe(f"{folder}/.p.aiodata-manifest", b"another's")
        return i

    with pytest.raises(FileExistsError, match="Another writer"):
        await write(Dataset.range(3).map(call), folder)
    assert not fsspec.filesystem("memory").exists(f"{folder}/p-00000000")
    fsspec.filesystem("memory").rm(folder, recursive=True)


async def test_parts_that_replace_private_ones_are_private(tmp_path):
    (path,) = await write(Dataset.range(3), tmp_path)
    os.chmod(path, 0o600)
    paths = await write(Dataset.range(9), tmp_path, overwrite=True)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    assert len(paths) == 3


@pytest.mark.parametrize("sample", ["parts-v1", "parts-v2"])
async def test_the_stored_sample_goes_on(tmp_path, sample):
    """It was killed between the second part's manifest and its rename."""
    shutil.copytree(SAMPLES / sample, tmp_path, dirs_exist_ok=True)
    ds = Dataset.range(10).map(lambda i: 1 / 0)  # Its checkpoint holds the last rows.
    paths = await write(ds, tmp_path, writer=aiodata.write_csv, suffix=".csv")
    rows = await aiodata.read_csv(paths).to_list()
    assert rows == [{"n": str(i), "square": str(i * i)} for i in range(10)]
    assert hidden(tmp_path) == [".p.csv.aiodata-manifest"]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: {"roll": Roll()}, "at least one of"),
        (lambda: {"roll": Roll(rows=0)}, "rows must be at least 1"),
        (lambda: {"roll": Roll(bytes="1GB")}, "bytes must be an integer"),
        (lambda: {"roll": Roll(seconds=0)}, "seconds must be"),
        (lambda: {"roll": 100}, "roll must be a Roll"),
        (lambda: {"roll": Roll(1), "num_shards": 2}, "leave out num_shards"),
    ],
)
async def test_bad_arguments_are_named(tmp_path, make, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        await aiodata.write_jsonl(Dataset.range(3), tmp_path / "p", **make())
    assert os.listdir(tmp_path) == []
