"""RateLimit with map(limits=) and rate_limit, and Retry's `when` and `wait`."""

import asyncio
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import anyio
import pytest

from aiodata import Dataset, RateLimit, Retry
from support.ingestion import timeline, virtual_clock  # noqa: F401
from support.streams import until_error

virtual = pytest.mark.anyio


def busiest(starts, per=1.0):
    """The most that was spent in any span, of (time, cost) pairs."""
    return max(sum(c for t, c in starts if first <= t < first + per - 1e-6) for first, _ in starts)


class Api:
    def __init__(self, error=None):
        self.starts, self.error = [], error

    async def call(self, cost):
        self.starts.append((round(anyio.current_time(), 6), cost))
        if self.error:
            raise self.error
        return cost

    @property
    def times(self):
        return [at for at, _ in self.starts]


def ones(count):
    return Dataset.from_iterable([1] * count)


@virtual
@pytest.mark.parametrize("calls", [None, 16])
async def test_retries_count_towards_the_limit(calls):
    api, retry = Api(OSError()), Retry(3, backoff=0.001)
    ds = ones(30).map(api.call, calls, retries=retry, limits=[RateLimit(10)])
    await ds.ignore_errors().to_list()
    assert len(api.starts) == 120
    assert busiest(api.starts) == sum(at < 1 for at in api.times) == 10
    assert api.times[-1] < 12


@virtual
async def test_an_attempt_waits_for_all_its_limits_and_uses_them_well():
    api, costs = Api(), [1] * 200 + [40, 3, 17, 90, 8] * 40
    limits = [RateLimit(20), RateLimit(1000, per=5, cost=lambda x: x)]
    assert await Dataset.from_iterable(costs).map(api.call, 64, limits=limits).to_list() == costs
    assert busiest([(at, 1) for at in api.times]) == 20
    assert 950 <= busiest(api.starts, 5) <= 1000
    assert api.times[-1] <= 10 + 5 * sum(costs) / 950


@virtual
async def test_a_large_cost_is_not_starved_by_small_ones():
    api, limit = Api(), RateLimit(10, cost=lambda x: x)
    ds = Dataset.from_iterable([1] * 15 + [10] + [1] * 300)
    await ds.map(api.call, 8, deterministic=False, limits=[limit]).to_list()
    assert (2, 10) in api.starts


@virtual
async def test_one_limit_serves_stages_pipelines_and_rate_limit():
    api, limit = Api(), RateLimit(10)
    twice = ones(20).map(api.call, 4, limits=[limit]).map(api.call, limits=[limit])
    async with anyio.create_task_group() as group:
        group.start_soon(twice.to_list)
        group.start_soon(ones(20).rate_limit(limit).map(api.call).to_list)
    assert busiest(api.starts) == 10
    assert api.times[-1] == 5


@virtual
async def test_a_call_that_waits_for_its_own_limit_leaves_a_shared_one_to_others():
    slow, quick, shared = Api(), Api(), RateLimit(10)
    async with anyio.create_task_group() as group:
        group.start_soon(ones(30).map(slow.call, 30, limits=[shared, RateLimit(1, 60)]).to_list)
        group.start_soon(ones(29).map(quick.call, 4, limits=[shared]).to_list)
    assert quick.times[-1] == 2


@pytest.mark.parametrize("executor", [None, "process"])
def test_one_limit_holds_across_threads_and_loops(executor):
    import trio

    def now(_):
        return time.monotonic()

    ds = Dataset.range(10).map(now, 2, executor=executor, limits=[RateLimit(5, per=0.1)])
    ways = [lambda: list(ds), lambda: asyncio.run(ds.to_list()), lambda: trio.run(ds.to_list)]
    began = time.monotonic()
    with ThreadPoolExecutor(3) as pool:
        starts = sorted(at for found in pool.map(lambda way: way(), ways) for at in found)
    assert len(starts) == 30
    assert all(at >= began + n // 5 * 0.1 - 1e-6 for n, at in enumerate(starts))


async def test_a_blocked_loop_does_not_keep_the_limit_from_others():
    limit = RateLimit(1, per=0.02)
    async with ones(100).map(Api().call, 8, limits=[limit]).open() as it:
        await anext(it)
        assert list(ones(2).map(abs, limits=[limit])) == [1, 1]


@virtual
async def test_waiting_for_a_limit_is_no_part_of_the_timeout():
    ds = ones(3).map(Api().call, 3, timeout=1, limits=[RateLimit(1, per=60)])
    assert await timeline(ds) == [(0, 1), (60, 1), (120, 1)]


@pytest.mark.parametrize(("calls", "executor"), [(None, None), (4, None), (1, "process")])
async def test_a_checkpoint_does_not_wait_for_a_limit(calls, executor):
    def limited(count):
        return Dataset.range(5).map(abs, calls, executor=executor, limits=[RateLimit(count, 3600)])

    async with limited(1).open() as it:
        assert await anext(it) == 0
        await asyncio.sleep(0.01)
        state = await asyncio.wait_for(it.checkpoint(), 10)
    async with limited(9).open(resume=state) as it:
        assert [x async for x in it] == [1, 2, 3, 4]


@pytest.mark.parametrize("executor", [None, "process"])
@pytest.mark.parametrize(("bad", "message"), [(11, "more than RateLimit"), (-1, "at least 0")])
async def test_a_cost_that_cannot_be_met_fails_its_element_at_once(executor, bad, message):
    limit, retry = RateLimit(10, per=0.01, cost=lambda x: x), Retry(1, backoff=1e6, max_backoff=1e6)
    ds = Dataset.from_iterable([1, bad, 2])
    mapped = ds.map(abs, executor=executor, limits=[limit], retries=retry)
    for limited in (mapped, ds.rate_limit(limit)):
        found, error = await until_error(limited, ValueError)
        assert found == [1]
        assert message in str(error)
    assert await mapped.ignore_errors().to_list() == [1, 2]


@virtual
async def test_rate_limit_weighs_elements_by_their_cost():
    ds = Dataset.from_iterable(["aaaa", "bbbbbb", "c", "ddddddddd", "e"]).rate_limit(10, cost=len)
    assert [at for at, _ in await timeline(ds)] == [0, 0, 1, 1, 2]


def test_bad_limits_are_refused_and_good_ones_are_shown_and_pickled():
    with pytest.raises(TypeError, match="list of RateLimit"):
        ones(1).map(abs, limits=[10])
    with pytest.raises(TypeError, match="has its own"):
        ones(1).rate_limit(RateLimit(1), cost=len)
    with pytest.raises(TypeError, match="plain function"):
        RateLimit(1, cost=Api().call)
    ds = pickle.loads(pickle.dumps(ones(1).map(abs, limits=[RateLimit(5, 60, cost=abs)])))
    assert "limits=[RateLimit(5, per=60, cost=abs)]" in ds.explain()


@virtual
async def test_when_decides_what_is_retried():
    retry = Retry(2, on=OSError, when=lambda error: error.errno == 11)
    for error, attempts in [(OSError(11, ""), 3), (OSError(2, ""), 1), (KeyError(), 1)]:
        api = Api(error)
        await until_error(ones(1).map(api.call, retries=retry), type(error))
        assert len(api.starts) == attempts


@pytest.mark.parametrize("executor", [None, "process"])
async def test_an_error_in_when_is_the_elements_and_shows_the_first(executor):
    retry = Retry(2, when=lambda error: error.status)
    ds = Dataset.range(2).map(lambda x: 1 / (1 - x), executor=executor, retries=retry)
    found, error = await until_error(ds, AttributeError)
    assert found == [1]
    assert isinstance(error.__context__, ZeroDivisionError)


@virtual
@pytest.mark.parametrize("retries", [0, 1])
async def test_wait_holds_back_all_calls_of_the_stage(retries):
    starts = []

    async def call(x):
        starts.append(anyio.current_time())
        is_first = len(starts) == 1
        await anyio.sleep(0.5 if is_first else 1)
        if is_first:
            raise OSError

    ds = Dataset.range(8).map(call, 4, retries=Retry(retries, wait=lambda _: 20))
    await ds.ignore_errors().to_list()
    assert starts[:8] == pytest.approx([0] * 4 + [20.5] * 4)


def aiohttp_error(value):
    import aiohttp
    from multidict import CIMultiDict, CIMultiDictProxy

    headers = CIMultiDictProxy(CIMultiDict({"Retry-After": value}))
    return aiohttp.ClientResponseError(None, (), status=429, headers=headers)


@virtual
@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), (" 1.5", 1.5), ("86400", 300), (60, 60), (-60, 0), ("soon", 0), ("-3", 0), ("", 0)],
)
async def test_retry_after_gives_seconds_or_a_date_up_to_a_bound(header, seconds):
    is_date = isinstance(header, int)
    api = Api(aiohttp_error(formatdate(time.time() + header, usegmt=True) if is_date else header))
    await ones(1).map(api.call, retries=Retry(1, backoff=0.001)).ignore_errors().to_list()
    assert api.times[1] == pytest.approx(seconds, abs=5 if is_date else 0.002)


async def with_aiohttp(url):
    import aiohttp

    async with aiohttp.ClientSession(raise_for_status=True) as session, session.get(url) as reply:
        return await reply.text()


async def with_httpx(url):
    import httpx

    async with httpx.AsyncClient(trust_env=False) as client:
        return (await client.get(url)).raise_for_status().text


def with_requests(url):
    import requests

    with requests.Session() as session:
        session.trust_env = False
        (reply := session.get(url, timeout=30)).raise_for_status()
        return reply.text


@pytest.mark.parametrize(
    ("fetch", "executor"),
    [
        (with_aiohttp, None),
        pytest.param(with_aiohttp, "process", marks=pytest.mark.heavy),
        *[
            pytest.param(fetch, executor, marks=pytest.mark.heavy)
            for fetch in (with_httpx, with_requests)
            for executor in (None, "process")
        ],
    ],
)
async def test_retry_after_is_read_from_the_errors_of_real_clients(fetch, executor):
    from aiohttp import web
    from aiohttp.test_utils import TestServer

    arrivals = []

    async def answer(_):
        arrivals.append(time.monotonic())
        if len(arrivals) == 1:
            return web.Response(status=429, headers={"Retry-After": "0.3"})
        return web.Response(text="ok")

    (app := web.Application()).router.add_get("/", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        urls = Dataset.from_iterable([str(server.make_url("/"))])
        ds = urls.map(fetch, 1, executor=executor, retries=Retry(1, backoff=0))
        assert await ds.to_list() == ["ok"]
    assert arrivals[1] - arrivals[0] >= 0.3
