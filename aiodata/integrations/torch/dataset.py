"""TorchDataset: a pipeline as the dataset of a DataLoader."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from aiodata import arguments as check
from aiodata.dataset import Dataset
from aiodata.engine.running.iterator import SyncDatasetIterator
from aiodata.errors import AiodataError, CheckpointError, ShardingError
from aiodata.integrations.torch.callers import Callers, find_callers
from aiodata.integrations.torch.shared_counters import SharedCounters
from aiodata.integrations.torch.states import Handover, checked, dataset_state
from aiodata.integrations.torch.worker_plan import (
    check_after_shard,
    check_repeated_work,
    check_runs_in_worker,
    last_map,
    requested_ranks,
    worker_plan,
)
from aiodata.log import advise, user_line
from aiodata.plan.node import UNKNOWN, Trait
from aiodata.plan.sharding.launcher import ALONE, Share, current_workers, torch_ranks
from aiodata.plan.tree import find, first_varying

T_co = TypeVar("T_co", covariant=True)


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

    The ranks are `num_ranks` and `rank`; else those given to an `auto_shard` in `ds`; else those
    of torch.distributed; else the launcher's. A loader that accelerate has prepared shares the
    elements among the ranks by itself, and so gets all of them.

    If the cardinality of `ds` is known or declared, `len` is this rank's number of elements.

    >>> from torch.utils.data import DataLoader
    >>> list(DataLoader(TorchDataset(Dataset.range(4).batch(2)), batch_size=None))
    [tensor([0, 1]), tensor([2, 3])]
    >>> len(TorchDataset(Dataset.range(5), num_ranks=2, rank=1))
    2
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
        self._ranks, self._launched = requested_ranks(ds._node)
        if num_ranks is not None:
            self._ranks = check.shard_index("num_ranks", num_ranks, rank, "rank")
        self._ds = ds
        self._origin = user_line()
        self._allow_pickle = check.flag("allow_pickle", allow_pickle)
        # A spawned worker is in no process group, and has a stack of its own.
        self._parent_ranks: Share | None = None
        self._parent_callers = Callers()
        self._prepared = False  # accelerate has been seen to shard it
        self._loaded: Mapping[str, Any] | None = None
        self._loaded_by = 0
        self._handover: Handover | None = None
        self._pass: _Pass[T_co] | None = None
        self._counters = SharedCounters()
        self._cardinality = self._whole_cardinality()
        # Programs ask hasattr or Sized before they call len, so only some instances may have one.
        if type(self) is TorchDataset and self._cardinality >= 0:
            self.__class__ = _SizedTorchDataset

    if TYPE_CHECKING:

        def __len__(self) -> int: ...

    def _whole_cardinality(self) -> int:
        try:
            return self._share(ALONE, ALONE).cardinality()
        except ShardingError:  # A pass raises it.
            return UNKNOWN

    def _share(self, ranks: Share, workers: Share) -> Dataset[T_co]:
        return Dataset(worker_plan(self._ds._node, ranks, workers, self._origin))

    def _own_ranks(self, *, prepared: bool) -> Share:
        if self._ranks and not prepared:
            return self._ranks
        inherited = self._parent_ranks if get_worker_info() else None
        launched = torch_ranks() or inherited or current_workers(self._launched)
        if prepared and self._ranks in (None, launched):
            return ALONE
        return self._ranks or launched

    def set_epoch(self, epoch: int) -> None:
        """The epoch of the passes that start from now on, in persistent workers too. At first 0."""
        self._counters.set_epoch(check.integer("epoch", epoch, 0))
        if self._cardinality == UNKNOWN and find_callers(self).trainer_skips:
            advise(
                "Trainer cannot tell which epoch it stopped in, as the dataset's length is not "
                "known. Unless that was the first, it now trains on batches again. Declare the "
                "length with assert_cardinality, or end the pipeline with repeat()"
            )

    def __iter__(self) -> Iterator[T_co]:
        info = get_worker_info()
        if self._handover is not None and self._loaded is None:
            self._loaded, self._loaded_by = self._handover.take(info.id if info else 0), os.getpid()
        if info is not None and self._loaded is not None and self._loaded_by != os.getpid():
            raise CheckpointError(
                "a state that was loaded into the TorchDataset itself cannot resume in DataLoader "
                "workers. Use torchdata's StatefulDataLoader, or num_workers=0"
            )
        self._counters.mark_pass()
        callers = find_callers(self)
        self._prepared = callers.shards or (info is not None and self._parent_callers.shards)
        ranks = self._own_ranks(prepared=self._prepared)
        workers = (info.num_workers, info.id) if info else ALONE
        own = self._share(ranks, workers)
        if info is not None:
            check_runs_in_worker(own._node)
        if divided := ranks[0] * workers[0] > 1:
            check_after_shard(own._node, workers[0])
        if workers[1] == 0:
            if divided:
                check_repeated_work(own._node)
            self._check_epoch()
            self._check_prepared(callers, ranks)
        state = self._loaded or self._unstarted_state()
        iterator = own.open_sync(
            resume=state["checkpoint"], epoch=state["epoch"], allow_pickle=self._allow_pickle
        )
        self._loaded, self._pass = None, _Pass(iterator, state["epoch"])
        return self._pass.elements(iterator)

    def _check_epoch(self) -> None:
        if self._loaded is not None or self._counters.count_unnumbered_pass() != 2:
            return
        plan = self._ds._node
        if (node := find(plan, Trait.PER_EPOCH)) and not first_varying(plan):
            advise(
                f"set_epoch has not been called, so {node.place} gives this pass the same order "
                "as the last. Call the TorchDataset's set_epoch before each epoch (Lightning does "
                "not), or set_epoch(0) once if one order is meant"
            )

    def _check_prepared(self, callers: Callers, ranks: Share) -> None:
        if self._prepared and ranks != ALONE:
            advise(
                f"accelerate shares this TorchDataset among the ranks, but it is itself only part "
                f"{ranks[1]} of {ranks[0]}, so the other parts may go unread. Leave out the ranks "
                "that you gave it or its auto_shard, or do not prepare its loader"
            )
        if callers.reads_on_all_ranks and (node := last_map(self._ds._node)):
            advise(
                f"with dispatch_batches=False, accelerate has each rank run {node.place} on all "
                "elements. To share that work, use a DataLoader that accelerate has not prepared"
            )

    def _unstarted_state(self) -> dict[str, Any]:
        return dataset_state(self._counters.epoch, None)

    def state_dict(self) -> dict[str, Any]:
        """What is left of this process's latest pass. StatefulDataLoader asks each worker."""
        if get_worker_info() is None and self._counters.ran_in_workers:
            raise CheckpointError(
                "the last pass ran in DataLoader workers, and its state is there. Use the "
                "state_dict of torchdata's StatefulDataLoader, or num_workers=0"
            )
        if self._handover is not None and self._pass is None:
            return dict(self._handover.state)
        if self._loaded is not None or self._pass is None:
            return dict(self._loaded or self._unstarted_state())
        if (iterator := self._pass.iterator()) is None:
            raise CheckpointError(
                "the last pass was left unfinished, and its state is gone. "
                "Call state_dict inside the loop"
            )
        checkpoint = iterator.checkpoint(allow_pickle=self._allow_pickle)
        return dataset_state(self._pass.epoch, checkpoint)

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next pass finish the saved one, in its own epoch.

        A list has the state of each old rank: its dataset's, or its StatefulDataLoader's. With
        `virtual_shards`, any number of ranks and DataLoader workers can go on from that.
        """
        if isinstance(state_dict, list | tuple):
            self._handover, self._loaded, self._pass = Handover(state_dict), None, None
            self._counters.mark_pass()
            return
        state_dict = checked(state_dict)
        if (
            self._cardinality < 0
            and state_dict["checkpoint"]
            and find_callers(self).lightning_fetches
        ):
            advise(
                "Lightning reads one batch ahead of a dataset without a length, so a resume in the "
                "middle of an epoch leaves that batch out. Give the pipeline a length, with "
                "assert_cardinality or take"
            )
        self._loaded, self._loaded_by, self._handover = state_dict, os.getpid(), None
        self._counters.mark_pass()

    def __getstate__(self) -> dict[str, Any]:
        parent = {"_parent_ranks": torch_ranks(), "_parent_callers": find_callers(self)}
        return {**self.__dict__, "_pass": None, **parent}


class _SizedTorchDataset(TorchDataset[T_co]):
    def __len__(self) -> int:
        callers = find_callers(self)
        # Trainer asks again, past the prepared loader, for the number of examples.
        self._prepared |= callers.shards
        ranks = self._own_ranks(prepared=self._prepared)
        count = max(callers.workers, 1)
        lengths = [self._share(ranks, (count, index)).cardinality() for index in range(count)]
        if min(lengths) < 0:
            raise TypeError("the length of this rank's share of the dataset is not known")
        if count == 1:
            return lengths[0]
        # A loader divides this by its batch size, but each worker ends with a short batch of its
        # own. Trainers stop after len(loader) steps, and would leave those out.
        size = callers.batch_size
        return size * sum(n // size if callers.drops_last else -(-n // size) for n in lengths)

    def __bool__(self) -> bool:
        return True
