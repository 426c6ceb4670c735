"""The iterator of a pipeline that a thread is still restoring from a large checkpoint."""

from concurrent.futures import Future
from functools import cached_property
from typing import Any, Self, TypeVar

from aiodata.engine.running.iterator import DatasetIterator
from aiodata.engine.running.pipeline import OpenPipeline
from aiodata.engine.tasks.threads import result_of, settled

T_co = TypeVar("T_co", covariant=True)


class DeferredIterator(DatasetIterator[T_co]):
    """Becomes a plain `DatasetIterator` once the pipeline exists, so reads cost nothing extra."""

    def __init__(self, opening: Future[OpenPipeline], epoch: int) -> None:
        self._opening = opening
        self._epoch = epoch

    @property
    def epoch(self) -> int:
        return self._epoch

    @cached_property
    def _pipeline(self) -> OpenPipeline:  # type: ignore[override]
        """Blocks if it must. Only `stats`, `ack` and `drain` can come here that early."""
        pipeline = result_of(self._opening)
        DatasetIterator.__init__(self, pipeline)
        self.__class__ = DatasetIterator  # type: ignore[assignment]
        return pipeline

    async def _opened(self) -> Any:
        await settled(self._opening)
        return self._pipeline

    async def __anext__(self) -> T_co:
        await self._opened()
        return await self.__anext__()

    async def __aenter__(self) -> Self:
        await self._opened()
        return await self.__aenter__()

    async def checkpoint(self, **settings: Any) -> bytes:
        await self._opened()
        return await self.checkpoint(**settings)

    async def aclose(self) -> None:
        await settled(self._opening)
        if self._opening.exception() is None:
            await self._opened()
            await self.aclose()

    def __del__(self) -> None:
        """Nothing has started, so there is nothing to stop."""
