"""The python workload on a local Ray cluster of two nodes, with one CPU each."""

import contextlib
import inspect
import sys
from pathlib import Path

import numpy as np

import aiodata
from benchmarks.row import BEST_PEER, Row
from benchmarks.worker_rows import BATCH, WORKERS, python_answer
from benchmarks.workloads import async_checksum, checksum, tokenize

BATCHES_PER_BLOCK = 250  # Ray Data's unit of work


@contextlib.contextmanager
def local_cluster(*nodes, **settings):
    """A connected cluster with a node for each dict of Ray's settings. The first is the head."""
    # Ray reports to its makers even with usage statistics off.
    if sys.platform != "linux" or len(Path("/proc/net/route").read_text().splitlines()) > 1:
        raise RuntimeError("start Ray only where it has no network: .ci/loopback-only COMMAND")
    import ray
    from ray.cluster_utils import Cluster

    # A token would be left in the home folder. Older versions have none.
    has_tokens = "enable_token_auth" in inspect.signature(Cluster).parameters
    cluster = Cluster(enable_token_auth=False) if has_tokens else Cluster()
    try:
        cluster.add_node(include_dashboard=False, **nodes[0])
        root = str(Path(__file__).parent.parent)
        with contextlib.chdir(root):  # workers import from the driver's folder
            ray.init(address=cluster.address, logging_level="error", **settings)
        # Only now, or an older Ray may attach the driver to a node that a test removes.
        for node in nodes[1:]:
            cluster.add_node(**node)
        cluster.wait_for_nodes()
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def two_nodes():
    return local_cluster(*[{"num_cpus": 1}] * WORKERS)


cluster = Row(
    "ray",
    "the python workload on two Ray nodes, in order; the start of aiodata's actors is counted",
    size=128_000,
    expected=python_answer,
)
cluster.target("distribute", BEST_PEER, at_least=1)


@cluster.entrant("distribute", needs="ray")
async def ray_distribute(trial):
    ds = aiodata.Dataset.range(trial.size).map(aiodata.stateless(tokenize)).batch(BATCH)
    with two_nodes(), trial.timed():
        return await async_checksum(ds.distribute(WORKERS, executor="ray"))


@cluster.entrant('map(executor="ray")', needs="ray")
async def ray_map(trial):
    ds = aiodata.Dataset.range(trial.size).map(tokenize, WORKERS, executor="ray").batch(BATCH)
    with two_nodes(), trial.timed():
        return await async_checksum(ds)


def ray_data_batches(size):
    import ray.data

    def tokenize_block(block):
        return {"tokens": np.stack([tokenize(x) for x in block["id"].tolist()])}

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    blocks = max(WORKERS, size // (BATCH * BATCHES_PER_BLOCK))
    ds = ray.data.range(size, override_num_blocks=blocks)
    ds = ds.map_batches(tokenize_block, batch_size=None)
    # Slicing its large batches here is faster than asking Ray Data for small ones.
    for block in ds.iter_batches(batch_size=BATCH * BATCHES_PER_BLOCK):
        tokens = np.ascontiguousarray(block["tokens"])
        for start in range(0, len(tokens), BATCH):
            yield tokens[start : start + BATCH]


@cluster.entrant("Ray Data", "peer", needs="ray")
def ray_data(trial):
    with two_nodes():
        # Its workers stay from one run to the next, so it gets them warm. Our actors start anew.
        checksum(ray_data_batches(WORKERS * BATCH))
        with trial.timed():
            return checksum(ray_data_batches(trial.size))
