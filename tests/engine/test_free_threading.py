"""What threads share stays right when they really run at once, as they do without the GIL."""

import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiodata
from aiodata import Dataset
from aiodata.engine.acks.receipts import Receipts
from aiodata.formats.example.messages import encode_example

THREADS = 4


def on_threads(fn):
    with ThreadPoolExecutor(THREADS) as pool:
        return [future.result() for future in [pool.submit(fn) for _ in range(THREADS)]]


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="always has a GIL")
def test_no_dependency_of_the_core_switches_the_gil_on(tmp_path):
    program = """if True:
        import asyncio, sys
        import aiodata

        ds = aiodata.Dataset.range(4).map(lambda n: {"n": n}, 2, executor="process")
        paths = asyncio.run(aiodata.write_tfrecord(ds, "a"))
        parse = lambda one: aiodata.parse_single_example(one, {"n": aiodata.VarLenFeature(int)})
        ds = aiodata.read_tfrecord(paths).map(parse, aiodata.AUTOTUNE)
        with ds.progress().open_sync() as it:
            it.checkpoint()
            print(len(list(it)), sys._is_gil_enabled())
    """
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.stdout == "4 False\n", done.stderr


@pytest.mark.parametrize("order", ["source", "any"])
def test_a_message_is_acknowledged_when_consumer_and_pipeline_finish_its_parts_at_once(order):
    acknowledged, parts = [], 1000

    async def messages():
        for n in range(30):
            yield n

    ds = (
        Dataset.from_generator(messages, ack=acknowledged.extend, ack_order=order)
        .map(lambda n: np.arange(parts))
        .unbatch()
        .filter(lambda part: part % 2)
        .prefetch(64)
    )
    assert sum(1 for _ in ds) == 30 * parts // 2
    assert sorted(acknowledged) == list(range(30))


def test_threads_that_share_an_acknowledging_iterator_acknowledge_each_message_once():
    acknowledged = []

    async def messages():
        for n in range(10_000):
            yield n

    ds = Dataset.from_generator(messages, ack=acknowledged.extend).prefetch(512)
    with ds.open_sync() as it:
        shares = on_threads(lambda: list(it))
    assert sorted(x for share in shares for x in share) == acknowledged == list(range(10_000))


def test_threads_that_share_an_iterator_get_each_element_once():
    with Dataset.range(20_000).map(lambda x: -x, THREADS).prefetch(512).open_sync() as it:
        shares = on_threads(lambda: [-x for x in it])
    assert sorted(x for share in shares for x in share) == list(range(20_000))


def test_threads_that_each_read_one_dataset_get_the_same_elements():
    records = [encode_example({"n": n}) for n in range(2000)]
    features = {"n": aiodata.FixedLenFeature([], np.int64)}
    ds = (
        Dataset.from_sequence(records)
        .batch(50)
        .map(lambda batch: aiodata.parse_example(batch, features)["n"], THREADS)
        .cache()
        .unbatch()
        .shuffle(100, seed=0, reshuffle_each_iteration=False)
    )
    first, *others = on_threads(lambda: list(ds))
    assert sorted(first) == list(range(2000))
    assert others == [first] * (THREADS - 1)


@pytest.mark.parametrize("wait", [True, False])
def test_a_checkpoint_beside_busy_threads_holds_exactly_the_rest(wait):
    ds = Dataset.range(3000).map(lambda x: x + 1, THREADS).filter(lambda x: x % 3).prefetch(16)
    expected = list(ds)
    with ds.open_sync() as it:
        states = {n: it.checkpoint(wait=wait) for n, _ in enumerate(it, 1) if n % 250 == 0}
    for n, state in states.items():
        with ds.open_sync(resume=state) as rest:
            assert list(rest) == expected[n:]


def test_a_reader_that_finds_the_end_waits_for_one_that_is_taking_the_last_message(monkeypatch):
    acknowledged, taking, ended = [], threading.Event(), threading.Event()
    receive = Receipts.receive

    def held_up(pipeline, tickets):
        if tickets:
            taking.set()
            ended.wait(0.5)  # in vain, if the other reader waits
        return receive(pipeline, tickets)

    monkeypatch.setattr(Receipts, "receive", held_up)
    ds = Dataset.from_generator(lambda: iter([0]), ack=acknowledged.extend).prefetch(4)
    with ds.open_sync() as it, ThreadPoolExecutor(1) as pool:
        first = pool.submit(list, it)
        taking.wait()
        assert list(it) == []
        ended.set()
        assert first.result() == [0]
    assert acknowledged == [0]
