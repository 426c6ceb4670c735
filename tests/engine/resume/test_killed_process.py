"""examples/resume_after_kill.py, killed at random moments."""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "resume_after_kill.py"


def command(folder, rows):
    return [sys.executable, "-W", "error", EXAMPLE, folder, "--rows", str(rows)]


def run_until_killed(folder, rows, saves, delay):
    """Waits for some new states, so that progress does not depend on the machine's speed."""

    def state():
        return (folder / "state").read_bytes() if (folder / "state").exists() else None

    with subprocess.Popen(command(folder, rows), stdout=subprocess.PIPE, text=True) as job:
        start = int(job.stdout.readline().split()[3])
        for _ in range(saves):
            before = state()
            while state() == before and job.poll() is None:
                time.sleep(0.001)
        time.sleep(delay)
        job.kill()
    return start, job.returncode


@pytest.mark.parametrize(
    ("kills", "rows"), [(2, 3000), pytest.param(50, 30_000, marks=pytest.mark.heavy)]
)
@pytest.mark.timeout(300)
def test_a_process_killed_at_random_moments_ends_with_the_uninterrupted_output(
    tmp_path, kills, rows
):
    whole, broken, chance = tmp_path / "whole", tmp_path / "broken", random.Random(0)
    subprocess.run(command(whole, rows), check=True, capture_output=True)
    runs = [
        run_until_killed(broken, rows, chance.choice([0, 1, 2]), chance.uniform(0, 0.03))
        for _ in range(kills)
    ]
    subprocess.run(command(broken, rows), check=True, capture_output=True)

    assert {code for _, code in runs} == {-signal.SIGKILL}
    assert len({start for start, _ in runs}) > kills // 2
    output = (broken / "output.jsonl").read_text()
    assert output == (whole / "output.jsonl").read_text()
    squares = [x for line in output.splitlines() for x in json.loads(line)]
    assert sorted(squares) == sorted(2 * [x * x for x in range(rows)])
