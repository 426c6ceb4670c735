"""What the engine does for a source of the user's."""

import anyio
import pytest

from aiodata import CheckpointError, Dataset, Source
from support.loops import assert_nothing_left, on_every_loop, running


class Pages(Source):
    def __init__(self, log, pages=3):
        self.log, self.pages, self.cursor = log, pages, 0

    async def open(self):
        self.log.append("open")

    async def read(self):
        self.cursor += 1  # before the wait, which a checkpoint must not see
        if self.cursor > self.pages:
            return await self.at_the_end()
        self.log.append(self.cursor)
        return [10 * self.cursor + n for n in range(3)]

    async def at_the_end(self):
        return None

    def get_state(self):
        return self.cursor

    def set_state(self, state):
        self.cursor = state

    async def aclose(self):
        await anyio.lowlevel.checkpoint()
        self.log.append("closed")


class Quiet(Pages):
    async def at_the_end(self):
        await anyio.sleep_forever()


class Queue(Source):
    __init__, read, at_the_end = Pages.__init__, Pages.read, Quiet.at_the_end

    async def open(self):
        self.heartbeats = await anyio.create_task_group().__aenter__()

    async def ack(self, elements):
        self.log += [f"ack {element}" for element in elements]

    async def aclose(self):
        await self.heartbeats.__aexit__(None, None, None)
        await Pages.aclose(self)


@on_every_loop
async def test_a_resume_fetches_no_page_again():
    log = []
    async with Dataset.from_source(lambda: Pages(log)).prefetch(0).open() as it:
        assert [await anext(it) for _ in range(4)] == [10, 11, 12, 20]
        state = await it.checkpoint()
    rest = [x async for x in Dataset.from_source(lambda: Pages(log)).open(resume=state)]
    assert rest == [21, 22, 30, 31, 32]
    assert log == ["open", 1, 2, "closed", "open", 3, "closed"]


@on_every_loop
async def test_a_checkpoint_does_not_wait_for_a_read_and_is_as_of_the_last_one():
    before = running()
    async with Dataset.from_source(lambda: Quiet([], pages=1)).open() as it:
        assert [await anext(it) for _ in range(3)] == [10, 11, 12]
        with anyio.move_on_after(0.01):
            await anext(it)
        state = await it.checkpoint()
    async with Dataset.from_source(lambda: Quiet([], pages=2)).open(resume=state) as it:
        assert await anext(it) == 20
    await assert_nothing_left(before)


@on_every_loop
@pytest.mark.parametrize("drains", [False, True])
async def test_an_acknowledging_source_is_closed_after_its_last_ack(drains):
    log, before = [], running()
    async with Dataset.from_source(lambda: Queue(log, pages=1)).open() as it:
        assert [await anext(it), await anext(it)] == [10, 11]
        if drains:
            it.drain()
            assert [x async for x in it] == [12]
    assert log == [1, "ack 10", *(["ack 11", "ack 12"] * drains), "closed"]
    await assert_nothing_left(before)


@pytest.mark.parametrize("method", ["open", "read", "aclose"])
async def test_an_error_arrives_as_itself_and_names_the_source(method):
    async def fail(self):
        raise ConnectionError(method)

    broken = type("Broken", (Pages,), {method: fail})
    with pytest.raises(ConnectionError, match=method) as raised:
        await Dataset.from_source(lambda: broken([])).to_list()
    assert "from_source(Broken)" in raised.value.__notes__[0]


async def test_workers_share_a_source_and_may_change_in_number():
    def share(workers, index):
        return Dataset.from_source(lambda: Pages([], pages=5)).auto_shard(workers, index)

    found, states = [], []
    for index in range(2):
        async with share(2, index).open() as it:
            found += [await anext(it) for _ in range(1 + 3 * index)]
            states.append(await it.checkpoint())
    for index in range(3):
        found += [x async for x in share(3, index).open(resume=states)]
    assert sorted(found) == await share(1, 0).to_list()


async def test_mistakes_in_the_contract_are_named():
    class Bare(Source):
        async def read(self):
            return {"items": [1]}

    with pytest.raises(TypeError, match=r"Bare.read\(\) must return a list"):
        await Dataset.from_source(Bare).to_list()
    with pytest.raises(TypeError, match="must be a Source class"):
        Dataset.from_source(Bare())
    async with Dataset.from_source(Bare).open() as it:
        with pytest.raises(CheckpointError, match="Bare does not define get_state"):
            await it.checkpoint()
