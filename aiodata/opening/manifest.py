"""What a checkpoint records of the pipeline and its files, and the checks against it."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import Any, Protocol

from aiodata.errors import CheckpointError
from aiodata.opening.preparing import Placed
from aiodata.plan.node import State
from aiodata.plan.text import signature


class Identify(Protocol):
    def __call__(self, path: str, storage_options: Any, /) -> str: ...


class Manifest:
    def __init__(self, placed: Placed, entropy: dict[Any, int], identify: Identify) -> None:
        self._placed = placed
        self._entropy = entropy
        self._identify = identify
        self._files: dict[int, list[tuple[str, str]]] | None = None

    def signatures(self) -> list[str]:
        return [signature(node) for node in self._placed.nodes.values()]

    def header(self) -> State:
        """Reads from each file, the first time."""
        placed = self._placed
        return {
            "pipeline": self.signatures(),
            "placement": placed.placement,
            "workers": placed.worker[0],
            "index": placed.worker[1],
            "entropy": dict(self._entropy),
            "files": self._identified(),
        }

    def _identified(self) -> dict[int, list[tuple[str, str]]]:
        if self._files is None:
            listed = {key: node.files() for key, node in self._placed.nodes.items()}
            self._files = {
                key: list(zip(paths, self._identities(paths, options), strict=True))
                for key, (paths, options) in listed.items()
                if paths
            }
        return self._files

    def _identities(self, paths: tuple[str, ...], options: Any) -> list[str]:
        def identify(path: str) -> str:
            try:
                return self._identify(path, options)
            except IsADirectoryError:
                return "folder"
            except FileNotFoundError:
                return "missing"

        if "://" not in paths[0]:
            return list(map(identify, paths))
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(identify, paths))

    def check_pipeline(self, state: State) -> None:
        nodes = self._placed.nodes
        for key, (was, now) in enumerate(zip_longest(state["pipeline"], self.signatures())):
            if was != now:
                place = f" at {nodes[key].origin}" if key in nodes else ""
                raise CheckpointError(
                    f"the checkpoint is of another pipeline: where it had {was or 'no more stages'}"
                    f", this one has {now or 'no more stages'}{place}"
                )
        if state["placement"].get("fixed") != self._placed.placement.get("fixed"):
            raise CheckpointError("the checkpoint is of another pipeline: its shards differ")

    def moves(self, state: State) -> dict[str, str]:
        """The new path of each file that is now somewhere else."""
        moves = {}
        for key, saved in state["files"].items():
            old, new = [path for path, _ in saved], self._placed.nodes[key].files()[0]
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

    def check_files(self, states: list[State]) -> None:
        """Reads from each file."""
        for state in states:
            for key, saved in state["files"].items():
                for (old, was), (path, now) in zip(saved, self._identified()[key], strict=True):
                    if was != now:
                        which = "has changed" if old == path else f"differs from {old}"
                        raise CheckpointError(f"{path} {which} since the checkpoint was taken")


def with_moved_paths(value: Any, moves: dict[str, str]) -> Any:
    """File names wait in buffers like any other element, so every text is a candidate."""
    kind = type(value)
    if kind is str:
        return moves.get(value, value)
    if kind in (list, tuple):
        return kind(with_moved_paths(item, moves) for item in value)
    if kind is dict:
        return {key: with_moved_paths(item, moves) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*(with_moved_paths(item, moves) for item in value))
    return value
