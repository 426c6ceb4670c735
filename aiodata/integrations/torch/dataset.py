"""TorchDataset: a pipeline as the dataset of a DataLoader."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from torch.utils.data import IterableDataset, get_worker_info

from aiodata import arguments as check
from aiodata.dataset import Dataset
from aiodata.engine.running.iterator import SyncDatasetIterator
from aiodata.errors import AiodataError, CheckpointError, ShardingError
from aiodata.integrations.torch import worker_plan as plans
from aiodata.integrations.torch.callers import (
    Callers,
    find_callers,
    lightning_trainer,
    loader_iterator,
)
from aiodata.integrations.torch.ranks import other_number_of_workers
from aiodata.log import advise, user_line
from aiodata.migrations.checkpoints import torch_state_from_version_1, version_1_share
from aiodata.plan.launcher import (
    ALONE,
    Share,
    current_workers,
    ranks_per_replica,
    torch_ranks,
)
from aiodata.plan.node import INFINITE, UNKNOWN, Trait, find

T_co = TypeVar("T_co", covariant=True)
State = dict[str, Any]

_VERSION = 2
_KEYS = ["version", "epoch", "checkpoint", "by_rank"]
_all_datasets: "weakref.WeakSet[TorchDataset[Any]]" = weakref.WeakSet()


@dataclass(frozen=True)
class _Setting:
    """What only a rank can find out. It does so for its workers too, before they start."""

    callers: Callers
    ds: Dataset[Any]
    ranks: Share


class _Count(NamedTuple):
    next_epoch: int = 0
    unfinished: bool = False  # the last pass was counted, and has not reached its end
    hands_over: bool = False  # the next pass goes on from the states of all old ranks
    in_workers: bool = False  # where the last pass ran


class _Passes:
    """Counts passes in memory that a rank shares with its DataLoader workers.

    Workers begin their passes at different moments. So each counts on by itself, from where the
    rank was before the first of them started, and only that first one reports back.
    """

    def __init__(self) -> None:
        self._move([*_Count(), -1])
        self._worker_count = _Count()

    @property
    def chosen_epoch(self) -> int | None:
        """That of set_epoch. Persistent workers read it here."""
        return epoch if (epoch := int(self._cells[-1])) >= 0 else None

    def choose_epoch(self, epoch: int) -> None:
        self.claim()
        self._cells[-1] = epoch

    @property
    def count(self) -> _Count:
        return self._worker_count if get_worker_info() else _Count(*self._cells[:-1].tolist())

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
        self._worker_count = self.count

    def claim(self) -> None:
        """A copy in any process but a worker, such as a rank, moves to memory of its own."""
        is_own = self._owner == os.getpid() and self._cells.is_shared()
        if not is_own and get_worker_info() is None:
            self._move(self._cells.tolist())

    def _move(self, values: list[int]) -> None:
        cells: Any = torch.tensor(values, device="cpu")
        self._cells: Any = cells.share_memory_()
        self._owner = os.getpid()


class _Pass(Generic[T_co]):
    """Only the consumer keeps an unfinished pass alive, so that `break` closes it."""

    def __init__(self, iterator: SyncDatasetIterator[T_co], state: State) -> None:
        self.state: State = {**state, "checkpoint": None}
        self.iterator: weakref.ref[SyncDatasetIterator[T_co]] = weakref.ref(iterator)
        self._finished: SyncDatasetIterator[T_co] | None = None

    def elements(
        self, iterator: SyncDatasetIterator[T_co], passes: _Passes, callers: Callers, skip: int
    ) -> Iterator[T_co]:
        with iterator:
            if callers.steps(sum(1 for _ in islice(iterator, skip * callers.batch_size))) < skip:
                raise CheckpointError(
                    "cannot find the checkpoint's place in the epoch, as the data of this worker "
                    "ends before it. Resume from the end of an epoch. For a new run, use "
                    "torchdata's StatefulDataLoader"
                )
            yield from iterator
        self._finished = iterator
        passes.finish(self.state["epoch"])


class TorchDataset(IterableDataset[T_co]):  # type: ignore[misc, unused-ignore]
    """An `IterableDataset` that gives each element to one DataLoader worker of one rank.

    The ranks are `num_ranks` and `rank`; else those given to an `auto_shard` in `ds`; else the
    data-parallel ranks of Lightning, accelerate or torch.distributed; else the launcher's. A
    `shard(world_size, rank)` in `ds` is taken for this rank's share. A loader that accelerate has
    prepared shares the elements among the ranks by itself, and so gets all of them.

    Each pass is the next epoch. If the cardinality of `ds` is known or declared, `len` is this
    rank's number of elements; a subclass has to define its own.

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
        self._ranks, self._launched = plans.requested_ranks(ds._node)
        if num_ranks is not None:
            self._ranks = check.shard_index("num_ranks", num_ranks, rank, "rank")
        self._ds = ds
        self._origin = user_line()
        self._allow_pickle = check.flag("allow_pickle", allow_pickle)
        self._prepared = False  # accelerate has been seen to shard it
        self._for_workers: _Setting | AiodataError | None = None
        self._starting: weakref.ref[Any] | None = None  # the iterator whose workers those are
        self._loaded: State | None = None
        self._loaded_by = 0
        self._handover: State | None = None  # the states of all old ranks
        self._pass: _Pass[T_co] | None = None
        self._passes = _Passes()
        self._cardinality = self._whole_cardinality()
        # Programs ask hasattr or Sized before they call len, so only some instances may have one.
        if type(self) is TorchDataset and self._cardinality >= 0:
            self.__class__ = _SizedTorchDataset
        _all_datasets.add(self)

    if TYPE_CHECKING:

        def __len__(self) -> int: ...

    def _whole_cardinality(self) -> int:
        try:
            return self._share(_Setting(Callers(), self._ds, ALONE), ALONE).cardinality()
        except ShardingError:  # A pass raises it.
            return UNKNOWN

    def _share(self, setting: _Setting, workers: Share, *, by_rank: bool = True) -> Dataset[T_co]:
        plan, ranks, origin = setting.ds._node, setting.ranks, self._origin
        if not by_rank:
            return Dataset(plans.auto_sharded(plan, version_1_share(ranks, workers), origin))
        return Dataset(plans.worker_plan(plans.rank_plan(plan, ranks, origin), workers, origin))

    def _setting(self, callers: Callers) -> _Setting:
        if self._ranks and not callers.prepared:
            return _Setting(callers, self._ds, self._ranks)
        ranks = ALONE if torch_ranks() == ALONE else current_workers(self._launched)
        if not callers.prepared:
            return _Setting(callers, self._ds, callers.ranks or ranks)
        if self._ranks not in (None, ALONE, ranks, torch_ranks()):
            raise ShardingError(
                f"accelerate shares this TorchDataset among the ranks, but it was told that it is "
                f"itself only one of {self._ranks[0]} parts, so the others would go unread. Leave "
                "out the ranks that you gave it or its auto_shard, or do not prepare its loader"
            )
        return _Setting(callers, Dataset(plans.without_own_shards(self._ds._node, ranks)), ALONE)

    def _checked_setting(self) -> _Setting:
        callers = find_callers(self, self._cardinality)
        setting = self._setting(callers)
        if callers.cannot_share:
            raise ShardingError(callers.cannot_share)
        if callers.cannot_resume:
            raise CheckpointError(callers.cannot_resume)
        if reason := plans.varying_order(setting.ds._node):
            if callers.reads_on_all_ranks or (ranks_per_replica() > 1 and not callers.prepared):
                raise ShardingError(f"several ranks must read the same sequence, but {reason}")
            if self._cardinality == INFINITE or find(setting.ds._node, Trait.LIVE):
                callers.steps_to_skip = 0  # it would not give the same again
            elif callers.replays:
                raise CheckpointError(
                    f"this resume reads the epoch's earlier batches again, but {reason}"
                )
        compares = callers.has_loader and setting.ranks != ALONE
        if compares and (cause := plans.needs_equal_workers(self._share(setting, ALONE)._node)):
            own = max(callers.workers, 1)
            if other := other_number_of_workers(self._origin, own):
                raise ShardingError(
                    f"{cause} needs the same num_workers in every rank's DataLoader, but this "
                    f"rank has {own} and another has {other}"
                )
        return setting

    def _before_worker_starts(self) -> None:
        """Called whenever the dataset is about to be copied, which a DataLoader does for each."""
        self._passes.claim()
        if get_worker_info() is not None or (starting := loader_iterator()) is None:
            return
        if self._starting is None or self._starting() is not starting:
            self._starting, self._for_workers = weakref.ref(starting), None
            self._passes.before_workers_start()
            try:
                self._for_workers = self._checked_setting()
            except AiodataError as error:
                self._for_workers = error

    def set_epoch(self, epoch: int) -> None:
        """Stops counting: all passes from now on are this epoch, in persistent workers too."""
        self._passes.choose_epoch(check.integer("epoch", epoch, 0))

    def __iter__(self) -> Iterator[T_co]:
        try:
            return self._open_pass()
        except AiodataError as error:
            if lightning_trainer() is None:
                raise
            return _raising(error)  # after an error from iter, its teardown fails and hides that

    def _open_pass(self) -> Iterator[T_co]:
        info = get_worker_info()
        if info is not None and self._loaded is not None and self._loaded_by != os.getpid():
            raise CheckpointError(
                "a state that was loaded into the TorchDataset itself cannot resume in DataLoader "
                "workers. Use torchdata's StatefulDataLoader, or num_workers=0"
            )
        setting = (self._for_workers if info else None) or self._checked_setting()
        if isinstance(setting, AiodataError):
            raise setting
        callers = setting.callers
        self._prepared = callers.prepared
        saved = None if callers.state_is_spent else self._saved_state()
        state = saved or self._fresh_state(setting)
        # A loader asks its first worker first, so that one stands in for the one whose turn it is.
        skipped, count = 0 if saved else callers.steps_to_skip, info.num_workers if info else 1
        index = (info.id + skipped) % count if info else 0
        own = self._share(setting, (count, index), by_rank=state["by_rank"])
        if info is not None:
            plans.check_runs_in_worker(own._node)
        if index == 0:
            self._advise_on_speed(setting, own, count)
        iterator = own.open_sync(
            resume=state["checkpoint"], epoch=state["epoch"], allow_pickle=self._allow_pickle
        )
        self._passes.update(
            next_epoch=state["epoch"] + 1,
            unfinished=saved is None,
            hands_over=False,
            in_workers=info is not None,
        )
        if info is not None:  # a persistent worker goes on from here without the trainer's word
            later = replace(callers, steps_to_skip=0, state_is_spent=False)
            later.epoch = None if callers.epoch is None else state["epoch"] + 1
            self._for_workers = replace(setting, callers=later)
        self._loaded, self._pass = None, _Pass(iterator, state)
        skip = len(range(index, skipped, count))
        return self._pass.elements(iterator, self._passes, callers, skip)

    def _saved_state(self) -> State | None:
        return self._loaded or (self._handover if self._passes.count.hands_over else None)

    def _fresh_state(self, setting: _Setting) -> State:
        for epoch in (self._passes.chosen_epoch, setting.callers.epoch):
            if epoch is not None:
                return _dataset_state(epoch)
        if self._passes.count.unfinished and setting.ranks != ALONE:
            # A Dataset refuses such a second opening, where the epoch decides what a shard gets.
            share = self._share(setting, ALONE)
            share.open_sync().close()
            try:
                share.open_sync().close()
            except ShardingError:
                raise ShardingError(
                    "the last pass over this TorchDataset was not finished, and a shuffle decides "
                    "each rank's share. If another rank has made more or fewer passes, they now "
                    "draw differently. Call set_epoch before each epoch, on all ranks"
                ) from None
        return _dataset_state(self._passes.count.next_epoch)

    def _advise_on_speed(self, setting: _Setting, own: Dataset[T_co], workers: int) -> None:
        if setting.ranks[0] * workers > 1:
            plans.check_repeated_work(own._node)
        if setting.callers.keeps_a_part and (node := plans.last_map(setting.ds._node)):
            advise(
                f"with dispatch_batches=False, accelerate has each rank run {node.place} on all "
                "elements. To share that work, use a DataLoader that accelerate has not prepared"
            )

    def state_dict(self) -> dict[str, Any]:
        """What is left of this process's latest pass. StatefulDataLoader asks each worker."""
        if get_worker_info() is None and self._passes.count.in_workers:
            raise CheckpointError(
                "the last pass ran in DataLoader workers, and its state is there. Use the "
                "state_dict of torchdata's StatefulDataLoader, or num_workers=0"
            )
        if saved := self._saved_state():
            return dict(saved)
        if self._pass is None:
            chosen = self._passes.chosen_epoch
            return _dataset_state(self._passes.count.next_epoch if chosen is None else chosen)
        if (iterator := self._pass.iterator()) is None:
            raise CheckpointError(
                "the last pass was left unfinished, and its state is gone. "
                "Call state_dict inside the loop"
            )
        checkpoint = iterator.checkpoint(allow_pickle=self._allow_pickle)
        return {**self._pass.state, "checkpoint": checkpoint}

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next pass finish the saved one, in its own epoch. Counting goes on from there.

        A list has the state of each old rank: its dataset's, or its StatefulDataLoader's. With
        `virtual_shards`, any number of ranks and DataLoader workers can go on from that.
        """
        if isinstance(state_dict, list | tuple):
            self._handover, self._loaded = _joined(state_dict), None
        else:
            self._handover, self._loaded, self._loaded_by = None, _checked(state_dict), os.getpid()
        in_workers = get_worker_info() is not None
        self._passes.update(hands_over=self._handover is not None, in_workers=in_workers)

    def __getstate__(self) -> dict[str, Any]:
        self._before_worker_starts()
        return {**self.__dict__, "_pass": None, "_starting": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _all_datasets.add(self)


class _SizedTorchDataset(TorchDataset[T_co]):
    def __len__(self) -> int:
        callers = find_callers(self, self._cardinality)
        # Trainer asks again, past the prepared loader, for the number of examples.
        callers.prepared = self._prepared = self._prepared or callers.prepared
        setting, count = self._setting(callers), max(callers.workers, 1)
        lengths = [self._share(setting, (count, index)).cardinality() for index in range(count)]
        if min(lengths) < 0:
            raise TypeError("the length of this rank's share of the dataset is not known")
        if count == 1:
            return lengths[0]
        # A loader divides this by its batch size, but each worker ends with a short batch of its
        # own. Trainers stop after len(loader) steps, and would leave those out.
        return callers.batch_size * sum(map(callers.steps, lengths))

    def __bool__(self) -> bool:
        return True


def _dataset_state(epoch: int, checkpoint: Any = None, *, by_rank: bool = True) -> State:
    """`by_rank` is False for the rest of a pass that was saved in version 1."""
    return {"version": _VERSION, "epoch": epoch, "checkpoint": checkpoint, "by_rank": by_rank}


def _checked(state: object) -> State:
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


def _joined(ranks: Sequence[object]) -> State:
    """One state from those of all old ranks: their datasets', or their StatefulDataLoaders'."""
    states = [state for rank in ranks for state in list(_inside(rank)) or [_checked(rank)]]
    if not states:
        raise CheckpointError("the list is empty; it needs the state of every old rank")
    given = [state["checkpoint"] for state in states]
    if all(each == given[0] for each in given) and not isinstance(given[0], bytes):
        return states[0]  # none has begun since the start, or since the last such list
    epoch = min(state["epoch"] for state in states)
    return _dataset_state(epoch, given, by_rank=all(state["by_rank"] for state in states))


def _inside(state: object) -> Iterator[State]:
    """A StatefulDataLoader's state has one of ours for each of its workers."""
    for name, part in state.items() if isinstance(state, Mapping) else ():
        yield from [_checked(part)] if name == "dataset_state" and part else _inside(part)


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _before_fork() -> None:
    for dataset in list(_all_datasets):
        dataset._before_worker_starts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
