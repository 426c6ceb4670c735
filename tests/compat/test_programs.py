"""A program written against the release keeps working, and its seeds give the same sequences."""

import json

import pytest
from compat import interface
from compat.pipelines import NAMES, build, rest


def test_released_names_and_arguments_still_work(released):
    today = interface.of_modules(interface.LIGHT_MODULES)
    assert list(interface.breaks(released["interface"], today)) == []


@pytest.mark.heavy
def test_released_names_and_arguments_of_torch_and_ray_still_work(run_release):
    old = json.loads(run_release("interface", *interface.HEAVY_MODULES))
    assert list(interface.breaks(old, interface.of_modules(interface.HEAVY_MODULES))) == []


def test_released_commands_and_flags_still_work(released):
    assert list(interface.breaks(released["commands"], interface.of_commands())) == []


@pytest.mark.parametrize(
    ("function", "problems"),
    [
        (lambda a, b=1, extra=0, *, c=2, d=3: None, []),
        (lambda a, b=1, **settings: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, b=5, *, c=2: None, ["the default of b was 1, and is 5"]),
        (lambda a, b=1, *, c=2, d: None, ["d is new, and has no default"]),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(function, problems):
    old = interface._describe("f", lambda a, b=1, *, c=2: None)
    found = interface.breaks(old, interface._describe("f", function))
    assert list(found) == [f"f: {problem}" for problem in problems]


def test_every_released_stage_and_reader_has_a_pipeline(released):
    paths = [path.split(".") for path in released["interface"]]
    methods = {path[2] for path in paths if path[1] == "Dataset" and len(path) == 3}
    readers = {path[1] for path in paths if path[1].startswith("read_")}
    in_every_test = {"auto_shard", "open", "save", "snapshot"}
    not_stages = {"__aiter__", "__iter__", "apply", "cardinality", "explain", "options"}
    not_stages |= {"get_single_element", "open_sync", "reduce", "to_list"}
    assert (methods | readers) - {name.split()[0] for name in NAMES} == in_every_test | not_stages


@pytest.mark.parametrize("name", NAMES)
async def test_a_pipeline_gives_the_released_sequence(released, name):
    expected = released["pipelines"][name]
    for epoch, elements in zip((0, 3), expected["epochs"], strict=False):
        assert await rest(build(name), epoch=epoch) == elements
    assert [await rest(build(name, 2, index)) for index in range(2)] == expected["shares"]
