"""What the Ray integration decides before it touches a cluster."""

import subprocess
import sys

import pytest

import aiodata
from aiodata import Dataset, ShardingError
from aiodata.integrations.ray import RayExecutor, distribute

heavy = pytest.mark.heavy
numbers = Dataset.range(100)


@heavy
@pytest.mark.parametrize(
    "source",
    [
        lambda: Dataset.from_generator(list, ack=print),
        lambda: aiodata.Inbox(4).dataset(),
        lambda: Dataset.from_iterable(iter([1, 2])),
    ],
)
def test_live_and_one_shot_sources_are_refused(source):
    with pytest.raises(ShardingError, match='map\\(executor="ray"\\)'):
        distribute(source().map(str), 2)


def test_without_ray_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match="pip install ray"):
        numbers.map(str, executor="ray")


@heavy
def test_executors_compare_by_value():
    one, same = (RayExecutor(num_gpus=1, resources={"tpu": 2}) for _ in range(2))
    assert one == same and hash(one) == hash(same) and one != RayExecutor(num_gpus=1)
    assert (str(RayExecutor()), str(one)) == ("ray", "ray(CPU=1, GPU=1, tpu=2)")


@heavy
@pytest.mark.parametrize(
    "make",
    [
        lambda: RayExecutor(num_cpus=-1),
        lambda: RayExecutor(resources=["tpu"]),
        lambda: RayExecutor(start_timeout=0),
        lambda: RayExecutor(actor_options={"lifetime": "detached"}),
        lambda: distribute(numbers, 0),
        lambda: distribute([1], 2),
        lambda: distribute(numbers, 2, executor="ray"),
    ],
)
def test_a_bad_argument_fails_at_the_call(make):
    with pytest.raises((TypeError, ValueError), match="must .* got"):
        make()


@heavy
def test_explain_shows_the_actors_policy_under_options_attached_later():
    ds = distribute(numbers, 2)
    assert "AUTO chose DATA" in ds.explain()
    options = aiodata.Options(deterministic=False)
    options.distribute.auto_shard_policy = "off"
    later = ds.with_options(options)
    assert "deterministic=False" in later.explain() and "OFF" in later.explain()
    assert (ds.cardinality(), later.cardinality()) == (100, 200)
    assert distribute(numbers.with_options(options), 2).explain() == later.explain()


@heavy
def test_a_sharding_fault_is_raised_on_opening():
    with pytest.raises(ShardingError, match="no seed"):
        distribute(numbers.shuffle(10).auto_shard(2, 0), 2).open()
    with pytest.raises(ShardingError, match="keep one auto_shard"):
        distribute(numbers.auto_shard(2, 0), 2).auto_shard(2, 0).open()


@heavy
def test_a_map_that_every_actor_would_repeat_is_pointed_out():
    with pytest.warns(aiodata.AiodataWarning, match="every copy runs stage 'map\\(str\\)'"):
        distribute(numbers.map(str), 2).open()


@heavy
def test_no_cluster_is_started_unasked():
    script = """if True:
        import aiodata
        from aiodata.integrations.ray import distribute
        numbers = aiodata.Dataset.range(3)
        for ds in (distribute(numbers, 2), numbers.map(str, executor="ray")):
            try:
                list(ds)
            except aiodata.WorkerError as error:
                print(error)
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.count("Call ray.init()") == 2
