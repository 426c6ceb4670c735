"""examples/train_speech.py, on the clips that it makes up."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_speech.py"
STEP = re.compile(r"Step (\d+): loss ([\d.]+), clips (\w+), ([\d.]+) s, (\d+)% sound")


def run(folder, *settings, killed_at=None):
    command = [sys.executable, EXAMPLE, folder, "--save-every=10", *settings]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = ""
        for line in process.stdout:
            output += line
            if line.startswith(f"Step {killed_at}:"):
                process.kill()
    assert (process.returncode == 0) == (killed_at is None)
    return output


def steps_in(output):
    return {int(step): rest for step, *rest in STEP.findall(output)}


def test_a_killed_run_goes_on_with_the_same_steps_on_other_workers(tmp_path):
    killed = run(tmp_path, "--steps=100000", "--workers=2", killed_at=33)
    steps, clips = f"--steps={max(steps_in(killed)) + 60}", f"--manifest={tmp_path}/clips.jsonl"
    resumed = run(tmp_path, steps, "--workers=1")
    whole = run(tmp_path / "whole", steps, clips)

    assert min(steps_in(resumed)) > 30
    assert steps_in(killed) | steps_in(resumed) == steps_in(whole)
    assert resumed.splitlines()[-1] == whole.splitlines()[-1]
    assert float(whole.split("Held-out loss")[1]) < float(steps_in(whole)[1][0]) / 10
    assert max(float(seconds) for _, _, seconds, _ in steps_in(whole).values()) <= 15
    shares = [int(share) for *_, share in steps_in(whole).values()]
    assert sum(shares) / len(shares) > 85
    sizes = [int(size.replace(",", "")) for size in re.findall(r"with ([\d,]+) bytes", whole)]
    assert max(sizes) < 50_000  # One batch of sound is 960,000.
