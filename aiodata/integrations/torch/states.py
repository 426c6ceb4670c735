"""The state of a TorchDataset, and the states of all old ranks on their way to new ones."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from aiodata.errors import CheckpointError

_VERSION = 1
_KEYS = ["version", "epoch", "checkpoint"]
_MOST_WORKERS = 1024  # of one DataLoader


def dataset_state(epoch: int, checkpoint: bytes | list[bytes] | None) -> dict[str, Any]:
    return {"version": _VERSION, "epoch": epoch, "checkpoint": checkpoint}


def checked(state: object) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(f"state_dict must be a dict, got {type(state).__name__}")
    if (version := state.get("version", _VERSION)) != _VERSION:
        raise CheckpointError(
            f"the state has version {version!r}, and this aiodata reads {_VERSION}"
        )
    if state.keys() != set(_KEYS):
        raise CheckpointError(f"a TorchDataset's state has the keys {_KEYS}, got {list(state)}")
    return dict(state)


class Handover:
    """Gives the old ranks' states to each DataLoader worker once, for its next pass only."""

    def __init__(self, ranks: Sequence[object]) -> None:
        states = [state for rank in ranks for state in list(_inside(rank)) or [checked(rank)]]
        if not states:
            raise CheckpointError("the list is empty; it needs the state of every old rank")
        given = [state["checkpoint"] for state in states]
        if all(each == given[0] for each in given) and not isinstance(given[0], bytes):
            self.state = states[0]  # none has begun since the start, or since the last handover
        else:
            self.state = dataset_state(min(state["epoch"] for state in states), given)
        # In shared memory, since each pass gives the workers a new copy of the dataset.
        taken: Any = torch.zeros(_MOST_WORKERS, dtype=torch.bool, device="cpu")
        self._taken = taken.share_memory_()

    def take(self, worker: int) -> dict[str, Any] | None:
        if self._taken[worker]:
            return None
        self._taken[worker] = True
        return self.state


def _inside(state: object) -> Iterator[dict[str, Any]]:
    """A StatefulDataLoader's state has one of ours for each of its workers."""
    for name, part in state.items() if isinstance(state, Mapping) else ():
        yield from [checked(part)] if name == "dataset_state" and part else _inside(part)
