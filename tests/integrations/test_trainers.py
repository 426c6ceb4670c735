"""The recipes of docs/fine-tuning.md, on the real frameworks, with two ranks over gloo.

Starting ranks is slow, so two launches of trainer_recipes.py play everything, and the tests look at
the sample ids that each rank trained on. An epoch is 8 steps of 4 samples on each rank.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from aiodata import CheckpointError, Dataset

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]  # one test waits for a whole launch

SCRIPT = Path(__file__).with_name("trainer_recipes.py")
RECIPES = ["Trainer", "ShardedTrainer", "accelerate", "Lightning", "JAX"]


def launch(folder, *commands):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    settings |= {"HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, SCRIPT, folder, *map(str, arguments)],
            cwd=folder,
            env=os.environ | settings,
            start_new_session=True,
        )
        for arguments in commands
    ]
    try:
        assert all(process.wait(500) == 0 for process in processes)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the ranks and workers that it started
            process.wait()
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


@pytest.fixture(scope="module")
def lightning_reports(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("lightning"), ["lightning"])


@pytest.fixture(scope="module")
def other_reports(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [probe.getsockname()[1] for probe in probes]
    return launch(
        tmp_path_factory.mktemp("others"), *(["others", rank, *ports] for rank in range(2))
    )


@pytest.fixture
def seen(request):
    def lookup(name, what="steps"):
        """By rank."""
        reports = "lightning_reports" if name.startswith("Lightning") else "other_reports"
        return [rank[what] for rank in request.getfixturevalue(reports)[name]]

    return lookup


def epochs_of(ranks):
    """The ids of each epoch, in the order of the steps."""
    ids = [n for step in zip(*ranks, strict=True) for batch in step for n in batch]
    return [tuple(ids[start : start + 64]) for start in range(0, len(ids), 64)]


def assert_new_orders(ranks, count):
    epochs = epochs_of(ranks)
    assert [sorted(epoch) for epoch in epochs] == [list(range(64))] * count
    assert len(set(epochs)) == count


@pytest.mark.parametrize("recipe", [*RECIPES, "endless", "unknown"])
def test_each_epoch_has_each_sample_once_in_a_new_order(seen, recipe):
    assert_new_orders(seen(f"{recipe} whole"), 3)
    assert seen(f"{recipe} whole", "warnings") == [[], []]


@pytest.mark.parametrize("recipe", [*RECIPES, "endless"])
def test_a_resume_in_the_second_epoch_and_at_its_end_goes_on_exactly(seen, recipe):
    runs = [seen(f"{recipe} {run}") for run in ("whole", 0, 1, 2)]
    for whole, first, second, third in zip(*runs, strict=True):
        assert (first, second, third) == (whole[:14], whole[12:18], whole[16:])
    assert seen(f"{recipe} 1", "warnings") == [[], []]


def test_trainer_resumes_without_a_length_in_the_first_epoch_and_later_asks_for_one(seen):
    runs = [seen(f"unknown{run}") for run in (" whole", " 1", " 2", ", declared")]
    for whole, in_first_epoch, later, declared in zip(*runs, strict=True):
        assert (in_first_epoch, later, declared) == (whole[4:14], [], whole[12:])
    assert all("with assert_cardinality" in each for each in seen("unknown 2", "refusal"))


@pytest.mark.parametrize(
    "how",
    [
        *(
            f"dispatch_batches={dispatch}{more}"
            for dispatch in (True, False)
            for more in ("", ", forked", ", auto_shard")
        ),
        "spawned",
        "own ranks",
        "own shard",
    ],
)
def test_a_prepared_loader_gives_each_sample_once(seen, how):
    assert_new_orders(seen(f"prepared, {how}"), 2)
    assert seen(f"prepared, {how}", "warnings") == [[], []]


def test_a_prepared_loader_refuses_what_would_lose_samples_and_advises_on_repeated_work(seen):
    assert all("only one of 4 parts" in each for each in seen("prepared, other ranks", "refusal"))
    assert all("give it a seed" in each for each in seen("prepared, unseeded", "refusal"))
    assert "has each rank run stage 'map(abs)'" in seen("prepared, repeated map", "warnings")[0][0]


@pytest.mark.parametrize(
    "how", ["tp, dispatched", "tp, prepared", "tp, pipeline", "cp, prepared", "cp, pipeline"]
)
def test_the_ranks_of_one_replica_get_the_same_batches(seen, how):
    assert seen(how) == [[[0, 1], [2, 3], [4, 5]]] * 2


def test_a_dispatcher_that_would_give_context_ranks_different_batches_is_refused(seen):
    assert all("dispatch_batches=False" in each for each in seen("cp, dispatched", "refusal"))


def test_a_loader_under_lightning_has_the_same_epochs_with_and_without_set_epoch(seen):
    assert_new_orders(seen("Lightning with set_epoch"), 3)
    assert seen("Lightning without set_epoch") == seen("Lightning with set_epoch")


@pytest.mark.parametrize("group", ["init_process_group", "JAX's processes"])
def test_a_group_without_any_variables_shards_a_pipeline_that_was_built_before_it(seen, group):
    assert seen(group) == [[0, 2, 4], [1, 3, 5]]


@pytest.fixture
def fit(tmp_path):
    """Three epochs in this process, with a checkpoint at each step and epoch."""
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torchdata.stateful_dataloader import StatefulDataLoader

    from aiodata.integrations.torch import TorchDataset

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.batches = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.batches.append(batch.tolist())
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class SaveEachStep(lightning.Callback):
        def on_train_batch_end(self, trainer, *others):
            trainer.save_checkpoint(tmp_path / f"step={trainer.global_step}.ckpt")

    def run(ds, stateful, settings, resume=None, **saving):
        savers = [SaveEachStep(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, **saving)]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=savers, **quiet)
        kind = StatefulDataLoader if stateful else torch.utils.data.DataLoader
        loader = kind(TorchDataset(ds), 2, **settings)
        trainer.fit(model := Module(), loader, ckpt_path=resume and tmp_path / f"{resume}.ckpt")
        return model.batches

    return run


SIZED = Dataset.range(10).shuffle(10, seed=0)
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("settings", [{}, FORKED, FORKED | {"persistent_workers": True}], ids=len)
@pytest.mark.parametrize("stateful", [False, True], ids=["plain", "stateful"])
@pytest.mark.parametrize("ds", [SIZED, SIZED.filter(lambda n: True)], ids=["sized", "unsized"])
def test_lightning_resumes_exactly_or_names_a_loader_that_does(
    fit, tmp_path, ds, stateful, settings
):
    import torch

    whole = fit(ds, stateful, settings)
    steps = len(whole) // 3
    for resume in (f"step={steps}", "epoch=0"):
        assert fit(ds, stateful, settings, resume) == whole[steps:]
    if stateful and ds is not SIZED:
        for later in ({"every_n_train_steps": 4}, {"resume": f"step={steps + 3}"}):
            with pytest.raises(CheckpointError, match="or use a plain DataLoader"):
                fit(ds, stateful, settings, **later)
        saved = torch.load(file := tmp_path / f"step={steps + 3}.ckpt")
        del saved["loops"]["fit_loop"]["state_dict"]["combined_loader"]
        torch.save(saved, file)
        stateful = False
    assert fit(ds, stateful, settings, f"step={steps + 3}") == whole[steps + 3 :]


@pytest.mark.filterwarnings("ignore")
def test_a_resume_that_reads_the_epoch_again_refuses_an_order_without_a_seed(fit):
    fit(unseeded := Dataset.range(10).shuffle(10), False, {})
    assert len(fit(unseeded, False, {}, "epoch=1")) == 5
    with pytest.raises(CheckpointError, match="give it a seed"):
        fit(unseeded, False, {}, "step=7")
