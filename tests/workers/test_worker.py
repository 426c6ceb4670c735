"""Starting a function in a process, talking to it, and learning how it ends."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import anyio
import numpy as np
import pytest

from aiodata.workers import cores, memory, processes
from aiodata.workers.errors import ConnectionClosed, WorkerDied
from aiodata.workers.shipment import Shipment
from support.loops import on_every_loop
from support.workers import Worker

linux = pytest.mark.skipif(not processes.USES_TEMPLATE, reason="needs a template")


@pytest.fixture(params=["native", "portable"])
def way(request, monkeypatch):
    """Without Linux there is neither a template nor shared memory."""
    if request.param == "portable":
        monkeypatch.setattr(processes, "USES_TEMPLATE", False)
        monkeypatch.setattr(memory, "IS_AVAILABLE", False)
        monkeypatch.setenv("PORTABLE_THREADS", "1")  # so that no idle process is taken


def apply(connection, shipment):
    fn = shipment.open()
    while True:
        connection.send_blocking(fn(connection.receive_blocking()))


async def apply_later(connection, shipment):
    fn = shipment.open()
    while True:
        await connection.send(fn(await connection.receive()))


async def ask(worker, message=None):
    await worker.send(message)
    return await worker.receive()


@on_every_loop
@pytest.mark.parametrize("serve", [apply, apply_later])
async def test_messages_of_any_size_go_both_ways(serve, way, no_leaks):
    table = np.arange(50_000)
    async with Worker(serve, Shipment(lambda x: (x, int(table[-1])))) as worker:
        for message in [None, "text", b"x" * 100_000, [*range(400_000)]]:
            assert await ask(worker, message) == (message, 49_999)
        array, _ = await ask(worker, np.arange(1_500_000))
        assert (array == np.arange(1_500_000)).all()


async def test_arrays_of_every_layout_arrive_equal_and_writable(way):
    square = np.arange(90_000).reshape(300, 300)
    arrays = [square, square.T, square[::-1, ::2], square[:2].T, square[:0], np.array(3.0)]
    arrays += [np.frombuffer(bytes(size), np.uint8) for size in (9, 90_000)]
    arrays += [square.astype(kind) for kind in ("M8[s]", ">f4", "U6", object, "i4,f8", bool)]
    async with Worker(apply, Shipment(lambda x: x)) as worker:
        for found, array in zip(await ask(worker, arrays), arrays, strict=True):
            assert found.dtype == array.dtype and np.array_equal(found, array)
            assert found.flags.writeable and found.flags.aligned


@on_every_loop
async def test_a_cancelled_receive_loses_nothing():
    def stream(connection, _):
        for n in range(60):
            connection.send_blocking([n] * (700_000 if n % 20 == 0 else 1))

    found = []
    async with Worker(stream, Shipment(None)) as worker:
        while len(found) < 60:
            with anyio.move_on_after(0.001):
                found.append((await worker.receive())[0])
    assert found == list(range(60))


unpickling = []  # for each call of `hold`: the event that ends it


def hold():
    unpickling.append(may_end := threading.Event())
    return may_end.wait(5)


class SlowToArrive:
    def __reduce__(self):
        return hold, ()


async def test_a_cancelled_receive_neither_waits_for_unpickling_nor_repeats_it():
    async with Worker(apply, Shipment(lambda _: (SlowToArrive(), bytes(2 << 20)))) as worker:
        await worker.send(None)
        while not unpickling:
            with anyio.move_on_after(0.01):
                await worker.receive()
                pytest.fail("it waited")
        unpickling.pop().set()
        assert (await worker.receive())[0] is True
    assert not unpickling


@on_every_loop
@pytest.mark.parametrize(
    ("end", "error", "text"),
    [
        (lambda: None, ConnectionClosed, "returned"),
        (lambda: open("/no/such"), FileNotFoundError, "/no/such"),  # noqa: SIM115
        (lambda: os._exit(3), WorkerDied, "status 3"),
    ],
    ids=["returns", "raises", "dies"],
)
async def test_the_end_comes_after_the_last_message(end, error, text):
    def serve(connection, shipment):
        connection.send_blocking(np.ones(10_000))
        shipment.open()()

    async with Worker(serve, Shipment(end)) as worker:
        last = await worker.receive()
        for _ in range(2):
            with pytest.raises(error, match=text):
                await ask(worker)
    assert last.sum() == 10_000


async def test_a_message_that_cannot_be_loaded_spoils_no_other():
    class Broken:
        def __reduce__(self):
            return int, ("no number",)

    async with Worker(apply, Shipment(lambda x: x or Broken())) as worker:
        with pytest.raises(ValueError, match="no number"):
            await ask(worker, 0)
        assert await ask(worker, 1) == 1


async def test_a_kill_from_any_thread_is_a_death(way):
    async with Worker(apply, Shipment(abs)) as worker:
        await ask(worker, 1)
        threading.Thread(target=worker.kill).start()
        with pytest.raises(WorkerDied):
            await worker.receive()


async def test_a_function_that_ignores_the_stop_is_killed(way):
    async with Worker(apply, Shipment(time.sleep)) as worker:
        await ask(worker, 0)
        pid = worker.pid
        await worker.send(600)
        worker.stop(0.01)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_a_process_is_used_again_in_the_present_surroundings(way, tmp_path, monkeypatch):
    shipment = Shipment(lambda _: (os.getpid(), os.getcwd(), os.environ.get("MARK"), sys.path[0]))
    async with Worker(apply, shipment) as worker:
        pid, *_ = await ask(worker)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MARK", "set")
    monkeypatch.syspath_prepend(tmp_path)
    async with Worker(apply, shipment) as again, Worker(apply, shipment) as new:
        assert await ask(again) == (pid, str(tmp_path), "set", str(tmp_path))
        assert (await ask(new))[1:] == (str(tmp_path), "set", str(tmp_path))


@linux
async def test_an_idle_worker_and_its_template_never_wake():
    def wakes():
        text = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return [line for line in text.splitlines() if "ctxt_switches" in line]

    async with Worker(apply_later, Shipment(lambda _: (os.getpid(), os.getppid()))) as worker:
        pids, before = await ask(worker), None
        with anyio.fail_after(20):
            while before != (before := wakes()):
                await anyio.sleep(0.3)


@linux
async def test_workers_end_with_a_killed_template_and_a_new_one_starts():
    shipment = Shipment(lambda _: os.getppid())
    async with Worker(apply, shipment) as worker:
        os.kill(template := await ask(worker), signal.SIGKILL)
        with pytest.raises(WorkerDied):
            await worker.receive()
    async with Worker(apply, shipment) as worker:
        assert await ask(worker) != template


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({}, 8),
    ],
)
def test_cores_follow_a_containers_quota(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(cores, "_machine_cores", cores._machine_cores.__wrapped__)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert cores.usable_cores() == expected
    assert cores.threads_each(2, ranks=2) == (expected // 4 or 1)
