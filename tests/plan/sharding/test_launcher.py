import json

import pytest

from aiodata import Dataset, ShardingError
from aiodata.plan.sharding.launcher import detect_workers

TORCHRUN = {"WORLD_SIZE": "4", "RANK": "3"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "5", "OMPI_COMM_WORLD_RANK": "2"}
ALLOCATION = {"SLURM_NTASKS": "8", "SLURM_PROCID": "1"}
SRUN = {**ALLOCATION, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "6"}


def tf_config(role, index, **cluster):
    cluster = cluster or {"chief": ["c"], "worker": ["a", "b"], "ps": ["p"]}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (1, 0)),
        (TORCHRUN | OPEN_MPI | SRUN | tf_config("worker", 1), (4, 3)),
        (OPEN_MPI | SRUN | tf_config("worker", 1), (5, 2)),
        (SRUN | tf_config("worker", 1), (6, 1)),
        (ALLOCATION | {"SLURM_STEP_ID": "2"}, (8, 1)),
        (ALLOCATION, (1, 0)),
        (ALLOCATION | {"SLURM_STEP_ID": "4294967290"}, (1, 0)),
        (tf_config("chief", 0), (3, 0)),
        (tf_config("worker", 1), (3, 2)),
        (tf_config("evaluator", 0), (1, 0)),
        ({"TF_CONFIG": "{}"}, (1, 0)),
    ],
)
def test_the_first_launcher_that_is_present_counts(environment, expected):
    assert detect_workers(environment) == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"WORLD_SIZE": "4"}, "RANK is not set"),
        ({"RANK": "0"} | OPEN_MPI, "WORLD_SIZE is not set"),
        ({"WORLD_SIZE": "four", "RANK": "0"}, "WORLD_SIZE='four'"),
        ({"WORLD_SIZE": "4", "RANK": "4"}, "RANK='4'"),
        ({"WORLD_SIZE": "4", "RANK": "-1"}, "RANK='-1'"),
        ({"WORLD_SIZE": "", "RANK": ""}, "WORLD_SIZE=''"),
        ({"OMPI_COMM_WORLD_RANK": "0"}, "OMPI_COMM_WORLD_SIZE is not set"),
        ({"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}, "SLURM_PROCID is not set"),
        ({"TF_CONFIG": "{"}, "TF_CONFIG must be JSON"),
        ({"TF_CONFIG": "[]"}, "TF_CONFIG must be JSON"),
        (tf_config("worker", 2), "TF_CONFIG"),
        (tf_config("ps", 0), "TF_CONFIG"),
        (tf_config("worker", 0, worker="host:1"), "TF_CONFIG"),
    ],
)
def test_malformed_or_half_set_variables_are_named(environment, message):
    with pytest.raises(ShardingError, match=message):
        detect_workers(environment)


async def test_auto_shard_reads_the_launcher_unless_it_is_given_numbers(monkeypatch):
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    assert await Dataset.range(8).auto_shard().to_list() == [3, 7]
    assert await Dataset.range(8).auto_shard(2, 0).to_list() == [0, 2, 4, 6]
    with pytest.raises(ValueError, match="both num_workers and index"):
        Dataset.range(8).auto_shard(2)
