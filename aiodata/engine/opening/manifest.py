"""What a checkpoint records of the pipeline and its files, and the checks against it."""

import os
import time
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any, Protocol

from aiodata.engine.checkpoint.snapshot import Redo, Unfinished
from aiodata.engine.opening.preparing import Placed
from aiodata.errors import CheckpointError
from aiodata.plan.node import State
from aiodata.plan.text import signature

FileRecord = tuple[str, str, str | None]  # path, identity, stamp

_CLOCK_TICK_NS = 20_000_000
_COARSE_CLOCK_TICK_NS = 2_000_000_000


class Identify(Protocol):
    def __call__(self, path: str, storage_options: Any, /) -> str: ...


@dataclass(eq=False, repr=False)
class Manifest:
    placed: Placed
    identify: Identify
    _files: list[list[FileRecord]] | None = None
    _known: dict[tuple[str, str | None], str] = field(default_factory=dict)  # by path and stamp

    def header(self, **fields: Any) -> State:
        """Reads from each file, the first time."""
        workers, index = self.placed.worker
        pipeline, files = _signatures(self.placed), self._identified()
        return {"pipeline": pipeline, "workers": workers, "index": index, "files": files, **fields}

    def _identified(self) -> list[list[FileRecord]]:
        if self._files is None:
            self._files = [self._records(*each) for each in _file_lists(self.placed)]
        return self._files

    def _records(self, paths: tuple[str, ...], options: Any) -> list[FileRecord]:
        def record(path: str) -> FileRecord:
            stamp = _stamp(path)
            try:
                identity = self._known.get((path, stamp)) or self.identify(path, options)
            except IsADirectoryError:
                identity = "folder"
            except FileNotFoundError:
                identity = "missing"
            return path, identity, stamp

        if "://" not in paths[0]:
            return list(map(record, paths))
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(record, paths))

    def check_files(self, states: list[State]) -> None:
        """Reads from each file that may have been touched since."""
        for path, identity, stamp in chain(*states[0]["files"]):
            if stamp is not None:
                self._known[path, stamp] = identity
        present = list(chain(*self._identified()))
        for state in states:
            for (old, was, _), (path, now, _) in zip(chain(*state["files"]), present, strict=True):
                if was != now:
                    which = "has changed" if old == path else f"differs from {old}"
                    raise CheckpointError(f"{path} {which} since the checkpoint was taken")


def _signatures(placed: Placed) -> list[str]:
    return [signature(node) for node in placed.nodes.values()]


def _file_lists(placed: Placed) -> list[tuple[tuple[str, ...], Any]]:
    return [files for node in placed.nodes.values() if (files := node.files())[0]]


def check_pipeline(state: State, placed: Placed) -> None:
    for key, (was, now) in enumerate(zip_longest(state["pipeline"], _signatures(placed))):
        if was != now:
            place = f" at {placed.nodes[key].origin}" if key in placed.nodes else ""
            raise CheckpointError(
                f"the checkpoint is of another pipeline: where it had {was or 'no more stages'}"
                f", this one has {now or 'no more stages'}{place}"
            )
    if state["placements"][state["epoch"]].get("fixed") != placed.placement.get("fixed"):
        raise CheckpointError("the checkpoint is of another pipeline: its shards differ")


def moved_files(state: State, placed: Placed) -> dict[str, str]:
    """The new path of each file that is now somewhere else."""
    moves = {}
    for saved, (new, _) in zip(state["files"], _file_lists(placed), strict=True):
        old = [path for path, *_ in saved]
        if len(old) != len(new):
            was, now = ({os.path.basename(p): p for p in paths} for paths in (old, new))
            changes = [f"{was[name]} is gone" for name in was if name not in now]
            changes += [f"{now[name]} is new" for name in now if name not in was]
            raise CheckpointError(
                f"the checkpoint was taken on {len(old)} files, and there are {len(new)} now: "
                + ", ".join(changes[:5])
            )
        moves.update({was: now for was, now in zip(old, new, strict=True) if was != now})
    return moves


def _stamp(path: str) -> str | None:
    """What changes whenever a local file is written or replaced; None if that is not certain."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    # A file that was written within the present tick of its clock can change again unnoticed.
    tick = _CLOCK_TICK_NS if found.st_ctime_ns % 1_000_000 else _COARSE_CLOCK_TICK_NS
    if time.time_ns() - max(found.st_ctime_ns, found.st_mtime_ns) < tick:
        return None
    return f"{found.st_ino}:{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}"


def with_moved_paths(value: Any, moves: dict[str, str]) -> Any:
    """File names wait in buffers like any other element, so every text is a candidate."""
    kind = type(value)
    if kind is str:
        return moves.get(value, value)
    if kind in (list, tuple):
        return kind(with_moved_paths(item, moves) for item in value)
    if kind is dict:
        return {key: with_moved_paths(item, moves) for key, item in value.items()}
    if kind is Redo:
        return Redo(value.after, with_moved_paths(value.value, moves))
    if kind is Unfinished:
        return Unfinished(with_moved_paths(value.snapshot, moves))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return value._make(with_moved_paths(item, moves) for item in value)  # type: ignore[attr-defined]
    if isinstance(value, os.PathLike) and str(value) in moves:
        return kind(moves[str(value)])
    return value
