"""Arrays arrive in shared memory, which is used again but never under what is kept."""

import os
import random
import warnings
from pathlib import Path

import numpy as np
import pytest

from aiodata.elements.allocator import allocating_with, placed_stack
from aiodata.workers import memory
from aiodata.workers.shipment import Shipment
from support.workers import Worker

pytestmark = pytest.mark.skipif(not memory.IS_AVAILABLE, reason="needs Linux")

MIB = 1 << 20


def serve(connection, shipment):
    make = shipment.open()
    while True:
        connection.send_blocking(make(connection, *connection.receive_blocking()))


def filled(_, size, value):
    return np.full(size, value, np.uint8)


class Source:
    def __init__(self, make=filled):
        self.worker = Worker(serve, Shipment(make))
        self.worker.start()

    def __call__(self, *request):
        self.worker.post(request)
        return self.worker.receive_blocking()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.worker.stop()


def mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line.split() for line in lines if "memfd:aiodata" in line]


def file_under(array):
    """A descriptor of the shared memory that the array lies in."""
    for span, _, _, _, inode, *_ in mappings():
        start, end = (int(text, 16) for text in span.split("-"))
        if start <= array.ctypes.data < end:
            files = [path for path in Path("/proc/self/fd").iterdir() if path.is_file()]
            return open(next(path for path in files if path.stat().st_ino == int(inode)), "rb")
    raise AssertionError("the array is not in shared memory")


def stored(file):
    return os.fstat(file.fileno()).st_blocks * 512


def test_a_few_blocks_serve_any_number_of_messages():
    with Source() as ask, file_under(ask(MIB, 0)) as file:
        assert len({ask(MIB - n, n).ctypes.data for n in range(100)}) == 1
        assert stored(file) == MIB


def test_no_kind_of_view_is_ever_overwritten():
    views = [
        lambda array: array,
        lambda array: array[5:][::2],
        lambda array: np.frombuffer(array[1:].data, np.uint8),
        np.from_dlpack,
        lambda array: memoryview(array)[3:],
    ]
    chance, kept = random.Random(0), []
    with Source() as ask:
        for n in range(600):
            array = ask(chance.choice([20_000, 70_000, 300_000]), n % 251)
            if chance.random() < 0.3:
                kept.append((chance.choice(views)(array), n % 251))
            if kept and chance.random() < 0.2:
                view, value = kept.pop(chance.randrange(len(kept)))
                assert (np.asarray(view) == value).all()
    assert kept and all((np.asarray(view) == value).all() for view, value in kept)


def test_thousands_of_kept_arrays_take_few_descriptors_and_mappings():
    descriptors, mapped = len(os.listdir("/proc/self/fd")), len(mappings())
    with Source(lambda _, n: [np.full(20_000, n, np.uint8) for _ in range(500)]) as ask:
        kept = [array for n in range(10) for array in ask(n)]
        with file_under(kept[0]) as file:
            assert stored(file) < 1.25 * 20_000 * len(kept)
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2  # an idle process, and its template
    assert len(mappings()) <= mapped + 3
    assert [array[-1] for array in kept[::500]] == list(range(10))
    del kept
    assert len(mappings()) <= mapped


def test_after_the_end_only_what_is_kept_takes_memory():
    with Source(lambda _: {"image": np.ones(4 * MIB, np.uint8), "label": np.ones(8192)}) as ask:
        labels = [ask()["label"] for _ in range(3)]
        file = file_under(labels[0])
    with file:
        assert stored(file) == 3 * 65536
        labels[0] += 1
        del labels[1:]
        assert stored(file) == 65536 and (labels[0] == 2).all()


def test_memory_that_was_kept_and_dropped_is_freed_while_the_worker_runs(monkeypatch):
    def make(*request):
        memory._WARM_SECONDS, before = 0, memory._WARM_SECONDS
        return filled(*request), before

    with Source(make) as ask:
        kept = [ask(2 * MIB, 0)[0] for _ in range(40)]
        blocks = [memory.block_at(array.ctypes.data) for array in kept]
        with file_under(kept[0]) as file:
            kept.clear()
            last, _ = ask(2 * MIB, 7)
            assert stored(file) == 34 * MIB and (last == 7).all()
            assert sum(block.retired.done() for block in blocks) == 40 - 17
        ask.worker.kill()  # it has the changed setting
    assert all(block.retired.done() for block in blocks)


def test_an_array_from_the_allocator_is_handed_over_once_and_not_copied():
    def make(connection, held=[]):  # noqa: B006
        if not held:
            held.append(np.ndarray(MIB, np.uint8, connection.allocate(MIB)))
            held[0][:] = 1
        return held[0], held[0][: MIB // 8]

    with Source(make) as ask:
        first, _ = ask()
        with file_under(first) as file:
            assert stored(file) == MIB + MIB // 8
        second, part = ask()
        first += 1
        assert (second == 1).all() and (part == 1).all()
        del first, second  # the worker still has the first
        assert all((ask()[0] == 2).all() for _ in range(3))


@pytest.mark.parametrize("when", ["open", "closed"])
def test_a_forked_child_has_its_own_copies(when):
    with Source() as ask, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # this process has threads
        changed, dropped = ask(MIB, 1), ask(MIB, 2)
        if when == "closed":
            ask.worker.stop()
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                changed += 1
                del changed
                os.read(reading, 1)
                os._exit(0 if (dropped == 2).all() else 1)
            finally:
                os._exit(2)
        del dropped
        others = [ask(MIB, 3) for _ in range(3 * (when == "open"))]
        os.write(writing, b".")
        assert os.waitpid(child, 0)[1] == 0
        assert (changed == 1).all() and all((other == 3).all() for other in others)
        os.close(reading)
        os.close(writing)


def test_workers_share_a_captured_array_until_they_change_it():
    table = np.ones(8 * MIB, np.uint8)

    def make(_, change):
        table[0] += change
        total, span = int(table.sum()), ""
        for line in Path("/proc/self/smaps").read_text().splitlines():
            span = line if "-" in line.split()[0] else span
            if line.startswith("Anonymous:") and "rw-p" in span and "memfd:aiodata" in span:
                return total - len(table), int(line.split()[1]) * 1024, span.split()[4]
        return None

    shipment = Shipment(make)
    found = []
    for change in (5, 0):
        (worker := Worker(serve, shipment)).start()
        worker.post([change])
        found.append(worker.receive_blocking())
        worker.stop()
    shipment.close()
    assert [change for change, _, _ in found] == [5, 0] and table[0] == 1
    assert found[0][2] == found[1][2] and all(copied < MIB for _, copied, _ in found)


def test_without_room_for_shared_memory_arrays_go_through_the_socket():
    def make(*request):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
        return filled(*request)

    with Source(make) as ask:
        assert (ask(2 * MIB, 9) == 9).all()
        ask.worker.kill()  # it has the limit


def test_an_arrow_buffer_arrives_without_a_copy():
    pa = pytest.importorskip("pyarrow")
    with Source(lambda _: pa.table({"n": np.arange(100_000)})) as ask:
        numbers = ask()["n"].chunk(0).to_numpy()
        file_under(numbers).close()
        assert len(ask()) == 100_000 and numbers[-1] == 99_999


@pytest.mark.heavy
def test_a_tensor_arrives_without_a_copy_and_keeps_its_block():
    import torch

    with Source(lambda _, n: torch.full((100, 1000), n)) as ask:
        row = ask(1)[3]
        file_under(row.numpy()).close()
        assert [ask(n).sum() for n in (2, 3)] == [200_000, 300_000]
        assert row.add_(1).tolist() == [2] * 1000


def test_rows_that_are_alike_are_stacked_straight_into_shared_memory():
    def make(connection, *sizes):
        with allocating_with(connection.allocate):
            return placed_stack([np.full((size, 4), n, np.uint8) for n, size in enumerate(sizes)])

    with Source(make) as ask:
        with file_under(batch := ask(MIB // 8, MIB // 8)) as file:
            assert stored(file) == MIB and batch[:, -1, -1].tolist() == [0, 1]
        assert ask(MIB // 8, 5) is None
