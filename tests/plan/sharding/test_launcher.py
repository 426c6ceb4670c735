import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from aiodata import Dataset, ShardingError
from aiodata.plan.launcher import detect_workers, local_ranks

TORCHRUN = {"WORLD_SIZE": "4", "RANK": "3"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "5", "OMPI_COMM_WORLD_RANK": "2"}
ALLOCATION = {"SLURM_NTASKS": "8", "SLURM_PROCID": "1"}
SRUN = {**ALLOCATION, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "6"}
MPICH = {"PMI_SIZE": "3", "PMI_RANK": "2", "MPI_LOCALRANKID": "2"}
SRUN_SHELL = SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "40405"}
LIGHTNING = {"WORLD_SIZE": "4", "NODE_RANK": "0", "LOCAL_RANK": "1"}
HOROVOD = {"HOROVOD_SIZE": "4", "HOROVOD_RANK": "1"}
SAGEMAKER = {"SM_HOSTS": '["algo-1","algo-2","algo-3"]', "SM_CURRENT_HOST": "algo-2"}


def channels(**kinds):
    config = {name: {"S3DistributionType": kind} for name, kind in kinds.items()}
    return SAGEMAKER | {"SM_INPUT_DATA_CONFIG": json.dumps(config)}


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
        (MPICH | SRUN, (3, 2)),
        (TORCHRUN | MPICH, (4, 3)),
        (SRUN | {"PMI_RANK": "1"}, (6, 1)),
        ({"MV2_COMM_WORLD_SIZE": "2", "MV2_COMM_WORLD_RANK": "1"}, (2, 1)),
        ({"JSM_NAMESPACE_SIZE": "2", "JSM_NAMESPACE_RANK": "1"}, (2, 1)),
        (LIGHTNING | SRUN, (4, 1)),
        (LIGHTNING | TORCHRUN, (4, 3)),
        (SRUN_SHELL, (1, 0)),
        (SRUN_SHELL | {"PMI_SIZE": "6", "PMI_RANK": "0"}, (1, 0)),
        (SRUN_SHELL | MPICH, (3, 2)),
        (SRUN_SHELL | {"SLURM_PROCID": "1"}, (6, 1)),
        (HOROVOD | SRUN, (4, 1)),
        (SAGEMAKER, (3, 1)),
        (SAGEMAKER | TORCHRUN, (4, 3)),
        (channels(train="FullyReplicated"), (3, 1)),
        (channels(train="ShardedByS3Key"), (1, 0)),
        ({"PMIX_RANK": "0"}, (1, 0)),
        ({"LOCAL_RANK": "-1"}, (1, 0)),
        ({"JOB_COMPLETION_INDEX": "2"} | TORCHRUN, (4, 3)),
        ({"JOB_COMPLETION_INDEX": "2", "WORLD_SIZE": "1", "RANK": "0"}, (1, 0)),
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
        (SAGEMAKER | {"SM_HOSTS": "algo-1,algo-2"}, "SM_HOSTS must be JSON"),
        (SAGEMAKER | {"SM_CURRENT_HOST": "other"}, "SM_CURRENT_HOST='other'"),
        (SAGEMAKER | {"SM_IS_HETERO": "true"}, "instance groups"),
        (SAGEMAKER | {"LOCAL_RANK": "1"}, "LOCAL_RANK=1"),
        (channels(train="ShardedByS3Key", test="FullyReplicated"), "parts of the channel 'train'"),
    ],
)
def test_malformed_or_half_set_variables_are_named(environment, message):
    with pytest.raises(ShardingError, match=message):
        detect_workers(environment)


async def test_auto_shard_reads_the_launcher_unless_it_is_given_numbers(monkeypatch):
    launch(monkeypatch, TORCHRUN)
    assert await Dataset.range(8).auto_shard().to_list() == [3, 7]
    assert await Dataset.range(8).auto_shard(2, 0).to_list() == [0, 2, 4, 6]
    with pytest.raises(ValueError, match="both num_workers and index"):
        Dataset.range(8).auto_shard(2)


def launch(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
@pytest.mark.parametrize(
    ("command", "expected"), [(["sh", "-s"], (1, 0)), (["sh", "-c", "read line"], (6, 0))]
)
def test_an_srun_inside_an_srun_shell_is_sharded_and_the_shell_is_not(command, expected):
    with subprocess.Popen(command, stdin=subprocess.PIPE) as task:
        while not Path(f"/proc/{task.pid}/cmdline").read_bytes():  # empty during exec
            time.sleep(0.001)
        assert detect_workers(SRUN_SHELL | {"SLURM_TASK_PID": str(task.pid)}) == expected


def test_a_launcher_that_starts_after_the_pipeline_is_built_counts(monkeypatch):
    found, given = Dataset.range(8).auto_shard(), Dataset.range(8).auto_shard(1, 0)
    launch(monkeypatch, LIGHTNING)
    assert (list(found), found.cardinality()) == ([1, 5], 2)
    assert list(given) == list(range(8))


def test_a_pipeline_keeps_its_share_where_the_variables_are_gone(monkeypatch):
    launch(monkeypatch, TORCHRUN)
    ds = Dataset.range(8).auto_shard()
    monkeypatch.undo()
    assert list(ds) == [3, 7]


def test_a_later_node_of_lightning_is_refused_until_it_knows_its_rank(monkeypatch):
    launch(monkeypatch, LIGHTNING | {"NODE_RANK": "1"})
    ds = Dataset.range(8).auto_shard()
    with pytest.raises(ShardingError, match=r"once torch\.distributed is set up"):
        list(ds)


@pytest.mark.parametrize(
    "name", ["LOCAL_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "JOB_COMPLETION_INDEX"]
)
def test_one_of_an_unknown_number_of_processes_is_refused_until_it_is_told(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    ds = Dataset.range(4).auto_shard()
    with pytest.raises(ShardingError, match=f"{name}=1 says .* Set WORLD_SIZE and RANK"):
        list(ds)
    assert list(Dataset.range(4).auto_shard(1, 0)) == [0, 1, 2, 3]
    launch(monkeypatch, {"WORLD_SIZE": "2", "RANK": "1"})
    assert list(ds) == [1, 3]


def test_files_that_sagemaker_has_divided_are_not_divided_among_all_ranks_again(monkeypatch):
    launch(monkeypatch, channels(train="ShardedByS3Key") | TORCHRUN)
    with pytest.raises(ShardingError, match="its own files of the channel 'train'"):
        list(Dataset.range(4).auto_shard())


TASKS = {"SLURM_STEP_TASKS_PER_NODE": "2(x2),1,3", "SLURM_NODEID": "3"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8"} | SRUN | TASKS, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),
        ({"HOROVOD_LOCAL_SIZE": "2"}, 2),
        ({"LOCAL_WORLD_SIZE": "many"}, 1),
        (SRUN | TASKS, 3),
        (SRUN | TASKS | {"SLURM_NODEID": "1"}, 2),
        (SRUN_SHELL | TASKS, 1),
        (LIGHTNING | {"MASTER_ADDR": "127.0.0.1"}, 4),
        (LIGHTNING | {"MASTER_ADDR": "node-0"}, 1),
    ],
)
def test_the_ranks_of_this_machine_are_counted(monkeypatch, environment, expected):
    launch(monkeypatch, environment)
    assert local_ranks() == expected


@pytest.mark.heavy
def test_the_ranks_of_mpich_share_the_elements(tmp_path):
    program = (
        "import os, aiodata; from aiodata.plan.launcher import local_ranks; "
        "own = [local_ranks(), list(aiodata.Dataset.range(7).auto_shard())]; "
        f"print(own, file=open('{tmp_path}/' + os.environ['PMI_RANK'], 'w'))"
    )
    mpiexec = ["mpiexec", "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "3"]
    subprocess.run([*mpiexec, sys.executable, "-c", program], check=True, stdin=subprocess.DEVNULL)
    shares = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(3)]
    assert shares == [[3, [0, 3, 6]], [3, [1, 4]], [3, [2, 5]]]


RAY_TRAIN = """
import json, pathlib, sys
import ray, ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from aiodata import Dataset
from aiodata.plan import launcher

folder, ds = pathlib.Path(sys.argv[1]), Dataset.range(5).auto_shard()
assert list(ds) == [0, 1, 2, 3, 4]

def train():
    own = folder / str(ray.train.get_context().get_world_rank())
    own.write_text(json.dumps([list(ds), launcher.local_ranks()]))

ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100_000_000)
scaling, run = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=str(folder))
DataParallelTrainer(train, scaling_config=scaling, run_config=run).fit()
ray.shutdown()
"""


@pytest.mark.heavy
@pytest.mark.timeout(300)
def test_the_workers_of_ray_train_share_the_elements_without_a_process_group(tmp_path):
    subprocess.run([sys.executable, "-c", RAY_TRAIN, tmp_path], check=True)
    shares = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(2)]
    assert shares == [[[0, 2, 4], 2], [[1, 3], 2]]
