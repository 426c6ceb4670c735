"""Workloads that need both cores: on threads, and in processes."""

import multiprocessing

import numpy as np

import aiodata
from benchmarks import files
from benchmarks.row import BEST_PEER, Row
from benchmarks.workloads import (
    async_checksum,
    checksum,
    decode_jpeg,
    in_batches,
    sentences,
    tokenize,
    tokenize_text,
)

WORKERS = 2
BATCH = 32


def photo_paths(size):
    paths = files.photos(files.PHOTOS)
    return [paths[i % len(paths)] for i in range(size)]


def thumbnails(batch):
    # A checksum of every pixel would take time from the decoders.
    return np.ascontiguousarray(np.asarray(batch)[:, ::16, ::16])


def jpeg_answer(size):
    decoded = {path: decode_jpeg(path) for path in files.photos(files.PHOTOS)}
    images = [decoded[path] for path in photo_paths(size)]
    return checksum(map(thumbnails, in_batches(images, BATCH)))


def jpeg_inputs(size):
    paths = photo_paths(size)
    decode_jpeg(paths[0])  # Pillow loads its plugins on first use.
    return paths


jpeg = Row(
    "jpeg",
    "Pillow decode of 500x375, resize to 224, two threads, `batch(32)`",
    size=960,
    expected=jpeg_answer,
    prepare=photo_paths,
    noisy=True,
)
jpeg.target("aiodata", "one core", at_least=1.8)
jpeg.target("aiodata", BEST_PEER, at_least=1)


@jpeg.entrant("aiodata")
async def jpeg_aiodata(trial, calls=WORKERS):
    paths = aiodata.Dataset.from_sequence(jpeg_inputs(trial.size))
    ds = paths.map(decode_jpeg, num_parallel_calls=calls).batch(BATCH)
    with trial.timed():
        return await async_checksum(thumbnails(batch) async for batch in ds)


def on_one_core(function, inputs):
    return (np.stack([function(x) for x in batch]) for batch in in_batches(inputs, BATCH))


@jpeg.entrant("one core", "baseline")
def jpeg_one_core(trial):
    paths = jpeg_inputs(trial.size)
    with trial.timed():
        return checksum(map(thumbnails, on_one_core(decode_jpeg, paths)))


@jpeg.entrant("Grain", "peer", needs="grain")
def jpeg_grain(trial):
    import grain

    images = grain.MapDataset.source(jpeg_inputs(trial.size)).map(decode_jpeg)
    threads = grain.ReadOptions(num_threads=WORKERS, prefetch_buffer_size=2 * BATCH)
    ds = images.to_iter_dataset(threads).batch(BATCH)
    with trial.timed():
        return checksum(map(thumbnails, ds))


def data_loader(function, inputs, collate=None):
    from torch.utils.data import DataLoader, Dataset

    class Mapped(Dataset):
        def __len__(self):
            return len(inputs)

        def __getitem__(self, index):
            return function(inputs[index])

    return DataLoader(
        Mapped(), BATCH, num_workers=WORKERS, multiprocessing_context="fork", collate_fn=collate
    )


@jpeg.entrant("DataLoader", "peer", needs="torch")
def jpeg_torch(trial):
    loader = data_loader(decode_jpeg, jpeg_inputs(trial.size))
    with trial.timed():
        return checksum(thumbnails(batch.numpy()) for batch in loader)


@jpeg.entrant("SPDL", "peer", needs="spdl")
def jpeg_spdl(trial):
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(jpeg_inputs(trial.size))
    builder = builder.pipe(decode_jpeg, concurrency=WORKERS, output_order="input")
    builder = builder.aggregate(BATCH).pipe(np.stack).add_sink(3)
    pipeline = builder.build(num_threads=WORKERS + 1, use_thread_output_queue=True)
    with trial.timed(), pipeline.auto_stop():
        return checksum(map(thumbnails, pipeline))


def python_answer(size):
    return checksum(on_one_core(tokenize, range(size)))


python = Row(
    "python",
    "pure Python from a string to 128 int32, two processes, `batch(32)`, start-up counted",
    size=32_000,
    expected=python_answer,
    noisy=True,
)
python.target("aiodata", "one core", at_least=1.6)
python.target("aiodata", BEST_PEER, at_least=1)


@python.entrant("aiodata")
async def python_aiodata(trial):
    ds = aiodata.Dataset.from_sequence(sentences(trial.size))
    batches = ds.map(tokenize_text, WORKERS, executor="process").batch(BATCH)
    with trial.timed():
        return await async_checksum(batches)


@python.entrant("one core", "baseline")
def python_one_core(trial):
    texts = sentences(trial.size)
    with trial.timed():
        return checksum(on_one_core(tokenize_text, texts))


def tokenize_batches(texts):
    return list(on_one_core(tokenize_text, texts))


@python.entrant("forked pool", "baseline")
def python_forked_pool(trial):
    """What two cores give when workers need no start-up and no element is handled singly."""
    texts = sentences(trial.size)
    with trial.timed(), multiprocessing.get_context("fork").Pool(WORKERS) as pool:
        parts = pool.imap(tokenize_batches, in_batches(texts, 8 * BATCH))
        return checksum(batch for part in parts for batch in part)


@python.entrant("DataLoader", "peer", needs="torch")
def python_torch(trial):
    # The default collate makes tensors in shared memory, which is slower for batches this small.
    loader = data_loader(tokenize_text, sentences(trial.size), np.stack)
    with trial.timed():
        return checksum(loader)


@python.entrant("Grain", "peer", needs="grain")
def python_grain(trial):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    no_threads = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    processes = grain.MultiprocessingOptions(num_workers=WORKERS, per_worker_buffer_size=8)
    batches = grain.MapDataset.source(sentences(trial.size)).map(tokenize_text).batch(BATCH)
    ds = batches.to_iter_dataset(no_threads).mp_prefetch(processes)
    with trial.timed():
        return checksum(ds)
