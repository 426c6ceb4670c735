"""Workers are forked from a process that has imported their modules, where that is safe."""

import importlib
import os
import sys

import pytest

from aiodata.workers import processes
from aiodata.workers.shipment import Shipment
from support.workers import Worker

pytestmark = pytest.mark.skipif(not processes.USES_TEMPLATE, reason="needs Linux")


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes and imports a module, which knows which process imported it."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def make(source, name=f"module_of_{tmp_path.name}"):
        (tmp_path / f"{name}.py").write_text(f"import os\nIMPORTER = os.getpid()\n{source}")
        names.append(name)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    while processes._idle:
        processes._idle.pop().end()
    yield make
    for name in names:
        sys.modules.pop(name, None)


def serve(connection, shipment):
    fn = shipment.open()
    while connection.receive_blocking():
        connection.send_blocking(fn())


async def ask(worker):
    await worker.send(True)
    return await worker.receive()


async def in_two_workers(fn):
    shipment = Shipment(fn)
    async with Worker(serve, shipment) as one, Worker(serve, shipment) as other:
        return [await ask(one), await ask(other)]


async def test_a_module_is_imported_once_for_all_workers(module, tmp_path):
    log = f"os.open({str(tmp_path / 'log')!r}, os.O_WRONLY | os.O_CREAT | os.O_APPEND)"
    own = module(f"import numpy\nlog = {log}\ndef f(): return IMPORTER == os.getppid()")
    os.close(own.log)
    assert await in_two_workers(own.f) == [True, True]


async def test_a_file_that_a_module_opens_is_each_workers_own(module):
    module("", "harmless")
    own = module(
        "import harmless\n"
        "file = os.open(__file__, os.O_RDONLY)\n"
        "def f(): return os.read(file, 6), harmless.IMPORTER == os.getppid()"
    )
    os.close(own.file)
    assert await in_two_workers(own.f) == [(b"import", True)] * 2


async def test_a_thread_that_a_module_starts_runs_in_each_worker(module):
    own = module(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "(pool := ThreadPoolExecutor(1)).submit(int).result()\n"
        "def f(): return pool.submit(int, '7').result(30)"
    )
    own.pool.shutdown()
    assert await in_two_workers(own.f) == [7, 7]


async def test_edited_code_reaches_new_workers_while_old_ones_go_on(module):
    async with Worker(serve, Shipment(module("def f(): return 'old'").f)) as old:
        assert await ask(old) == "old"
        assert await in_two_workers(module("def f(): return 'newer'").f) == ["newer"] * 2
        assert await ask(old) == "old"


async def test_a_module_that_fails_in_a_worker_gives_its_own_error(module):
    own = module(f"assert IMPORTER == {os.getpid()}, 'not here'\ndef f(): pass")
    with pytest.raises(AssertionError, match="not here"):
        await in_two_workers(own.f)


@pytest.mark.heavy
async def test_torch_is_imported_once_and_its_threads_work_in_a_worker(module):
    own = module(
        "import torch\n"
        "def f():\n"
        "    return IMPORTER == os.getppid(), torch.ones(1 << 22).sum().item()"
    )
    own.f()  # this process has OpenMP's threads now, and could not be forked safely
    assert await in_two_workers(own.f) == [(True, 1 << 22)] * 2


@pytest.mark.heavy
async def test_a_module_that_has_started_openmp_does_not_hang_its_workers(module):
    own = module("import torch\ndef f(): return torch.ones(1 << 22).sum().item()\nf()")
    assert await in_two_workers(own.f) == [1 << 22] * 2
