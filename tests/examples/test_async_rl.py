"""examples/async_rl.py, killed at random moments and resumed on another number of workers."""

import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "async_rl.py"


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("kills", "prompts"), [(1, 150), pytest.param(20, 1500, marks=pytest.mark.heavy)]
)
def test_every_prompt_is_trained_on_once_in_a_whole_and_fresh_group(tmp_path, kills, prompts):
    def command(workers):
        options = f"--prompts {prompts} --workers {workers} --slowest 0.3".split()
        return [sys.executable, "-W", "error", EXAMPLE, tmp_path, *options]

    chance = random.Random(0)
    for kill in range(kills):
        with subprocess.Popen(
            command(2 if kill <= kills // 2 else 3), stdout=subprocess.PIPE
        ) as job:
            for _ in range(chance.randint(1, 3)):
                assert job.stdout.readline().startswith(b"step")
            time.sleep(chance.uniform(0, 0.03))
            job.kill()
        assert job.returncode == -signal.SIGKILL
    subprocess.run(command(3), check=True, stdout=subprocess.DEVNULL)

    with closing(sqlite3.connect(tmp_path / "run.db")) as database:
        rows = database.execute("select prompt, rollouts, staleness, reward from trained")
        trained, sizes, staleness, rewards = zip(*rows, strict=True)
    assert sorted(trained) == list(range(prompts))
    assert set(sizes) == {4}
    assert min(staleness) >= 0 and 1 <= max(staleness) <= 4
    assert sum(rewards[-40:]) > sum(rewards[:40])
