"""An iterator that lives until the interpreter exits goes without a word."""

import subprocess
import sys

import pytest

# Something that keeps the modules alive, as torch does, makes Python clear their globals.
PROGRAM = """
import sys, aiodata
it = aiodata.Dataset.range(3).{opening}
{then}
sys.kept = list(sys.modules.values())
"""


@pytest.mark.parametrize(
    ("opening", "then"),
    [("open_sync()", "next(it); it.close()"), ("open_sync()", "next(it)"), ("open()", "")],
)
def test_an_iterator_in_a_global_is_silent_at_exit(opening, then):
    program = PROGRAM.format(opening=opening, then=then)
    command = [sys.executable, "-c", program]
    ended = subprocess.run(command, capture_output=True, timeout=60, check=False)
    assert (ended.returncode, ended.stderr.decode()) == (0, "")
