"""What the writers to brokers share: send what is ready, and acknowledge once it is stored."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiodata import Dataset, DatasetIterator, route

Readable = Dataset[Any] | DatasetIterator[Any]


def check_readable(ds: object) -> None:
    if not isinstance(ds, Dataset | DatasetIterator):
        raise TypeError(f"ds must be a Dataset or an open one, got {ds!r}")


def checked_name(argument: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be a string, got {value!r}")
    if not value:
        raise ValueError(f"{argument} must not be empty")
    return value


async def publish(
    ds: Readable, send: Callable[[list[Any], int], Awaitable[None]], batch_size: int
) -> int:
    """`send` gets each batch and the number of its first element. Returns how many there were."""
    if isinstance(ds, DatasetIterator):
        results = await route(ds, {"writer": partial(publish, send=send, batch_size=batch_size)})
        return int(results["writer"])
    written = 0
    async with ds.batch(batch_size, timeout=0, collate=list).open(ack="manual") as batches:
        async for batch in batches:
            await send(batch, written)
            written += len(batch)
            batches.ack()
    return written
