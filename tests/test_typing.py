import subprocess
import sys
from pathlib import Path

PROGRAM = """
from typing import TypeGuard, assert_type

import aiodata
from aiodata import Dataset
from aiodata.testing import assert_partition
from aiodata.testing import assert_partitioned  # type: ignore[attr-defined]

def text(n: int) -> str: return str(n)
async def size(s: str) -> float: return len(s)
def maybe(n: int) -> int | None: return n or None
def known(n: int | None) -> TypeGuard[int]: return n is not None
def label(position: int, s: str) -> bytes: return b""

numbers = Dataset.range(3)
assert_type(numbers.map(text), Dataset[str])
assert_type(numbers.map(text).map(size, 4, window=8), Dataset[float])
assert_type(numbers.map(lambda n: [n]), Dataset[list[int]])
assert_type(numbers.map(aiodata.stateless(text)), Dataset[str])
assert_type(numbers.map(text).filter(lambda s: s.isdigit()), Dataset[str])
assert_type(numbers.map(maybe).filter(known), Dataset[int])
assert_type(numbers.map(text).enumerate().map(label), Dataset[bytes])
assert_type(aiodata.read_lines("x").shuffle(3).prefetch(1), Dataset[str])
numbers.map(size)  # type: ignore[arg-type]

async def main() -> None:
    await assert_partition(numbers, "2")  # type: ignore[arg-type]
    async for element in numbers.map(text):
        assert_type(element, str)
"""


def test_mypy_follows_the_element_type_through_map_and_filter(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", program]
    root = Path(__file__).parents[1]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
