"""Turns text into training records on a Ray cluster, in both of the ways that aiodata offers.

    python examples/ray_preprocess.py --address local   # starts Ray on this machine
    python examples/ray_preprocess.py --address auto --folder /shared/corpus --workers 64

On a real cluster, every node needs aiodata installed and must see the folder.
"""

import argparse
import asyncio
import tempfile
import zlib
from pathlib import Path

import numpy as np
import ray

import aiodata
from aiodata.integrations.ray import RayExecutor

VOCABULARY = 1 << 14
WORDS = ("stream", "shard", "batch", "worker", "record", "epoch", "buffer", "cluster")


def made_up_document(number):
    words = np.random.default_rng(number).choice(WORDS, size=number % 50)
    return {"id": number, "text": " ".join(words)}


def tokenize(document):
    tokens = [zlib.crc32(word.encode()) % VOCABULARY for word in document["text"].split()]
    return {"id": document["id"], "tokens": np.array(tokens, dtype=np.int64)}


class Embedder:
    """Stands for a model. It travels without its weights, and each actor loads them once."""

    weights = None

    def __call__(self, document):
        if self.weights is None:
            self.weights = np.random.default_rng(0).standard_normal((VOCABULARY, 32), np.float32)
        return {**document, "embedding": self.weights[document["tokens"]].mean(axis=0)}


async def preprocess(folder, documents, workers):
    corpus = aiodata.Dataset.range(documents).map(made_up_document)
    texts = await aiodata.write_jsonl(corpus, folder / "text", 4 * workers, overwrite=True)

    # The whole pipeline runs on the cluster: each actor reads and tokenizes its own files.
    tokens = aiodata.read_jsonl(texts).map(tokenize).filter(lambda d: len(d["tokens"]) >= 5)
    half = RayExecutor(num_cpus=0.5)  # so that both steps fit on `workers` CPUs
    tokens = tokens.distribute(workers, executor=half)

    # Only this function runs on the cluster. A real model would ask for num_gpus=1.
    embedded = tokens.map(Embedder(), num_parallel_calls=workers, executor=half)
    records = await aiodata.write_tfrecord(embedded, folder / "train", workers, overwrite=True)

    kept = await aiodata.read_tfrecord(records).reduce(0, lambda count, _: count + 1)
    print(f"kept {kept} of {documents} documents, in {len(records)} files")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", required=True, help='"local", "auto" or HOST:PORT')
    parser.add_argument("--folder", type=Path, help="default: a temporary one")
    parser.add_argument("--documents", type=int, default=20_000)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    local = {"include_dashboard": False, "num_cpus": args.workers}
    with ray.init(args.address, **(local if args.address == "local" else {})):
        with tempfile.TemporaryDirectory() as temporary:
            folder = (args.folder or Path(temporary)).resolve()
            asyncio.run(preprocess(folder, args.documents, args.workers))


if __name__ == "__main__":
    main()
