"""Train on Fashion-MNIST with DDP, from shards of unequal size, and survive being killed.

    apt-get install dataset-fashion-mnist
    torchrun --nproc-per-node 2 examples/train_ddp.py /tmp/fashion

Kill it at any time and run it again, on any number of ranks: it goes on from its last checkpoint,
and each sample is still trained on once in each epoch.
"""

import argparse
import asyncio
import gzip
import io
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import aiodata
from aiodata.integrations.torch import gather_checkpoints, lockstep, to_torch

SHARD_SIZES = (13_000, 3_000, 11_000, 5_000, 9_000, 7_500, 8_000, 3_500)
SAMPLES = sum(SHARD_SIZES)
FEATURES = {
    "id": aiodata.FixedLenFeature((), np.int64),
    "pixels": aiodata.FixedLenFeature((), bytes),
    "label": aiodata.FixedLenFeature((), np.int64),
}


def read_idx(source, part):
    """The images and labels of "train" or "t10k"."""
    images = gzip.decompress((source / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return (
        np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784),
        np.frombuffer(labels, np.uint8, offset=8),
    )


async def write_shards(source, paths):
    images, labels = read_idx(source, "train")

    def as_example(i):
        return {"id": i, "pixels": images[i].tobytes(), "label": int(labels[i])}

    for path, size, end in zip(paths, SHARD_SIZES, np.cumsum(SHARD_SIZES), strict=True):
        if not path.exists():  # a writer leaves a whole file or none
            examples = aiodata.Dataset.range(end - size, end).map(as_example)
            await aiodata.write_tfrecord(examples, path, None)


def decode(records):
    batch = aiodata.parse_example(records, FEATURES)
    pixels = np.frombuffer(b"".join(batch["pixels"]), np.uint8).reshape(-1, 784)
    return batch["id"], pixels / np.float32(255), batch["label"]


def training_batches(paths, device):
    return (
        aiodata.Dataset.list_files(paths, shuffle=True, seed=0)
        .interleave(aiodata.read_tfrecord, cycle_length=2)
        .auto_shard()
        .shuffle(2000, seed=0)
        .batch(128)
        .map(decode)
        .distribute()
        .apply(to_torch(device))
    )


class Trainer:
    def __init__(self, folder, device):
        torch.manual_seed(0)
        self.path = folder / "checkpoint.pt"
        self.device = device
        self.model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=2e-3)
        self.epoch, self.step, self.resume = 0, 0, None
        self.seen = torch.zeros(SAMPLES, dtype=torch.int32, device=device)  # by id, on this rank
        if self.path.exists():
            self.load()
        self.ddp = nn.parallel.DistributedDataParallel(self.model)

    def load(self):
        saved = torch.load(self.path, map_location=self.device, weights_only=True)
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.epoch, self.step, self.resume = saved["epoch"], saved["step"], saved["data"]
        if dist.get_rank() == 0:
            self.seen = saved["seen"]
        report(f"Resuming epoch {self.epoch} after step {self.step}")

    def save(self, data):
        """One file holds the model and every rank's place in the data, so they always agree."""
        seen = self.seen_by_all()
        if dist.get_rank() == 0:
            saved = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            saved |= {"epoch": self.epoch, "step": self.step, "data": data, "seen": seen}
            torch.save(saved, buffer := io.BytesIO())
            aiodata.save_checkpoint(self.path, buffer.getvalue())
        report(f"Saved step {self.step}")

    def seen_by_all(self):
        seen = self.seen.clone()
        dist.all_reduce(seen)
        return seen

    def train_on(self, ids, pixels, labels, weight):
        loss = nn.functional.cross_entropy(self.ddp(pixels), labels)
        self.optimizer.zero_grad()
        (loss * weight).backward()
        self.optimizer.step()
        self.step += 1
        if weight:
            self.seen.index_add_(0, ids, torch.ones_like(ids, dtype=torch.int32))

    async def run_epoch(self, batches, save_every):
        # The step blocks this loop, so the pipeline gets a thread of its own.
        async with batches.open(epoch=self.epoch, resume=self.resume, background=True) as it:
            steps = lockstep(it, even="pad")
            async for batch, is_filler in steps:
                # DDP averages over all ranks, also those that only keep the others company.
                weight = 0.0 if is_filler else dist.get_world_size() / steps.active_ranks
                self.train_on(*batch, weight)
                if self.step % save_every == 0:
                    self.save(await gather_checkpoints(it))
        say(f"Epoch {self.epoch}: rank {dist.get_rank()} padded {steps.padded} of {steps.steps}")
        self.epoch, self.resume = self.epoch + 1, None
        self.save(None)

    @torch.no_grad()
    def accuracy(self, images, labels):
        scores = self.model(torch.from_numpy(images / np.float32(255)).to(self.device))
        return np.mean(scores.argmax(1).cpu().numpy() == labels)


def say(text):
    print(text + "\n", end="", flush=True)  # in one write, since the ranks share a terminal


def report(text):
    if dist.get_rank() == 0:
        say(text)


async def main(args, device):
    say(f"Rank {dist.get_rank()} of {dist.get_world_size()} is process {os.getpid()}")
    paths = [args.folder / f"train-{number}.tfrecord" for number in range(len(SHARD_SIZES))]
    if dist.get_rank() == 0:
        await write_shards(args.source, paths)
    dist.barrier()

    trainer, batches = Trainer(args.folder, device), training_batches(paths, device)
    held_out = read_idx(args.source, "t10k")
    while trainer.epoch < args.epochs:
        await trainer.run_epoch(batches, args.save_every)
        report(f"Epoch {trainer.epoch - 1}: test accuracy {trainer.accuracy(*held_out):.1%}")

    seen = trainer.seen_by_all()
    report(f"Each of {SAMPLES:,} samples was seen {seen.min()} to {seen.max()} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the shards and the checkpoint")
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--cuda", action="store_true", help="one GPU for each rank, and NCCL")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    if min(args.epochs, args.save_every) < 1:
        parser.error("--epochs and --save-every must be at least 1")
    if not args.source.is_dir():
        parser.error(f"{args.source} is missing: apt-get install dataset-fashion-mnist")

    if args.cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.cuda else "gloo")
    asyncio.run(main(args, "cuda" if args.cuda else "cpu"))
    dist.destroy_process_group()
