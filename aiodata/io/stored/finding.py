"""The nodes of cache(filename) and snapshot, and which of their files is right for a pass."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import field
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

from aiodata.arguments import NO_EFFECT
from aiodata.engine.core.context import Context
from aiodata.engine.stages.cache import treatment_of_failures
from aiodata.errors import DataLossError
from aiodata.io.provenance.digest import Digester
from aiodata.io.provenance.recipe import Provenance, Recipe, Stages
from aiodata.io.stored.file import SUFFIX, Index, read_index
from aiodata.migrations import caches
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.shard import shard_identity
from aiodata.plan.tree import walk
from aiodata.storage.files import identity
from aiodata.storage.listing.paths import list_paths
from aiodata.urls import is_url


@plan_node
class DiskCache(Node):
    kind = "cache"
    declares = Trait.SELECTS | Trait.UNTRACKABLE | Trait.KEEPS_GAPS
    keeps_versions: ClassVar[bool] = False
    prefix: str = field(metadata=NO_EFFECT)
    allow_pickle: bool = field(metadata=NO_EFFECT)
    version: str | int | None = None  # stands for the user's code before the cache
    # Of the first pass, since a function may go on to change the objects that it uses.
    digests: dict[Any, "_Known"] = field(default_factory=dict, metadata=NO_EFFECT)

    def cardinality(self) -> int:
        return self.input.cardinality()

    def tuning(self) -> Mapping[str, Any]:
        return {"path": self.prefix}


class SnapshotCache(DiskCache):
    kind = "snapshot"
    keeps_versions = True


class Found(NamedTuple):
    name: str  # after the node's `prefix`
    stored: Index | None = None  # if it can be read
    problem: str | None = None  # else, why a file that is there cannot


class _Known:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @cached_property
    def of_version_1(self) -> list[Stages]:
        return list(map(self.recipe.digests, caches.digesters(Digester)))


class CacheFinder:
    """Making one blocks, as does `find`."""

    def __init__(self, node: DiskCache, plan: Node, context: Context) -> None:
        self._node = node
        self._shards = shard_identity(plan)
        self._ignores = bool(context.handlers)
        self._treatment = treatment_of_failures(context)
        self._unordered = any(getattr(each, "deterministic", None) is False for each in walk(plan))
        # Files are looked at once for all passes of a repeat. Inner datasets may be any number.
        self._checked = {} if context.path else context.run.shared.setdefault(CacheFinder, {})
        now = Recipe(plan, node.version)
        key = (self._shards, *(each.kind for each in walk(plan)))
        if key not in node.digests or node.digests[key].recipe.settings != now.settings:
            node.digests[key] = _Known(now)
        self._known = node.digests[key]
        self.recipe = self._known.recipe
        self.met_failures = False
        self.opened: dict[str, Any] = {}

    def record(self, made_from: Provenance, *, met_failures: bool) -> dict[str, Any]:
        """A file that was filled out of order, or past failures, serves only passes that may."""
        failures = self._treatment if met_failures else None
        return {**made_from.plain(), "unordered": self._unordered, "failures": failures}

    def find(self) -> Found:
        if not self._node.keeps_versions:
            pairs = zip(self._shards[::2], self._shards[1::2], strict=True)
            return self._under("".join(f".worker-{index}-of-{count}" for count, index in pairs))
        found = self._under(_hex(self.recipe.stages, 20))
        names = [] if found.stored or found.problem else names_in_folder(self._node.prefix)
        if any(map(caches.SNAPSHOT_NAME.fullmatch, names)):
            for plan in self._plans_of_version_1:
                if (old := self._under(caches.snapshot_stem(plan))).stored:
                    return old
        return found

    def _under(self, stem: str) -> Found:
        # A file that is right for other passes stays theirs: they may have checkpoints in it.
        conditions = [("deterministic=False", b"")] * self._unordered
        conditions.append(("ignored failures", self._treatment.encode()))
        for name in (stem + SUFFIX, f"{stem}.{_hex(conditions, 16)[:8]}{SUFFIX}"):
            path = self._node.prefix + name
            try:
                index = read_index(path)
            except FileNotFoundError:
                break
            except DataLossError as error:
                return Found(name, None, f"fills its cache again: {error}")
            record, change = self._compare(index)
            if change:
                return Found(name, None, f"fills {path} again, since {change}")
            failures, unordered = record["failures"], record["unordered"]
            if failures in (None, self._treatment) and unordered <= self._unordered:
                self.met_failures = failures is not None
                opened = [path for path, _, _ in record.get("opened", ())]
                self.opened = dict.fromkeys(opened) | self.recipe.urls
                return Found(name, index)
        return Found(name)

    def _compare(self, index: Index) -> tuple[Any, str | None]:
        """What the file records of its pass, and why that is not this plan's."""
        key = (self._known, index.digest, _hex(index.plan, 16))
        if key not in self._checked:
            if isinstance(record := index.plan, dict):
                change = self.recipe.change_since(Provenance.of(record))
            else:
                record = caches.from_version_1(record or [], self._plans_of_version_1)
                change = None if record else "its stages, functions or files have changed"
            self._checked[key] = record, change
        found: tuple[Any, str | None] = self._checked[key]
        return found

    @cached_property
    def _plans_of_version_1(self) -> list[Stages]:
        rest = [("a later ignore_errors", b"")] * self._ignores
        for path, options in self.recipe.inputs.items():
            rest.append(caches.file_entry(path, partial(identity, path, options)))
        return [stages + rest for stages in self._known.of_version_1]


def names_in_folder(folder: str) -> list[str]:
    try:
        entries = list_paths(f"{folder.rstrip('/')}/*") if is_url(folder) else os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return list(map(os.path.basename, entries))


def _hex(value: object, size: int) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=size).hexdigest()
