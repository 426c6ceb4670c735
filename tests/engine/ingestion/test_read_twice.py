"""A live source that is read twice gives each element to only one of its readers."""

from collections import deque

import pytest

from aiodata import AiodataError, Dataset, Inbox


def odd(x):
    return x % 2


def even(x):
    return not x % 2


class Broker:
    def __init__(self):
        self.queue, self.acknowledged = deque(range(100)), []

    async def messages(self):
        while self.queue:
            yield self.queue.popleft()

    def dataset(self):
        return Dataset.from_generator(self.messages, ack=self.acknowledged.extend)


def full_inbox():
    inbox = Inbox(100)
    for number in range(100):
        inbox.put_nowait(number)
    inbox.close()
    return inbox


async def everything(ds):
    return sorted([x async for x in ds])


TWICE = {
    "merge": lambda a, b: Dataset.merge(a.filter(odd), b.filter(even)),
    "one filter": lambda a, b: Dataset.merge(a.map(abs).filter(odd), b),
    "zip": lambda a, b: Dataset.zip(a.filter(odd), b.filter(even)),
    "concatenate": lambda a, b: a.filter(odd).concatenate(b.filter(even)),
    "sample": lambda a, b: Dataset.sample_from_datasets([a.filter(odd), b.filter(even)]),
    "choose": lambda a, b: Dataset.choose_from_datasets([a.filter(odd)], b.filter(even)),
    "split": lambda a, _: Dataset.merge(*a.split([0.5, 0.5], key=int)),
    "loop": lambda a, _: Dataset.merge(*(a.filter(lambda x, k=k: x % 2 == k) for k in range(2))),
}


@pytest.mark.parametrize("made_twice", [False, True])
@pytest.mark.parametrize("make", [Broker, full_inbox])
@pytest.mark.parametrize("way", TWICE)
async def test_branches_with_different_filters_are_refused(way, make, made_twice):
    source = make()
    first = source.dataset()
    with pytest.raises((AiodataError, ValueError), match=r"one reader.*aiodata\.route"):
        await everything(TWICE[way](first, source.dataset() if made_twice else first))
    assert await everything(source.dataset()) == list(range(100))


@pytest.mark.parametrize("make", [Broker, full_inbox])
async def test_readers_that_share_the_work_or_take_turns_are_allowed(make):
    source = make().dataset()
    sharing = Dataset.merge(*(source.filter(lambda x: x % 2).map(abs) for _ in range(3)))
    assert await everything(sharing) == list(range(1, 100, 2))
    source = make().dataset()
    assert await everything(source.take(1).map(abs).concatenate(source)) == list(range(100))
    apart = Dataset.merge(make().dataset().filter(odd), make().dataset().filter(even))
    assert await everything(apart) == list(range(100))


async def test_branches_with_different_functions_are_refused_too():
    source = Broker().dataset()
    with pytest.raises(AiodataError, match="only one of the branches.*route"):
        await everything(Dataset.merge(source.map(odd), source.map(even)))


async def test_two_open_pipelines_with_different_filters_are_refused_too():
    source = Broker().dataset()
    async with source.filter(odd).open():
        with pytest.raises(AiodataError, match="also read elsewhere.*route"):
            await source.filter(even).open().aclose()
    await source.filter(even).open().aclose()


async def test_inner_datasets_with_different_filters_are_refused_too():
    inbox = full_inbox()
    ds = Dataset.from_sequence([odd, even]).interleave(lambda keep: inbox.dataset().filter(keep))
    with pytest.raises(AiodataError, match="also read elsewhere.*route"):
        await everything(ds)
