"""A source with both a position and `ack`, and operators with timers or named inputs."""

import asyncio
import contextlib
import random
from collections import Counter

import anyio
import pytest

from aiodata import (
    AiodataError,
    CheckpointError,
    Dataset,
    Operator,
    Options,
    RateLimit,
    Roll,
    ShardingError,
    Sink,
    Source,
    read_jsonl,
    write,
    write_jsonl,
)
from support.virtual_time import run_in_virtual_time


class Log(Source):
    """Numbers in four partitions, and then quiet."""

    def __init__(self, size, acked):
        self.size, self.acked, self.next, self.own = size, acked, 0, range(4)

    def shard(self, num_workers, index):
        self.own = range(index, 4, num_workers)

    def partition(self, element):
        return element % 4

    def partitions(self):
        return self.own

    async def read(self):
        if self.next >= self.size:
            await anyio.sleep_forever()
        page = range(self.next, min(self.next + 5, self.size))
        self.next, self.lag = page.stop, self.size - page.stop
        return [number for number in page if number % 4 in self.own]

    def get_state(self):
        return self.next

    def set_state(self, state):
        self.next = state

    async def ack(self, elements):
        self.acked += elements


def log(size, acked):
    return Dataset.from_source(lambda: Log(size, acked))


async def slow(number):
    await asyncio.sleep(number * 7 % 5 / 10)
    return number


class ByPartition(Operator):
    def process(self, element):
        yield element, self.input_partition()[1], len(self.source_partitions())

    def get_state(self):
        return None

    def set_state(self, state):
        pass


async def test_the_source_is_told_only_of_what_a_committed_checkpoint_covers():
    acked = []
    async with log(10, acked).prefetch(0).open() as it:
        assert [await anext(it) for _ in range(3)] == [0, 1, 2]
        it.ack()
        await it.checkpoint()
        assert [await anext(it) for _ in range(4)] == [3, 4, 5, 6]
        assert acked == []
        it.ack()
    assert acked == [0, 1, 2]
    assert it.stats().stages[0].lag == 0


@pytest.mark.parametrize("seed", range(30))
def test_totals_groups_and_partitions_survive_kills_and_drains(seed):
    draw = random.Random(seed)

    def pipeline():
        rows = log(60, []).map(slow, 4).flat_map(lambda n: iter([n])).shuffle(3, seed=0)
        rows = rows.through(ByPartition).scan(0, lambda count, row: (count + 1, (count, *row)))
        groups = rows.group_by_window(lambda row: row[1] % 2, lambda _, group: group, 2)
        return groups.batch(3, timeout=0.3, collate=list)

    async def main():
        found, state = [], None
        for last in [False] * 4 + [True]:
            async with pipeline().open(resume=state) as it:
                with anyio.move_on_after(100 if last else draw.random()):
                    async for batch in it:
                        found += batch
                if draw.random() < 0.5:
                    it.drain(draw.choice([None, 0.05]))
                    found += [row async for batch in it for row in batch]
                state = await it.checkpoint(wait=draw.random() < 0.5)
        return found

    found = run_in_virtual_time(main())
    assert 56 <= len(found) <= 58  # the rest waits in the shuffle and the groups
    for column in (0, 1):
        assert max(Counter(row[column] for row in found).values()) == 1
    assert all(row[2:] == (row[1] % 4, 4) for row in found)


async def test_a_drain_leaves_an_open_group_to_the_checkpoint():
    def pairs(size):
        return log(size, []).batch(2, collate=list)

    async with pairs(3).open() as it:
        assert await anext(it) == [0, 1]
        it.drain()
        assert [batch async for batch in it] == []
        state = await it.checkpoint()
    async with pairs(4).open(resume=state) as it:
        assert await anext(it) == [2, 3]


async def test_a_consumer_that_never_commits_is_told_so_at_the_limit():
    with pytest.raises(AiodataError, match="since the last commit"):
        async for _ in log(100, []).with_options(Options(max_unacked=10)):
            pass


async def test_auto_shard_deals_the_partitions_and_keeps_the_number_of_workers():
    states = []
    for index in range(2):
        async with log(8, []).map(abs).auto_shard(2, index).open() as it:
            assert [await anext(it) for _ in range(4)] == list(range(index, 8, 2))
            states.append(await it.checkpoint())
    with pytest.raises(CheckpointError, match="belongs to the partitions"):
        log(8, []).map(abs).auto_shard(4, 0).open(resume=states)
    with pytest.raises(ShardingError, match="straight after the source"):
        log(8, []).enumerate().auto_shard(2, 0).open()


class Sessions(Operator):
    """Gives the elements of a key once there are three, and the rest after a quiet second."""

    names_inputs = True

    def __init__(self):
        self.open = {}

    def process(self, element):
        self.set_timer(1)
        members = self.open.setdefault(element[0], [])
        members.append(element)
        if len(members) == 3:
            yield self.made_from(self.open.pop(element[0]), members)

    def on_timer(self):
        sessions, self.open = self.open.values(), {}
        return [self.made_from(members, members) for members in sessions]


class HeldSessions(Sessions):
    names_inputs = False

    def held(self):
        return [element for members in self.open.values() for element in members]


def messages(acked):
    async def generate():
        for message in zip("abacbab", range(7), strict=True):
            yield message
        await anyio.sleep_forever()

    return Dataset.from_generator(generate, ack=acked.extend, ack_order="any")


def test_an_output_finishes_the_inputs_that_it_names_and_a_timer_fires_on_a_quiet_source():
    async def main():
        acked, started = [], anyio.current_time()
        async with messages(acked).through(Sessions).prefetch(0).open(ack="manual") as it:
            first = await anext(it)
            it.ack()
            await anext(it)
            assert await anext(it) == [("c", 3)]
            assert anyio.current_time() - started == pytest.approx(1)
            assert acked == first == [("a", 0), ("a", 2), ("a", 5)]

    run_in_virtual_time(main())


@pytest.mark.parametrize("operator", [Sessions, HeldSessions])
async def test_a_failure_after_a_keyed_operator_names_its_own_messages(operator):
    failures = []
    checked = messages([]).through(operator).map(lambda session: 1 / (session[0][0] != "a"))
    async with checked.ignore_errors(on_error=failures.append).open() as it:
        await anext(it)
    assert failures[0].sources == (("a", 0), ("a", 2), ("a", 5))


async def test_a_window_keeps_its_elements_unacknowledged_until_their_last_window_is_finished():
    acked = []
    async with messages(acked).window(2, 1).prefetch(0).open(ack="manual") as it:
        await anext(it), await anext(it)
        it.ack()
    assert acked == [("a", 0), ("b", 1)]


@pytest.mark.parametrize("entered", [False, True])
def test_a_writer_resumes_an_open_iterator_and_commits_after_a_drain(entered):
    rows, stored, acked = [], [None], []

    class Table(Sink):
        async def open(self):
            self.pending = []
            return stored[-1]

        async def write(self, elements):
            self.pending += elements

        async def commit(self, state):
            rows.extend(self.pending)
            stored.append(state)
            self.pending = []

    async def serve(size):
        totals = log(size, acked).scan(0, lambda total, n: (total + n,) * 2).batch(4, collate=list)
        it = totals.open()
        writing = asyncio.create_task(write(await it.__aenter__() if entered else it, Table))
        while len(acked) < size:
            await asyncio.sleep(1)
        it.drain()
        await writing

    for size in (2, 6, 8):
        run_in_virtual_time(serve(size))
        assert acked == list(range(size))
    assert rows == [[0, 1, 3, 6], [10, 15, 21, 28]]


class Limited(Source):
    """A queue that gives no more while three of its elements are unacknowledged."""

    def __init__(self, name="queue"):
        self.name, self.left, self.unacked = name, list(range(7)), 0

    def identity(self):
        return self.name

    async def read(self):
        if self.unacked == 3:
            self.request_flush()
            await asyncio.sleep(1)
            return []
        self.unacked += 1
        return [self.left.pop(0)] if self.left else None

    async def ack(self, elements):
        self.unacked -= len(elements)


def test_a_source_that_asks_for_a_flush_gets_short_batches_and_early_commits(caplog):
    commits = []

    class Table(Sink):
        keeps_state = False

        async def write(self, elements):
            commits.extend(elements)

        async def commit(self, state):
            commits.append("commit")

    batches = Dataset.from_source(Limited).batch(100, collate=list)
    run_in_virtual_time(write(batches, Table, roll=Roll(rows=100)))
    assert commits == [[0, 1, 2], "commit", [3, 4, 5], "commit", [6], "commit"]
    assert not caplog.text


async def test_a_request_for_a_flush_does_not_fail_a_writer_that_commits_at_the_end(tmp_path):
    class Impatient(Limited):
        async def read(self):
            self.unacked = 0
            self.request_flush()
            await asyncio.sleep(0.002)
            return await super().read()

    [path] = await write_jsonl(Dataset.from_source(Impatient), tmp_path / "a")
    assert await read_jsonl(path).to_list() == list(range(7))


def test_two_sources_on_one_queue_must_have_the_same_filters():
    def read(name, keep):
        return Dataset.from_source(lambda: Limited(name)).filter(keep)

    Dataset.merge(read("a", bool), read("b", abs)).open_sync().close()
    with pytest.raises(AiodataError, match="read twice, with other filters"):
        Dataset.merge(read("a", bool), read("a", abs)).open_sync()


async def test_a_drain_delivers_what_a_cancelled_read_returns():
    class Taker(Source):
        async def read(self):
            with contextlib.suppress(asyncio.CancelledError):
                it.drain()
                await anyio.sleep_forever()
            return ["taken"]

    async with Dataset.from_source(Taker).open() as it:
        assert [element async for element in it] == ["taken"]


async def test_a_sink_without_state_is_refused():
    class Printer(Sink):
        async def write(self, elements):
            pass

    with pytest.raises(CheckpointError, match="each run would start again"):
        await write(log(3, []), Printer)


async def test_a_checkpoint_in_the_middle_of_a_list_of_flat_map_resumes():
    ds = log(2, []).flat_map(lambda n: [n] * 3).prefetch(0)
    async with ds.open() as it:
        assert await anext(it) == 0
        state = await it.checkpoint()
    async with ds.open(resume=state) as it:
        assert [await anext(it) for _ in range(5)] == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    "join",
    [
        Dataset.zip,
        lambda plain, live: Dataset.zip(plain.rate_limit(RateLimit(10**6, cost=abs)), live),
        lambda plain, live: Dataset.choose_from_datasets([live], plain.map(lambda _: 0)),
        lambda plain, live: Dataset.mix({"a": plain, "b": live}, {"a": 1, "b": 1}, seed=1),
        lambda plain, live: Dataset.sample_from_datasets([plain, live], seed=1),
    ],
    ids=["zip", "zip after a cost", "choose", "mix", "sample"],
)
def test_elements_that_waited_for_a_quiet_source_come_back_as_themselves(join):
    def joined(size):
        return join(Dataset.range(100, 200), log(size, [])).prefetch(64)

    async def read_until_quiet(ds, resume=None):
        async with ds.open(resume=resume, ack="manual") as it:
            elements = []
            with anyio.move_on_after(1):
                async for element in it:
                    elements.append(element)
            return elements, await it.checkpoint()

    whole, _ = run_in_virtual_time(read_until_quiet(joined(10)))
    first, state = run_in_virtual_time(read_until_quiet(joined(5)))
    rest, _ = run_in_virtual_time(read_until_quiet(joined(10), state))
    assert first
    assert rest
    assert first + rest == whole
