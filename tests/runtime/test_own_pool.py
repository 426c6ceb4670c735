"""A user's process pool, with the functions in the program's `__main__`."""

import subprocess
import sys

import pytest

PROGRAM = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
from aiodata import Dataset

model = None

def load():
    global model
    model = "loaded"

def predict(_):
    return model

class Counter:
    calls = 0
    def __call__(self, _):
        self.calls += 1
        return self.calls

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    setting = "set by the parent"

    def guarded(_):
        return setting

    with ProcessPoolExecutor(1, context, load) as pool:
        for fn in (predict, guarded, lambda x: x, Counter()):
            print(list(Dataset.range(3).map(fn, executor=pool)))
    with ProcessPoolExecutor(1, context) as pool:
        model = setting
        print(list(Dataset.range(3).map(predict, executor=pool)))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_functions_see_what_the_initializer_set_and_keep_their_state(method, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, program, method]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    from_parent = ["set by the parent"] * 3
    expected = [["loaded"] * 3, from_parent, [0, 1, 2], [1, 2, 3], from_parent]
    assert printed.splitlines() == [*map(str, expected)]
