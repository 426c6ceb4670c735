"""Reads the worker count and this worker's index from the launcher's environment."""

import json
import os
from collections.abc import Mapping

from aiodata.errors import ShardingError

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # batch scripts and interactive shells have such ids


def detect_workers(environment: Mapping[str, str] = os.environ) -> tuple[int, int]:
    """(count, index) from torchrun, Open MPI, an srun step or TF_CONFIG; else one worker."""
    pairs = [("WORLD_SIZE", "RANK"), ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")]
    if _in_srun_step(environment):
        has_own_count = "SLURM_STEP_NUM_TASKS" in environment
        pairs.append(("SLURM_STEP_NUM_TASKS" if has_own_count else "SLURM_NTASKS", "SLURM_PROCID"))
    for count_name, index_name in pairs:
        if count_name in environment or index_name in environment:
            return _from_pair(environment, count_name, index_name)
    if config := environment.get("TF_CONFIG", "").strip():
        return _from_tf_config(config)
    return 1, 0


def _in_srun_step(environment: Mapping[str, str]) -> bool:
    step = environment.get("SLURM_STEP_ID", environment.get("SLURM_STEPID"))
    if step is None:
        return "SLURM_STEP_NUM_TASKS" in environment
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_SLURM_STEP


def _from_pair(environment: Mapping[str, str], count_name: str, index_name: str) -> tuple[int, int]:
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


def _from_tf_config(text: str) -> tuple[int, int]:
    try:
        config = json.loads(text)
        if not config.get("cluster") and not config.get("task"):
            return 1, 0
        role, index = config["task"]["type"], config["task"]["index"]
        if role == "evaluator":  # it is not one of the trainers, and reads everything
            return 1, 0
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
