"""What the ranks tell each other about data, apart from their steps."""

import os
import weakref
from collections.abc import Coroutine
from typing import Any, overload

import torch.distributed as dist

from aiodata import arguments as check
from aiodata.engine.running.iterator import DatasetIterator, SyncDatasetIterator
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import AiodataError, CheckpointError
from aiodata.plan.sharding.launcher import ALONE, detect_workers, ranks_per_replica, torch_ranks

# By default group. torch keeps each alive, up to destroy_process_group.
_side_groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_compared: set[str] = set()


def is_alone(group: Any, caller: str) -> bool:
    """Whether there is no other rank. Refuses a group that cannot carry CPU tensors."""
    if torch_ranks() is None:
        if (count := detect_workers()[0]) > 1:
            raise AiodataError(
                f"{caller} cannot reach the others of the launcher's {count} ranks. "
                "Call torch.distributed.init_process_group first"
            )
        return True
    if group is not None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that has this rank, got {group!r}")
        if "cpu:" not in dist.get_backend_config(group):
            raise ValueError(
                f"group must carry CPU tensors, got one of {dist.get_backend(group)}; "
                'make it with new_group(ranks, backend="gloo")'
            )
    return bool(dist.get_world_size(group) == 1)


def talking_group(group: Any) -> Any:
    """`group`, or else a gloo group of all ranks. The first call blocks until all have made it.

    On the model's group these messages would have to keep order with DDP's, and wait for the GPU.
    """
    if group is not None:
        return group
    world = dist.group.WORLD
    known = _side_groups.get(world)
    if known is None or (side := known()) is None:
        side = dist.new_group(backend="gloo")
        _side_groups[world] = weakref.ref(side)
    return side


def other_number_of_workers(origin: str, own: int) -> int | None:
    """That of another rank's first loader over the dataset from this line, if it is not `own`.

    It asks the process group's store, and so waits for no rank.
    """
    if origin in _compared or torch_ranks() in (None, ALONE):
        return None
    _compared.add(origin)
    world: Any = dist.group.WORLD
    if not hasattr(world, "get_group_store"):  # before torch 2.6
        return None
    key = f"aiodata/num_workers/{os.path.basename(origin)}"
    first = int(world.get_group_store().compare_set(key, "", str(own)))
    return None if first == own else first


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
    alike = ranks_per_replica() if group is None else 1  # these have the same data
    if not alone:
        group = talking_group(group)
        states *= dist.get_world_size(group)
        dist.all_gather_object(states, own if isinstance(own, bytes) else str(own), group)
    if isinstance(own, Exception):
        raise own
    for rank, state in enumerate(states):
        if isinstance(state, str):
            raise CheckpointError(f"rank {rank} could not take its checkpoint: {state}")
    return states[::alike]
