"""Which loader is calling a TorchDataset.

Loaders tell their dataset nothing, yet accelerate's share its elements among the ranks by
themselves, and a DataLoader's length depends on its workers. So they are looked up on the stack.
A forked worker inherits the stack of the call that started it.
"""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

_ACCELERATE, _TRAINER = "accelerate.data_loader", "transformers.trainer"
_FETCHERS = ("lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers")
_MODULES = (_ACCELERATE, _TRAINER, *_FETCHERS, "torch.utils.data.dataloader")


@dataclass(frozen=True)
class Callers:
    workers: int = 0
    batch_size: int = 1  # how many of a worker's elements make one step
    drops_last: bool = False
    shards: bool = False  # accelerate gives each rank its part of all the elements
    reads_on_all_ranks: bool = False  # and does so by reading them all on each rank
    trainer_skips: bool = False  # Hugging Face's Trainer is resuming, by skipping batches
    lightning_fetches: bool = False  # it reads one batch ahead of a loader without a length


def find_callers(dataset: object) -> Callers:
    on_stack = list(_objects_on_stack())
    dispatcher = _first(on_stack, _ACCELERATE, "DataLoaderDispatcher")
    splitter = _first(on_stack, _ACCELERATE, "IterableDatasetShard")
    prepared = _first(on_stack, _ACCELERATE, "DataLoaderAdapter")
    trainer = _first(on_stack, _TRAINER, "Trainer")
    found: dict[str, Any] = {
        "shards": splitter is not None or (dispatcher is not None and _has_several_processes()),
        "reads_on_all_ranks": splitter is not None,
        "lightning_fetches": any(
            _first(on_stack, each, "_PrefetchDataFetcher") is not None for each in _FETCHERS
        ),
        # A loader that is still being made has no such attribute.
        "trainer_skips": trainer is not None
        and prepared is not None
        and bool(vars(prepared).get("skip_batches")),
    }
    for loader in on_stack:
        # Not isinstance: accelerate's loaders pose as DataLoaders.
        if issubclass(type(loader), DataLoader) and loader.dataset in (dataset, splitter):
            size = loader.batch_size or 1
            size *= splitter.num_processes if splitter is not None else 1
            return Callers(loader.num_workers, size, loader.drop_last, **found)
    return Callers(**found)


def _objects_on_stack() -> Iterator[Any]:
    """The `self` of each running method of the known libraries, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in _MODULES and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back


def _first(objects: list[Any], module: str, class_name: str) -> Any:
    cls = vars(sys.modules[module]).get(class_name, ()) if module in sys.modules else ()
    return next((each for each in objects if issubclass(type(each), cls)), None)


def _has_several_processes() -> bool:
    return bool(sys.modules["accelerate"].PartialState().num_processes > 1)
