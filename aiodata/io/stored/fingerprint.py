"""Tells whether a pipeline still gives the elements that a cache holds."""

import hashlib
import os
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from aiodata.io.stored.digest import Digester, DigesterWithoutCode
from aiodata.io.stored.released import deciding_fields
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.tree import walk
from aiodata.storage.files import identity
from aiodata.urls import is_url

Fingerprint = list[tuple[str, bytes]]  # What each digest is of, sources first.

_CONDITIONS = _UNORDERED, _FAILURES = "deterministic=False", "ignored failures"
_FULLY_HASHED_BYTES = 1 << 20


class PlanDigest:
    """The digests of a plan's stages, with their arguments and functions."""

    def __init__(
        self,
        plan: Node,
        *,
        ignores_errors: bool,
        version: str | int | None = None,
        kind: type[Digester] = Digester,
    ) -> None:
        self._files: dict[str, Mapping[str, Any] | None] = {}
        digester = (kind if version is None else DigesterWithoutCode)(self._stand_in)
        self.stages = [] if version is None else [("the version", repr(version).encode())]
        self.stages += [
            (f"stage '{node.kind}'", digester.digest(self._settings(node)))
            for node in _deciding(plan)
        ]
        if ignores_errors:
            self.stages.append(("a later ignore_errors", b""))

    def with_files(self) -> Fingerprint:
        """The stages' digests, then those of the input files as they are now."""
        files = [(f"the file {p}", _file_digest(p, options)) for p, options in self._files.items()]
        return self.stages + files

    def _settings(self, node: Node) -> list[Any]:
        paths, options = node.files()
        self._files.update(dict.fromkeys(paths, options))
        # The first release digested this flag of the optimizer's, which a user's plan never sets.
        settings = {"fused_with_input": False, **deciding_fields(node.kind, node)}
        return [node.kind, len(node.inputs), settings]

    def _stand_in(self, value: Any) -> Any:
        """For a dataset that a function holds: its stages, without its count of epochs."""
        if isinstance(value, Node):
            return [self._settings(node) for node in _deciding(value)]
        if any(cls.__module__ == "aiodata.dataset" for cls in type(value).__mro__):
            return value._node
        return None


def _deciding(plan: Node) -> list[Node]:
    return [
        node
        for node in reversed(list(walk(plan)))
        if not node.has(Trait.TRANSPARENT) and not (isinstance(node, Shard) and node.count == 1)
    ]


def _file_digest(path: str, storage_options: Mapping[str, Any] | None) -> bytes:
    if not is_url(path) and os.path.isdir(path):
        return f"folder {os.stat(path).st_mtime_ns}".encode()
    text = identity(path, storage_options)
    if not is_url(path) and (status := os.stat(path)).st_size > _FULLY_HASHED_BYTES:
        text += f" {status.st_mtime_ns}"  # Samples can miss an edit in place.
    return text.encode()


def short_name(fingerprint: Fingerprint) -> str:
    """A file name that differs between fingerprints."""
    return hashlib.blake2b(repr(fingerprint).encode(), digest_size=16).hexdigest()


class FillConditions:
    """Whether a pass may reorder elements or skip failures. Its file serves only passes that may.

    They are stored after the fingerprint, and are no part of a snapshot's name.
    """

    def __init__(self, plan: Node, treatment_of_failures: str) -> None:
        unordered = any(getattr(node, "deterministic", None) is False for node in walk(plan))
        self._order = [(_UNORDERED, b"")] if unordered else []
        self._failures = [(_FAILURES, treatment_of_failures.encode())]

    def used(self, *, met_failures: bool) -> Fingerprint:
        return self._order + self._failures if met_failures else self._order

    def allow(self, stored: Fingerprint) -> bool:
        allowed = self.used(met_failures=True)
        return all(part in allowed for part in stored if part[0] in _CONDITIONS)

    def met_failures(self, stored: Fingerprint) -> bool:
        return self._failures[0] in stored

    def short_name(self) -> str:
        return short_name(self.used(met_failures=True))[:8]


def first_difference(stored: Fingerprint | None, current: Fingerprint) -> str | None:
    """Says what has changed, or None if nothing has."""
    parts = [part for part in stored or () if part[0] not in _CONDITIONS]
    for old, new in zip_longest(parts, current):
        if old != new:
            if old and new and old[0] == new[0]:
                return f"{new[0]} has changed"
            return f"{new[0]} is new" if new else f"{old[0]} is gone"
    return None
