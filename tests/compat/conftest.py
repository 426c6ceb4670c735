"""Takes the release from git, and has it store things for today's code to open."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = "1188178"
TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def run_release(tmp_path_factory):
    """Runs a module of this folder on the released package, and gives its output."""
    code = tmp_path_factory.mktemp("release")
    command = ["git", "archive", RELEASE, "aiodata"]
    archive = subprocess.run(command, cwd=TESTS.parent, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the released commit {RELEASE}")
    subprocess.run(["tar", "-x"], cwd=code, input=archive.stdout, check=True)

    def run(module, *arguments, cwd=code):
        environment = {**os.environ, "PYTHONPATH": f"{code}{os.pathsep}{TESTS}"}
        command = [sys.executable, "-m", f"compat.{module}", *arguments]
        return subprocess.check_output(command, cwd=cwd, env=environment)

    run.code = code
    return run


@pytest.fixture(scope="session")
def recording(run_release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    run_release("record", cwd=folder)
    expected = json.loads((folder / "expected.json").read_text())
    assert Path(expected["package"]).is_relative_to(run_release.code)
    return folder, expected


@pytest.fixture
def released(recording, monkeypatch):
    """What the release gave. The test runs in the folder where it stored things."""
    folder, expected = recording
    monkeypatch.chdir(folder)
    return expected
