"""The code of the released manual, and its examples, run on today's package.

They come from git with the tests that drove them then, and changes.py has the only edits to them.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from aiohttp.test_utils import TestServer as Server
from compat.changes import CHANGED, CHANGES, UPGRADES
from compat.pipelines import LATEST, NAMES

import aiodata

ROOT = Path(__file__).parents[2]

# Each of these released tests runs a page or an example, and imports only public names.
LIGHT = [
    "test_docs.py -k 'code_runs or pasted or run_again'",
    "testing/test_guide.py",
    "examples/test_train_digits.py",
    "examples/test_async_rl.py",
    "engine/resume/test_killed_process.py",
    "engine/ingestion/test_service.py",
]
HEAVY = [
    "test_docs.py",
    "examples/test_services_guide.py",
    "examples/test_pretrain.py -k killed",
    "integrations/test_rabbitmq.py",
    "integrations/test_torch_ranks.py -k trainer_learns",
    "integrations/test_trainers.py -k '(each_epoch_has or second_epoch) and not unknown'",
]


@pytest.fixture(scope="module")
def release(unpack):
    """All but the package."""
    folder = unpack(LATEST, ".", ":!aiodata", ":!tests/data")
    for _, file, old, new in UPGRADES:
        text = (folder / file).read_text()
        assert old in text, f"{file} of the release does not have {old!r}"
        (folder / file).write_text(text.replace(old, new))
    return folder


async def python(*arguments, cwd):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    done = await anyio.run_process(
        command, cwd=cwd, env=environment, check=False, stderr=subprocess.STDOUT
    )
    assert done.returncode == 0, done.stdout.decode()
    return done.stdout.decode()


def test_the_changelog_has_a_heading_for_each_break():
    text = (ROOT / "CHANGELOG.md").read_text() if CHANGES else ""
    assert {change.heading for change in CHANGES} <= set(re.findall(r"(?m)^#+ (.*)", text))
    assert set(NAMES[LATEST]) >= CHANGED


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("tests", "marks"),
    [(tests, "not heavy") for tests in LIGHT]
    + [pytest.param(tests, "heavy", marks=pytest.mark.heavy) for tests in HEAVY],
)
async def test_the_released_code_runs(release, tests, marks, tmp_path):
    options = ["-q", "-m", marks, "--timeout=600", f"--basetemp={tmp_path}"]
    await python("-m", "pytest", *options, *shlex.split(f"tests/{tests}"), cwd=release)


async def test_the_batch_inference_example_answers_each_prompt(release, tmp_path):
    api = runpy.run_path(release / "examples/toy_api.py")
    api["write_prompts"](tmp_path / "prompts.jsonl", 50)
    async with Server(api["application"](6000, 240_000, 1), host="127.0.0.1") as server:
        options = ["prompts.jsonl", "out", "--rows=20", f"--url={server.make_url('/complete')}"]
        for _ in range(2):
            output = await python(release / "examples/batch_inference.py", *options, cwd=tmp_path)
            assert "Finished: 3 parts" in output
    assert sorted([row["id"] async for row in aiodata.read_parquet(tmp_path / "out")]) == [
        *range(50)
    ]


@pytest.mark.heavy
async def test_the_ray_example_keeps_the_long_documents(release, tmp_path):
    options = ["--address=local", "--folder=.", "--documents=500"]
    output = await python(release / "examples/ray_preprocess.py", *options, cwd=tmp_path)
    assert "kept 450 of 500" in output
