"""`write`, with sinks of the user's own."""

import contextlib
from functools import partial
from types import SimpleNamespace

import anyio
import pytest

import aiodata
from aiodata import CheckpointError, Dataset, Inbox, Roll, Sink
from support.ingestion import Broker, both_backends  # noqa: F401

pytestmark = pytest.mark.anyio


class Boom(Exception):
    pass


class Table(Sink):
    def __init__(self, database):
        self.database, self.pending = database, []

    async def open(self):
        return self.database.state

    async def write(self, elements):
        self.pending += elements

    async def commit(self, state):
        self.database.commits.append(self.pending)
        self.database.rows += self.pending
        self.database.state, self.pending = state, []
        self.database.states.append(state)

    async def aclose(self):
        self.database.closed += 1


@pytest.fixture
def database():
    return SimpleNamespace(rows=[], commits=[], state=None, states=[], closed=0)


def failing_at(number):
    def call(x):
        if x == number:
            raise Boom
        return x

    return call


@pytest.mark.parametrize("roll", [None, Roll(rows=4), Roll(bytes=100)])
async def test_a_job_goes_on_from_its_last_commit_and_has_each_element_once(database, roll):
    def job(fn):
        ds = Dataset.range(50).shuffle(8, seed=0).map(fn)
        return aiodata.write(ds, partial(Table, database), roll=roll)

    with pytest.raises(Boom):
        await job(failing_at(30))
    kept = len(database.rows)
    assert kept > 0
    assert await job(abs) == 50 - kept
    assert await job(abs) == 0
    assert database.rows == await Dataset.range(50).shuffle(8, seed=0).to_list()
    assert len(set(database.states)) == len(database.states)
    assert database.closed == 3


async def test_a_roll_bounds_the_commits_and_batch_size_the_writes(database):
    class Small(Table):
        batch_size = 3

        async def write(self, elements):
            assert 1 <= len(elements) <= 3
            await super().write(elements)

    await aiodata.write(Dataset.range(25), partial(Small, database), roll=Roll(rows=10))
    assert list(map(len, database.commits)) == [10, 10, 5]


async def test_without_a_roll_a_quiet_source_is_committed_and_acknowledged_at_once(database):
    acked = anyio.create_memory_object_stream(1)

    async def messages():
        for number in range(3):
            yield number
            assert await acked[1].receive() == ([number], [*range(number + 1)])

    def ack(numbers):
        acked[0].send_nowait((numbers, database.rows.copy()))

    with acked[0], acked[1]:
        await aiodata.write(Dataset.from_generator(messages, ack=ack), partial(Table, database))
    assert database.commits == [[0], [1], [2]]


async def test_without_a_roll_slow_commits_of_a_busy_stream_are_few(database):
    class Slow(Table):
        batch_size = 1

        async def commit(self, state):
            await anyio.sleep(0.05)
            await super().commit(state)

    await aiodata.write(Dataset.range(100), partial(Slow, database))
    assert database.rows == list(range(100))
    assert len(database.commits) < 10


async def test_a_commit_does_not_wait_for_a_slow_call(database):
    committed = anyio.Event()

    class Telling(Table):
        async def commit(self, state):
            await super().commit(state)
            committed.set()

    async def call(x):
        if x == 0:
            await committed.wait()
        return x

    await aiodata.write(Dataset.range(3).map(call, 3, False), partial(Telling, database))
    assert 0 not in database.commits[0]
    assert sorted(database.rows) == [0, 1, 2]


async def test_nothing_is_acknowledged_if_the_commit_fails(database):
    class Failing(Table):
        async def commit(self, state):
            raise Boom

    broker = Broker(3)
    with pytest.raises(Boom):
        await aiodata.write(broker.dataset(), partial(Failing, database))
    assert (broker.acked, database.closed) == ([], 1)


@pytest.mark.parametrize("kind", ["no commit", "keeps_state"])
async def test_a_sink_without_state_needs_no_checkpoint_and_starts_afresh(database, kind):
    class Plain(Sink):
        async def write(self, elements):
            database.rows += elements

    class Stateless(Table):
        keeps_state = False

    make = Plain if kind == "no commit" else partial(Stateless, database)
    unstorable = Dataset.range(5).map(lambda _: object()).shuffle(3)
    assert [await aiodata.write(unstorable, make) for _ in range(2)] == [5, 5]
    assert len(database.rows) == 10
    assert not any(database.states)


async def test_a_sink_can_tell_whether_a_commit_that_lost_its_connection_was_made(database):
    faults = ["before", "after", None, "after", "before", "before"]

    class Retrying(Table):
        async def commit(self, state):
            pending = self.pending
            while database.state != state:
                self.pending = pending
                if (faults.pop() if faults else None) != "before":
                    await super().commit(state)

    await aiodata.write(Dataset.range(9), partial(Retrying, database), roll=Roll(rows=2))
    assert (database.rows, faults) == (list(range(9)), [])


async def test_a_drained_service_is_written_whole_and_its_next_run_adds_to_it(database):
    for first in (0, 2):
        inbox = Inbox(5)
        async with inbox.dataset().open() as it, anyio.create_task_group() as tasks:
            tasks.start_soon(aiodata.write, it, partial(Table, database))
            for number in (first, first + 1):
                await inbox.put(number)
            it.drain()
    assert database.rows == [0, 1, 2, 3]


async def test_a_cancelled_writer_closes_its_sink_and_commits_nothing(database, no_leaks):
    class Cancelling(Table):
        async def write(self, elements):
            scope.cancel()

        async def aclose(self):
            await anyio.lowlevel.checkpoint()
            await super().aclose()

    with anyio.CancelScope() as scope:
        await aiodata.write(Dataset.range(9), partial(Cancelling, database), roll=Roll(rows=5))
    assert (database.commits, database.closed) == ([], 1)


@pytest.mark.parametrize("live", [False, True])
async def test_a_stage_raises_its_own_error_when_the_time_runs_out_in_its_clean_up(database, live):
    @contextlib.asynccontextmanager
    async def client():
        yield
        await anyio.sleep(0.1)

    source = Broker(9).dataset() if live else Dataset.range(9)
    ds = source.map(lambda x, _: failing_at(5)(x), resource=client)
    with pytest.raises(Boom):
        await aiodata.write(ds, partial(Table, database), roll=Roll(seconds=0.03))


async def test_an_earlier_run_that_does_not_fit_is_refused_with_the_way_out(database):
    make = partial(Table, database)
    await aiodata.write(Dataset.range(3), make)
    for ds, problem in [
        (Dataset.range(3).skip(1), "skip"),
        (Broker(1).dataset(), "from a finite job, but this one from a live source"),
        (Dataset.from_generator(range, (3,)), "replayable=True"),
    ]:
        with pytest.raises(CheckpointError, match=f"(?s){problem}.*delete what the sink has"):
            await aiodata.write(ds, make)
    database.state = database.state[:-1]
    with pytest.raises(CheckpointError, match="the sink's state.*cut short"):
        await aiodata.write(Dataset.range(3), make)
    assert database.rows == [0, 1, 2]


@pytest.mark.parametrize("make", [Sink(), list])
async def test_what_makes_no_sink_is_refused(make):
    with pytest.raises(TypeError, match="make_sink must be a subclass of Sink"):
        await aiodata.write(Dataset.range(3), make)


async def test_a_live_source_with_a_position_goes_on_from_the_sinks_state(database):
    acked = []

    class Log(aiodata.Source):
        offset = 0

        async def read(self):
            self.offset += 1
            return [self.offset] if self.offset <= 9 else None

        def get_state(self):
            return self.offset

        def set_state(self, state):
            self.offset = state

        async def ack(self, elements):
            acked.extend(elements)

    def service(fn):
        totals = Dataset.from_source(Log).map(fn).scan(0, lambda total, x: (total + x, total + x))
        return aiodata.write(totals, partial(Table, database), roll=Roll(rows=2))

    with pytest.raises(Boom):
        await service(failing_at(6))
    assert 0 < len(database.rows) < 6
    await service(abs)
    assert set(acked) == set(range(1, 10))
    assert database.rows == [n * (n + 1) // 2 for n in range(1, 10)]
