"""What the engine does for an operator of the user's."""

import anyio
import pytest

import aiodata.testing
from aiodata import AiodataError, CheckpointError, Dataset, Operator, Options
from support.loops import on_every_loop, until


class Gather(Operator):
    positional = False

    def __init__(self, size=3):
        self.size, self.waiting = size, []

    def process(self, element):
        if element == "bad":
            raise KeyError(element)
        self.waiting.append(element)
        return self.flush() if len(self.waiting) == self.size else None

    def flush(self):
        group, self.waiting = self.waiting, []
        return [group] if group else []

    def held(self):
        return self.waiting

    def get_state(self):
        return self.waiting

    def set_state(self, state):
        self.waiting = state


class Sliding(Operator):
    """Gives each element twice: an output is made from one that stays held."""

    def __init__(self):
        self.last = []

    def process(self, element):
        if self.last:
            yield (*self.last, element)
        self.last = [element]

    def held(self):
        return self.last


class Square(Operator):
    one_to_one = True

    async def process(self, element):
        await anyio.lowlevel.checkpoint()
        return [1 // (element - 2) * 0 + element**2]


def queue(messages, acknowledged, *, ends=False):
    async def read():
        for message in messages:
            yield message
        if not ends:
            await anyio.sleep_forever()

    return Dataset.from_generator(read, ack=acknowledged.extend)


@on_every_loop
async def test_held_elements_are_acknowledged_only_after_a_drain_has_delivered_them():
    acknowledged = []
    async with queue(range(17), acknowledged).through(lambda: Gather(10)).open(ack="manual") as it:
        assert await anext(it) == list(range(10))
        assert acknowledged == []
        it.ack()
        await until(lambda: len(acknowledged) >= 10 and it.stats().stages[0].elements == 17)
        assert acknowledged == list(range(10))
        it.drain()
        assert [group async for group in it] == [list(range(10, 17))]
        it.ack()
    assert acknowledged == list(range(17))


async def test_an_input_waits_for_every_output_that_it_went_into():
    acknowledged, gate = [], anyio.Event()

    async def work(pair):
        if pair == (1, 2):
            await gate.wait()
        return pair

    ds = queue(range(5), acknowledged).through(Sliding).map(work, 4, deterministic=False)
    async with ds.open(ack="manual") as it:
        assert {await anext(it) for _ in range(3)} == {(0, 1), (2, 3), (3, 4)}
        it.ack()
        await until(lambda: acknowledged)
        assert acknowledged == [0]
        gate.set()
        assert await anext(it) == (1, 2)
        it.ack()
    assert acknowledged == [0, 1, 2, 3]


async def test_holding_more_than_max_unacked_does_not_hang():
    acknowledged = []
    ds = queue(range(25), acknowledged, ends=True).through(lambda: Gather(10))
    assert [len(x) async for x in ds.with_options(Options(max_unacked=4))] == [10, 10, 5]
    assert acknowledged == list(range(25))


async def test_an_ignored_failure_loses_only_its_own_element():
    acknowledged, failures = [], []
    ds = queue([0, "bad", 1, 2, 3], acknowledged, ends=True).through(Gather)
    found = [x async for x in ds.ignore_errors(KeyError, on_error=failures.append)]
    assert found == [[0, 1, 2], [3]]
    assert [(f.stage, f.element) for f in failures] == [("through(Gather)", "bad")]
    assert acknowledged == [0, "bad", 1, 2, 3]


async def test_a_one_to_one_operator_keeps_the_length_and_the_place_of_a_failure():
    squares = Dataset.range(5).through(Square)
    assert squares.cardinality() == 5
    pairs = Dataset.zip(squares, Dataset.range(5)).ignore_errors(ZeroDivisionError)
    assert await pairs.to_list() == [(0, 0), (1, 1), (9, 3), (16, 4)]


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 4)])
async def test_each_state_goes_to_one_new_worker(before, after):
    def share(workers, index):
        ds = Dataset.range(60).auto_shard(workers, index).through(lambda: Gather(7))
        return ds.prefetch(0)

    found, states = [], []
    for index in range(before):
        async with share(before, index).open() as it:
            found += await anext(it)
            states.append(await it.checkpoint())
    for index in range(after):
        found += [x async for group in share(after, index).open(resume=states) for x in group]
    assert sorted(found) == list(range(60))


async def test_stop_flushes_and_reads_no_further():
    class UpToThree(Gather):
        def process(self, element):
            if element == 3:
                self.stop()
                self.record("stopped")
            return super().process(element)

    numbers = iter(range(9))
    async with Dataset.from_iterable(numbers).through(UpToThree).open() as it:
        assert [x async for x in it] == [[0, 1, 2], [3]]
    assert it.stats().stages[1].counts == {"stopped": 1}
    await aiodata.testing.assert_contract(lambda: Dataset.range(9).through(UpToThree))


@pytest.mark.parametrize("result", [5, "text", {"a": 1}])
async def test_returning_an_output_in_place_of_a_list_is_an_error(result):
    class Mistaken(Operator):
        def process(self, element):
            return result

    with pytest.raises(TypeError, match="Mistaken must yield its outputs or return a list"):
        await Dataset.range(1).through(Mistaken).to_list()


async def test_mistakes_in_the_contract_are_named():
    class Twice(Operator):
        one_to_one = True

        def process(self, element):
            return [element, element]

    class Copies(Gather):
        def held(self):
            return [[x] for x in self.waiting[:1]]

    class Silent(Operator):
        def flush(self):
            return []

    with pytest.raises(ValueError, match="Twice is one_to_one, but process.. gave 2"):
        await Dataset.range(1).through(Twice).to_list()
    with pytest.raises(AiodataError, match="the very objects"):
        await anext(aiter(queue(range(9), []).through(Copies)))
    with pytest.raises(AiodataError, match="does not define held"):
        queue([], []).through(Silent)
    with pytest.raises(TypeError, match="must be an Operator class"):
        Dataset.range(1).through(Gather())
    with pytest.raises(ValueError, match="a new Gather at each call"):
        Dataset.range(1).through(lambda shared=Gather(): shared)  # noqa: B008
    async with Dataset.range(3).through(Sliding).open() as it:
        with pytest.raises(CheckpointError, match="Sliding does not define get_state"):
            await it.checkpoint()


def test_a_scan_over_an_acknowledging_source_is_refused():
    with pytest.raises(AiodataError, match='position="checkpoint"'):
        queue(range(3), []).map(abs).scan(0, lambda total, x: (total + x, total))
