"""Gives a checkpoint the new paths of files that have moved."""

import os
from typing import Any

from aiodata.engine.checkpoint.snapshot import Redo, Rewind, Unfinished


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
    if kind is Rewind:
        return Rewind(with_moved_paths(value.snapshot, moves), value.skip, value.fingerprint)
    if kind is Unfinished:
        return Unfinished(with_moved_paths(value.snapshot, moves))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return value._make(with_moved_paths(item, moves) for item in value)  # type: ignore[attr-defined]
    if isinstance(value, os.PathLike) and str(value) in moves:
        return kind(moves[str(value)])
    return value
