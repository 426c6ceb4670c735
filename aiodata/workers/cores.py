"""The cores and memory that this process may use, and how workers share the cores."""

import contextlib
import functools
import math
import os
import sys

# torch, OpenBLAS, MKL, NumExpr and Arrow fall back on the first.
_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "RAYON_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "POLARS_MAX_THREADS",
)
_CGROUP = "/sys/fs/cgroup"
# A container's CPU time in each period, and that period: version 2 of cgroups, then version 1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
_MEMORY_FILES = ("memory.max", "memory/memory.limit_in_bytes")


def _setting(name: str) -> bytes:
    with open(os.path.join(_CGROUP, name), "rb") as file:  # pathlib takes 3 ms to import
        return file.read()


def _visible_cores() -> int:
    """What libraries size their thread pools by."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@functools.cache
def _machine_cores() -> int:
    cores = os.cpu_count() or 1
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max" for no limit
            quota, period = (int(n) for name in names for n in _setting(name).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


@functools.cache
def machine_memory() -> int:
    """Bytes, within a container's limit. Where the system does not say, there is no limit."""
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in _MEMORY_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(_setting(name)))
    return min(limits)


def usable_cores(ranks: int = 1) -> int:
    """Honours the CPU affinity and a container's quota, which so many `ranks` share."""
    return min(_visible_cores(), _machine_cores() // ranks) or 1


def threads_each(workers: int, ranks: int = 1) -> int:
    """How many threads each of this process's `workers` may use."""
    return usable_cores(ranks) // workers or 1


def environment_with(threads: int | None) -> dict[str, str]:
    """This process's variables, with defaults that limit the libraries' thread pools."""
    # NumPy's BLAS threads spin for 2**28 cycles after they start and after each call, on cores
    # that the other workers need.
    defaults = {"OPENBLAS_THREAD_TIMEOUT": "20"}
    if threads is not None and threads < _visible_cores():
        defaults |= dict.fromkeys(_THREAD_COUNTS, str(threads))
    return defaults | os.environ


def thread_settings(environment: dict[str, str]) -> frozenset[tuple[str, str]]:
    """Libraries read these only once, so a process serves only those who have the same."""
    return frozenset(pair for pair in environment.items() if "_THREADS" in pair[0])
