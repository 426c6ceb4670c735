"""A user's process pool, with the functions in the program's `__main__`."""

import subprocess
import sys

import pytest

PROGRAM = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
from aiodata import Dataset

model, scale, parts = None, 1, {}

def load():
    global model
    model = "loaded"
    parts["head"] = "ready"

def predict(x):
    return model, parts.get("head"), scale * x

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with ProcessPoolExecutor(1, context, load) as pool:
        for scale in (2, 3):
            for fn in (predict, lambda x: predict(x)):
                print(list(Dataset.range(1, 2).map(fn, executor=pool)))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_functions_see_what_the_initializer_set_and_the_parents_other_globals(method, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, program, method]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [str([("loaded", "ready", scale)]) for scale in (2, 2, 3, 3)]


def test_an_object_that_the_initializer_only_reads_comes_from_the_parent(tmp_path):
    source = PROGRAM.replace('parts["head"] = "ready"', "len(parts)")
    source = source.replace("    context =", '    parts["head"] = "later"\n    context =')
    (program := tmp_path / "program.py").write_text(source)
    command = [sys.executable, program, "spawn"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.count("'later'") == 4
