"""The few numbers that a rank shares with its DataLoader workers."""

import os
import weakref
from typing import Any

import torch
from torch.utils.data import get_worker_info

_EPOCH, _RAN_IN_WORKERS, _EPOCH_WAS_SET, _FRESH_PASSES = range(4)

_all_counters: weakref.WeakSet["SharedCounters"] = weakref.WeakSet()


class SharedCounters:
    """Shared memory, since persistent workers keep the copy of the dataset that they began with.

    Any other process that gets a copy, such as a rank, moves to memory of its own before it writes
    or starts workers.
    """

    def __init__(self) -> None:
        self._move([0, False, False, 0])
        _all_counters.add(self)

    @property
    def epoch(self) -> int:
        return int(self._cells[_EPOCH])

    @property
    def ran_in_workers(self) -> bool:
        return bool(self._cells[_RAN_IN_WORKERS])

    def set_epoch(self, epoch: int) -> None:
        self.claim()
        self._cells[_EPOCH] = epoch
        self._cells[_EPOCH_WAS_SET] = True

    def count_unnumbered_pass(self) -> int:
        """How many passes have begun, with this one. Once `set_epoch` has been called, 0."""
        self.claim()
        if self._cells[_EPOCH_WAS_SET]:
            return 0
        self._cells[_FRESH_PASSES] += 1
        return int(self._cells[_FRESH_PASSES])

    def mark_pass(self) -> None:
        self.claim()
        self._cells[_RAN_IN_WORKERS] = get_worker_info() is not None

    def claim(self) -> None:
        if get_worker_info() is None and (
            self._owner != os.getpid() or not self._cells.is_shared()
        ):
            self._move(self._cells.tolist())

    def _move(self, values: list[int]) -> None:
        cells: Any = torch.tensor(values, device="cpu")
        self._cells: Any = cells.share_memory_()
        self._owner = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        self.claim()
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _all_counters.add(self)


def _claim_all() -> None:
    for counters in list(_all_counters):
        counters.claim()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_claim_all)
