"""A Hugging Face dataset on disk, read in a shuffled order."""

from pathlib import Path

import numpy as np

from benchmarks import files
from benchmarks.row import Row

TOKENS, BATCH = 128, 64


@files.cached
def tokenized_reviews(folder, size):
    import datasets

    tokens = np.random.default_rng(0).integers(30_000, size=(size, TOKENS), dtype=np.int32)
    columns = {"id": np.arange(size), "input_ids": tokens, "label": tokens[:, 0] % 2}
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict(columns).save_to_disk(folder)


def load(size, style):
    import datasets
    import torch  # noqa: F401  Imports are left out of the timing.

    return datasets.load_from_disk(Path(tokenized_reviews(size)[0]).parent).with_format(style)


def checked_sum(batches):
    total = 0
    for batch in batches:
        assert batch["input_ids"].shape == (len(batch["id"]), TOKENS)
        total += int(batch["id"].sum())
    return total


def stack_columns(rows):
    import torch

    return {name: torch.from_numpy(np.array([row[name] for row in rows])) for name in rows[0]}


huggingface = Row(
    "huggingface",
    "a `datasets.Dataset` of 128 tokens a row, shuffled, to torch batches of 64",
    size=30_000,
    expected=lambda size: size * (size - 1) // 2,
    prepare=tokenized_reviews,
)
PEERS = ("DataLoader", "DataLoader, torch format", "DataLoader, 2 workers")
huggingface.target("aiodata", *PEERS, at_least=1.0)
huggingface.target("aiodata, torch format", "DataLoader, torch format", at_least=1.0)


@huggingface.entrant("aiodata, torch format", needs="datasets", style="torch")
@huggingface.entrant("aiodata", needs="datasets", style=None)
def through_aiodata(trial, style):
    from aiodata.integrations.huggingface import from_dataset
    from aiodata.integrations.torch import to_torch

    rows = load(trial.size, style)
    with trial.timed():
        return checked_sum(from_dataset(rows).global_shuffle(0).batch(BATCH).apply(to_torch()))


@huggingface.entrant(PEERS[2], "peer", needs="datasets", style="torch", workers=2)
@huggingface.entrant(PEERS[1], "peer", needs="datasets", style="torch", workers=0)
@huggingface.entrant(PEERS[0], "peer", needs="datasets", style=None, workers=0)
def through_a_loader(trial, style, workers):
    from torch.utils.data import DataLoader

    rows = load(trial.size, style)
    collate = None if style else stack_columns  # the default would make a tensor for each column
    with trial.timed():
        return checked_sum(DataLoader(rows, BATCH, True, num_workers=workers, collate_fn=collate))
