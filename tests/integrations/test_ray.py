"""Both ways of using Ray, on a real cluster of two nodes. Run under .ci/loopback-only."""

import contextlib
import gc
import os
import random
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import BrokenExecutor
from pathlib import Path

import anyio
import cloudpickle
import numpy as np
import pytest

import aiodata
from aiodata import AiodataWarning, CheckpointError, Dataset, WorkerError, stateless
from aiodata.engine.calls.pool.ray import _translated
from aiodata.integrations.ray import RayExecutor, distribute
from benchmarks.ray_rows import local_cluster
from support import resources

pytestmark = [
    pytest.mark.heavy,
    # On a busy machine an actor may take long to start.
    pytest.mark.filterwarnings("ignore:still waiting for Ray"),
]

CPUS = 2
NODE = {"num_cpus": CPUS}
QUICK_TO_NOTICE = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


@contextlib.contextmanager
def rays_own_warnings_ignored():
    """Ray leaves log files and subprocess objects to the collector."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
        gc.collect()


@pytest.fixture(scope="module")
def running_cluster():
    module = sys.modules[__name__]
    cloudpickle.register_pickle_by_value(module)  # workers cannot import this file
    with contextlib.ExitStack() as stack:
        with rays_own_warnings_ignored():
            head = {**NODE, "_system_config": QUICK_TO_NOTICE}
            cluster = stack.enter_context(local_cluster(head, NODE, log_to_driver=False))
        yield cluster
        with rays_own_warnings_ignored():
            stack.close()
    cloudpickle.unregister_pickle_by_value(module)


@pytest.fixture(autouse=True)
def cluster(running_cluster):
    """Every test starts with two nodes, and must give back all that it took."""
    import ray

    if not running_cluster.worker_nodes:
        with rays_own_warnings_ignored():
            running_cluster.add_node(**NODE)
        wait_until(lambda: ray.available_resources().get("CPU") == 2 * CPUS)
    yield running_cluster
    cpus = CPUS * len(running_cluster.list_all_nodes())
    wait_until(lambda: ray.available_resources().get("CPU") == cpus)


def wait_until(condition):
    deadline = time.monotonic() + 60  # Ray has no event for these changes
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def remove_second_node(cluster):
    (node,) = cluster.worker_nodes
    with rays_own_warnings_ignored():
        cluster.remove_node(node, allow_graceful=False)
    return node.node_id


@stateless
def located(x):
    import ray

    time.sleep(0.001)
    # Large enough that a reply lies in its node's object store.
    return x, ray.get_runtime_context().get_node_id(), np.full(2048, x)


def budget(size):
    return aiodata.Options(autotune=aiodata.AutotuneOptions(ram_budget=size))


def once(marker):
    """True for the first caller in any process."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def dying_once_at(marker, victim):
    def call(x):
        time.sleep(0.002)
        if x == victim and once(marker):
            os._exit(1)
        return x

    return call


def is_alive(pid):
    status = Path(f"/proc/{pid}/stat")
    with contextlib.suppress(OSError):
        return status.read_text().split()[2] != "Z"
    return False


class OddOneError(Exception):
    pass


def failing_at_37(x):
    if x == 37:
        raise OddOneError(x)
    return x


def read_until_error(ds, kind, match=None):
    seen = []
    with pytest.raises(kind, match=match) as caught:
        for x in ds:
            seen.append(x)
    return seen, caught.value


@pytest.mark.parametrize(
    "spread",
    [
        lambda ds: ds.map(located, 4, executor="ray"),
        lambda ds: distribute(ds.map(located), 2),
    ],
    ids=["map", "distribute"],
)
def test_it_gives_the_local_result_on_both_nodes_and_survives_losing_one(cluster, spread):
    # The map fills the cluster, so its lost workers cannot be replaced.
    ds = spread(Dataset.counter()).with_options(budget(4 << 20))
    nodes, since_removal, removed = set(), [], None
    for expected, (x, node, array) in enumerate(ds):
        assert x == expected == array[-1] and array.flags.writeable
        nodes.add(node)
        if removed is not None:
            since_removal.append(node)
        elif len(nodes) == 2 and x > 300:
            removed = remove_second_node(cluster)
        if len(since_removal) == 1500:
            break
    assert removed in nodes and removed not in since_removal[-200:]


def test_an_actor_that_cannot_store_its_reply_counts_as_lost():
    from ray.exceptions import RayTaskError

    def translated(cause):
        return _translated(RayTaskError("fetch", "", cause, "actor", ip="127.0.0.1"))

    assert isinstance(translated(OSError("Broken pipe")), BrokenExecutor)  # as Ray 2.40 raises it
    for own in BrokenPipeError(32, "Broken pipe"), OSError("no such model"):
        assert translated(own) is own


def test_a_model_is_loaded_once_per_worker_which_holds_the_resources_asked_for():
    class Model:
        loading = None

        async def __call__(self, x):
            import ray

            if self.loading is None:
                held = ray.get_runtime_context().get_assigned_resources()
                self.loading = os.urandom(8), held["CPU"]
            return x, os.getpid(), *self.loading

    executor = RayExecutor(num_cpus=2)
    assert executor.most_workers() == 2
    results = list(Dataset.range(300).map(Model(), aiodata.AUTOTUNE, executor=executor))
    assert [result[0] for result in results] == list(range(300))
    loadings = {result[1:] for result in results}
    assert len(loadings) == len({pid for pid, _, _ in loadings}) <= 2
    assert {cpus for _, _, cpus in loadings} == {2}


def test_each_actor_enters_a_resource_once_and_a_checkpoint_leaves_its_calls_running(tmp_path):
    cloudpickle.register_pickle_by_value(resources)
    journal = resources.Journal(tmp_path / "journal")

    async def call(x, resource):
        while x == 3 and not (tmp_path / "open").exists():
            await anyio.sleep(0.01)
        return journal.use(x, resource)[0]

    ds = Dataset.range(9).map(call, 2, executor="ray", resource=journal.asynchronous, timeout=100)
    with ds.open_sync() as it:
        assert [next(it) for _ in range(3)] == [0, 1, 2]
        state = it.checkpoint(wait=False)
        (tmp_path / "open").touch()
        assert list(it) == list(range(3, 9))
    journal.assert_all_left()
    assert list(ds.open_sync(resume=state)) == list(range(3, 9))


async def test_an_idle_actors_last_reply_leaves_the_object_store():
    import ray

    def stored_bytes():
        name = "object_store_memory"
        return ray.cluster_resources()[name] - ray.available_resources()[name]

    async def one_size():
        yield 32 << 20
        await anyio.sleep_forever()

    def large(size):
        return np.ones(size, np.uint8)

    async with Dataset.from_generator(one_size).map(large, executor=RayExecutor()).open() as it:
        size = len(await anext(it))
        # Ray reports with a delay. Once it has told of this marker, it knows of the reply too.
        marker = ray.put(large(size // 8))
        wait_until(lambda: size // 8 <= stored_bytes() < size)
        del marker


def test_a_map_replaces_a_dead_actor_and_raises_a_functions_own_error(tmp_path):
    dying = dying_once_at(tmp_path / "died", 7)
    ds = Dataset.range(50).map(lambda x: failing_at_37(dying(x)), executor="ray")
    assert read_until_error(ds, OddOneError)[0] == list(range(37))
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize(
    "spread",
    [lambda ds, on: ds.map(str, 2, executor=on), lambda ds, on: distribute(ds, 2, executor=on)],
    ids=["map", "distribute"],
)
def test_resources_that_the_cluster_lacks_give_a_warning_and_then_an_error(spread):
    ds = spread(Dataset.range(4), RayExecutor(num_gpus=1, start_timeout=1))
    with pytest.warns(AiodataWarning, match="still waiting"):
        read_until_error(ds, WorkerError, "needs 1 GPU, and 0 of the cluster's 0")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_each_opening_is_the_next_epoch_in_the_local_order(anyio_backend):
    def make():
        return Dataset.range(101).shuffle(20, seed=1).batch(4)

    local, spread = make(), distribute(make(), 2)
    epochs = [[batch.tolist() async for batch in spread] for _ in range(2)]
    assert epochs == [[batch.tolist() async for batch in local] for _ in range(2)]
    assert epochs[0] != epochs[1]


def test_an_error_arrives_as_itself_after_the_earlier_elements():
    ds = distribute(Dataset.range(100).map(stateless(failing_at_37)), 2)
    seen, error = read_until_error(ds, OddOneError)
    assert seen == list(range(37))
    assert "stage 'map(failing_at_37)'" in error.__notes__[0] and __file__ in error.__notes__[0]


def test_an_element_that_cannot_be_pickled_is_an_error_in_its_place():
    ds = Dataset.range(9).map(lambda x: threading.Lock() if x == 5 else x)
    assert read_until_error(distribute(ds, 1), WorkerError, "cannot be sent")[0] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_lost_actor_loses_and_repeats_nothing_of_an_unseeded_or_unordered_pipeline(
    tmp_path, ordered
):
    await aiodata.write_jsonl(Dataset.range(1200), tmp_path / "rows", 4)
    dying = dying_once_at(tmp_path / "died", 1100)

    def uneven(x):
        time.sleep(random.random() / 200)
        return dying(x)

    ds = aiodata.read_jsonl(f"{tmp_path}/rows@4").shuffle(50).map(uneven, 4, deterministic=ordered)
    async with distribute(ds, 2, deterministic=ordered).open() as it:
        assert sorted([x async for x in it]) == list(range(1200))
    assert (tmp_path / "died").exists()


def test_an_element_that_kills_every_actor_is_an_error():
    ds = Dataset.range(3).map(lambda x: os._exit(1))
    read_until_error(distribute(ds, 1), WorkerError, "3 workers of distribute in a row")


def test_an_actor_that_cannot_import_our_code_is_an_error_and_no_hang(monkeypatch):
    class Missing:
        def __reduce__(self):
            return __import__, ("not_on_this_node",)

    monkeypatch.setattr("aiodata.distribute.crew.serve", Missing())
    read_until_error(distribute(Dataset.range(3), 1), WorkerError, "not_on_this_node")


def test_a_pipeline_without_checkpoints_runs_but_refuses_to_guess_after_a_loss():
    ds = distribute(Dataset.from_generator(lambda: iter(os.getpid, None)), 1)
    with ds.open_sync() as it:
        pid = next(it)
        with pytest.raises(CheckpointError, match="replayable=True"):
            it.checkpoint()
        os.kill(pid, 9)
        read_until_error(it, WorkerError, "was lost.*replayable=True")


async def test_with_virtual_shards_a_checkpoint_resumes_on_another_number_of_actors():
    rows = Dataset.range(600).shuffle(20, seed=0).filter(lambda x: x % 7)
    rows = rows.auto_shard(1, 0, virtual_shards=6)
    found, state = [], None
    for workers, count in [(2, 151), (3, 60), (2, None)]:
        # With no buffer, the actors stop where the consumer does: in the middle of a round.
        async with distribute(rows, workers).prefetch(0).open(epoch=0, resume=state) as it:
            found += [await anext(it) for _ in range(count)] if count else [x async for x in it]
            state = await it.checkpoint()
    assert found == await rows.to_list()


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_checkpoint_resumes_on_new_actors(tmp_path, ordered):
    paths = await aiodata.write_jsonl(Dataset.range(600), tmp_path / "rows", 2)

    def make(workers=2):
        rows = aiodata.read_jsonl(paths).shuffle(20, seed=0)
        rows = rows.map(lambda x: time.sleep(0.002) or x, 2, deterministic=ordered)
        # Too little room to read to the end before the checkpoint.
        return distribute(rows, workers, deterministic=ordered).with_options(budget(4000))

    async with make().open() as it:
        first = [await anext(it) for _ in range(151)]
        state = await it.checkpoint()
        rest = [x async for x in it]
    resumed = [x async for x in make().open(resume=state)]
    assert sorted(first + resumed) == list(range(600))
    assert resumed == rest or not ordered
    assert sorted([x async for x in make(1).open(resume=state)]) == sorted(resumed)
    if ordered:
        Path(paths[1]).write_text("0\n")
        with pytest.raises(CheckpointError, match="has changed"):
            await anext(make().open(resume=state))


def test_an_actors_state_is_pickled_into_a_checkpoint_only_on_request():
    class Boxed:
        def __init__(self, x):
            self.x = x

    ds = distribute(Dataset.counter().map(Boxed).shuffle(9).filter(bool).map(lambda b: b.x), 1)
    with ds.open_sync() as it:
        next(it)
        with pytest.raises(CheckpointError, match="allow_pickle=True"):
            it.checkpoint()
        state = it.checkpoint(allow_pickle=True)
    with pytest.raises(CheckpointError, match="pickle"):
        ds.open_sync(resume=state)


async def test_a_bare_break_runs_the_sources_finally_and_frees_the_actors(tmp_path):
    async def quiet_after_two():
        try:
            yield os.getpid()
            yield os.getpid()
            await anyio.sleep_forever()
        finally:
            (tmp_path / str(os.getpid())).touch()

    pids = set()
    async for pid in distribute(Dataset.from_generator(quiet_after_two), 2):
        pids.add(pid)
        if len(pids) == 2:
            break
    await anyio.to_thread.run_sync(wait_until, lambda: not any(map(is_alive, pids)))
    assert {int(path.name) for path in tmp_path.iterdir()} == pids


async def test_actors_stop_within_the_budget_while_the_consumer_does_not_read(tmp_path):
    def megabyte(x):
        (tmp_path / str(x)).touch()
        return np.zeros(1 << 20, np.uint8)

    ds = distribute(Dataset.counter().map(megabyte), 1).with_options(budget(8 << 20))
    async with ds.open() as it:
        for _ in range(40):
            await anext(it)
        await anyio.sleep(1)  # time for hundreds more, if nothing held them back
        assert len(list(tmp_path.iterdir())) <= 40 + 2 * 8 + 4
        it.drain()
        assert len([x async for x in it]) <= 8 + 2


def test_the_example_writes_every_document_that_is_long_enough(cluster, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "ray_preprocess.py"
    arguments = ["--address", cluster.address, "--folder", tmp_path, "--documents", "500"]
    output = subprocess.check_output([sys.executable, example, *arguments], text=True)
    assert "kept 450 of 500" in output
    records = map(aiodata.parse_single_example, aiodata.read_tfrecord(f"{tmp_path}/train@2"))
    assert sorted(int(r["id"][0]) for r in records) == [n for n in range(500) if n % 50 >= 5]
