import asyncio
import functools
import importlib
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import anyio
import anyio.lowlevel
import numpy as np
import pytest

import aiodata
from aiodata import AUTOTUNE, AutotuneOptions, Dataset, Options
from support.loops import on_a_virtual_clock, on_every_loop, until
from support.streams import until_error

EXECUTORS = [None, "thread", "process"]


async def times(factor, x):
    await anyio.lowlevel.checkpoint()
    return factor * x


async def double(x):
    return await times(2, x)


class Doubler:
    async def __call__(self, x):
        return await times(2, x)


@on_every_loop
@pytest.mark.parametrize("calls", [None, 3, AUTOTUNE])
async def test_every_kind_of_function_is_called_and_awaited(calls):
    kinds = [lambda x: 2 * x, double, functools.partial(times, 2), Doubler(), lambda x: times(2, x)]
    for fn in kinds + [aiodata.stateless(kind) for kind in kinds]:
        assert await Dataset.range(4).map(fn, calls).to_list() == [0, 2, 4, 6]


async def test_a_tuple_is_unpacked_only_for_two_required_parameters():
    pairs = Dataset.range(2).enumerate(5)
    assert await pairs.map(lambda a, b: a + b).to_list() == [5, 7]
    assert await pairs.map(lambda pair, extra=0: pair[0] + extra).to_list() == [5, 6]
    assert await pairs.map(sum).to_list() == [5, 7]


async def timeline(**settings):
    start, started, ended = anyio.current_time(), {}, {}

    async def call(x):
        started[x] = anyio.current_time() - start
        await anyio.sleep(1 if x else 10)
        ended[x] = anyio.current_time() - start
        return x

    return await Dataset.range(12).map(call, 4, **settings).to_list(), started, ended


@on_a_virtual_clock
async def test_the_window_caps_what_is_started_behind_a_slow_call():
    found, started, ended = await timeline(window=8)
    assert found == list(range(12))
    assert max(ended[x] for x in range(1, 8)) == pytest.approx(3)
    assert started[8] == pytest.approx(10)


@on_a_virtual_clock
async def test_unordered_gives_the_slow_element_last():
    found, _, _ = await timeline(window=8, deterministic=False)
    assert sorted(found) == list(range(12))
    assert found[-1] == 0


@on_a_virtual_clock
async def test_an_unset_window_widens_to_32_a_call_behind_a_slow_call():
    started = []

    async def call(x):
        started.append(x)
        await anyio.sleep(0.001 if x else 100)

    async with Dataset.counter().map(call, 4).open():
        await anyio.sleep(99)
        assert len(started) == 4 * 32


@on_a_virtual_clock
async def test_an_unset_window_stays_narrow_behind_a_slow_consumer():
    started = []

    async def call(x):
        started.append(x)

    async with Dataset.counter().map(call, 4).open() as it:
        for _ in range(20):
            await anext(it)
            await anyio.sleep(1)
        assert len(started) <= 20 + 4 * 4


@on_every_loop
async def test_the_calls_reach_their_limit_and_never_pass_it():
    inside, most, full = 0, 0, anyio.Event()

    async def call(x):
        nonlocal inside, most
        inside += 1
        most = max(most, inside)
        if inside == 5:
            full.set()
        await full.wait()
        inside -= 1

    await Dataset.range(100).map(call, 5).to_list()
    assert most == 5
    barrier = threading.Barrier(3, timeout=20)
    assert len(await Dataset.range(9).map(lambda _: barrier.wait(), 3).batch(9).to_list()) == 1


@pytest.mark.parametrize("executor", EXECUTORS)
async def test_an_error_comes_after_the_earlier_elements_as_itself(executor):
    ds = Dataset.range(10).map(lambda x: x + 0 // (x - 5), 3, executor=executor).prefetch(4)
    found, error = await until_error(ds, ZeroDivisionError)
    assert found == [0, 1, 2, 3, 4]
    assert f"'map' (created at {__file__}" in error.__notes__[-1]


@pytest.mark.parametrize("stop", [StopIteration, StopAsyncIteration])
@pytest.mark.parametrize("calls", [None, 2])
async def test_stop_iteration_from_a_function_is_an_error(stop, calls):
    def call(x):
        if x == 2:
            raise stop
        return x

    found, error = await until_error(Dataset.range(5).map(call, calls), RuntimeError)
    assert found == [0, 1]
    assert isinstance(error.__cause__, stop)


@on_every_loop
@pytest.mark.parametrize("executor", EXECUTORS)
async def test_one_element_arrives_though_the_source_then_goes_quiet(executor):
    async def source():
        yield 21
        await anyio.sleep_forever()

    ds = Dataset.from_generator(source).map(double, 2, executor=executor).prefetch(4)
    with anyio.fail_after(30):
        async with ds.open() as it:
            assert await anext(it) == 42


async def test_a_function_that_turns_slow_does_not_hold_back_its_chunk():
    received, seen_at_last_call = [], []

    def call(x):
        if x >= 5000:
            time.sleep(0.005)
            seen_at_last_call[:] = received[-1:]
        return x

    async for x in Dataset.range(5040).map(call):
        received.append(x)
    assert seen_at_last_call[0] >= 5030


def die_on_seven(marker):
    def call(x):
        if x == 7 and not (marker and os.path.exists(marker)):
            if marker:
                Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    return call


async def test_a_dead_worker_is_replaced_and_its_elements_run_again(tmp_path):
    ds = Dataset.range(20).map(die_on_seven(str(tmp_path / "died")), 2, executor="process")
    assert await ds.to_list() == list(range(20))
    assert (tmp_path / "died").exists()


async def test_an_element_that_keeps_killing_workers_is_named():
    ds = Dataset.range(20).map(die_on_seven(None), 2, executor="process", name="decode")
    found, error = await until_error(ds, aiodata.WorkerError)
    assert found == list(range(7))
    assert "'decode'" in str(error)
    assert str(error).endswith("element 7")


async def test_what_cannot_cross_between_processes_gives_an_error_in_order():
    def raises(x):
        if x == 2:
            raise ValueError(threading.Lock())
        return x

    def on_processes(ds, fn):
        return ds.map(fn, 1, executor="process")

    found, error = await until_error(on_processes(Dataset.range(5), raises), ValueError)
    assert found == [0, 1]
    assert "in raises" in error.__notes__[0]
    gives_lock = on_processes(Dataset.range(50), lambda x: threading.Lock() if x == 30 else x)
    assert (await until_error(gives_lock, TypeError))[0] == list(range(30))
    takes_lock = on_processes(Dataset.from_iterable([1, threading.Lock()]), str)
    assert (await until_error(takes_lock, Exception))[0] == ["1"]
    event = threading.Event()
    holds_event = on_processes(Dataset.range(2), lambda _: event.set()).ignore_errors()
    assert "cannot be sent" in str((await until_error(holds_event, aiodata.WorkerError))[1])


def test_a_script_needs_no_main_guard_and_gets_its_own_exception_class(tmp_path):
    (script := tmp_path / "script.py").write_text(
        textwrap.dedent(
            """
            from aiodata import Dataset

            class Mine(Exception):
                pass

            def explode(x):
                raise Mine(x)

            try:
                list(Dataset.range(3).map(explode, 2, executor="process"))
            except Mine as error:
                print(error.args, "in explode" in error.__notes__[0])
            """
        )
    )
    command = [sys.executable, "-W", "error", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (result.stdout, result.stderr) == ("(0,) True\n", "")


async def test_large_arrays_come_back_writable_and_leave_no_shared_memory(no_leaks):
    ds = Dataset.counter().map(lambda x: {"a": np.full((512, 512), x)}, 2, executor="process")
    async with ds.open() as it:
        for x in range(6):
            array = (await anext(it))["a"]
            array += 1
            assert (array == x + 1).all()


async def test_a_reused_process_sees_the_present_folder(tmp_path, monkeypatch):
    ds = Dataset.range(1).map(lambda _: (os.getpid(), os.getcwd()), 1, executor="process")
    ((first, _),) = await ds.to_list()
    monkeypatch.chdir(tmp_path)
    assert await ds.to_list() == [(first, str(tmp_path))]


async def test_a_users_executor_takes_lambdas_and_stays_open():
    seen = []
    with ThreadPoolExecutor(2) as threads:
        assert await Dataset.range(3).map(seen.append, 2, executor=threads).to_list() == [None] * 3
        assert threads.submit(sorted, seen).result() == [0, 1, 2]
    with ProcessPoolExecutor(1, get_context("spawn")) as processes:
        ds = Dataset.range(3).map(lambda x: -x, 2, executor=processes)
        assert await ds.to_list() == [0, -1, -2]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("calls", [1, 2])
def test_ctrl_c_ends_a_busy_pipeline_with_one_traceback(executor, calls):
    source = f"""
        import asyncio, signal, time
        from aiodata import Dataset

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

        async def wait(x):
            await asyncio.sleep(600 * x)

        async def main():
            fn = wait if {executor!r} is None else lambda x: time.sleep(600 * x)
            async for _ in Dataset.counter().map(fn, {calls}, executor={executor!r}):
                print(flush=True)

        asyncio.run(main())
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            process.stdout.readline()
            os.killpg(process.pid, signal.SIGINT)
            _, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert errors.splitlines().count("KeyboardInterrupt") == 1
    assert errors.endswith("KeyboardInterrupt\n")


async def test_autotune_moves_a_function_off_the_loop_and_back_without_losing_order():
    loop_thread = threading.get_ident()
    slow = threading.Event()

    def call(x):
        if slow.is_set():
            time.sleep(0.002)
        return x, threading.get_ident() == loop_thread

    async with Dataset.counter().map(call, AUTOTUNE).open() as it:
        expected = 0
        for is_slow in (False, True, False):
            slow.set() if is_slow else slow.clear()
            with anyio.fail_after(60):
                async for x, inline in it:
                    assert x == expected
                    expected += 1
                    if inline != is_slow:
                        break


@pytest.mark.skipif(sys.version_info < (3, 13) or sys._is_gil_enabled(), reason="has a GIL")
async def test_without_the_gil_autotune_keeps_quick_pure_python_on_threads():
    def call(_):
        end = time.perf_counter() + 25e-6
        while time.perf_counter() < end:
            pass
        return threading.get_ident()

    assert threading.get_ident() not in await Dataset.range(3000).map(call, AUTOTUNE).to_list()


async def test_autotune_grows_for_waiting_calls():
    async def wait(x):
        await anyio.sleep(0.02)

    async with Dataset.counter().map(wait, AUTOTUNE).open() as it:
        with anyio.fail_after(60):
            while it.stats().stages[-1].settings.get("num_parallel_calls", 0) < 64:
                await anext(it)


async def test_autotune_keeps_threads_within_the_cpu_budget():
    def call(_):
        time.sleep(0.001)
        return threading.get_ident()

    options = Options(autotune=AutotuneOptions(cpu_budget=1))
    ds = Dataset.range(30).map(call, AUTOTUNE).with_options(options)
    assert len(set(await ds.to_list())) == 1


@pytest.mark.parametrize("calls", [None, AUTOTUNE])
async def test_tuned_buffers_stay_within_the_ram_budget(calls):
    made = []

    async def make(x):
        await anyio.lowlevel.checkpoint()
        made.append(x)
        return np.zeros(2**20, np.uint8)

    options = Options(autotune=AutotuneOptions(ram_budget=8 * 2**20))
    ds = Dataset.counter().map(make, calls).prefetch(AUTOTUNE).with_options(options)
    async with ds.open() as it:
        for delivered in range(300):
            await anext(it)
            assert len(made) - delivered <= 8 + 2
        await until(lambda: len(made) > 300)
        await anyio.wait_all_tasks_blocked()
    assert len(made) - 300 <= 8 + 2


class NoFaults(Exception):
    def __len__(self):
        return 0


async def passed_on(upstream):
    async for x in upstream:
        yield x


@pytest.mark.parametrize(
    "run",
    [
        lambda ds, fn: ds.map(fn),
        lambda ds, fn: ds.map(fn, 2),
        lambda ds, fn: ds.map(fn, timeout=30),
        lambda ds, fn: ds.map(fn).transform(passed_on),
        lambda ds, fn: ds.map(fn).interleave(lambda x: [x], 1, 1, 1),
    ],
)
async def test_an_exception_that_is_falsy_is_still_an_error(run):
    def call(x):
        if x == 2:
            raise NoFaults
        return x

    assert (await until_error(run(Dataset.range(5), call), NoFaults))[0] == [0, 1]


async def test_an_exception_with_its_own_init_comes_back_from_a_process_as_itself():
    class Local(Exception):
        def __init__(self, status, url="here"):
            super().__init__(f"{status} at {url}")
            self.status = status

    def call(x):
        raise Local(404 + x, "there")

    _, error = await until_error(Dataset.range(1).map(call, executor="process"), Local)
    assert (str(error), error.status) == ("404 at there", 404)


async def test_faults_of_the_stage_itself_are_never_ignored():
    (pool := ThreadPoolExecutor(1)).shutdown()
    with pytest.raises(aiodata.WorkerError, match="shutdown"):
        await Dataset.range(3).map(abs, executor=pool).ignore_errors().to_list()
    with pytest.raises(RuntimeError, match="make it `async def`"):
        await (
            Dataset.range(3).map(lambda _: asyncio.get_running_loop(), 2).ignore_errors().to_list()
        )


async def test_a_parallel_identity_map_awaits_its_elements():
    assert await Dataset.from_iterable([double(1), double(2)]).map(lambda c: c, 2).to_list() == [
        2,
        4,
    ]


async def test_a_timeout_lets_the_calls_own_clean_up_await():
    closed = []

    async def hangs(x):
        try:
            await anyio.sleep_forever()
        finally:
            await anyio.sleep(0.001)
            closed.append(x)

    await until_error(Dataset.range(1).map(hangs, timeout=0.01), TimeoutError)
    assert closed == [0]


async def test_a_process_is_not_reused_once_its_code_has_changed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    for answer in ("old", "newer"):
        (tmp_path / "edited.py").write_text(f"def f(_): return {answer!r}")
        module = importlib.reload(importlib.import_module("edited"))
        assert await Dataset.range(1).map(module.f, executor="process").to_list() == [answer]


@on_a_virtual_clock
async def test_a_rate_limit_holds_for_the_calls_after_a_slow_spell():
    starts = []

    async def call(x):
        starts.append(anyio.current_time())
        await anyio.sleep(10 if x < 4 else 0)

    await Dataset.range(16).rate_limit(2).map(call, 4).to_list()
    assert min(later - earlier for earlier, later in zip(starts, starts[2:], strict=False)) > 0.999


async def test_scan_unpacks_a_tuple_beside_its_state():
    pairs = Dataset.range(3).enumerate(5)
    assert await pairs.scan(0, lambda total, a, b: (total + a, total + b)).to_list() == [0, 6, 13]


async def test_a_thousand_calls_start_in_waves_and_all_run_at_once():
    running, all_running, tasks_by_turn = set(), asyncio.Event(), []

    async def call(x):
        running.add(x)
        if len(running) == 1000:
            all_running.set()
        await all_running.wait()
        return x

    async def watch():
        while not all_running.is_set():
            tasks_by_turn.append(len(asyncio.all_tasks()))
            await asyncio.sleep(0)

    outputs, _ = await asyncio.gather(Dataset.range(1000).map(call, 1000).to_list(), watch())
    assert outputs == list(range(1000))
    assert max(after - before for before, after in itertools.pairwise(tasks_by_turn)) < 100
