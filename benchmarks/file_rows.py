"""Workloads that read files, from the page cache."""

import itertools
import json

import numpy as np

import aiodata
from benchmarks import files
from benchmarks.row import BEST_PEER, Row


class ExampleTally:
    """Sums that do not depend on the order in which a loader reads its files."""

    def __init__(self):
        self.batches = self.count = self.labels = self.vectors = 0

    def add(self, batch):
        labels = np.asarray(batch["label"])
        self.count += len(labels)
        self.labels += int(labels.sum())
        self.vectors += int(np.asarray(batch["vector"]).sum())
        # Only now and then: TensorFlow would have to copy its strings out for this check.
        if self.batches % 100 == 0:
            assert list(np.asarray(batch["image"], object)) == [*map(files.image_of, labels)]
        self.batches += 1

    def answer(self):
        return self.count, self.labels, self.vectors


def tfrecord_answer(size):
    vectors = sum(120 + 16 * (i % 100) for i in range(size))
    return size, sum(range(size)), vectors


tfrecord = Row(
    "tfrecord",
    "200,000 Examples (784 bytes, an int, 16 floats) in 8 files, with CRCs, `batch(256)`, parsed",
    size=200_000,
    expected=tfrecord_answer,
    prepare=files.examples,
)
tfrecord.target("aiodata", BEST_PEER, at_least=1.2)


@tfrecord.entrant("aiodata")
async def tfrecord_aiodata(trial):
    features = {
        "image": aiodata.FixedLenFeature((), bytes),
        "label": aiodata.FixedLenFeature((), np.int64),
        "vector": aiodata.FixedLenFeature((16,), np.float32),
    }
    records = aiodata.read_tfrecord(files.examples(trial.size))
    ds = records.batch(256).map(lambda batch: aiodata.parse_example(batch, features))
    tally = ExampleTally()
    with trial.timed():
        async for batch in ds:
            tally.add(batch)
    return tally.answer()


@tfrecord.entrant("tf.data, per file", "peer", needs="tensorflow", per_file=True)
@tfrecord.entrant("tf.data", "peer", needs="tensorflow", per_file=False)
def tfrecord_tensorflow(trial, per_file):
    import tensorflow as tf

    features = {
        "image": tf.io.FixedLenFeature((), tf.string),
        "label": tf.io.FixedLenFeature((), tf.int64),
        "vector": tf.io.FixedLenFeature((16,), tf.float32),
    }

    def parsed(paths, calls=None):
        batches = tf.data.TFRecordDataset(paths, buffer_size=8 * 2**20).batch(256)
        return batches.map(lambda batch: tf.io.parse_example(batch, features), calls)

    # Both beat num_parallel_reads, which hands over one record at a time.
    paths = files.examples(trial.size)
    if per_file:
        ds = tf.data.Dataset.from_tensor_slices(paths).interleave(parsed, 2, num_parallel_calls=2)
    else:
        ds = parsed(paths, tf.data.AUTOTUNE)
    ds = ds.prefetch(tf.data.AUTOTUNE)
    tally = ExampleTally()
    with trial.timed():
        for batch in ds:
            tally.add(batch)
    return tally.answer()


@tfrecord.entrant("tfrecord, no CRCs", "peer", needs="tfrecord", size=40_000)
def tfrecord_package(trial):
    from tfrecord.reader import tfrecord_loader

    description = {"image": "byte", "label": "int", "vector": "float"}
    paths = files.examples(trial.size)
    rows = itertools.chain.from_iterable(tfrecord_loader(p, None, description) for p in paths)
    tally = ExampleTally()
    with trial.timed():
        while batch := list(itertools.islice(rows, 256)):
            tally.add(
                {
                    "image": [row["image"] for row in batch],
                    "label": np.concatenate([row["label"] for row in batch]),
                    "vector": np.stack([row["vector"] for row in batch]),
                }
            )
    return tally.answer()


def sum_of_ids(size):
    return size * (size - 1) // 2


jsonl = Row(
    "jsonl",
    "a million JSON objects of 200 bytes, one at a time",
    size=1_000_000,
    expected=sum_of_ids,
    prepare=files.json_lines,
    noisy=True,
)
jsonl.target("aiodata", "json.loads loop", at_least=2)


@jsonl.entrant("aiodata")
async def jsonl_aiodata(trial):
    ds, total = aiodata.read_jsonl(files.json_lines(trial.size)), 0
    with trial.timed():
        async for row in ds:
            total += row["id"]
    return total


@jsonl.entrant("json.loads loop", "baseline")
def jsonl_by_hand(trial):
    (path,), total = files.json_lines(trial.size), 0
    with trial.timed(), open(path, encoding="utf-8") as lines:
        for line in lines:
            total += json.loads(line)["id"]
    return total


EPOCHS = 3


def fashion_paths(size):
    return files.fashion_mnist(size // EPOCHS)


def weighted_brightness(images, labels):
    """Ties one row of pixels to the label, whatever the order of the examples."""
    images = np.asarray(images)
    assert images.dtype == np.float32
    brightness = np.rint(images[:, 392:420] * 255).sum(axis=1).astype(np.int64)
    return int(brightness @ (np.asarray(labels, np.int64) + 1))


def fashion_answer(size):
    images, labels = files.fashion_mnist_arrays(size // EPOCHS)
    return EPOCHS * weighted_brightness(images / np.float32(255), labels)


fashion = Row(
    "fashion-mnist",
    "three epochs from 8 gzip TFRecords: `shuffle(10_000)`, `batch(256)`, parsed, normalized",
    size=EPOCHS * 60_000,
    expected=fashion_answer,
    prepare=fashion_paths,
)
fashion.target("aiodata", BEST_PEER, at_least=1)


@fashion.entrant("aiodata")
async def fashion_aiodata(trial):
    features = {
        "image": aiodata.FixedLenFeature((), bytes),
        "label": aiodata.FixedLenFeature((), np.int64),
    }

    def prepare(records):
        batch = aiodata.parse_example(records, features)
        pixels = np.frombuffer(b"".join(batch["image"]), np.uint8).reshape(-1, 784)
        return pixels / np.float32(255), batch["label"]

    records = aiodata.read_tfrecord(fashion_paths(trial.size), num_parallel_reads=2)
    ds = records.shuffle(10_000, seed=0).repeat(EPOCHS).batch(256).map(prepare)
    with trial.timed():
        return sum([weighted_brightness(*batch) async for batch in ds.prefetch(aiodata.AUTOTUNE)])


@fashion.entrant("tf.data", "peer", needs="tensorflow")
def fashion_tensorflow(trial):
    import tensorflow as tf

    features = {
        "image": tf.io.FixedLenFeature((), tf.string),
        "label": tf.io.FixedLenFeature((), tf.int64),
    }

    def prepare(records):
        batch = tf.io.parse_example(records, features)
        return tf.cast(tf.io.decode_raw(batch["image"], tf.uint8), tf.float32) / 255, batch["label"]

    # On two cores num_parallel_reads slows it down.
    records = tf.data.TFRecordDataset(fashion_paths(trial.size), "GZIP")
    ds = records.shuffle(10_000, seed=0).repeat(EPOCHS).batch(256).map(prepare, tf.data.AUTOTUNE)
    ds = ds.prefetch(tf.data.AUTOTUNE)
    with trial.timed():
        return sum(weighted_brightness(*batch) for batch in ds)
