import gzip
import io
import json
import os
import tarfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiodata
from aiodata import CheckpointError, Dataset, Options, ShardingError
from aiodata.testing import assert_contract
from support.loops import assert_nothing_left, running
from support.web_server import web_server

ROWS, FILES = 1500, 3  # in each file; each row is about 2 kB, so a file has a few blocks
ALL = list(range(ROWS * FILES))


def policy(name):
    options = Options()
    options.distribute.auto_shard_policy = name
    return options


def filler(number):
    return np.random.default_rng(number).bytes(500 + number * 37 % 1000).hex()


def write_tar(path, rows):
    with tarfile.open(path, "w") as archive:
        for row in rows:
            info = tarfile.TarInfo(f"{row['n']}.txt")
            info.size = len(row["text"])
            archive.addfile(info, io.BytesIO(row["text"].encode()))


def write_arrow(open_writer):
    def write(path, rows):
        table = pa.Table.from_pylist(rows)
        with open_writer(str(path), table.schema) as writer:
            writer.write_table(table, 200)

    return write


def write_tfrecord(path, rows):
    from aiodata.formats.tfrecord import TFRecordEncoder

    records = [f"{row['n']} {row['text']}".encode() for row in rows]
    path.write_bytes(TFRecordEncoder().encode(records, starts_file=True))


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write_lines(end, encoding):
    return lambda path, rows: path.write_bytes(
        "".join(f"{row['n']} {row['text']}{end}" for row in rows).encode(encoding)
    )


FORMATS = {
    "parquet": (
        lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=200),
        aiodata.read_parquet,
    ),
    "arrow": (write_arrow(pa.ipc.new_file), aiodata.read_arrow),
    "arrows": (write_arrow(pa.ipc.new_stream), aiodata.read_arrow),
    "jsonl": (lambda path, rows: path.write_bytes(jsonl(rows)), aiodata.read_jsonl),
    "jsonl.gz": (
        lambda path, rows: path.write_bytes(gzip.compress(jsonl(rows), 1)),
        aiodata.read_jsonl,
    ),
    "crlf": (write_lines("\r\n", "utf-8-sig"), aiodata.read_lines),
    "utf16": (write_lines("\n", "utf-16"), aiodata.read_lines),
    "tfrecord": (write_tfrecord, aiodata.read_tfrecord),
    "tar": (write_tar, aiodata.read_webdataset),
}


def number(record):
    if isinstance(record, dict):
        return record["n"] if "n" in record else int(record["__key__"])
    return int(record.split()[0])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for file in range(FILES):
        rows = [{"n": n, "text": filler(n)} for n in range(file * ROWS, (file + 1) * ROWS)]
        for kind, (write, _) in FORMATS.items():
            write(folder / f"{file}.{kind}", rows)
    return folder


def reader(corpus, kind):
    return FORMATS[kind][1](corpus / f"*.{kind}")


async def numbers(ds, **settings):
    async with ds.open(**settings) as it:
        return [number(record) async for record in it]


async def stopped_after(ds, count, **settings):
    async with ds.open(**settings) as it:
        found = []
        while len(found) < count and (record := await anext(it, None)) is not None:
            found.append(number(record))
        return found, await it.checkpoint()


@pytest.mark.parametrize("kind", FORMATS)
async def test_gives_each_row_once_and_resumes_without_saving_any(corpus, kind):
    ds = reader(corpus, kind).block_shuffle(1, blocks=2).prefetch(0)
    whole = await numbers(ds, epoch=0)
    assert sorted(whole) == ALL != whole
    first, state = await stopped_after(ds, 3000, epoch=0)
    assert len(state) < 2000
    assert first + await numbers(ds, resume=state) == whole


@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl", "jsonl.gz", "tar"])
async def test_remote_files_give_the_same_sequence(corpus, kind):
    local = reader(corpus, kind).block_shuffle(1, blocks=3).auto_shard(2, 1)
    with web_server() as server:
        server.files = {f"/{p.name}": p.read_bytes() for p in sorted(corpus.glob(f"*.{kind}"))}
        remote = FORMATS[kind][1]([server.url + name for name in server.files])
        remote = remote.block_shuffle(1, blocks=3).auto_shard(2, 1)
        first, state = await stopped_after(remote, 900)
        assert first + await numbers(remote, resume=state) == await numbers(local)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
async def test_a_worker_fetches_only_its_share_of_one_large_file(corpus, kind, tmp_path):
    text = filler(27) * 3
    rows = [{"n": n, "text": f"{n}{text}"} for n in range(2000)]
    if kind == "parquet":
        table = pa.Table.from_pylist(rows)
        pq.write_table(table, tmp_path / "a", row_group_size=50, compression="none")
    else:
        (tmp_path / "a").write_bytes(jsonl(rows))
    with web_server() as server:
        server.files["/a"] = data = (tmp_path / "a").read_bytes()
        ds = FORMATS[kind][1](server.url + "/a").auto_shard(4, 2).with_options(policy("block"))
        assert len(await numbers(ds)) == pytest.approx(500, abs=3)
        assert sum(end - start for _, start, end in server.sent) < 0.4 * len(data)


async def test_seed_and_epoch_decide_the_order(corpus):
    def shuffled(seed, **settings):
        return reader(corpus, "parquet").block_shuffle(seed, blocks=4, **settings)

    first = await numbers(shuffled(0), epoch=0)
    assert first[:3] == [2938, 3658, 1479]  # in every release
    assert first != await numbers(shuffled(0), epoch=1)
    assert first != await numbers(shuffled(1), epoch=0)
    assert first == await numbers(shuffled(0, reshuffle_each_iteration=False), epoch=5)
    start, state = await stopped_after(shuffled(None), 1000)
    assert sorted(start + await numbers(shuffled(None), resume=state)) == ALL


@pytest.mark.parametrize("kind", ["parquet", "arrows"])
def test_long_arrays_keep_their_dtype_and_can_be_changed_in_place(kind, tmp_path):
    write, read = FORMATS[kind]
    write(tmp_path / "a", [{"ids": np.full(200 + n, n, np.int32)} for n in range(300)])
    found = []
    for row in read(tmp_path / "a", values="numpy").block_shuffle(0).repeat(2):
        assert row["ids"].dtype == np.int32 and (row["ids"] == len(row["ids"]) - 200).all()
        found.append(row["ids"][0])
        row["ids"][:] = -1
    assert sorted(found) == sorted([*range(300)] * 2)


async def test_batches_of_columns_hold_the_rows_in_the_same_order(corpus):
    ds = reader(corpus, "parquet").block_shuffle(0, blocks=4)
    assert "columnar_batching" in ds.batch(100).explain()
    batches = [batch["n"] async for batch in ds.batch(100)]
    assert np.concatenate(batches).tolist() == await numbers(ds, epoch=0)


@pytest.mark.parametrize("kind", ["parquet", "arrows", "crlf", "jsonl.gz"])
@pytest.mark.parametrize("shuffled", [True, False])
async def test_changes_of_workers_give_each_row_once(corpus, kind, shuffled):
    ds = reader(corpus, kind)
    ds = ds.block_shuffle(2, blocks=2) if shuffled else ds.with_options(policy("block"))
    random, found, states = np.random.default_rng(len(kind)), [], None
    for workers, most in [(2, 900), (5, 300), (3, 300), (2, len(ALL))]:
        results = [
            await stopped_after(
                ds.auto_shard(workers, index),
                most if most == len(ALL) else random.integers(most),
                resume=states,
            )
            for index in range(workers)
        ]
        found += [n for part, _ in results for n in part]
        states = [state for _, state in results]
    assert sorted(found) == ALL


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "jsonl.gz"])
async def test_shares_are_about_equal_also_with_more_workers_than_files(corpus, kind):
    ds = reader(corpus, kind).block_shuffle(0)
    assert "AUTO chose BLOCK" in ds.auto_shard(4, 0).explain()
    shares = [await numbers(ds.auto_shard(4, index)) for index in range(4)]
    assert sorted(n for share in shares for n in share) == ALL
    slack = 8 if kind == "parquet" else 30  # Only a footer tells the rows.
    assert [len(share) for share in shares] == pytest.approx([len(ALL) / 4] * 4, abs=slack)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("newline", [False, True])
def test_a_line_end_on_the_edge_of_a_range_loses_and_adds_nothing(tmp_path, end, newline):
    for shift in range(-3, 3):
        lines = ["a" * (2**20 + shift), "", "b", "c" * (2**21 - shift - 1 - 3 * len(end))]
        (tmp_path / "a").write_bytes(end.join(lines).encode())
        ds = aiodata.read_lines(tmp_path / "a", newline=end if newline else None)
        assert sorted(map(len, ds.block_shuffle(0))) == sorted(map(len, lines))


async def test_a_bad_line_is_reported_once_with_its_offset(tmp_path):
    lines = [jsonl([{"n": n, "text": filler(n)}]) for n in range(ROWS)]
    offset = sum(map(len, lines[:1400]))
    lines[1400] = b"{broken\n"
    (tmp_path / "a.jsonl").write_bytes(b"".join(lines))
    ds = aiodata.read_jsonl(tmp_path / "a.jsonl").block_shuffle(0)
    with pytest.raises(aiodata.DataLossError, match=f"line at offset {offset}: not valid JSON"):
        await ds.to_list()
    found, failed = [], 0
    for index in range(5):
        async with ds.auto_shard(5, index).ignore_errors().open() as it:
            found += [row["n"] async for row in it]
            failed += sum(stage.counts.get("failed", 0) for stage in it.stats().stages)
    assert (sorted(found), failed) == ([n for n in range(ROWS) if n != 1400], 1)


def test_a_cut_file_is_reported_and_the_others_are_read(corpus, tmp_path):
    (tmp_path / "cut").write_bytes((corpus / "1.parquet").read_bytes()[:-100])
    ds = aiodata.read_parquet([tmp_path / "cut", corpus / "0.parquet"]).block_shuffle(0)
    with pytest.raises(aiodata.DataLossError, match="not a whole Parquet file"):
        list(ds)
    assert sorted(map(number, ds.ignore_errors())) == ALL[:ROWS]


def test_a_large_json_array_is_refused_as_without_blocks(tmp_path):
    (tmp_path / "a").write_text(json.dumps([filler(n) for n in range(ROWS)], indent=1))
    with pytest.raises(ValueError, match="json_array=True"):
        next(iter(aiodata.read_jsonl(tmp_path / "a").block_shuffle(0).auto_shard(3, 2)))
    assert len(list(aiodata.read_jsonl(tmp_path / "a", json_array=True).block_shuffle(0))) == ROWS


async def test_what_has_no_blocks_is_refused(corpus, tmp_path):
    ds = reader(corpus, "jsonl")
    with pytest.raises(ValueError, match="straight after a reader"):
        ds.map(str).block_shuffle()
    with pytest.raises(ValueError, match="have no end"):
        aiodata.read_jsonl(Dataset.list_files(corpus / "*.jsonl").repeat()).block_shuffle()
    with pytest.raises(ShardingError, match="give it a seed"):
        await ds.block_shuffle().auto_shard(2, 0).to_list()
    with pytest.raises(ShardingError, match="BLOCK policy needs files"):
        await Dataset.range(4).auto_shard(2, 0).with_options(policy("block")).to_list()
    with pytest.raises(ShardingError, match="BLOCK policy cannot give even"):
        await ds.auto_shard(2, 0, even="pad").with_options(policy("block")).to_list()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        await aiodata.read_lines(tmp_path / "pipe").block_shuffle().to_list()


async def test_a_later_stage_that_depends_on_position_keeps_its_meaning(corpus):
    ds = reader(corpus, "parquet").block_shuffle(0, reshuffle_each_iteration=False).take(10)
    assert await numbers(ds.auto_shard(2, 1)) == (await numbers(ds))[1::2]


async def test_a_resume_on_changed_files_is_refused(tmp_path):
    (tmp_path / "a").write_text("1\n2\n3\n")
    names = Dataset.from_sequence([str(tmp_path / "a")])
    _, state = await stopped_after(aiodata.read_lines(names).block_shuffle(0).prefetch(0), 1)
    (tmp_path / "a").write_text("1\n2\n3\n4\n")
    with pytest.raises(CheckpointError, match="changed since the checkpoint"):
        await numbers(aiodata.read_lines(names).block_shuffle(0).prefetch(0), resume=state)


async def test_the_state_does_not_grow_with_the_files(tmp_path):
    sizes = []
    for count in (200, 2000):
        for n in range(count):
            (tmp_path / f"{n}.txt").write_text(f"{n}\n")
        ds = aiodata.read_lines(tmp_path / "*.txt").block_shuffle(0).prefetch(0)
        sizes.append(len((await stopped_after(ds, 20))[1]))
    assert sizes[1] < sizes[0] + 600 < 5000


async def test_a_break_leaves_no_thread_or_file(corpus):
    before, files = running(), len(os.listdir("/dev/fd"))
    async with reader(corpus, "tar").block_shuffle(0, blocks=2).open() as it:
        await anext(it)
    assert len(os.listdir("/dev/fd")) <= files
    await assert_nothing_left(before)


async def test_a_shard_of_blocks_keeps_the_contract(tmp_path):
    for n in range(5):
        (tmp_path / f"{n}.txt").write_text("".join(f"{n} {row}\n" for row in range(n + 3)))
    ds = aiodata.read_lines(tmp_path / "*.txt")
    await assert_contract(lambda: ds.block_shuffle(0, blocks=2).auto_shard(2, 1))
    await assert_contract(lambda: ds.auto_shard(2, 1).with_options(policy("block")))


def mixing(order, files):
    """The rank correlation with the stored order, and the mean number of files in a batch."""
    batches = order[: len(order) // 256 * 256].reshape(-1, 256) * files // len(order)
    distinct = np.mean([len(Counter(batch.tolist())) for batch in batches])
    return abs(np.corrcoef(order, np.arange(len(order)))[0, 1]), distinct


@pytest.mark.heavy
def test_mixes_sorted_files_far_better_than_a_buffer_of_the_same_size(tmp_path):
    """The guide gives these figures. A window and the buffer each hold 16 of 256 row groups."""
    files, groups, rows = 32, 8, 256
    noise = np.random.default_rng(0).bytes(1100 * groups * rows)
    noise = pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(1100), groups * rows, [None, pa.py_buffer(noise)]
    )
    for file in range(files):
        table = pa.table({"n": np.arange(groups * rows) + file * groups * rows, "noise": noise})
        pq.write_table(table, tmp_path / f"{file:02}", row_group_size=rows, compression="none")
    ds = aiodata.read_parquet(tmp_path, columns=["n"])

    def figures(shuffled):
        orders = (np.concatenate([b["n"] for b in shuffled(s).batch(4096)]) for s in range(5))
        return np.mean([mixing(order, files) for order in orders], axis=0)

    by_blocks = figures(ds.block_shuffle)
    by_buffer = figures(lambda seed: ds.shuffle(16 * rows, seed))
    by_more_blocks = figures(lambda seed: ds.block_shuffle(seed, blocks=64))
    assert by_more_blocks[1] > 26
    assert by_blocks[0] < 0.15 and by_buffer[0] > 0.9
    assert by_blocks[1] > 12 and by_blocks[1] > 1.2 * by_buffer[1]


def test_wide_rows_come_in_the_same_order_as_rows_and_as_columns(tmp_path):
    numbers = np.arange(6000)
    wide = {f"n{n}": numbers + n for n in range(40)}
    pq.write_table(
        pa.table({**wide, "text": ["x" * (n % 300) for n in numbers]}),
        path := tmp_path / "wide.parquet",
        row_group_size=2000,
    )
    shuffled = aiodata.read_parquet(path).block_shuffle(0, blocks=2)
    found = [n for batch in shuffled.batch(500) for n in batch["n0"].tolist()]
    assert found == [row["n0"] for row in shuffled] != sorted(found) == numbers.tolist()
