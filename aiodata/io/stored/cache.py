"""cache(filename) and snapshot: the first whole pass is written, and later ones read it."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import field
from typing import Any, ClassVar, NamedTuple

import anyio

from aiodata.arguments import NO_EFFECT
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk, Chunks, runs
from aiodata.engine.stages.cache import FillingStage
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import AiodataError, CheckpointError, DataLossError
from aiodata.io.provenance.digest import Digester
from aiodata.io.provenance.files import note_opened, watching
from aiodata.io.provenance.recipe import Provenance, Recipe
from aiodata.io.stored.file import BLOCK_BYTES, SUFFIX, BlockEncoder, BlockReader, Index, read_index
from aiodata.io.writing.files import ShardSet, Target
from aiodata.log import advise
from aiodata.migrations.caches import Version1
from aiodata.plan.node import Node, Trait, find, walk
from aiodata.plan.nodes.shard import shard_identity
from aiodata.storage.files import identity
from aiodata.storage.paths import list_paths
from aiodata.urls import is_url

_BYTES_A_WRITE = 4 * BLOCK_BYTES
_MOST_PACKED = 512  # elements in one go, on the loop
_CLEAN_UP_SECONDS = 2  # On hung storage the rest is left to the thread, or to the next writer.


class DiskCache(Node):
    kind = "cache"
    declares = Trait.SELECTS | Trait.UNTRACKABLE | Trait.KEEPS_GAPS
    keeps_versions: ClassVar[bool] = False
    prefix: str = field(metadata=NO_EFFECT)
    allow_pickle: bool = field(metadata=NO_EFFECT)
    version: str | int | None = None  # stands for the user's code before the cache
    # Of the first pass, since a function may go on to change the objects that it uses.
    digests: dict[Any, Recipe] = field(default_factory=dict, metadata=NO_EFFECT)

    def cardinality(self) -> int:
        return self.input.cardinality()

    def tuning(self) -> Mapping[str, Any]:
        return {"path": self.prefix}


class SnapshotCache(DiskCache):
    kind = "snapshot"
    keeps_versions = True


class _Found(NamedTuple):
    name: str  # after the node's `prefix`
    stored: Index | None = None  # if it can be read
    problem: str | None = None  # else, why a file that is there cannot


class _Finder:
    """Making one blocks, as does `find`."""

    def __init__(self, node: DiskCache, plan: Node, context: Context) -> None:
        self._node = node
        self._shards = shard_identity(plan)
        self._treatment = context.treatment_of_failures
        self._unordered = any(getattr(each, "deterministic", None) is False for each in walk(plan))
        # Files are looked at once for all passes of a repeat. Inner datasets may be any number.
        self._checked = {} if context.path else context.run.shared.setdefault(_Finder, {})
        now = Recipe(plan, node.version)
        key = (self._shards, *(each.kind for each in walk(plan)))
        if key not in node.digests or node.digests[key].settings != now.settings:
            node.digests[key] = now
        self.recipe = node.digests[key]
        self._version_1 = Version1(self.recipe, Digester, identity, bool(context.handlers))
        self.met_failures = False
        self.opened: dict[str, Any] = {}

    def record(self, made_from: Provenance, *, met_failures: bool) -> dict[str, Any]:
        """A file that was filled out of order, or past failures, serves only passes that may."""
        failures = self._treatment if met_failures else None
        return {**made_from.plain(), "unordered": self._unordered, "failures": failures}

    def find(self) -> _Found:
        if not self._node.keeps_versions:
            pairs = zip(self._shards[::2], self._shards[1::2], strict=True)
            return self._under("".join(f".worker-{index}-of-{count}" for count, index in pairs))
        found = self._under(_hex(self.recipe.stages, 20))
        names = [] if found.stored or found.problem else names_in_folder(self._node.prefix)
        earlier = map(self._under, self._version_1.snapshot_stems(names))
        return next((each for each in earlier if each.stored), found)

    def _under(self, stem: str) -> _Found:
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
                return _Found(name, None, f"fills its cache again: {error}")
            record, change = self._compare(index)
            if change:
                return _Found(name, None, f"fills {path} again, since {change}")
            failures, unordered = record["failures"], record["unordered"]
            if failures in (None, self._treatment) and unordered <= self._unordered:
                self.met_failures = failures is not None
                opened = [path for path, _, _ in record["opened"]]
                self.opened = dict.fromkeys(opened) | self.recipe.urls
                return _Found(name, index)
        return _Found(name)

    def _compare(self, index: Index) -> tuple[Any, str | None]:
        """What the file records of its pass, and why that is not this plan's."""
        key = (self.recipe, index.digest, _hex(index.plan, 16))
        if key not in self._checked:
            record = self._version_1.upgraded(index.plan)
            self._checked[key] = record, self.recipe.change_since(Provenance.of(record))
        found: tuple[Any, str | None] = self._checked[key]
        return found


def names_in_folder(folder: str) -> list[str]:
    try:
        entries = list_paths(f"{folder.rstrip('/')}/*") if is_url(folder) else os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return list(map(os.path.basename, entries))


def _hex(value: object, size: int) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=size).hexdigest()


class _Part(NamedTuple):
    """Elements still to be read from one file. Its name follows the node's `prefix`."""

    name: str
    digest: bytes
    positions: range


@runs(DiskCache)
class _DiskCacheStage(FillingStage):
    """Reads its `parts`, then passes its input on if `passes_on`. A fresh pass does one of them.

    Only a fresh pass writes: a resumed one has not seen the elements before its checkpoint.
    """

    node: DiskCache

    def __init__(self, node: DiskCache, context: Context) -> None:
        state = context.state(node)
        self.begun = bool(state)
        self.passes_on: bool = state.get("passes_on", True)
        super().__init__(node, context, inputs=None if self.passes_on else ())
        self.parts = [_Part(*part) for part in state.get("parts", ()) if part[2]]
        self.is_source = True  # until it passes its input on
        self.held: Chunk = []
        # Here rather than on a thread, so that a resume fails before any element.
        self._indexes = {part.name: self._resumed_index(part) for part in self.parts}
        self._reader: BlockReader | None = None
        self._fill: _Fill | None = None

    def _resumed_index(self, part: _Part) -> Index:
        path = self.node.prefix + part.name
        try:
            index = read_index(path)
            if index.digest == part.digest:
                return index
            problem = "it holds other elements now"
        except (OSError, AiodataError) as error:
            problem = str(error)
        raise CheckpointError(f"{self.node.place} was reading {path} at the checkpoint: {problem}")

    async def generate(self) -> Chunks:
        if not self.begun:
            with watching(None):  # A later cache is not made from this one's own files.
                opened = await self._begin()
            for path, options in opened.items():
                note_opened(path, options)
        while self.parts:
            name, digest, positions = self.parts[0]
            paths = [self.node.prefix + name]
            self._reader = BlockReader(paths, self._indexes[name], self.node.allow_pickle)
            found: Chunk = []
            while positions:
                found = found or await self._read(self._reader, positions[:LARGEST_CHUNK])
                chunk = found[: self.want]
                del found[: len(chunk)]
                positions = positions[len(chunk) :]
                self.parts[0] = _Part(name, digest, positions)
                yield chunk
            self._reader.close()
            del self.parts[0]
        self.is_source = False
        if (fill := self._fill) is None:
            while self.passes_on and (chunk := await self.pull(self.want)):
                yield chunk
            return

        while True:
            with watching(fill.watch):
                if not (chunk := await self.pull(min(self.want, _MOST_PACKED))):
                    break
            self.held = chunk
            if self.may_keep:
                await fill.add(chunk)  # Now, since a later stage may change its input in place.
            self.held = []
            yield chunk
        if not self.may_keep:
            self.say_why_not_kept()
        elif not self.cut_short:
            with watching(None):
                await fill.commit(self.met_failures)

    async def _read(self, reader: BlockReader, positions: range) -> Chunk:
        try:
            with watching(None):
                return await in_thread(reader.read, positions)
        except DataLossError as error:
            error.add_note("aiodata: delete that file, and the next pass fills the cache again")
            raise

    async def _begin(self) -> Mapping[str, Any]:
        """Finds the file, or starts to fill it. Gives what was opened for a file that it finds."""
        node = self.node
        # The user's stages before the cache, whatever the optimizer made of them.
        plan = self.context.nodes[node.key].input
        finder = await in_thread(_Finder, node, plan, self.context)
        name, index, problem = await in_thread(finder.find)
        if index is not None:
            self._indexes[name] = index
            self.parts = [_Part(name, index.digest, range(index.count))]
            self.begun, self.passes_on = True, False
            if finder.met_failures:
                self.serves_past_failures()
            return finder.opened
        if problem:
            advise(f"{node.place} {problem}")
        self._fill = _Fill(node, name, finder)
        if not await self._fill.open():
            await self.release()
        self.begun = True
        return {}

    def save(self, snapshot: Snapshot) -> None:
        if not self.begun:
            return
        parts = [tuple(part) for part in self.parts]
        snapshot.states[self.node.key] = {"parts": parts, "passes_on": self.passes_on}
        if self.passes_on:
            snapshot.hold_at(self.node.input.key, self.held)
            snapshot.add(self.upstream)
        else:
            snapshot.ended.append(self.node.input.key)

    async def release(self) -> None:
        if self._reader is not None:
            self._reader.close()
        fill, self._fill = self._fill, None
        if fill is not None:
            with anyio.move_on_after(_CLEAN_UP_SECONDS, shield=True), watching(None):
                await fill.writer.close()


class _PackedEncoder(BlockEncoder):
    def write(self, records: list[Any], sinks: Any) -> None:
        self.write_packed(records, sinks)


class _Fill:
    """Writes one pass, and keeps it unless what it was made from changed on the way."""

    def __init__(self, node: DiskCache, name: str, finder: _Finder) -> None:
        self._node = node
        self._finder = finder
        self._encoder = _PackedEncoder(None, node.allow_pickle)
        self.writer = ShardSet(Target(node.prefix + name, overwrite=True), self._encoder)
        self._pending: list[bytes] = []
        self._pending_bytes = 0

    async def open(self) -> bool:
        """False if another pass is filling the file."""
        try:
            await self.writer.open()
        except FileExistsError as error:
            if not os.fspath(error.filename).endswith("-lock"):
                raise
            return False
        self._begun, self.watch = await in_thread(self._finder.recipe.begin)
        return True

    async def add(self, chunk: Chunk) -> None:
        self._pending += (packed := self._encoder.pack(chunk))
        self._pending_bytes += sum(map(len, packed))
        if self._pending_bytes >= _BYTES_A_WRITE:
            pending, self._pending, self._pending_bytes = self._pending, [], 0
            with watching(None):
                await self.writer.write(pending)

    async def commit(self, met_failures: bool) -> None:
        made_from = await in_thread(self._finder.recipe.finish, self._begun, self.watch)
        if made_from.doubt:
            advise(
                f"{self._node.place} does not keep this pass, since {made_from.doubt}: something "
                "that it uses, such as a model's weights. If that does not matter, pass version="
            )
            return
        self._encoder.plan = self._finder.record(made_from, met_failures=met_failures)
        await self.writer.write(self._pending)
        await self.writer.commit()


@reshards(DiskCache)
def _reshard_disk_cache(node: DiskCache, resharder: Resharder) -> None:
    states = [state for state in resharder.states(node) if state is not None]
    parts = [
        (name, digest, positions[resharder.index :: resharder.workers])
        for state in states
        for name, digest, positions in state.get("parts", ())
    ]
    passes_on = any(state.get("passes_on", True) for state in states)
    resharder.new.states[node.key] = {"parts": parts, "passes_on": passes_on}
    if passes_on or not find(node, Trait.WORKER_SHARD):  # Without a shard, a source refuses.
        resharder.visit(node.input)
    else:
        resharder.new.ended.append(node.input.key)
