"""The one record of what a stored result was made from: its stages, their code, and files."""

import os
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from aiodata.io.provenance import files
from aiodata.io.provenance.digest import Digester, deciding_fields
from aiodata.io.provenance.files import Mark, Watch
from aiodata.io.provenance.settings import SettingsDigester, Surveyor
from aiodata.plan.node import Node, Trait, walk
from aiodata.plan.nodes.shard import Shard
from aiodata.urls import StorageOptions, redacted

Stages = list[tuple[str, bytes]]  # What each digest is of, sources first.
Version = str | int | None

_MOST_REMEMBERED = 4096
# The digest of a stage before a pass, by the one that its functions left it with.
_before_own_changes: dict[bytes, bytes] = {}


def checked_version(version: object) -> None:
    if isinstance(version, bool) or not isinstance(version, Version):
        raise TypeError(f"version must be a string or an integer, got {version!r}")


@dataclass(frozen=True)
class Provenance:
    """What is stored with a result. docs/stored-formats.md describes it."""

    stages: Stages
    inputs: list[Mark]  # the files that the plan names
    opened: list[Mark]  # those that were opened by name as it ran
    doubt: str | None = None  # why it cannot stand for any pipeline

    def plain(self) -> dict[str, Any]:
        marks = {name: list(map(tuple, getattr(self, name))) for name in ("inputs", "opened")}
        return {**vars(self), **marks}

    @classmethod
    def of(cls, plain: dict[str, Any]) -> "Provenance":
        inputs, opened = ([Mark(*mark) for mark in plain[name]] for name in ("inputs", "opened"))
        return cls(plain["stages"], inputs, opened, plain["doubt"])


class Recipe:
    """A plan as it is now. `version` stands for the user's code, and for what that opens.

    Making one blocks, as do its methods.
    """

    def __init__(self, plan: Node, version: Version = None) -> None:
        self.plan = plan
        self.version = version
        self.inputs: dict[str, StorageOptions] = {}
        self.urls: dict[str, StorageOptions] = {}  # that this process has opened for it
        survey = Surveyor(self.stand_in, without_code=version is not None)
        self._as_found = self.digests(survey)
        self.stages = [(of, _before_own_changes.get(d, d)) for of, d in self._as_found]
        digester = SettingsDigester(survey)
        self.settings = self.digests(digester)
        self._has_stream = digester.met_stream

    def digests(self, digester: Digester) -> Stages:
        stages = [] if self.version is None else [("the version", repr(self.version).encode())]
        return stages + [
            (f"stage '{node.kind}'", digester.digest(self._settings(node)))
            for node in _deciding(self.plan)
        ]

    def _settings(self, node: Node) -> list[Any]:
        paths, options = node.files()
        self.inputs.update(dict.fromkeys(paths, options))
        # The stored digests have this flag of the optimizer's, which a user's plan never sets.
        settings = {"fused_with_input": False, **deciding_fields(node.kind, node)}
        for name, value in settings.items():
            if value is paths and paths:  # A fresh signature names the same file.
                settings[name] = tuple(map(redacted, paths))
        return [node.kind, len(node.inputs), settings]

    def stand_in(self, value: Any) -> Any:
        """For a dataset that a function holds: its stages, without its count of epochs."""
        if isinstance(value, Node):
            return [self._settings(node) for node in _deciding(value)]
        if any(cls.__module__ == "aiodata.dataset" for cls in type(value).__mro__):
            return value._node
        return None

    @property
    def names(self) -> set[str]:
        """The inputs, as their marks name them."""
        return set(map(redacted, self.inputs))

    def change_since(self, stored: Provenance) -> str | None:
        """Says why a result that was made from `stored` may not be this plan's."""
        return stored.doubt or _difference(stored.stages, self.stages) or self.changed_file(stored)

    def changed_file(self, stored: Provenance) -> str | None:
        return files.first_change([*stored.inputs, *stored.opened], self.inputs | self.urls)

    def begin(self) -> tuple[Provenance, Watch | None]:
        """Before the pass that makes a result. Run that pass `watching` the watch."""
        watch = Watch(_listed_files(self.plan)) if self.version is None else None
        return Provenance(self.stages, files.marks_of(self.inputs, small_too=True), []), watch

    def opened(self, watch: Watch | None) -> list[Mark]:
        if watch is None:
            return []
        self.urls |= watch.urls
        return watch.marks(without=self.names | set(map(os.path.abspath, self.inputs)))

    def finish(self, begun: Provenance, watch: Watch | None) -> Provenance:
        """After that pass. The result has a `doubt` if a setting was changed meanwhile."""
        now = Recipe(self.plan, self.version)
        if changed := _difference(self.settings, now.settings):
            return replace(begun, doubt=f"{changed} during the pass")
        if not self._has_stream:  # One that has moved on gives other elements.
            for (_, before), (_, after) in zip(self.stages, now._as_found, strict=True):
                if after != before:
                    _before_own_changes[after] = before
            for digest in list(_before_own_changes)[:-_MOST_REMEMBERED]:
                _before_own_changes.pop(digest, None)
        return replace(begun, opened=self.opened(watch))


def _deciding(plan: Node) -> list[Node]:
    return [
        node
        for node in reversed(list(walk(plan)))
        if not node.has(Trait.TRANSPARENT) and not (isinstance(node, Shard) and node.count == 1)
    ]


def _listed_files(plan: Node) -> list[str]:
    """The paths in a list of them. Code in C, or in another process, opens them unobserved."""
    return [
        os.path.abspath(os.fsdecode(name))
        for node in walk(plan)
        if not node.files()[0] and os.path.isfile(node.first_name() or "")
        for name in getattr(node, "data", ())
        if isinstance(name, str | bytes | os.PathLike)
    ]


def _difference(stored: Stages, current: Stages) -> str | None:
    for old, new in zip_longest(stored, current):
        if old != new:
            if old and new and old[0] == new[0]:
                return f"{new[0]} has changed"
            return f"{new[0]} is new" if new else f"{old[0]} is gone"
    return None
