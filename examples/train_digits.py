"""Train a small classifier on handwritten digits, fed from sharded TFRecord files.

Run `make demo`, or `pip install scikit-learn` (for its bundled digits) and run this file.
"""

import argparse
import asyncio
import tempfile
import time

import numpy as np
from sklearn.datasets import load_digits

import aiodata

SHARDS = 8
FEATURES = {
    "pixels": aiodata.FixedLenFeature((), bytes),
    "label": aiodata.FixedLenFeature((), np.int64),
}


async def write_digits(folder):
    """Write every fifth digit to the held-out set, and the rest to the training shards."""
    images, labels = load_digits(return_X_y=True)
    digits = aiodata.Dataset.from_tensor_slices((np.arange(len(labels)), images, labels))

    def as_example(index, image, label):
        return {"pixels": image.astype(np.uint8).tobytes(), "label": label}

    train = digits.filter(lambda digit: digit[0] % 5 != 0).map(as_example)
    held_out = digits.filter(lambda digit: digit[0] % 5 == 0).map(as_example)
    await aiodata.write_tfrecord(train, f"{folder}/train", SHARDS)
    return await aiodata.write_tfrecord(held_out, f"{folder}/held-out")


def decode(record):
    example = aiodata.parse_single_example(record, FEATURES)
    return np.frombuffer(example["pixels"], np.uint8) / np.float32(16), example["label"]


async def training_batches(folder, epochs):
    shards = aiodata.sharded_filespec(f"{folder}/train", SHARDS)
    count = await aiodata.read_tfrecord(shards).count()
    return (
        aiodata.Dataset.list_files(shards, shuffle=True, seed=0)
        .interleave(aiodata.read_tfrecord, cycle_length=4)
        .assert_cardinality(count)  # gives the progress bar its total
        .shuffle(1000, seed=0)
        .repeat(epochs)
        .map(decode, num_parallel_calls=aiodata.AUTOTUNE)
        .batch(32)
        .prefetch(aiodata.AUTOTUNE)
    )


class Classifier:
    """One hidden layer, trained by plain gradient descent on the cross-entropy."""

    def __init__(self, width=64):
        rng = np.random.default_rng(0)
        self.w1, self.b1 = rng.normal(0, (2 / 64) ** 0.5, (64, width)), np.zeros(width)
        self.w2, self.b2 = rng.normal(0, width**-0.5, (width, 10)), np.zeros(10)

    def forward(self, pixels):
        hidden = np.maximum(pixels @ self.w1 + self.b1, 0)
        return hidden, hidden @ self.w2 + self.b2

    def predict(self, pixels):
        return self.forward(pixels)[1].argmax(axis=1)

    def step(self, pixels, labels, learning_rate=0.2):
        hidden, scores = self.forward(pixels)
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        errors = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]) / len(labels)
        hidden_errors = (errors @ self.w2.T) * (hidden > 0)
        self.w2 -= learning_rate * hidden.T @ errors
        self.b2 -= learning_rate * errors.sum(axis=0)
        self.w1 -= learning_rate * pixels.T @ hidden_errors
        self.b1 -= learning_rate * hidden_errors.sum(axis=0)


async def main(epochs):
    model, seen = Classifier(), 0
    with tempfile.TemporaryDirectory() as folder:
        held_out = await write_digits(folder)
        batches = await training_batches(folder, epochs)

        start = time.perf_counter()
        async for pixels, labels in batches.progress("training"):
            model.step(pixels, labels)
            seen += len(labels)
        seconds = time.perf_counter() - start

        right = []
        async for pixels, labels in aiodata.read_tfrecord(held_out).map(decode).batch(256):
            right.extend(model.predict(pixels) == labels)

    print(f"Trained on {seen:,} examples in {seconds:.1f} s: {seen / seconds:,.0f} a second")
    print(f"Held-out accuracy: {np.mean(right):.1%} of {len(right)} digits")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error(f"--epochs must be at least 1, got {epochs}")
    asyncio.run(main(epochs))
