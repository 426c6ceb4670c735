"""Dead letters, retries and timeouts, on a virtual clock."""

from itertools import pairwise

import anyio
import pytest

from aiodata import Dataset, Retry
from support.ingestion import Broker, rest, timeline, virtual_clock  # noqa: F401
from support.streams import until_error

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


async def unlucky(n):
    if n in (13, 57):
        raise ValueError(n)
    return n


async def test_a_source_that_died_is_fatal_under_ignore_errors():
    async def generate():
        for n in range(5):
            yield n
        raise OSError

    received, _ = await until_error(Dataset.from_generator(generate).ignore_errors(), OSError)
    assert received == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("calls", [None, 4])
async def test_on_error_gets_each_failure_and_the_log_names_it(calls, caplog):
    failures = []
    ds = Dataset.range(100).map(unlucky, calls, name="parse")
    assert len(await rest(ds.ignore_errors(on_error=failures.append))) == 98
    assert [(f.stage, f.element, f.error.args) for f in failures] == [
        ("parse", 13, (13,)),
        ("parse", 57, (57,)),
    ]
    assert caplog.messages == [
        f"stage 'parse': skipped an element after ValueError({n})" for n in (13, 57)
    ]


@pytest.mark.parametrize("calls", [None, 4])
async def test_the_failure_past_the_limit_is_raised(calls):
    ds = Dataset.range(100).map(unlucky, calls).ignore_errors(limit=1)
    received, error = await until_error(ds, ValueError)
    assert (len(received), error.args) == (56, (57,))
    assert "limit of 1" in " ".join(error.__notes__)


async def test_other_types_of_error_are_not_ignored():
    ds = Dataset.range(100).map(unlucky).ignore_errors(KeyError)
    assert len((await until_error(ds, ValueError))[0]) == 13


async def test_a_failing_on_error_is_fatal_and_its_element_stays_unacknowledged():
    def bury(failure):
        raise OSError("the disk is full")

    broker = Broker(100)
    ds = broker.dataset().map(unlucky, 4).ignore_errors(on_error=bury).ignore_errors()
    await until_error(ds, OSError)
    assert broker.acked == list(range(13))


def always_failing(error=ConnectionError):
    times = []

    async def call(n):
        times.append(anyio.current_time())
        raise error(len(times))

    return call, times


async def test_backoff_doubles_with_jitter_up_to_its_limit(caplog):
    call, times = always_failing()
    ds = Dataset.range(1).map(call, retries=Retry(6, backoff=1, max_backoff=8), name="fetch")
    _, error = await until_error(ds, ConnectionError)
    shares = [
        (b - a) / top for (a, b), top in zip(pairwise(times), [1, 2, 4, 8, 8, 8], strict=True)
    ]
    assert all(0.5 <= share <= 1 for share in shares)
    assert len({round(share, 9) for share in shares}) > 1
    assert error.args == (7,)
    assert "aiodata: gave up after 7 attempts" in error.__notes__
    assert caplog.messages[0].startswith("stage 'fetch': retry 1 of 6 in ")


async def test_only_the_named_errors_are_retried():
    call, times = always_failing(KeyError)
    await until_error(Dataset.range(1).map(call, retries=Retry(5, on=OSError)), KeyError)
    assert len(times) == 1


async def test_a_dead_letter_comes_after_the_last_retry_and_is_counted():
    (call, _), failures = always_failing(), []
    ds = Dataset.range(1).map(call, retries=2, name="fetch").ignore_errors(on_error=failures.append)
    it = ds.open()
    assert await rest(it) == []
    assert [failure.error.args for failure in failures] == [(3,)]
    [stage] = [stage for stage in it.stats().stages if stage.name == "fetch"]
    assert stage.counts == {"retried": 2, "failed": 1}


@pytest.mark.parametrize("calls", [None, 2])
async def test_each_attempt_has_its_own_timeout_and_is_cancelled(calls):
    delays, cancelled = iter([100, 100, 4]), []

    async def call(n):
        try:
            await anyio.sleep(next(delays))
        except anyio.get_cancelled_exc_class():
            cancelled.append(anyio.current_time())
            raise
        return n

    ds = Dataset.range(1).map(call, calls, retries=Retry(2, backoff=0), timeout=5)
    assert await timeline(ds) == [(14, 0)]
    assert cancelled == [5, 10]


async def test_waiting_for_a_free_call_does_not_count_towards_the_timeout():
    ds = Dataset.range(6).map(a_second_later, 2, timeout=1.5)
    assert [time for time, _ in await timeline(ds)] == [1, 1, 2, 2, 3, 3]


async def a_second_later(n):
    await anyio.sleep(1)
    return n


async def test_closing_does_not_wait_out_a_backoff():
    call, times = always_failing()
    with anyio.move_on_after(1):
        async with Dataset.range(1).map(call, retries=Retry(5, backoff=20)).open() as it:
            await anext(it)
    assert (len(times), anyio.current_time()) == (1, 1)


@pytest.mark.parametrize(
    "settings", [{"retries": -1}, {"on": "OSError"}, {"on": KeyboardInterrupt}, {"backoff": -1}]
)
def test_retry_refuses_bad_settings(settings):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(settings))} must"):
        Retry(**{"retries": 1, **settings})
