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

from aiodata import Dataset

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


def test_a_resume_that_trainer_cannot_place_warns_with_the_fix(seen):
    for advice in seen("unknown 1", "warnings"):
        assert "Declare the length with assert_cardinality" in advice[0]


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
    ],
)
def test_a_prepared_loader_gives_each_sample_once(seen, how):
    assert_new_orders(seen(f"prepared, {how}"), 2)
    assert seen(f"prepared, {how}", "warnings") == [[], []]


def test_a_prepared_loader_warns_of_a_part_and_of_repeated_work(seen):
    assert "only part 0 of 4" in seen("prepared, other ranks", "warnings")[0][0]
    assert "has each rank run stage 'map(abs)'" in seen("prepared, repeated map", "warnings")[0][0]


def test_a_loader_under_lightning_needs_set_epoch_and_says_so(seen):
    assert_new_orders(seen("Lightning with set_epoch"), 3)
    assert len(set(epochs_of(seen("Lightning without set_epoch")))) == 1
    for name, count in (("with", 0), ("without", 1)):
        for advice in seen(f"Lightning {name} set_epoch", "warnings"):
            assert sum("set_epoch has not been called" in each for each in advice) == count


@pytest.mark.parametrize("group", ["init_process_group", "JAX's processes"])
def test_a_group_without_any_variables_shards_a_pipeline_that_was_built_before_it(seen, group):
    assert seen(group) == [[0, 2, 4], [1, 3, 5]]


def test_a_stateful_loader_under_lightning_resumes_exactly_or_warns(seen):
    trained = [n for batch in seen("Lightning, stateful")[0] for n in batch]
    assert trained == list(Dataset.range(64).global_shuffle(seed=0))[:16]
    assert seen("Lightning, stateful", "warnings")[0] == []
    assert "leaves that batch out" in seen("Lightning, stateful, no length", "warnings")[0][0]
