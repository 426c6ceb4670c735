"""One rank of test_trainers.py. It runs the manual's recipes, and reports the ids of each step.

Usage: trainer_recipes.py FOLDER lightning, which starts its second rank by itself, or
trainer_recipes.py FOLDER others RANK PORT PORT PORT.
"""

import contextlib
import json
import os
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from aiodata import AiodataError, AiodataWarning, Dataset
from aiodata.integrations.torch import TorchDataset, gather_checkpoints

MANUAL = (Path(__file__).parents[2] / "docs" / "fine-tuning.md").read_text()
FOLDER = Path(sys.argv[1])
report = {}
steps = []
last_step = None


class Killed(Exception):
    pass


def record(ids):
    if len(steps) == last_step:
        raise Killed
    steps.append(ids.tolist())


def code_under(heading):
    return re.search(rf"(?ms)^#+ {heading}$.*?^```python\n(.*?)^```", MANUAL)[1]


def observe(name, play, killed_after=None):
    global last_step
    steps.clear()
    last_step = killed_after
    refusal = None
    with warnings.catch_warnings(record=True) as caught, contextlib.suppress(Killed):
        warnings.simplefilter("always", AiodataWarning)
        try:
            play()
        except AiodataError as error:
            refusal = str(error)
    advice = [str(each.message) for each in caught if each.category is AiodataWarning]
    report[name] = {"steps": steps.copy(), "warnings": advice, "refusal": refusal}


def follow(name, code, make_names, kills=(14, 6), save_every=4):
    """Runs a recipe whole, and then with kills: in the second epoch, and just after its end."""

    def run(folder):
        folder.mkdir(exist_ok=True)
        settings = {"epochs": 3, "batch_size": 4, "save_every": save_every, "folder": folder}
        exec(code, {"samples": samples, **settings, **make_names()})

    observe(f"{name} whole", lambda: run(FOLDER / f"{name}-whole"))
    for number, killed_after in enumerate([*kills, None]):
        observe(f"{name} {number}", lambda: run(FOLDER / name), killed_after)
        if dist.is_initialized():
            dist.barrier()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, id, x):  # noqa: A002
        record(id)
        return {"loss": self.layer(x.float()).square().mean()}


def torch_names():
    model = Model()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}


def as_arrays(row):
    return row | {"x": np.array(row["x"])}


def play_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, dataset=None):
            super().__init__()
            self.model, self.dataset = Model(), dataset

        def on_train_epoch_start(self):
            if self.dataset:
                self.dataset.set_epoch(self.current_epoch)

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def with_loader(sets_epoch):
        dataset = TorchDataset(samples.map(as_arrays))
        trainer = lightning.Trainer(
            devices=2, strategy="ddp", max_epochs=3, logger=False, enable_checkpointing=False
        )
        trainer.fit(Module(dataset if sets_epoch else None), DataLoader(dataset, 4))

    # The first run builds its pipeline before Lightning has started the second rank.
    code = code_under("Lightning") + "trainer.save_checkpoint(folder / 'final.ckpt')"
    follow("Lightning", code, lambda: {"model": Module()})
    observe("Lightning with set_epoch", lambda: with_loader(True))
    observe("Lightning without set_epoch", lambda: with_loader(False))
    return dist.get_rank()


def play_jax(rank, port):
    import jax

    early = Dataset.range(6).auto_shard()
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    observe("JAX's processes", lambda: steps.extend(early))
    descend = jax.jit(lambda w, x: w - 0.1 * jax.grad(lambda w: ((x @ w) ** 2).mean())(w))

    def train_step(params, batch):
        record(np.asarray(batch["id"].addressable_data(0)))
        return jax.block_until_ready(descend(params, batch["x"]))

    follow("JAX", code_under("JAX"), lambda: {"params": np.ones(2), "train_step": train_step})
    jax.distributed.shutdown()


def play_process_group(rank, port):
    early = Dataset.range(6).auto_shard()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    observe("init_process_group", lambda: steps.extend(early))
    dist.barrier()
    dist.destroy_process_group()


def play_accelerate(rank, port):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "ACCELERATE_USE_CPU": "true"}
    os.environ.update({name: str(value) for name, value in (ranks | launcher).items()})
    from accelerate import Accelerator, DataLoaderConfiguration

    def prepared(dataset, dispatch, **settings):
        accelerator = Accelerator(
            dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch)
        )
        loader = accelerator.prepare(DataLoader(dataset, 4, **settings))
        for _ in range(2):
            length, before = len(loader), len(steps)
            steps.extend(batch.tolist() for batch in loader)
            assert len(steps) - before == length

    follow("accelerate", code_under("accelerate"), torch_names)
    numbers = Dataset.range(64).global_shuffle(seed=0)
    forked = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": True}
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    for dispatch in (True, False):
        name = f"prepared, dispatch_batches={dispatch}"
        observe(name, lambda: prepared(TorchDataset(numbers), dispatch))
        observe(f"{name}, forked", lambda: prepared(TorchDataset(numbers), dispatch, **forked))
        observe(
            f"{name}, auto_shard", lambda: prepared(TorchDataset(numbers.auto_shard()), dispatch)
        )
    observe(
        "prepared, spawned",
        lambda: prepared(TorchDataset(numbers), True, **({} if rank else spawned)),
    )
    observe(
        "prepared, own ranks", lambda: prepared(TorchDataset(numbers, num_ranks=2, rank=rank), True)
    )
    observe(
        "prepared, other ranks", lambda: prepared(TorchDataset(numbers, num_ranks=4, rank=0), True)
    )
    observe("prepared, repeated map", lambda: prepared(TorchDataset(numbers.map(abs)), False))
    observe("prepared, own shard", lambda: prepared(TorchDataset(numbers.shard(2, rank)), True))
    unseeded = Dataset.range(64).shuffle(64)
    observe("prepared, unseeded", lambda: prepared(TorchDataset(unseeded), False))


def play_one_replica(name):
    """Both ranks hold parts of one model. On CPUs, an Accelerator builds no mesh by itself."""
    from accelerate import Accelerator, DataLoaderConfiguration
    from torch.distributed.device_mesh import init_device_mesh

    def prepared(dispatch):
        settings = DataLoaderConfiguration(dispatch_batches=dispatch)
        loader = Accelerator(dataloader_config=settings).prepare(DataLoader(TorchDataset(ds), 2))
        steps.extend(batch.tolist() for batch in loader)

    def resumed():
        with ds.auto_shard().batch(2, collate=list).open_sync() as it:
            steps.append(next(it))
            states = gather_checkpoints(it)
        steps.extend(ds.auto_shard().batch(2, collate=list).open_sync(resume=states))

    ds, state = Dataset.range(6), Accelerator().state
    state.device_mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(name,))
    observe(f"{name}, dispatched", lambda: prepared(True))
    observe(f"{name}, prepared", lambda: prepared(False))
    observe(f"{name}, pipeline", resumed)
    state.device_mesh = None


def play_trainer():
    code = code_under("Trainer").replace("folder, num", "folder, use_cpu=True, num")
    follow("Trainer", code, torch_names)
    preamble = code.partition("trainer = ")[0]
    follow("ShardedTrainer", preamble + code_under("A pipeline on each rank"), torch_names)
    by_steps = code.replace("num_train_epochs=epochs", "max_steps=24")
    unknown = samples.filter(lambda row: True)
    follow("endless", by_steps, lambda: torch_names() | {"samples": unknown.repeat()})
    follow("unknown", by_steps, lambda: torch_names() | {"samples": unknown}, kills=(6, 10))
    settings = {"epochs": 3, "batch_size": 4, "save_every": 4, "folder": FOLDER / "unknown"}
    declared = {"samples": unknown.assert_cardinality(64), **settings, **torch_names()}
    observe("unknown, declared", lambda: exec(by_steps, declared))


if __name__ == "__main__":
    exec(code_under("From a Hugging Face dataset"), names := {})
    samples = names["samples"]
    if sys.argv[2] == "lightning":
        own_rank = play_lightning()
    else:
        own_rank, *ports = map(int, sys.argv[3:])
        play_jax(own_rank, ports[0])
        play_process_group(own_rank, ports[1])
        play_accelerate(own_rank, ports[2])
        play_one_replica("tp")
        play_one_replica("cp")
        play_trainer()
    (FOLDER / f"{own_rank}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()
