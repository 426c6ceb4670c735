"""TorchDataset: a pipeline as the dataset of a DataLoader."""

import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from aiodata import arguments as check
from aiodata.dataset import Dataset
from aiodata.engine.running.iterator import SyncDatasetIterator
from aiodata.errors import AiodataError, CheckpointError
from aiodata.integrations.torch.ranks import joined_ranks
from aiodata.integrations.torch.shared_counters import SharedCounters
from aiodata.integrations.torch.worker_plan import requested_ranks, worker_plan
from aiodata.plan.node import Trait
from aiodata.plan.origin import user_line
from aiodata.plan.sharding.launcher import detect_workers
from aiodata.plan.tree import find

T_co = TypeVar("T_co", covariant=True)

_STATE_VERSION = 1


class _Pass(Generic[T_co]):
    """Only the consumer keeps an unfinished pass alive, so that `break` closes it."""

    def __init__(self, iterator: SyncDatasetIterator[T_co], epoch: int) -> None:
        self.epoch = epoch
        self.iterator: weakref.ref[SyncDatasetIterator[T_co]] = weakref.ref(iterator)
        self._finished: SyncDatasetIterator[T_co] | None = None

    def elements(self, iterator: SyncDatasetIterator[T_co]) -> Iterator[T_co]:
        with iterator:
            yield from iterator
        self._finished = iterator


class TorchDataset(IterableDataset[T_co]):  # type: ignore[misc, unused-ignore]
    """An `IterableDataset` that gives each element to one DataLoader worker of one rank.

    The ranks are `num_ranks` and `rank`; else those of an `auto_shard` in `ds` with several
    workers; else those of torch.distributed; else the launcher's.

    >>> from torch.utils.data import DataLoader
    >>> list(DataLoader(TorchDataset(Dataset.range(4).batch(2)), batch_size=None))
    [tensor([0, 1]), tensor([2, 3])]
    """

    def __init__(
        self,
        ds: Dataset[T_co],
        *,
        num_ranks: int | None = None,
        rank: int | None = None,
        allow_pickle: bool = False,
    ) -> None:
        if not isinstance(ds, Dataset):
            raise TypeError(f"ds must be a Dataset, got {ds!r}")
        if source := find(ds._node, Trait.ACKNOWLEDGES):
            raise AiodataError(
                "TorchDataset cannot know when you have finished with an element, and "
                f"{source.place} acknowledges them. Use async for, or a writer"
            )
        if (num_ranks is None) != (rank is None):
            raise ValueError(f"give both num_ranks and rank, or neither; got {num_ranks}, {rank}")
        self._ranks = requested_ranks(ds._node)
        if num_ranks is not None:
            count, own = check.integer("num_ranks", num_ranks, 1), check.integer("rank", rank, 0)
            if own >= count:
                raise ValueError(f"rank must be below num_ranks ({count}), got {own}")
            self._ranks = count, own
        self._ds = ds
        self._origin = user_line()
        self._allow_pickle = check.flag("allow_pickle", allow_pickle)
        self._parent_ranks: tuple[int, int] | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._loaded_by = 0
        self._pass: _Pass[T_co] | None = None
        self._counters = SharedCounters()

    def set_epoch(self, epoch: int) -> None:
        """The epoch of the passes that start from now on, in persistent workers too. At first 0."""
        self._counters.set_epoch(check.integer("epoch", epoch, 0))

    def __iter__(self) -> Iterator[T_co]:
        info = get_worker_info()
        if info is not None and self._loaded is not None and self._loaded_by != os.getpid():
            raise CheckpointError(
                "a state that was loaded into the TorchDataset itself cannot resume in DataLoader "
                "workers. Use torchdata's StatefulDataLoader, or num_workers=0"
            )
        self._counters.mark_pass()
        inherited = self._parent_ranks if info else None
        ranks = self._ranks or joined_ranks() or inherited or detect_workers()
        workers = (info.num_workers, info.id) if info else None
        own: Dataset[T_co] = Dataset(worker_plan(self._ds._node, ranks, workers, self._origin))
        state = self._loaded or self._unstarted_state()
        iterator = own.open_sync(
            resume=state["checkpoint"], epoch=state["epoch"], allow_pickle=self._allow_pickle
        )
        self._loaded, self._pass = None, _Pass(iterator, state["epoch"])
        return self._pass.elements(iterator)

    def _unstarted_state(self) -> dict[str, Any]:
        return {"version": _STATE_VERSION, "epoch": self._counters.epoch, "checkpoint": None}

    def state_dict(self) -> dict[str, Any]:
        """What is left of this process's latest pass. StatefulDataLoader asks each worker."""
        if get_worker_info() is None and self._counters.ran_in_workers:
            raise CheckpointError(
                "the last pass ran in DataLoader workers, and its state is there. Use the "
                "state_dict of torchdata's StatefulDataLoader, or num_workers=0"
            )
        if self._loaded is not None or self._pass is None:
            return dict(self._loaded or self._unstarted_state())
        if (iterator := self._pass.iterator()) is None:
            raise CheckpointError(
                "the last pass was left unfinished, and its state is gone. "
                "Call state_dict inside the loop"
            )
        checkpoint = iterator.checkpoint(allow_pickle=self._allow_pickle)
        return {"version": _STATE_VERSION, "epoch": self._pass.epoch, "checkpoint": checkpoint}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass finish the saved one, in its own epoch."""
        keys = self._unstarted_state().keys()
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, got {type(state_dict).__name__}")
        if (version := state_dict.get("version", _STATE_VERSION)) != _STATE_VERSION:
            raise CheckpointError(
                f"the state has version {version!r}, and this aiodata reads {_STATE_VERSION}"
            )
        if state_dict.keys() != keys:
            raise CheckpointError(
                f"a TorchDataset's state has the keys {list(keys)}, got {list(state_dict)}"
            )
        self._loaded, self._loaded_by = dict(state_dict), os.getpid()
        self._counters.mark_pass()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group.
        return {**self.__dict__, "_pass": None, "_parent_ranks": joined_ranks()}
