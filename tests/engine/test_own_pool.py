"""A user's process pool, with the functions in the program's `__main__`."""

import subprocess
import sys

import pytest

MODULE = """
model = None

def load():
    global model
    model = "of the initializer"

def predict(x):
    return model
"""

PROGRAM = """
import contextlib, multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
from aiodata import Dataset
import models

def load():
    return contextlib.nullcontext("of the resource")

def predict(x, model):
    return model, models.predict(x), scale * x

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with ProcessPoolExecutor(1, context, models.load) as pool:
        for scale in (2, 3):
            print(*Dataset.range(1, 2).map(predict, executor=pool, resource=load))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_a_function_sees_its_resource_the_workers_modules_and_the_scripts_globals(method, tmp_path):
    (tmp_path / "models.py").write_text(MODULE)
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, program, method]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [
        str(("of the resource", "of the initializer", scale)) for scale in (2, 3)
    ]
