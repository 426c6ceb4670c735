"""Closing an iterator of the user's, which may have no way to be closed."""

from types import GeneratorType
from typing import Protocol, runtime_checkable


@runtime_checkable
class _Closeable(Protocol):
    def close(self) -> object: ...


@runtime_checkable
class _AsyncCloseable(Protocol):
    async def aclose(self) -> object: ...


def close(iterator: object) -> None:
    if isinstance(iterator, GeneratorType | _Closeable):  # the first is much quicker to check
        iterator.close()


async def aclose(iterator: object) -> None:
    try:
        if isinstance(iterator, _AsyncCloseable):
            await iterator.aclose()
    except BaseExceptionGroup as group:  # a task group in the generator wraps the GeneratorExit
        if (others := group.split(GeneratorExit)[1]) is not None:
            raise others from None
