import sys
from pathlib import Path

import pytest

MODULE = """
import asyncio
from aiodata import Dataset

async def fetch(x):
    await asyncio.sleep(0.01)
    return x

slow = Dataset.range(10).map(fetch)
endless = Dataset.counter()
broken = Dataset.range(3).map(lambda x: 1 // (2 - x), name="divide")
acknowledged = []

def make():
    return slow

async def queue():
    return Dataset.from_generator(lambda: range(5), ack=acknowledged.extend)
"""


@pytest.fixture(autouse=True)
def module(cli):
    Path("my_pipelines.py").write_text(MODULE)
    yield
    sys.modules.pop("my_pipelines", None)


@pytest.mark.parametrize(
    "target", ["my_pipelines:slow", "my_pipelines:make", "my_pipelines.py:slow"]
)
def test_profile_prints_the_table_and_writes_the_page(cli, target):
    lines = cli("profile", target, "--html", "page.html").lines
    assert lines[-1].startswith("Bottleneck: map(fetch). ")
    assert "Bottleneck: map(fetch)" in Path("page.html").read_text()


@pytest.mark.parametrize("limit", [["--seconds", 0.1], ["-n", 8], ["-n", 8, "--background"]])
def test_an_endless_dataset_is_stopped(cli, limit):
    lines = cli("profile", "my_pipelines:endless", "--step", 0.01, *limit).lines
    assert lines[-1].startswith("Bottleneck: consumer. ")


def test_profiling_acknowledges_nothing(cli):
    assert cli("profile", "my_pipelines:queue").lines[-2].startswith("5 elements in ")
    assert sys.modules["my_pipelines"].acknowledged == []


def test_a_failure_names_its_stage_after_the_figures_so_far(cli):
    result = cli("profile", "my_pipelines:broken", status=1)
    assert result.err.startswith("aiodata: ZeroDivisionError: ")
    assert "raised in stage 'divide'" in result.err and result.err.count("\n") == 1
    assert any(line.startswith("2 elements in ") for line in result.lines)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["my_pipelines"], 2, "module:name"),
        (["my_pipelines:slwo"], 2, "its datasets are slow, endless, broken"),
        (["my_pipelines:acknowledged"], 2, "must be a Dataset"),
        (["no_such_module:x"], 1, "No module named 'no_such_module'"),
        (["missing.py:x"], 2, "missing.py: No such file"),
        (["my_pipelines:slow", "--html", "no/page.html"], 2, "the folder no"),
        (["my_pipelines:slow", "--seconds", "nan"], 2, "a positive number"),
    ],
)
def test_a_mistake_gives_one_line(cli, arguments, status, words):
    assert words in cli("profile", *arguments, status=status).err
