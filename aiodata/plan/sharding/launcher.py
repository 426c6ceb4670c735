"""Finds the worker count and this worker's index: from a process group, or the environment."""

import os
import sys
from collections.abc import Mapping

from aiodata.errors import ShardingError
from aiodata.log import advise

Share = tuple[int, int]  # how many there are, and which this is
ALONE: Share = (1, 0)

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # batch scripts and interactive shells have such ids
_PMI = ("PMI_SIZE", "PMI_RANK")  # MPICH, Intel MPI, and srun with PMI
_OTHER_MPI = (
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),  # MVAPICH
    ("JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK"),  # LSF's jsrun
)
_INDEX_WITHOUT_COUNT = ("LOCAL_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID")


class _NotKnownYetError(ShardingError):
    """The launcher leaves it to a process group to number the workers."""


def torch_ranks() -> Share | None:
    """The ranks of torch.distributed, once it is set up. Nothing is imported to find out."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_world_size(), dist.get_rank()
    return None


def _jax_processes() -> Share | None:
    # Asking for the count any earlier would start JAX's backend, and bar `initialize`.
    distributed = sys.modules.get("jax.distributed")
    if distributed and "is_initialized" in vars(distributed) and distributed.is_initialized():
        return sys.modules["jax"].process_count(), sys.modules["jax"].process_index()
    return None


def _joined_workers() -> Share | None:
    """A group of one says nothing: libraries make those inside the workers of other launchers."""
    groups = (ask() for ask in (torch_ranks, _jax_processes))
    return next((group for group in groups if group and group != ALONE), None)


def workers_so_far() -> Share:
    """What is known while a pipeline is built, which may be before its workers have met."""
    try:
        return _joined_workers() or detect_workers()
    except _NotKnownYetError:
        return ALONE


def current_workers(earlier: Share = ALONE) -> Share:
    """The workers when a pipeline is opened. `earlier` is what `workers_so_far` said."""
    found = _joined_workers() or (earlier if earlier != ALONE else detect_workers())
    if found == ALONE and (name := _unexplained_index(os.environ)):
        advise(
            f"{name}={os.environ[name]} says that this process is one of several, but nothing "
            "says how many, so it reads all the data. Set WORLD_SIZE and RANK, or pass "
            "num_workers and index to auto_shard"
        )
    return found


def detect_workers(environment: Mapping[str, str] = os.environ) -> Share:
    """(count, index) from the variables of the innermost launcher; else one worker."""
    if "RANK" not in environment and (found := _from_lightning(environment)):
        return found
    in_shell = _in_srun_shell(environment)
    pairs = [("WORLD_SIZE", "RANK"), ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")]
    # srun gives its shell PMI variables too. Those of an mpiexec in that shell come with this one.
    pmi = [] if in_shell and "MPI_LOCALRANKID" not in environment else [_PMI]
    pairs += [pair for pair in (*pmi, *_OTHER_MPI) if all(name in environment for name in pair)]
    if _in_srun_step(environment) and not in_shell:
        has_own_count = "SLURM_STEP_NUM_TASKS" in environment
        pairs.append(("SLURM_STEP_NUM_TASKS" if has_own_count else "SLURM_NTASKS", "SLURM_PROCID"))
    for count_name, index_name in pairs:
        if count_name in environment or index_name in environment:
            return _from_pair(environment, count_name, index_name)
    if config := environment.get("TF_CONFIG", "").strip():
        return _from_tf_config(config)
    return ALONE


def _from_lightning(environment: Mapping[str, str]) -> Share | None:
    """Lightning's launcher numbers the nodes, and the processes of each, but not all as one."""
    if "WORLD_SIZE" not in environment or "NODE_RANK" not in environment:
        return None
    if environment["NODE_RANK"].strip() == "0" and "LOCAL_RANK" in environment:
        return _from_pair(environment, "WORLD_SIZE", "LOCAL_RANK")
    raise _NotKnownYetError(
        f"this process is one of WORLD_SIZE={environment['WORLD_SIZE']}, but RANK is not set, and "
        f"NODE_RANK={environment['NODE_RANK']} does not say which. Open the pipeline once "
        "torch.distributed is set up, or pass num_workers and index to auto_shard"
    )


def _unexplained_index(environment: Mapping[str, str]) -> str | None:
    return next((name for name in _INDEX_WITHOUT_COUNT if environment.get(name, "0") > "0"), None)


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
        "Correct the launcher's variables, or pass num_workers and index"
    )


def _from_tf_config(text: str) -> Share:
    import json

    try:
        config = json.loads(text)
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
            f"workers, got {text!r}. Correct it, or pass num_workers and index"
        ) from error
