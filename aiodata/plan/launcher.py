"""Finds the worker count and this worker's index: from a process group, or the environment."""

import contextlib
import math
import os
import re
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from aiodata.errors import ShardingError

Share = tuple[int, int]  # how many there are, and which this is
ALONE: Share = (1, 0)

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # batch scripts and interactive shells have such ids
_PMI = ("PMI_SIZE", "PMI_RANK")  # MPICH, Intel MPI, and srun with PMI
_OTHER_PAIRS = (
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),  # MVAPICH
    ("JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK"),  # LSF's jsrun
    ("HOROVOD_SIZE", "HOROVOD_RANK"),
)
_INDEX_WITHOUT_COUNT = (
    "LOCAL_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "PALS_RANKID",
    "JOB_COMPLETION_INDEX",  # Kubernetes
)
_LOCAL_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",  # DeepSpeed
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "JSM_NAMESPACE_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "HOROVOD_LOCAL_SIZE",
)
_SAY_WHICH = "pass num_workers and index to auto_shard, or num_ranks and rank to TorchDataset"


class _NotKnownYetError(ShardingError):
    """The variables do not number the workers, but a process group still may."""


def torch_ranks() -> Share | None:
    """The ranks of torch.distributed, once it is set up. Nothing is imported to find out."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_world_size(), dist.get_rank()
    return None


def ranks_per_replica() -> int:
    """How many neighbouring ranks need the same data: accelerate's tensor and context ranks."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return 1
    own = vars(state.AcceleratorState())
    if (mesh := own.get("ds_device_mesh") or own.get("device_mesh")) is None:
        return 1
    return math.prod(mesh[name].size() for name in ("tp", "cp") if name in mesh.mesh_dim_names)


def _ray_train_context() -> Any:
    """None outside a training function. Ray Train V2 raises there, and V1 warns."""
    if (train := sys.modules.get("ray.train")) is None or "get_context" not in vars(train):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            context = train.get_context()
            return context if context.get_world_size() > 1 else None
    except (RuntimeError, DeprecationWarning):
        return None


def _joined_workers() -> Share | None:
    """A group of one says nothing: libraries make those inside the workers of other launchers."""
    count, rank = torch_ranks() or ALONE
    if count > 1:
        size = ranks_per_replica()
        return count // size, rank // size
    # Asking for the count any earlier would start JAX's backend, and bar `initialize`.
    jax, joining = sys.modules.get("jax"), sys.modules.get("jax.distributed")
    is_joined = joining and "is_initialized" in vars(joining) and joining.is_initialized()
    if jax and is_joined and jax.process_count() > 1:
        return jax.process_count(), jax.process_index()
    context = _ray_train_context()
    return None if context is None else (context.get_world_size(), context.get_world_rank())


def workers_so_far() -> Share:
    """What is known while a pipeline is built, which may be before its workers have met."""
    try:
        return _joined_workers() or detect_workers()
    except _NotKnownYetError:
        return ALONE


def current_workers(earlier: Share = ALONE) -> Share:
    """The workers when a pipeline is opened. `earlier` is what `workers_so_far` said."""
    found = _joined_workers() or (earlier if earlier != ALONE else detect_workers())
    if found != ALONE and (channels := _sagemaker_channels(os.environ)[0]):
        raise ShardingError(
            f"SageMaker gives each host its own files of the channel {channels[0]!r}, and dividing "
            f"those among all {found[0]} workers again would lose most. Make the channel "
            f"FullyReplicated, or {_SAY_WHICH}: for that channel, LOCAL_WORLD_SIZE and LOCAL_RANK"
        )
    return found


def local_ranks() -> int:
    """How many ranks share this machine, by the innermost launcher; 1 if there is none."""
    environment = os.environ
    for name in _LOCAL_COUNTS:
        if (text := environment.get(name, "").strip()).isdecimal():
            return max(int(text), 1)
    if (context := _ray_train_context()) is not None:
        return int(context.get_local_world_size())
    # Lightning and torch's spawn give no local count, but ranks that meet on loopback are all here.
    if re.fullmatch(r"localhost|127\.[\d.]+|::1", environment.get("MASTER_ADDR", "")):
        text = environment.get("WORLD_SIZE", "").strip()
        return max(int(text), 1) if text.isdecimal() else (torch_ranks() or ALONE)[0]
    if _in_srun_step(environment) and not _in_srun_shell(environment):
        # As in "4(x2),3": four tasks on each of two nodes, and three on the next.
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
        tasks = [count for count, nodes in runs for _ in range(int(nodes or 1))]
        if (node := environment.get("SLURM_NODEID", "")).isdecimal() and int(node) < len(tasks):
            return int(tasks[int(node)])
    return 1


def detect_workers(environment: Mapping[str, str] = os.environ) -> Share:
    """(count, index) from the variables of the innermost launcher; else one worker."""
    if "RANK" not in environment and (found := _from_lightning(environment)):
        return found
    in_shell = _in_srun_shell(environment)
    pairs = [("WORLD_SIZE", "RANK"), ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")]
    # srun gives its shell PMI variables too. Those of an mpiexec in that shell come with this one.
    pmi = [] if in_shell and "MPI_LOCALRANKID" not in environment else [_PMI]
    pairs += [pair for pair in (*pmi, *_OTHER_PAIRS) if all(name in environment for name in pair)]
    if _in_srun_step(environment) and not in_shell:
        has_own_count = "SLURM_STEP_NUM_TASKS" in environment
        pairs.append(("SLURM_STEP_NUM_TASKS" if has_own_count else "SLURM_NTASKS", "SLURM_PROCID"))
    for count_name, index_name in pairs:
        if count_name in environment or index_name in environment:
            return _from_pair(environment, count_name, index_name)
    if config := _json_in(environment, "TF_CONFIG", dict):
        return _from_tf_config(config)
    for name in _INDEX_WITHOUT_COUNT:
        if (index := environment.get(name, "").strip()).isdecimal() and int(index):
            raise _NotKnownYetError(
                f"{name}={index} says that this process is one of several, but not of how many, or "
                f"whether they share the data. Set WORLD_SIZE and RANK (1 and 0 if each is to read "
                f"all of it), or {_SAY_WHICH}"
            )
    return _from_sagemaker(environment)


def _from_lightning(environment: Mapping[str, str]) -> Share | None:
    """Lightning's launcher numbers the nodes, and the processes of each, but not all as one."""
    if "WORLD_SIZE" not in environment or "NODE_RANK" not in environment:
        return None
    if environment["NODE_RANK"].strip() == "0" and "LOCAL_RANK" in environment:
        return _from_pair(environment, "WORLD_SIZE", "LOCAL_RANK")
    raise _NotKnownYetError(
        f"this process is one of WORLD_SIZE={environment['WORLD_SIZE']}, but RANK is not set, and "
        f"NODE_RANK={environment['NODE_RANK']} does not say which. Open the pipeline once "
        f"torch.distributed is set up, or {_SAY_WHICH}"
    )


def _from_sagemaker(environment: Mapping[str, str]) -> Share:
    """Without a launcher of its own, a training job runs one process on each host."""
    if len(hosts := _json_in(environment, "SM_HOSTS", list)) < 2:
        return ALONE
    divided, whole = _sagemaker_channels(environment)
    if divided and not whole:
        return ALONE
    if divided:
        doubt = f"its hosts have parts of the channel {divided[0]!r} but all of {whole[0]!r}"
    elif environment.get("SM_IS_HETERO") == "true":
        doubt = "its instance groups may do different work"
    elif (host := environment.get("SM_CURRENT_HOST")) not in hosts:
        doubt = f"SM_CURRENT_HOST={host!r} is not among SM_HOSTS"
    else:
        return len(hosts), hosts.index(host)
    raise _NotKnownYetError(
        f"cannot tell how this SageMaker job shares the data, as {doubt}; {_SAY_WHICH}"
    )


def _sagemaker_channels(environment: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Those that SageMaker divides among several hosts, and the others."""
    if len(_json_in(environment, "SM_HOSTS", list)) < 2:
        return [], []
    channels = _json_in(environment, "SM_INPUT_DATA_CONFIG", dict)
    divided = [n for n, c in channels.items() if c.get("S3DistributionType") == "ShardedByS3Key"]
    return divided, [name for name in channels if name not in divided]


def _json_in(environment: Mapping[str, str], name: str, kind: type) -> Any:
    if not (text := environment.get(name, "").strip()):
        return kind()
    import json

    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), kind):
            return value
    raise ShardingError(
        f"{name} must be JSON for a {kind.__name__}, got {text!r}. Correct it, or {_SAY_WHICH}"
    )


def _in_srun_shell(environment: Mapping[str, str]) -> bool:
    """Whether this runs in the shell of `srun --pty`, whose other tasks run nothing."""
    from pathlib import Path

    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID") != "0":
        return False
    # An srun in that shell passes the variable on. Its task has a script to run; a shell has none.
    try:
        command = Path(f"/proc/{environment['SLURM_TASK_PID']}/cmdline").read_bytes()
    except (KeyError, OSError):
        return True
    return all(word.startswith(b"-") for word in command.split(b"\0")[1:] if word)


def _in_srun_step(environment: Mapping[str, str]) -> bool:
    step = environment.get("SLURM_STEP_ID", environment.get("SLURM_STEPID"))
    if step is None:
        return "SLURM_STEP_NUM_TASKS" in environment
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_SLURM_STEP


def _from_pair(environment: Mapping[str, str], count_name: str, index_name: str) -> Share:
    count, index = (environment.get(name) for name in (count_name, index_name))
    numbers = [int(text) for text in (count, index) if text and text.strip().isdecimal()]
    if len(numbers) == 2 and numbers[1] < numbers[0]:
        return numbers[0], numbers[1]
    found = " and ".join(
        f"{name} is not set" if value is None else f"{name}={value!r}"
        for name, value in ((count_name, count), (index_name, index))
    )
    raise ShardingError(
        f"auto_shard needs whole numbers with 0 <= {index_name} < {count_name}, but {found}. "
        f"Correct the launcher's variables, or {_SAY_WHICH}"
    )


def _from_tf_config(config: dict[str, Any]) -> Share:
    try:
        if not config.get("cluster") and not config.get("task"):
            return ALONE
        role, index = config["task"]["type"], config["task"]["index"]
        if role == "evaluator":  # it is not one of the trainers, and reads everything
            return ALONE
        jobs = (job for job in ("chief", "master", "worker") if job in config["cluster"])
        if not all(isinstance(each, list | dict) for each in config["cluster"].values()):
            raise TypeError("each job of the cluster must list its tasks")
        tasks = [(job, n) for job in jobs for n in range(len(config["cluster"][job]))]
        return len(tasks), tasks.index((role, index))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ShardingError(
            "TF_CONFIG must be JSON with a cluster, and a task that is its chief or one of its "
            f"workers, got {config}. Correct it, or {_SAY_WHICH}"
        ) from error
