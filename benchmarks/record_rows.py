"""CSV files and tar archives, from the page cache."""

import io
import os
import tarfile

import numpy as np

import aiodata
from benchmarks import files
from benchmarks.growth_rows import growth
from benchmarks.row import Row

BATCH = 4096
TYPES = {f"i{n}": int for n in range(10)} | {f"f{n}": float for n in range(10)}


@files.cached
def number_table(folder, size):
    """A row's number, nine other integers, and ten floats of about seven digits."""
    rng = np.random.default_rng(0)
    integers, floats = rng.integers(10**6, size=(9973, 9)), rng.normal(size=(9973, 10)).round(6)
    rests = [
        ",".join(map(str, a + b)) for a, b in zip(integers.tolist(), floats.tolist(), strict=True)
    ]
    with open(folder / "rows.csv", "w") as file:
        file.write(",".join(TYPES) + "\n")
        file.writelines(f"{i},{rests[i % len(rests)]}\n" for i in range(size))


def checked_sum(batch):
    assert [batch[name].dtype for name in TYPES] == [np.int64] * 10 + [np.float64] * 10
    assert len(batch["i0"]) <= BATCH
    return int(batch["i0"].sum())


csv = Row(
    "csv",
    "300,000 rows of 20 number columns, `types=`, `batch(4096)` as NumPy arrays",
    size=300_000,
    expected=lambda size: sum(range(size)),
    prepare=number_table,
    noisy=True,
)
csv.target("aiodata", "pyarrow", at_least=0.7)
csv.target("aiodata", "datasets", at_least=1)


@csv.entrant("aiodata")
async def csv_aiodata(trial):
    import pyarrow.csv  # noqa: F401  Imports are left out of every timing.

    ds = aiodata.read_csv(number_table(trial.size), types=TYPES).batch(BATCH)
    with trial.timed():
        return sum([checked_sum(batch) async for batch in ds])


def as_arrays(table):
    return {name: table[name].to_numpy() for name in TYPES}


@csv.entrant("pyarrow", "baseline")
def csv_pyarrow(trial):
    import pyarrow as pa
    import pyarrow.csv

    pa.array([0]).to_numpy()  # The first call imports pandas.
    (path,) = number_table(trial.size)
    types = {name: pa.from_numpy_dtype(kind) for name, kind in TYPES.items()}
    options = pa.csv.ConvertOptions(column_types=types)
    with trial.timed(), pa.csv.open_csv(path, convert_options=options) as blocks:
        return sum(
            checked_sum(as_arrays(block.slice(first, BATCH)))
            for block in blocks
            for first in range(0, len(block), BATCH)
        )


@csv.entrant("datasets", "peer", needs="datasets")
def csv_datasets(trial):
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    # Streamed, as the others are, and in its Arrow format, which is its fastest.
    paths = number_table(trial.size)
    ds = datasets.load_dataset("csv", data_files=paths, split="train", streaming=True)
    with trial.timed():
        return sum(checked_sum(as_arrays(table)) for table in ds.with_format("arrow").iter(BATCH))


growth_csv = growth(csv, 300_000, "csv on 300,000 and three million rows")


def image_of(number):
    return files.image_of(number) * (1 + number % 7)


@files.cached
def archives(folder, size):
    """Shards as the webdataset package writes them: a pax header before every member."""
    for shard in range(files.SHARDS):
        with tarfile.open(folder / f"train-{shard}.tar", "w") as archive:
            for i in range(shard, size, files.SHARDS):
                for extension, data in (("cls", b"%d" % i), ("jpg", image_of(i))):
                    member = tarfile.TarInfo(f"{i:08}.{extension}")
                    member.size, member.mtime = len(data), 1.7e9 + i / 7
                    archive.addfile(member, io.BytesIO(data))


def weight(sample):
    return int(sample["cls"]) + len(sample["jpg"])


tar = Row(
    "tar",
    "WebDataset: 20,000 samples (a label, and 3 KB of image) in 8 archives, one at a time",
    size=20_000,
    expected=lambda size: sum(i + len(image_of(i)) for i in range(size)),
    prepare=archives,
)
tar.target("aiodata", "webdataset", at_least=3)


@tar.entrant("aiodata")
async def tar_aiodata(trial):
    ds = aiodata.read_webdataset(archives(trial.size))
    with trial.timed():
        return sum([weight(sample) async for sample in ds])


@tar.entrant("webdataset", "peer", needs="webdataset")
def tar_webdataset(trial):
    import webdataset

    ds = webdataset.WebDataset(archives(trial.size), shardshuffle=False)
    with trial.timed():
        return sum(map(weight, ds))
