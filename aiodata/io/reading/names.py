"""Finds the files of a checkpoint among the names that a reader was given."""

import os
from collections import defaultdict
from functools import cached_property

from aiodata.engine.stages.sources.file_list import FileList, listed_texts
from aiodata.plan.node import Node
from aiodata.plan.tree import walk
from aiodata.urls import redacted


class GivenNames:
    """A checkpoint holds no signatures, and does not list the files of an inner dataset."""

    def __init__(self, names: Node) -> None:
        self._names = names

    @cached_property
    def _by_public_name(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for node in walk(self._names):
            for path in listed_texts(node):
                found[redacted(path)].add(path)
        return found

    def find(self, saved: str) -> str:
        """Where a saved file is now: under a fresh signature, or in another folder."""
        public = redacted(saved)
        found = self._by_public_name.get(public, set())
        if not found and isinstance(self._names, FileList):
            name = os.path.basename(public)
            found = {path for path in self._names.data if os.path.basename(redacted(path)) == name}
        return next(iter(found)) if len(found) == 1 else saved


def as_path(name: object) -> str:
    if not isinstance(name, str | bytes | os.PathLike):
        raise TypeError(f"a dataset of file names must give paths, got {name!r}")
    return os.fsdecode(name)
