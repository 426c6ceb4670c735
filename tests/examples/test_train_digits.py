import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"


def test_the_demo_sees_every_training_digit_each_epoch_and_learns_them(tmp_path):
    result = subprocess.run(
        [sys.executable, "-W", "error", EXAMPLE, "--epochs", "8"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert f"Trained on {8 * 1437:,} examples" in result.stdout
    assert "360/360" in result.stderr  # the bar knows its total
    accuracy = re.search(r"Held-out accuracy: ([\d.]+)% of 360 digits", result.stdout)
    assert float(accuracy[1]) >= 90
    assert list(tmp_path.iterdir()) == []
