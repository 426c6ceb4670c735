"""What a TorchDataset knows of its passes: their count, and the state of one."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from aiodata.errors import CheckpointError
from aiodata.migrations.checkpoints import torch_state_from_version_1

State = dict[str, Any]

_VERSION = 2
_KEYS = ["version", "epoch", "checkpoint", "by_rank"]


class Count(NamedTuple):
    next_epoch: int = 0
    unfinished: bool = False  # the last pass was counted, and has not reached its end
    hands_over: bool = False  # the next pass goes on from the states of all old ranks
    in_workers: bool = False  # where the last pass ran


class Passes:
    """Counts passes in memory that a rank shares with its DataLoader workers.

    Workers begin their passes at different moments. So each counts on by itself, from where the
    rank was before the first of them started, and only that first one reports back.
    """

    def __init__(self) -> None:
        self._move([*Count(), -1])
        self._worker_count = Count()

    @property
    def chosen_epoch(self) -> int | None:
        """That of set_epoch. Persistent workers read it here."""
        return epoch if (epoch := int(self._cells[-1])) >= 0 else None

    def choose_epoch(self, epoch: int) -> None:
        self.claim()
        self._cells[-1] = epoch

    @property
    def count(self) -> Count:
        return self._worker_count if get_worker_info() else Count(*self._cells[:-1].tolist())

    def update(self, **fields: Any) -> None:
        self.claim()
        self._worker_count = count = self.count._replace(**fields)
        if (info := get_worker_info()) is None or info.id == 0:
            self._cells[:-1] = torch.tensor(count, device="cpu")

    def finish(self, epoch: int) -> None:
        # A worker of an abandoned pass may still reach its end after the next one has begun.
        self._worker_count = self._worker_count._replace(unfinished=False)
        if self._cells[0] == epoch + 1 == self.count.next_epoch:
            self.update(unfinished=False)

    def before_workers_start(self) -> None:
        self.claim()
        self._worker_count = self.count

    def claim(self) -> None:
        """A copy in any process but a worker, such as a rank, moves to memory of its own."""
        if get_worker_info() is None and (
            self._owner != os.getpid() or not self._cells.is_shared()
        ):
            self._move(self._cells.tolist())

    def _move(self, values: list[int]) -> None:
        cells: Any = torch.tensor(values, device="cpu")
        self._cells: Any = cells.share_memory_()
        self._owner = os.getpid()


def dataset_state(epoch: int, checkpoint: Any = None, *, by_rank: bool = True) -> State:
    """`by_rank` is False for the rest of a pass that was saved in version 1."""
    return {"version": _VERSION, "epoch": epoch, "checkpoint": checkpoint, "by_rank": by_rank}


def checked(state: object) -> State:
    if not isinstance(state, Mapping):
        raise TypeError(f"state_dict must be a dict, got {type(state).__name__}")
    if state.get("version") == 1:
        state = torch_state_from_version_1(state)
    if (version := state.get("version", _VERSION)) != _VERSION:
        raise CheckpointError(
            f"the state has version {version!r}, and this aiodata reads up to {_VERSION}"
        )
    if state.keys() != set(_KEYS):
        raise CheckpointError(f"a TorchDataset's state has the keys {_KEYS}, got {list(state)}")
    return dict(state)


def joined(ranks: Sequence[object]) -> State:
    """One state from those of all old ranks: their datasets', or their StatefulDataLoaders'."""
    states = [state for rank in ranks for state in list(_inside(rank)) or [checked(rank)]]
    if not states:
        raise CheckpointError("the list is empty; it needs the state of every old rank")
    given = [state["checkpoint"] for state in states]
    if all(each == given[0] for each in given) and not isinstance(given[0], bytes):
        return states[0]  # none has begun since the start, or since the last such list
    epoch = min(state["epoch"] for state in states)
    return dataset_state(epoch, given, by_rank=all(state["by_rank"] for state in states))


def _inside(state: object) -> Iterator[State]:
    """A StatefulDataLoader's state has one of ours for each of its workers."""
    for name, part in state.items() if isinstance(state, Mapping) else ():
        yield from [checked(part)] if name == "dataset_state" and part else _inside(part)
