"""What is left when a worker process or its parent dies, and how workers share the cores.

Set AIODATA_KILLS to the number of random moments for each way to kill a job.
"""

import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from aiodata import Dataset, WorkerError
from aiodata.workers import cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

KILLS = int(os.environ.get("AIODATA_KILLS", "1"))


def members(group):
    """The living processes of a process group."""
    found = []
    for entry in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, its_group = entry.read_text().rpartition(")")[2].split()[:3]
            if int(its_group) == group and state != "Z":
                found.append(int(entry.parent.name))
    return found


def assert_nothing_is_left(job):
    """Memory without a name goes with the last process that holds it."""
    job.wait()
    deadline = time.monotonic() + 15
    while members(job.pid) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert members(job.pid) == []
    assert list(Path("/dev/shm").glob(f"*-{job.pid}-*")) == []


@contextmanager
def started(source, **settings):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    settings |= {"start_new_session": True, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **settings) as job:
        try:
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.timeout(120 + 20 * KILLS)
@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["parent", "group"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("work", ['2, executor="process")', ").batch(2).distribute(2)"])
def test_a_killed_job_leaves_no_process_and_no_shared_memory(kill, name, work):
    source = f"""
        import signal
        import numpy as np
        from aiodata import Dataset

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        table = np.ones(1 << 19)
        ds = Dataset.range(20).map(lambda x: table * x, {work}.repeat()
        print(flush=True)
        for n, _ in enumerate(ds):
            if n == 8:
                print(flush=True)
    """
    moments = random.Random(f"{kill.__name__} {name}")
    for _ in range(KILLS):
        with started(source, stderr=subprocess.PIPE) as job:
            job.stdout.readline()
            if moments.random() < 0.6:  # else the template or the workers are still starting
                job.stdout.readline()
            time.sleep(moments.uniform(0, 0.3))
            kill(job.pid, getattr(signal, name))
            assert_nothing_is_left(job)
            assert b"template.py" not in job.stderr.read()  # only the consumer reports Ctrl-C


def test_a_kill_during_a_long_import_leaves_no_template(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import ctypes, os\n"
        "if os.getpid() != os.getpgrp(): print(flush=True), ctypes.PyDLL(None).sleep(600)\n"
        "def f(x): pass"
    )
    source = f"""
        import sys
        sys.path.append({str(tmp_path)!r})
        import aiodata, slow
        list(aiodata.Dataset.range(1).map(slow.f, executor="process"))
    """
    with started(source) as job:
        job.stdout.readline()
        job.kill()
        assert_nothing_is_left(job)


def test_a_program_that_keeps_its_arrays_to_the_end_exits_quietly():
    source = """
        import os
        import numpy as np
        from aiodata import Dataset

        ds = Dataset.range(9).map(lambda x: np.ones(1 << 18), 2, executor="process")
        os.kept = list(ds), next(unfinished := iter(ds))
    """
    with started(source, stderr=subprocess.PIPE) as job:
        assert (job.stderr.read(), job.wait()) == (b"", 0)
        assert_nothing_is_left(job)  # a killed worker closes its files before it is gone


@pytest.mark.parametrize("size", [3, 5000])
def test_a_batch_after_processes_has_what_it_has_without_them(size):
    def row(n):
        image = np.full(size, n, np.float32)
        extra = {"any": np.int8(n) if n % 7 else np.int64(n), "nested": (np.bool_(n % 2), n)}
        return {"image": image, "label": np.uint8(n), "name": str(n), "tags": [n], **extra}

    ds = Dataset.range(100)
    np.testing.assert_equal(
        found := list(ds.map(row, 2, executor="process").batch(32)), list(ds.map(row).batch(32))
    )
    assert (found[0]["label"].dtype, found[0]["nested"][0].dtype) == (np.uint8, bool)


def test_results_pass_through_no_file_that_a_kill_could_leave():
    names, done = set(), threading.Event()

    def watch():
        while not done.wait(0.0005):
            names.update(Path("/dev/shm").glob(f"*-{os.getpid()}-*"))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    ds = Dataset.range(30).map(lambda x: np.full(1 << 19, x), executor="process")
    ends = [(array[0], array[-1]) for array in ds]
    done.set()
    watcher.join()
    assert ends == [(x, x) for x in range(30)]
    assert names == set()


def test_a_worker_in_a_call_that_holds_the_gil_ends_with_its_parent():
    source = """
        import ctypes
        from aiodata import Dataset

        def call(_):
            print(flush=True)
            ctypes.PyDLL(None).sleep(600)

        list(Dataset.range(1).map(call, executor="process"))
    """
    with started(source) as job:
        job.stdout.readline()
        job.kill()
        assert_nothing_is_left(job)


def test_a_worker_outlives_the_thread_that_opened_its_pipeline():
    ds = Dataset.range(1).map(lambda _: os.getpid(), executor="process")
    assert list(ds) == list(ds)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("fork", ["os", "c"])
def test_a_worker_that_dies_while_its_own_child_lives_is_replaced(fork, tmp_path):
    def call(x):
        import ctypes

        if x == 1 and not (tmp_path / "child").exists():
            if not (child := (os if fork == "os" else ctypes.PyDLL(None)).fork()):
                time.sleep(60)
                os._exit(0)
            (tmp_path / "child").write_text(str(child))
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    try:
        assert list(Dataset.range(3).map(call, executor="process")) == [0, 1, 2]
    finally:
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


@pytest.mark.timeout(30)
def test_a_worker_that_exits_does_not_wait_for_its_threads():
    def call(_):
        threading.Thread(target=time.sleep, args=(600,)).start()
        sys.exit(7)

    with pytest.raises(WorkerError, match="died") as raised:
        list(Dataset.range(1).map(call, executor="process"))
    assert "status 7" in str(raised.value.__cause__)


def test_a_fork_that_returns_from_the_function_does_not_answer_for_the_worker():
    def call(x):
        if x == 0 and (child := os.fork()):
            os.waitpid(child, 0)
        return x

    assert list(Dataset.range(20).map(call, executor="process")) == list(range(20))


def test_workers_share_the_cores_unless_the_user_has_set_their_threads(monkeypatch):
    def threads(_):
        return os.environ.get("OMP_NUM_THREADS")

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(cores, "_machine_cores", lambda: 8)
    ds, half = Dataset.range(2), "4"
    assert set(ds.map(threads, executor="process")) == {None}
    assert set(ds.map(threads, 2, executor="process")) == {half}
    assert set(ds.map(str, executor="process").batch(1).map(threads, executor="process")) == {half}
    with monkeypatch.context() as two_ranks:
        two_ranks.setenv("LOCAL_WORLD_SIZE", "2")
        assert set(ds.map(threads, executor="process")) == {half}
    monkeypatch.setenv("OMP_NUM_THREADS", "77")
    assert set(ds.map(threads, 2, executor="process")) == {"77"}


@pytest.mark.heavy
def test_torch_arrow_and_blas_in_two_workers_use_half_of_the_cores_each(monkeypatch):
    def threads(_):
        import pyarrow
        import threadpoolctl
        import torch

        pools = threadpoolctl.threadpool_info()
        counts = [torch.get_num_threads(), pyarrow.cpu_count()]
        return max(*counts, *(pool["num_threads"] for pool in pools))

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    most = max(Dataset.range(2).map(threads, 2, executor="process"))
    assert most <= (len(os.sched_getaffinity(0)) // 2 or 1)
