"""gather_checkpoints: every rank's checkpoint, on every rank."""

from collections.abc import Coroutine
from typing import Any, overload

import torch.distributed as dist

from aiodata import arguments as check
from aiodata.engine.running.iterator import DatasetIterator, SyncDatasetIterator
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import CheckpointError
from aiodata.integrations.torch.ranks import is_alone, talking_group


@overload
def gather_checkpoints(
    iterator: DatasetIterator[Any], *, group: Any = ..., allow_pickle: bool = ...
) -> Coroutine[Any, Any, list[bytes]]: ...
@overload
def gather_checkpoints(
    iterator: SyncDatasetIterator[Any], *, group: Any = ..., allow_pickle: bool = ...
) -> list[bytes]: ...
def gather_checkpoints(iterator: Any, *, group: Any = None, allow_pickle: bool = False) -> Any:
    """The checkpoints of all ranks, for `resume=` on any number of ranks.

    Every rank calls it at the same step, and awaits it if the iterator is async. If one rank
    cannot take its checkpoint, all raise.

    >>> from aiodata import Dataset
    >>> ds = Dataset.range(4).auto_shard()
    >>> with ds.open_sync() as it:
    ...     first, states = next(it), gather_checkpoints(it)
    >>> list(ds.open_sync(resume=states))
    [1, 2, 3]
    """
    if not isinstance(iterator, DatasetIterator | SyncDatasetIterator):
        raise TypeError(f"iterator must be what open() or open_sync() returned, got {iterator!r}")
    check.flag("allow_pickle", allow_pickle)
    alone = is_alone(group, "gather_checkpoints")
    if isinstance(iterator, DatasetIterator):
        return _gather_async(iterator, group, allow_pickle, alone)
    own: bytes | Exception
    try:
        own = iterator.checkpoint(allow_pickle=allow_pickle)
    except Exception as error:
        own = error
    return _exchange(own, group, alone)


async def _gather_async(
    iterator: DatasetIterator[Any], group: Any, allow_pickle: bool, alone: bool
) -> list[bytes]:
    own: bytes | Exception
    try:
        own = await iterator.checkpoint(allow_pickle=allow_pickle)
    except Exception as error:
        own = error
    return await in_thread(_exchange, own, group, alone)


def _exchange(own: bytes | Exception, group: Any, alone: bool) -> list[bytes]:
    states: list[Any] = [own]
    if not alone:
        group = talking_group(group)
        states *= dist.get_world_size(group)
        dist.all_gather_object(states, own if isinstance(own, bytes) else str(own), group)
    if isinstance(own, Exception):
        raise own
    for rank, state in enumerate(states):
        if isinstance(state, str):
            raise CheckpointError(f"rank {rank} could not take its checkpoint: {state}")
    return states
