"""A large checkpoint is restored off the event loop, and behaves like a small one."""

import pickle
import threading
from dataclasses import dataclass

import anyio
import numpy as np
import pytest

from aiodata import CheckpointError, Dataset
from support.loops import on_every_loop
from support.streams import rest, saved_after

made_on = set()


@dataclass
class Row:
    number: int
    pixels: np.ndarray


class Witness:
    """Notes the thread on which it is unpickled."""

    def __reduce__(self):
        return witness, ()


def witness():
    made_on.add(threading.current_thread())


def rows(size=50, row_bytes=1 << 16):
    return Dataset.range(size).map(lambda n: Row(n, np.zeros(row_bytes, np.uint8))).shuffle(40, 0)


def numbers(found):
    return [row.number for row in found]


@on_every_loop
async def test_a_large_state_is_decoded_on_another_thread():
    ds = rows().scan(None, lambda _, row: (Witness(), row)).shuffle(30, 0).prefetch(1)
    found, state = await saved_after(ds, 3, epoch=2, allow_pickle=True)
    made_on.clear()
    it = ds.open(resume=state, allow_pickle=True)
    async with it:
        assert it.epoch == 2
        assert made_on and threading.current_thread() not in made_on
        found += [row async for row in it]
    assert numbers(found) == numbers(await rest(ds, None, epoch=2))


async def test_every_call_works_straight_after_opening():
    _, state = await saved_after(rows(), 3)
    expected = numbers(await rest(rows(), state))
    assert numbers(await rest(rows(), await rows().open(resume=state).checkpoint())) == expected
    assert rows().open(resume=state).stats().stages
    await rows().open(resume=state).aclose()
    it = rows().open(resume=bytearray(state))
    with anyio.move_on_after(0):
        await anext(it)
    assert numbers([row async for row in it]) == expected


async def test_the_next_epoch_follows_the_resumed_one():
    _, state = await saved_after(rows(), 3, epoch=4)
    ds = rows()
    assert ds.open(resume=state).epoch == 4
    assert pickle.loads(pickle.dumps(ds)).open().epoch == ds.open().epoch == 5


async def test_a_large_state_is_refused_on_entering():
    _, state = await saved_after(rows(), 3)
    for ds, resume, settings, message in [
        (rows(51), state, {}, "another pipeline"),
        (rows(), state[:-1], {}, "cut short"),
        (rows(), state[:9999] + b"!" + state[10000:], {}, "damaged"),
        (rows(), [state, state], {}, "repeated"),
        (rows(), state, {"epoch": 1}, "of epoch 0"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            async with ds.open(resume=resume, **settings):
                pass
