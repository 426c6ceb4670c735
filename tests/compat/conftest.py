"""Takes the releases from git, and has them store things for today's code to open."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from compat.pipelines import FIRST

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def unpack(tmp_path_factory):
    """Gives a new folder with these paths of a commit."""

    def unpack(commit, *paths):
        command = ["git", "archive", commit, *paths]
        archive = subprocess.run(command, cwd=TESTS.parent, capture_output=True, check=False)
        if archive.returncode:
            pytest.skip(f"this checkout lacks the released commit {commit}")
        folder = tmp_path_factory.mktemp(commit)
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
        return folder

    return unpack


@pytest.fixture(scope="session")
def recording(unpack, tmp_path_factory):
    """Runs record.py on a release, once. Gives the folder that it filled, and what it expects."""

    @functools.cache
    def recording(release, part):
        if release == FIRST:  # That release needs it, and it has no build for every Python.
            pytest.importorskip("google_crc32c")
        code, folder = unpack(release, "aiodata"), tmp_path_factory.mktemp("stored")
        environment = {**os.environ, "PYTHONPATH": f"{code}{os.pathsep}{TESTS}"}
        command = [sys.executable, "-m", "compat.record", release, part]
        subprocess.run(command, cwd=folder, env=environment, check=True)
        expected = json.loads((folder / "expected.json").read_text())
        assert Path(expected["package"]).is_relative_to(code)
        return folder, expected

    return recording


@pytest.fixture
def released(recording, monkeypatch):
    """What a release gave. The test then runs in the folder where that stored things."""

    def released(release, part="light"):
        folder, expected = recording(release, part)
        monkeypatch.chdir(folder)
        return expected

    return released
