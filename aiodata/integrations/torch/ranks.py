"""Which ranks there are, and the group over which they talk about data."""

import weakref
from typing import Any

import torch.distributed as dist

from aiodata.errors import AiodataError
from aiodata.plan.sharding.launcher import detect_workers, torch_ranks

# By default group. torch keeps each alive, up to destroy_process_group.
_side_groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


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
