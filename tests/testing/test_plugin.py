import os

pytest_plugins = ["pytester"]

SUITE = """
import asyncio, os, threading
import anyio, pytest
from aiodata import Dataset
from aiodata.testing import leaks

KEPT = []
STOP = threading.Event()

@pytest.fixture(autouse=True)
def impatient(request, monkeypatch):
    if "leaks" in request.node.name:
        monkeypatch.setattr(leaks, "_PATIENCE_SECONDS", 0.1)

@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param

def endless():
    return Dataset.counter().map(abs, num_parallel_calls=2).prefetch(2)

@pytest.mark.asyncio
async def test_clean_break(no_leaks):
    async for _ in endless():
        break

@pytest.mark.anyio
async def test_clean_break_on_anyio(no_leaks):
    async for _ in endless():
        break

class TestInClass:
    @pytest.mark.asyncio
    async def test_clean_method(self, no_leaks):
        it = endless().open()
        await anext(it)

def test_clean_sync_break(no_leaks):
    for _ in endless():
        break

def test_clean_idle_processes(no_leaks):
    assert list(Dataset.range(3).map(abs, 1, executor="process")) == [0, 1, 2]

@pytest.mark.asyncio
async def test_leaks_task(no_leaks):
    KEPT.append(asyncio.create_task(asyncio.sleep(100), name="forgotten"))

@pytest.mark.anyio
async def test_leaks_pipeline(no_leaks):
    KEPT.append(Dataset.counter().prefetch(2).open())
    await anext(KEPT[-1])

def test_leaks_thread(no_leaks):
    threading.Thread(target=STOP.wait, name="stray", daemon=True).start()

def test_leaks_file(no_leaks, tmp_path):
    os.open(tmp_path / "unclosed", os.O_CREAT | os.O_WRONLY)

def test_leaks_shared_memory(no_leaks):
    ds = Dataset.counter().map(lambda _: __import__("numpy").zeros(1 << 16), executor="process")
    KEPT.append(ds.open_sync())
    next(KEPT[-1])

def test_late_request_leaks(request):
    request.getfixturevalue("no_leaks")
    threading.Thread(target=STOP.wait, name="late", daemon=True).start()
"""


def test_no_leaks_fails_each_kind_of_leak_and_passes_clean_tests(pytester):
    pytester.makepyfile(SUITE)
    has_shared_memory = hasattr(os, "memfd_create")
    chosen = "test_" if has_shared_memory else "not shared_memory"
    result = pytester.runpytest_subprocess("-k", chosen, "-rfE", timeout=100)
    result.assert_outcomes(passed=7, failed=5 + has_shared_memory, errors=1)
    expected = [
        ("test_late_request_leaks", "thread 'late'"),
        ("test_leaks_task", "task 'forgotten'"),
        ("test_leaks_pipeline?asyncio?", "task 'aiodata host'"),
        ("test_leaks_pipeline?trio?", "task 'aiodata host'"),
        ("test_leaks_thread", "thread 'stray'"),
        ("test_leaks_file", "open file *"),
        *[("test_leaks_shared_memory", "open file /memfd:aiodata*")] * has_shared_memory,
    ]
    result.stdout.fnmatch_lines(
        [line for test, leak in expected for line in (f"_* {test} _*", f"  {leak}")]
    )


WITH_FIXTURES = """
import asyncio, contextlib, threading
import pytest, pytest_asyncio
from aiodata import Dataset, read_lines

KEPT = []

@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param

@pytest.fixture
def ds(tmp_path):
    (tmp_path / "lines").write_text("line\\n" * 1_000_000)
    return read_lines(tmp_path / "lines").map(len, 2).prefetch(2)

@pytest_asyncio.fixture
async def service(ds):
    async with ds.open() as it:
        yield it

@pytest.fixture
async def service_on_anyio(ds, anyio_backend):
    async with ds.open() as it:
        yield it

@pytest.fixture
def blocking(ds):
    with ds.open_sync() as it:
        yield it

@pytest.mark.asyncio
async def test_fixture_first(service, no_leaks):
    await anext(service)

@pytest.mark.asyncio
async def test_fixture_last(no_leaks, blocking, service):
    await anext(service)
    next(blocking)

@pytest.mark.anyio
async def test_on_anyio(no_leaks, service_on_anyio):
    await anext(service_on_anyio)

def test_blocking(blocking, no_leaks):
    next(blocking)

class TestInClass:
    @pytest_asyncio.fixture
    async def stack(self):
        async with contextlib.AsyncExitStack() as self.entered:
            yield

    @pytest.mark.asyncio
    async def test_opened_by_the_test(self, stack, ds, no_leaks):
        await anext(await self.entered.enter_async_context(ds.open()))

@pytest.mark.asyncio
async def test_leaks_task(service, no_leaks):
    await anext(service)
    KEPT.append(asyncio.create_task(asyncio.sleep(100), name="forgotten"))

def test_leaks_thread(blocking, no_leaks):
    threading.Thread(target=threading.Event().wait, name="stray", daemon=True).start()
"""


def test_what_a_fixture_closes_is_no_leak_and_the_rest_still_is(pytester):
    pytester.makepyfile(WITH_FIXTURES)
    result = pytester.runpytest_subprocess(timeout=100)
    result.assert_outcomes(passed=8, errors=2)
    result.stdout.fnmatch_lines(
        ["* test_leaks_task *", "  task 'forgotten'", "* test_leaks_thread *", "  thread 'stray'"]
    )
