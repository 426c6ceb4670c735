"""What the release stored opens, whole."""

from collections import Counter
from pathlib import Path

import pytest
from compat import pipelines
from compat.pipelines import NAMES, build, plain, rest

from aiodata import Dataset

every_pipeline = pytest.mark.parametrize("name", NAMES)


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


@every_pipeline
async def test_checkpoints_resume_where_they_were_taken(released, name):
    expected = released["pipelines"][name]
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
async def test_caches_and_snapshots_are_read_and_not_filled_again(released, name, caplog):
    expected, folder = released["pipelines"][name], f"stored/{name}"
    elements, before = expected["epochs"][0], files_in(folder)
    assert await rest(build(name).cache(f"{folder}/cache")) == elements
    assert await rest(build(name).snapshot(f"{folder}/snapshot")) == elements
    assert await rest(build(name, 2, 1).snapshot(f"{folder}/snapshot")) == expected["shares"][1]
    for state in map(bytes.fromhex, expected["in cache"]):
        assert await rest(build(name).cache(f"{folder}/cache"), resume=state) == elements[2:]
    assert files_in(folder) == before
    assert "cache" not in caplog.text


@pytest.mark.parametrize("method", ["cache", "snapshot"])
async def test_a_cache_after_functions_that_change_what_they_hold_is_read(released, method, caplog):
    calls, before = [], files_in("counting")
    ds = getattr(pipelines.counting(calls), method)(f"counting/{method}")
    assert await rest(ds) == list(range(pipelines.SIZE))
    assert calls == []
    assert "cannot tell whether it is up to date" in caplog.text
    assert files_in("counting") == before


@every_pipeline
async def test_saved_datasets_load(released, name):
    loaded = Dataset.load(f"stored/{name}/saved")
    assert await rest(loaded) == released["pipelines"][name]["epochs"][0]


@pytest.mark.parametrize("kind", ["values", "pickled values"])
async def test_instances_of_our_own_classes_load(released, kind, subtests):
    for name, expected in released[kind].items():
        with subtests.test(name):
            loaded = Dataset.load(f"values/{name}", allow_pickle=kind == "pickled values")
            value = plain(await loaded.get_single_element())
            assert includes(value, expected), value
