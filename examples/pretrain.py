"""Pretrain a tiny language model on a mixture of Parquet and compressed JSON Lines.

    torchrun --nproc-per-node 2 examples/pretrain.py /tmp/pretrain

Kill it at any time and run it again, on 1, 2, 3 or 6 ranks, and with any number of workers. Every
step holds the same rows as in a run that was never stopped, so the losses agree too.

The corpus is Python's standard library: its docstrings as prose, and its source as code.
"""

import argparse
import ast
import asyncio
import io
import os
import sysconfig
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch import nn

import aiodata
from aiodata import AUTOTUNE, Dataset
from aiodata.integrations.torch import gather_checkpoints, to_torch

VIRTUAL_SHARDS = 6
GLOBAL_BATCH = 12  # a multiple of the virtual shards
WEIGHTS = {"prose": 0.7, "code": 0.3}


def definitions(path):
    """The docstring and the source of each function and class at the top of a module."""
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
    for node in ast.parse("".join(lines)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield ast.get_docstring(node), "".join(lines[node.lineno - 1 : node.end_lineno])


def standard_library():
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [each for path in modules for each in definitions(path)]


async def write_corpus(folder):
    if (folder / "written").exists():
        return
    found = standard_library()
    prose = Dataset.from_sequence([{"text": text} for text, _ in found if text])
    code = Dataset.from_sequence([{"text": text} for _, text in found])
    await aiodata.write_parquet(prose, folder / "prose/part.parquet", 2)
    await aiodata.write_jsonl(code, folder / "code/part.jsonl.zst", VIRTUAL_SHARDS)
    (folder / "written").touch()


def load_tokenizer(name):
    """From a folder that holds tokenizer.json, or from the Hugging Face Hub."""
    if Path(name).is_dir():
        return Tokenizer.from_file(str(Path(name, "tokenizer.json")))
    return Tokenizer.from_pretrained(name)


def packed_rows(folder, tokenizer, length):
    def tokenize(document):
        return np.array(tokenizer.encode(document["text"] + "<|endoftext|>").ids, np.int32)

    readers = {
        "prose": aiodata.read_parquet(folder / "prose"),
        "code": aiodata.read_jsonl(folder / "code"),
    }
    sources = {
        name: reader.block_shuffle(seed=0).repeat().map(tokenize)
        for name, reader in readers.items()
    }
    return Dataset.mix(sources, WEIGHTS, cost=len, seed=0).pack(length)


class TinyModel(nn.Module):
    def __init__(self, vocabulary, length, width=32):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        self.layer = nn.TransformerEncoderLayer(width, 1, 4 * width, dropout=0, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens, segment_ids, positions):
        """The summed loss, and how many tokens it covers. No token sees another document."""
        apart = segment_ids[:, :, None] != segment_ids[:, None, :]
        later = torch.ones_like(apart).triu(1)
        hidden = self.layer(self.tokens(tokens) + self.positions(positions), apart | later)
        goes_on = (segment_ids[:, 1:] == segment_ids[:, :-1]) & (segment_ids[:, 1:] > 0)
        scores, targets = self.head(hidden[:, :-1][goes_on]), tokens[:, 1:][goes_on]
        return nn.functional.cross_entropy(scores, targets.long(), reduction="sum"), len(targets)


class Trainer:
    def __init__(self, folder, vocabulary, length):
        torch.manual_seed(0)
        self.path = folder / "checkpoint.pt"
        self.model = TinyModel(vocabulary, length)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-2)
        self.step, self.resume = 0, None
        if self.path.exists():
            saved = torch.load(self.path, weights_only=True)
            self.model.load_state_dict(saved["model"])
            self.optimizer.load_state_dict(saved["optimizer"])
            self.step, self.resume = saved["step"], saved["data"]
            report(f"Resuming after step {self.step}, from {len(self.resume)} ranks")
        self.ddp = nn.parallel.DistributedDataParallel(self.model)

    def train_on(self, batch):
        loss, count = self.ddp(**batch)
        # The mean is over the step's tokens, however they are spread over the ranks.
        rows = sum(zlib.crc32(row.tobytes()) for row in batch["tokens"].numpy())
        totals = torch.tensor([loss.item(), count, rows], dtype=torch.float64)
        dist.all_reduce(totals)
        total_loss, total_count, all_rows = totals.tolist()
        self.optimizer.zero_grad()
        (loss * dist.get_world_size() / total_count).backward()
        self.optimizer.step()
        self.step += 1
        report(f"Step {self.step}: loss {total_loss / total_count:.5f}, rows {int(all_rows):x}")

    def save(self, data):
        """One file holds the model and every rank's place in the data, so they always agree."""
        if dist.get_rank() == 0:
            saved = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(saved | {"step": self.step, "data": data}, buffer := io.BytesIO())
            aiodata.save_checkpoint(self.path, buffer.getvalue())
        report(f"Saved step {self.step}, with {sum(map(len, data)):,} bytes for the data")


def report(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


async def main(args):
    report(f"Rank 0 of {dist.get_world_size()} is process {os.getpid()}")
    if dist.get_rank() == 0:
        await write_corpus(args.folder)
    dist.barrier()

    tokenizer = load_tokenizer(args.tokenizer)
    trainer = Trainer(args.folder, tokenizer.get_vocab_size(), args.length)
    batches = (
        packed_rows(args.folder, tokenizer, args.length)
        .auto_shard(virtual_shards=VIRTUAL_SHARDS)
        .distribute(args.workers)
        .batch(GLOBAL_BATCH // dist.get_world_size())
        .apply(to_torch("cpu"))
    )
    # The step blocks this loop, so the pipeline gets a thread of its own.
    async with batches.open(resume=trainer.resume, background=True) as it:
        while trainer.step < args.steps:
            trainer.train_on(await anext(it))
            if trainer.step % args.save_every == 0 or trainer.step == args.steps:
                trainer.save(await gather_checkpoints(it))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the corpus and the checkpoint")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", metavar="NAME_OR_FOLDER")
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--workers", type=int, default=AUTOTUNE, help="processes for each rank")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    if min(args.length - 1, args.steps, args.save_every) < 1:
        parser.error("--length must be at least 2, and --steps and --save-every at least 1")

    dist.init_process_group("gloo")
    asyncio.run(main(args))
    dist.destroy_process_group()
