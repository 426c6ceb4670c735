"""assert_contract finds each mistake that an operator's or a source's author can make."""

import threading
import weakref

import pytest

from aiodata import Dataset, Operator, Source
from aiodata.engine.core.stage import Stage, runs
from aiodata.plan.node import Node, Trait, argument
from aiodata.testing import assert_contract


class Triples(Operator):
    positional = False

    def __init__(self):
        self.waiting = []

    def process(self, element):
        self.waiting.append(element)
        if len(self.waiting) == 3:
            yield self.waiting[:]
            self.waiting.clear()

    def flush(self):
        yield from [self.waiting[:]] if self.waiting else []
        self.waiting.clear()

    def held(self):
        return self.waiting

    def get_state(self):
        return self.waiting

    def set_state(self, state):
        self.waiting = state


class Delayed(Triples):
    """Holds elements between two outputs, where a checkpoint finds them."""

    def process(self, element):
        self.waiting.append(element)
        if len(self.waiting) == 3:
            yield self.waiting.pop(0)


class ForgetsItsState(Delayed):
    def set_state(self, state):
        pass


class HoldsNothing(Triples):
    def held(self):
        return []


class HoldsOnlyTheLast(Triples):
    def held(self):
        return self.waiting[-1:]


class SumsAndHoldsNothing(HoldsNothing):
    def flush(self):
        return [sum(self.waiting) + 0.5] if self.waiting else []


class KeepsAfterFlush(Triples):
    def flush(self):
        return [self.waiting[:]] if self.waiting else []


class SharesItsState(Operator):
    seen = set()

    def process(self, element):
        if element not in self.seen:
            self.seen.add(element)
            yield element


class FlushesOnlyAfterInput(Delayed):
    has_run = False

    def process(self, element):
        self.has_run = True
        return super().process(element)

    def flush(self):
        return super().flush() if self.has_run else []


class NeverFlushes(Operator):
    __init__, process = Triples.__init__, Triples.process
    get_state, set_state = Triples.get_state, Triples.set_state


async def test_an_operator_is_checked_over_an_acknowledging_source_too():
    def messages():
        return Dataset.from_generator(range, (8,), ack=len)

    await assert_contract(lambda: messages().through(Triples), resumes=False)


@pytest.mark.parametrize("operator", [Triples, Delayed])
async def test_a_right_operator_passes(operator):
    await assert_contract(lambda: Dataset.range(20).through(operator))


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (ForgetsItsState, "resuming after"),
        (FlushesOnlyAfterInput, "resum"),
        (NeverFlushes, "still has 18 at the end"),
        (HoldsNothing, "a kill would lose"),
        (HoldsOnlyTheLast, "a kill would lose"),
        (SumsAndHoldsNothing, "a kill would lose"),
        (KeepsAfterFlush, "unacknowledged after a drain"),
        (SharesItsState, "a second run gives another stream"),
    ],
)
async def test_a_wrong_operator_fails(operator, message):
    with pytest.raises(AssertionError, match=message):
        await assert_contract(lambda: Dataset.range(20).through(operator))


class StopsAtFive(Triples):
    def process(self, element):
        if element >= 5:
            self.stop()
        return [element % 3] if element < 5 else []


async def test_an_operator_that_stops_need_not_acknowledge_the_rest():
    await assert_contract(lambda: Dataset.range(20).through(StopsAtFive), resumes=False)


class Seconds(Node):
    kind = "test seconds"
    declares = Trait.POSITIONAL
    mistake: str = argument()


@runs(Seconds)
class SecondsStage(Stage):
    """Gives the second of each pair, and an odd last element."""

    async def generate(self):
        while first := await self.pull(1):
            if self.node.mistake == "discards early":
                values = self.values(first)
                self.discard(first)
                first = self.adopted(values)
            if self.node.mistake == "waits at the limit":
                second = await self.pull(1)
            else:
                second = await self.pull_holding(1, first.copy)
            if second and self.node.mistake != "never discards":
                self.discard(first)
            yield second or first


async def check_seconds(mistake):
    await assert_contract(lambda: Dataset.range(9)._then(Seconds, mistake=mistake), resumes=False)


async def test_a_stage_that_would_hang_at_max_unacked_is_found():
    with pytest.raises(AssertionError, match="must read with pull_holding"):
        await check_seconds("waits at the limit")


async def test_a_right_stage_passes():
    await check_seconds("none")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [("never discards", "unacknowledged after a drain"), ("discards early", "a kill would lose")],
)
async def test_a_stage_that_acknowledges_wrongly_fails(mistake, message):
    with pytest.raises(AssertionError, match=message):
        await check_seconds(mistake)


class Pages(Source):
    page = 0

    async def read(self):
        self.page += 1
        return [self.page, -self.page] if self.page < 4 else None

    def get_state(self):
        return self.page

    def set_state(self, state):
        self.page = state


async def test_a_source_that_saves_the_position_before_its_last_read_fails():
    class Behind(Pages):
        def get_state(self):
            return max(self.page - 1, 0)

    with pytest.raises(
        AssertionError, match=r"repeated.*get_state\(\) of stage .from_source\(Behind"
    ):
        await assert_contract(lambda: Dataset.from_source(Behind))


async def test_a_source_that_leaves_a_thread_behind_fails(monkeypatch):
    monkeypatch.setattr("aiodata.testing.leaks._PATIENCE_SECONDS", 0.1)
    over = threading.Event()

    class Leaky(Pages):
        async def open(self):
            threading.Thread(target=over.wait, name="heartbeat").start()

    try:
        with pytest.raises(AssertionError, match="left behind: thread 'heartbeat'"):
            await assert_contract(lambda: Dataset.from_source(Leaky))
    finally:
        over.set()


async def test_a_file_that_the_dataset_owns_is_not_left_behind(tmp_path):
    class Rows(list):
        """Keeps a file open for as long as it lives, as a Hugging Face stream does."""

        def __init__(self):
            super().__init__(range(5))
            weakref.finalize(self, (tmp_path / "rows").open("w").close)

    await assert_contract(lambda: Dataset.from_sequence(Rows()).map(abs))


async def test_captured_output_is_not_taken_for_a_leaked_file(capfd):
    def noisy(number):
        print(number, flush=True)
        return number

    await assert_contract(lambda: Dataset.range(3).map(noisy))

    assert capfd.readouterr().out.startswith("0\n")
