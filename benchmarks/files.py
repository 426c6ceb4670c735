"""Input files, made once and kept in an ignored folder."""

import asyncio
import functools
import gzip
import shutil
import sys
from pathlib import Path

import numpy as np

import aiodata

CACHE = Path(__file__).parent / ".cache"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SHARDS = 8
PHOTOS = 64


def cached(write):
    """Turn `write(folder, size)` into a function of the size that gives the files' paths."""

    @functools.wraps(write)
    def paths(size):
        folder = CACHE / f"{write.__name__}-{size}"
        if not folder.exists():
            print(f"writing {folder.name}", file=sys.stderr, flush=True)
            unfinished = folder.with_suffix(".unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            write(unfinished, size)
            unfinished.rename(folder)
        return sorted(str(path) for path in folder.glob("[!._]*"))

    return paths


@cached
def photos(folder, size):
    """500x375 JPEGs with detail at every scale, which compress about as photographs do."""
    from PIL import Image

    rng = np.random.default_rng(0)
    for index in range(size):
        pixels = np.zeros((375, 500, 3))
        for side, weight in ((4, 0.5), (20, 0.25), (80, 0.15), (300, 0.1)):
            noise = Image.fromarray(rng.integers(0, 256, (side, side, 3), dtype=np.uint8))
            pixels += weight * np.asarray(noise.resize((500, 375)))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index:03}.jpg", quality=95)


@cached
def json_lines(folder, size):
    """One file of objects of 200 bytes each."""
    text = "the quick brown fox jumps over the lazy dog and then " * 3
    with open(folder / "rows.jsonl", "w") as file:
        for i in range(size):
            head = (
                f'{{"id": {i}, "user": "user-{i % 9973}", "score": {i % 1000 / 8}, '
                f'"active": true, "tags": ["red", "green"], "text": "'
            )
            file.write(f'{head}{text[: 197 - len(head)]}"}}\n')


def image_of(number):
    return int(number).to_bytes(8, "little") * 98


def write_examples(folder, rows, **settings):
    ds = aiodata.Dataset.from_iterable(rows)
    asyncio.run(aiodata.write_tfrecord(ds, str(folder / "train"), SHARDS, **settings))


@cached
def examples(folder, size):
    offsets = np.arange(16, dtype=np.float32)
    rows = ({"image": image_of(i), "label": i, "vector": offsets + i % 100} for i in range(size))
    write_examples(folder, rows, suffix=".tfrecord")


def fashion_mnist_arrays(size):
    def read(name, header):
        path = FASHION_MNIST / name
        if not path.exists():
            raise SystemExit(f"{path} is missing: apt-get install dataset-fashion-mnist")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    return images[:size], read("train-labels-idx1-ubyte.gz", 8)[:size]


@cached
def fashion_mnist(folder, size):
    pairs = zip(*fashion_mnist_arrays(size), strict=True)
    rows = ({"image": image.tobytes(), "label": int(label)} for image, label in pairs)
    write_examples(folder, rows, suffix=".tfrecord.gz", compression="gzip")
