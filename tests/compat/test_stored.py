"""What the releases stored opens, whole, and their seeds give the same sequences."""

import pickle
from collections import Counter
from pathlib import Path

import pytest
from compat import pipelines
from compat.changes import CHANGED
from compat.pipelines import LATEST, NAMES, RELEASES, build, plain, rest

from aiodata import Dataset

pytestmark = pytest.mark.filterwarnings("ignore::aiodata.AiodataWarning")

KEPT = [(release, name) for release in RELEASES for name in NAMES[release] if name not in CHANGED]
every_pipeline = pytest.mark.parametrize(("release", "name"), KEPT)
every_release = pytest.mark.parametrize("release", RELEASES)


def files_in(folder):
    return {path: path.stat().st_ino for path in Path(folder).rglob("*")}


def leaves(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [value]


def includes(today, old):
    """Whether two plain values are equal, but for fields that a class has gained."""
    if isinstance(old, dict):
        return all(key in today and includes(today[key], item) for key, item in old.items())
    if isinstance(old, list):
        return len(today) == len(old) and all(map(includes, today, old))
    return today == old


@pytest.mark.parametrize("name", [name for release, name in KEPT if release == LATEST])
async def test_a_pipeline_gives_the_released_sequence(released, name):
    expected = released(LATEST)["pipelines"][name]
    for epoch, elements in zip((0, 3), expected["epochs"], strict=False):
        assert await rest(build(name), epoch=epoch) == elements
    assert [await rest(build(name, 2, index)) for index in range(2)] == expected["shares"]


@every_pipeline
async def test_checkpoints_resume_where_they_were_taken(released, release, name):
    expected = released(release)["pipelines"][name]
    for case in expected["checkpoints"]:
        assert await rest(build(name), resume=bytes.fromhex(case["state"])) == case["rest"]

    for case in expected["worker checkpoints"]:
        states, workers = [bytes.fromhex(state) for state in case["states"]], len(case["shares"])
        shares = [await rest(build(name, workers, i), resume=states) for i in range(workers)]
        if workers == len(states):
            assert shares == case["shares"]
        else:  # Which new worker gets an element is not promised.
            assert Counter(leaves(shares)) == Counter(leaves(case["shares"]))


@every_pipeline
async def test_caches_and_snapshots_are_read_and_not_filled_again(released, release, name):
    expected, folder = released(release)["pipelines"][name], f"stored/{name}"
    elements, before = expected["epochs"][0], files_in(folder)
    assert await rest(build(name).cache(f"{folder}/cache")) == elements
    assert await rest(build(name).snapshot(f"{folder}/snapshot")) == elements
    assert await rest(build(name, 2, 1).snapshot(f"{folder}/snapshot")) == expected["shares"][1]
    for state in map(bytes.fromhex, expected["in cache"]):
        assert await rest(build(name).cache(f"{folder}/cache"), resume=state) == elements[2:]
    assert files_in(folder) == before


@every_release
@pytest.mark.parametrize("method", ["cache", "snapshot"])
async def test_a_cache_after_functions_that_count_their_calls_is_read(released, release, method):
    released(release)
    calls, before = [], files_in("counting")
    ds = getattr(pipelines.counting(calls), method)(f"counting/{method}")
    assert await rest(ds) == list(range(pipelines.SIZE))
    assert calls == []
    assert files_in("counting") == before


@every_pipeline
async def test_saved_datasets_load(released, release, name):
    expected = released(release)["pipelines"][name]["epochs"][0]
    assert await rest(Dataset.load(f"stored/{name}/saved")) == expected


@every_pipeline
async def test_a_pickled_dataset_gives_its_elements(released, release, name):
    expected = released(release)["pipelines"][name]
    ds = pickle.loads(bytes.fromhex(expected["pickle"]))
    assert await rest(ds, epoch=0) == expected["epochs"][0]


@every_release
@pytest.mark.parametrize("kind", ["values", "pickled values"])
async def test_instances_of_our_own_classes_load(released, release, kind, subtests):
    for name, expected in released(release)[kind].items():
        with subtests.test(name):
            loaded = Dataset.load(f"values/{name}", allow_pickle=kind == "pickled values")
            value = plain(await loaded.get_single_element())
            assert includes(value, expected), value


@pytest.mark.parametrize("kind", pipelines.ROLLED)
async def test_a_rolling_job_goes_on_and_a_finished_one_is_kept(released, kind):
    rows = released(LATEST)["rolled"][kind]
    parts = {path: inode for path, inode in files_in("unfinished").items() if path.name[0] != "."}
    assert f"{kind}-00000000" in {path.name for path in parts}
    assert await pipelines.roll(kind, "unfinished") == rows
    assert parts.items() <= files_in("unfinished").items()

    before = files_in("finished")
    assert await pipelines.roll(kind, "finished") == rows
    assert files_in("finished") == before


async def test_a_service_adds_to_its_parts(released):
    released(LATEST)
    assert await pipelines.roll("lines", "live", pipelines.messages(3)) == ["1", "2", "3"]


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated", "ignore:.*fork")
@every_release
@pytest.mark.parametrize("workers", [0, 2])
def test_the_state_of_a_torch_dataset_resumes(released, release, workers):
    expected = released(release, "torch")["loaders"][str(workers)]
    loader = pipelines.torch_loader(workers)
    loader.load_state_dict(pickle.loads(bytes.fromhex(expected["state"])))
    assert list(loader) == expected["rest"]


@pytest.mark.heavy
def test_pickled_datasets_of_the_adapters_give_their_elements(released):
    pickles = released(LATEST, "adapters")["pickles"]
    rows = [[int(row["x"]) for row in pickle.loads(bytes.fromhex(each))] for each in pickles]
    assert rows == [[1, 2, 3]] * 3
