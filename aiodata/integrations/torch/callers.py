"""Which loader and which trainer are calling a TorchDataset.

They tell their dataset nothing, yet accelerate shares its elements among the ranks by itself,
trainers know the epoch, and a DataLoader's length depends on its workers. So they are looked up on
the stack.
"""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from aiodata.plan.launcher import Share
from aiodata.plan.node import INFINITE, UNKNOWN

_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_ACCELERATE = ("accelerate.data_loader",)
_TRANSFORMERS = ("transformers.trainer",)
_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


@dataclass
class Callers:
    has_loader: bool = False  # a DataLoader reads this very dataset, and not one that wraps it
    workers: int = 0
    batch_size: int = 1  # how many of a worker's elements make one step
    drops_last: bool = False
    prepared: bool = False  # accelerate gives each rank its part of all the elements
    reads_on_all_ranks: bool = False  # and does so by reading them all on each rank
    keeps_a_part: bool = False  # of those, unless all ranks need the same
    ranks: Share | None = None  # the data-parallel ones, if a trainer says
    epoch: int | None = None  # if a trainer says
    replays: bool = False  # a resume needs the epoch's earlier batches again, to leave them out
    steps_to_skip: int = 0  # and leaves that to the dataset
    state_is_spent: bool = False  # a resume has gone on to the epoch after the saved one
    cannot_share: str | None = None
    cannot_resume: str | None = None

    def steps(self, elements: int) -> int:
        """How many batches the loader makes of so many elements of one worker."""
        return elements // self.batch_size if self.drops_last else -(-elements // self.batch_size)


def loader_iterator() -> Any:
    """The iterator of a DataLoader that is at work further up the stack, or None."""
    return next((each for each in _running(_LOADERS) if isinstance(each, Iterator)), None)


def lightning_trainer() -> Any:
    return _first(_LIGHTNING, "Trainer")


def find_callers(dataset: object, cardinality: int) -> Callers:
    found = Callers()
    splitter = _first(_ACCELERATE, "IterableDatasetShard")
    # Not isinstance: accelerate's loaders pose as DataLoaders.
    loader = next((each for each in _running(_LOADERS) if issubclass(type(each), DataLoader)), None)
    source = None if loader is None else loader.dataset
    if issubclass(type(source), _class_in(_ACCELERATE[0], "IterableDatasetShard")):
        splitter, source = source, source.dataset  # type: ignore[union-attr]
    if loader is not None and source is dataset:
        found.has_loader = True
        found.workers, found.drops_last = loader.num_workers, loader.drop_last
        found.batch_size = (loader.batch_size or 1) * getattr(splitter, "num_processes", 1)
    _ask_accelerate(found, splitter is not None)
    if getattr(trainer := _first(_TRANSFORMERS, "Trainer"), "is_in_train", False):
        _ask_transformers(found, trainer.state.epoch or 0, cardinality)
    if (trainer := lightning_trainer()) is not None:
        _ask_lightning(found, trainer, loader, cardinality)
    return found


def _ask_accelerate(found: Callers, splits: bool) -> None:
    # If all ranks are of one model replica, a DataLoaderShard has no IterableDatasetShard.
    whole = splits or _first(_ACCELERATE, "DataLoaderShard") is not None
    dispatcher = _first(_ACCELERATE, "DataLoaderDispatcher")
    if whole or dispatcher is not None:
        found.prepared = splits or sys.modules["accelerate"].PartialState().num_processes > 1
        found.reads_on_all_ranks, found.keeps_a_part = whole and found.prepared, splits
    # A loader that is still being made has none of these attributes.
    if (adapter := _first(_ACCELERATE, "DataLoaderAdapter")) is not None:
        found.replays = bool(vars(adapter).get("skip_batches"))
    if dispatcher is not None and (mesh := vars(dispatcher).get("torch_device_mesh")):
        # It sends one batch to all ranks if the mesh has "tp", and else another to each.
        names = {name for name in mesh.mesh_dim_names if mesh[name].size() > 1}
        if names & {"tp", "cp"} and not {"tp"} <= names <= {"tp", "cp"}:
            found.cannot_share = (
                f"accelerate's dispatcher gives the wrong batches to the ranks of a mesh of "
                f"{sorted(names)}. Set dispatch_batches=False"
            )


def _ask_transformers(found: Callers, epoch: float, cardinality: int) -> None:
    if cardinality != UNKNOWN:
        found.epoch = int(epoch)
    elif found.replays and epoch >= 1:
        found.cannot_resume = (
            "Trainer resumes a dataset without a length in its first epoch, but this checkpoint is "
            "of a later one. Declare the length with assert_cardinality, or end the pipeline with "
            "repeat(), and resume again"
        )


def _ask_lightning(found: Callers, trainer: Any, loader: Any, cardinality: int) -> None:
    if sampler := trainer.distributed_sampler_kwargs:
        found.ranks = sampler["num_replicas"], sampler["rank"]
    if trainer.state.fn != "fit":
        return
    loop = trainer.fit_loop
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    found.epoch = epochs.processed
    if loader is None or not trainer.training:
        return
    mid_epoch = loop.restarting and epochs.started > epochs.processed and not batches.is_last_batch
    skipped = batches.current.processed if mid_epoch else 0
    if loop.restarting and batches.is_last_batch:
        found.epoch = epochs.started  # The iterator that such a resume makes serves the next epoch.
        # Without a length the loader has seen the end, and so starts anew by itself.
        found.state_is_spent = cardinality >= 0
    if not hasattr(loader, "load_state_dict"):
        if found.has_loader:
            found.replays, found.steps_to_skip = skipped > 0, skipped
    elif cardinality < 0 and not _has_length(loader):
        by_steps = (
            getattr(each, "every_n_epochs", 1) == 0 for each in trainer.checkpoint_callbacks
        )
        if skipped or any(each or cardinality == INFINITE for each in by_steps):
            found.cannot_resume = (
                "Lightning reads one batch ahead of a dataset without a length, so a checkpoint in "
                "the middle of an epoch leaves that batch out. Give the pipeline a length, with "
                "assert_cardinality or take, or use a plain DataLoader, with which a resume reads "
                "the epoch's earlier batches again. To go on so from an existing checkpoint, "
                'delete its ["loops"]["fit_loop"]["state_dict"]["combined_loader"]'
            )


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False


def _running(modules: tuple[str, ...]) -> Iterator[Any]:
    """The `self` of each running method of these modules, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in modules and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back


def _class_in(module: str, name: str) -> Any:
    """For issubclass. Nothing is imported."""
    return vars(sys.modules[module]).get(name, ()) if module in sys.modules else ()


def _first(modules: tuple[str, ...], name: str) -> Any:
    classes = tuple(_class_in(module, name) for module in modules)
    return next((each for each in _running(modules) if issubclass(type(each), classes)), None)
