"""A user's own pool as the executor of a map."""

import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from multiprocessing import get_context

import pytest

from aiodata import Inbox, WorkerError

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


def read_one_and_shut_down(pool, resource):
    inbox = Inbox(1)
    with inbox.dataset().map(lambda x, _: x, executor=pool, resource=resource).open_sync() as it:
        inbox.put_nowait(1)
        next(it)
        pool.shutdown()


def test_the_resource_of_threads_is_left_though_their_pool_was_shut_down():
    events = []

    @contextmanager
    def resource():
        yield
        events.append("left")

    read_one_and_shut_down(ThreadPoolExecutor(1), resource)
    assert events == ["left"]


def test_a_resource_that_a_process_could_not_leave_is_an_error():
    with pytest.raises(WorkerError, match="could not leave their resource"):
        read_one_and_shut_down(ProcessPoolExecutor(1, get_context("spawn")), nullcontext)
