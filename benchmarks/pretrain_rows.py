"""Tokenized documents in Parquet files: shuffled, packed and batched for a language model."""

from pathlib import Path

import numpy as np

import aiodata
from benchmarks import files
from benchmarks.row import Row

LENGTH, BATCH = 2048, 32
VOCABULARY = 50_257
GROUP_ROWS = 1000
QUARTER = 100 * BATCH * LENGTH  # of the tokens, for the slowest entrants


def all_tokens(size):
    """Never 0, which is padding."""
    return np.random.default_rng(0).integers(1, VOCABULARY, size, np.int32)


@files.cached
def documents(folder, size):
    """Log-normal lengths, with a mean of about 650 tokens."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    lengths = np.random.default_rng(1).lognormal(6, 0.98, size // 300 + 9).astype(int) + 1
    ends = lengths.cumsum()
    offsets = np.concatenate([[0], ends[ends < size], [size]]).astype(np.int32)
    table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, all_tokens(size))})
    rows = -(-len(table) // files.SHARDS)
    for shard in range(files.SHARDS):
        part = table.slice(shard * rows, rows)
        pq.write_table(part, folder / f"{shard}.parquet", row_group_size=GROUP_ROWS)


class Tally:
    def __init__(self):
        self.count = self.sum = 0

    def add(self, tokens, *others):
        assert all(array.shape == (len(tokens), LENGTH) for array in (tokens, *others))
        self.count += np.count_nonzero(tokens)
        self.sum += int(tokens.sum(dtype=np.int64))

    def answer(self):
        return int(self.count), self.sum


def count_and_sum(size):
    return size, int(all_tokens(size).sum(dtype=np.int64))


pretrain = Row(
    "pretrain",
    "26M tokens in 40,000 documents and 8 Parquet files: shuffled, packed to 2,048, `batch(32)`",
    size=4 * QUARTER,
    expected=count_and_sum,
    prepare=documents,
    noisy=True,
)
pretrain.target("aiodata", "NumPy by hand", at_least=0.4)
pretrain.target("aiodata", "Zephon", at_least=5)
pretrain.target("aiodata", "Grain", at_least=1)
pretrain.target("aiodata, best_fit", "Grain, best fit", at_least=1)


@pretrain.entrant("aiodata, 12 virtual shards", virtual_shards=12)
@pretrain.entrant("aiodata, best_fit", method="best_fit")
@pretrain.entrant("aiodata")
async def pretrain_aiodata(trial, method="concat", virtual_shards=None):
    import pyarrow.compute
    import pyarrow.parquet  # noqa: F401  As for the peers, imports are not timed.

    ds = aiodata.read_parquet(documents(trial.size), values="numpy").block_shuffle(seed=0)
    ds = ds.pack(LENGTH, method, overlong="split")
    if virtual_shards:
        ds = ds.auto_shard(1, 0, virtual_shards=virtual_shards)
    tally = Tally()
    with trial.timed():
        async for batch in ds.batch(BATCH):
            tally.add(batch["input_ids"], batch["segment_ids"], batch["positions"])
    return tally.answer()


@pretrain.entrant("NumPy by hand", "baseline")
def pretrain_by_hand(trial):
    """Shuffles each file's documents. It makes no segment ids or positions, and cannot resume."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    pa.array([1]).to_numpy()  # The first conversion imports pandas.
    paths, rng, tally = documents(trial.size), np.random.default_rng(0), Tally()
    with trial.timed():
        rest = np.empty(0, np.int32)
        for path in rng.permutation(paths):
            column = pq.ParquetFile(path).read()["input_ids"].combine_chunks()
            values, offsets = column.values.to_numpy(), column.offsets.to_pylist()
            order = rng.permutation(len(column)).tolist()
            stream = np.concatenate([rest, *(values[offsets[n] : offsets[n + 1]] for n in order)])
            whole = len(stream) - len(stream) % (BATCH * LENGTH)
            for batch in stream[:whole].reshape(-1, BATCH, LENGTH):
                tally.add(batch)
            rest = stream[whole:]
        tally.add(np.pad(rest, (0, -len(rest) % LENGTH)).reshape(-1, LENGTH))
    return tally.answer()


@pretrain.entrant("Grain, best fit", "peer", needs="grain", size=QUARTER, best_fit=True)
@pretrain.entrant("Grain", "peer", needs="grain", size=QUARTER)
def pretrain_grain(trial, best_fit=False):
    import pyarrow as pa
    from grain import experimental

    pa.array([1]).to_numpy()
    lengths = {"input_ids": LENGTH}
    parts = [experimental.ParquetIterDataset(path) for path in documents(trial.size)]
    ds = experimental.InterleaveIterDataset(parts, cycle_length=len(parts))
    ds = experimental.WindowShuffleIterDataset(ds, window_size=4096, seed=0)
    if best_fit:  # Its packer takes no document that is longer than a row.
        ds = experimental.FlatMapIterDataset(ds, grain_splitter())
        ds = experimental.BestFitPackIterDataset(ds, length_struct=lengths, num_packing_bins=64)
    else:
        ds = experimental.ConcatThenSplitIterDataset(ds, length_struct=lengths)
    ds, tally = ds.batch(BATCH), Tally()
    with trial.timed():
        for batch in ds:
            tally.add(*batch.values())
    return tally.answer()


def grain_splitter():
    from grain import experimental

    class Split(experimental.FlatMapTransform):
        max_fan_out = 1000

        def flat_map(self, document):
            ids = document["input_ids"]
            return [{"input_ids": ids[at : at + LENGTH]} for at in range(0, len(ids), LENGTH)]

    return Split()


@pretrain.entrant("Zephon", "peer", needs="zephon")
def pretrain_zephon(trial):
    """These options triple its speed. Its row-group cache and its subprocess mode were no faster.

    It makes positions, but no segment ids.
    """
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    dataset = Dataset.from_path("documents", str(Path(documents(trial.size)[0]).parent))
    source = StaticMixtureWorkSource(
        [dataset], {"documents": 1}, shuffle_within_shard=True, exhausted_policy="redistribute"
    )
    pipeline = Pipeline(source).fetch(parallelism=1, max_batch=16_384).options(runner="inline")
    pipeline = pipeline.pack_flat(LENGTH, algorithm="wrap", tokens_field="input_ids")
    pipeline, tally = pipeline.batch(BATCH, drop_last=False), Tally()
    with trial.timed():
        for batch in pipeline:
            arrays = batch.to_training(dtype=np.int32)
            tally.add(arrays["input_ids"], arrays["positions"])
    return tally.answer()
