"""cache(filename) and snapshot: the first whole pass is written, and later ones read it."""

import os
from collections.abc import Mapping
from dataclasses import field
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple

import anyio

from aiodata.codec.values import foreign_type
from aiodata.elements.sizes import nbytes
from aiodata.elements.structure import detach
from aiodata.engine.checkpoint.resharding import Resharder, reshards
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, runs
from aiodata.engine.stages.caching.filling import FillingStage, treatment_of_failures
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import AiodataError, CheckpointError, DataLossError
from aiodata.fields import NO_EFFECT
from aiodata.io.stored import lookalikes
from aiodata.io.stored.digest import Digester
from aiodata.io.stored.file import (
    BLOCK_BYTES,
    SUFFIX,
    BlockEncoder,
    BlockReader,
    Index,
    needs_pickle,
    read_index,
)
from aiodata.io.stored.fingerprint import (
    FillConditions,
    Fingerprint,
    PlanDigest,
    first_difference,
    short_name,
)
from aiodata.io.stored.released_digest import ReleasedDigester
from aiodata.io.writing.files import Target
from aiodata.io.writing.shard_set import ShardSet
from aiodata.log import advise
from aiodata.plan.node import Node, Trait, plan_node
from aiodata.plan.nodes.shard import shard_identity
from aiodata.plan.tree import find, walk

_BYTES_A_WRITE = 4 * BLOCK_BYTES
_CLEAN_UP_SECONDS = 2  # On hung storage the rest is left to the thread, or to the next writer.


class _Part(NamedTuple):
    """Elements still to be read from one file. Its name follows the node's `prefix`."""

    name: str
    digest: bytes
    positions: range


@plan_node
class DiskCache(Node):
    kind = "cache"
    declares = Trait.SELECTS | Trait.UNTRACKABLE | Trait.KEEPS_GAPS
    keeps_versions: ClassVar[bool] = False
    prefix: str = field(metadata=NO_EFFECT)
    allow_pickle: bool = field(metadata=NO_EFFECT)
    version: str | int | None = None  # stands for the user's code before the cache
    # Taken at the first pass, since a function may go on to change the objects that it uses.
    digests: dict[Any, PlanDigest] = field(default_factory=dict, metadata=NO_EFFECT)

    def cardinality(self) -> int:
        return self.input.cardinality()

    def tuning(self) -> Mapping[str, Any]:
        return {"path": self.prefix}

    def file_name(self, shards: tuple[int, ...], fingerprint: Fingerprint) -> str:
        pairs = zip(shards[::2], shards[1::2], strict=True)
        return "".join(f".worker-{index}-of-{count}" for count, index in pairs) + SUFFIX


class SnapshotCache(DiskCache):
    kind = "snapshot"
    keeps_versions = True

    def file_name(self, shards: tuple[int, ...], fingerprint: Fingerprint) -> str:
        return short_name(fingerprint) + SUFFIX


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
        self.held: Chunk = []
        # Here rather than on a thread, so that a resume fails before any element.
        self._indexes = {part.name: self._resumed_index(part) for part in self.parts}
        self._reader: BlockReader | None = None
        self._writer: ShardSet | None = None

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
        if self.drained:
            return
        if not self.begun:
            await self._begin()
        while self.parts:
            name, digest, positions = self.parts[0]
            paths = [self.node.prefix + name]
            self._reader = BlockReader(paths, self._indexes[name], self.node.allow_pickle)
            found: dict[int, Any] = {}
            while positions:
                if self.drained:
                    return
                if positions[0] not in found:
                    found = await self._read(self._reader, positions)
                ready = takewhile(found.__contains__, positions[: self.want])
                chunk = [found.pop(position) for position in ready]
                positions = positions[len(chunk) :]
                self.parts[0] = _Part(name, digest, positions)
                yield chunk
            self._reader.close()
            del self.parts[0]
        if self._writer is None:
            while self.passes_on and (chunk := await self.pull(self.want)):
                yield chunk
            return

        pending: Chunk = []
        pending_bytes = 0
        while chunk := await self.pull(self.want):
            self.held = chunk
            pending += map(detach, chunk)  # A later stage may change its input in place.
            pending_bytes += nbytes(chunk)
            if self._has_foreign(chunk, first=len(pending) == len(chunk)):
                pending_bytes = _BYTES_A_WRITE
            if pending_bytes >= _BYTES_A_WRITE:
                await self._writer.write(pending)
                pending, pending_bytes = [], 0
            self.held = []
            yield chunk
        if not self.run.draining:
            await self._writer.write(pending)
            used = self._conditions.used(met_failures=self.met_failures)
            fingerprint, self._encoder.plan = self._encoder.plan, [*self._encoder.plan, *used]
            await self._writer.commit()
            if self.node.version is None:
                after = await in_thread(self._digest)
                lookalikes.note_fill(self.node.prefix, fingerprint, after.stages)

    def _has_foreign(self, chunk: Chunk, *, first: bool) -> bool:
        """Whether the chunk has objects that were not copied, and so must be written at once."""
        if self.node.allow_pickle:
            return any(map(foreign_type, chunk))
        if first and (type_name := foreign_type(chunk[0])):
            raise needs_pickle(type_name)
        return False

    async def _read(self, reader: BlockReader, positions: range) -> dict[int, Any]:
        try:
            return await in_thread(reader.read, positions)
        except DataLossError as error:
            error.add_note("aiodata: delete that file, and the next pass fills the cache again")
            raise

    async def _begin(self) -> None:
        node = self.node
        fingerprint = await in_thread(self._fingerprint)
        treatment = treatment_of_failures(self.context)
        conditions = self._conditions = FillConditions(self._plan, treatment)
        name, index, problem = await in_thread(self._find, fingerprint)
        unsure = index is None and node.version is None and (problem or node.keeps_versions)
        if unsure and (found := await in_thread(self._find_lookalike, fingerprint)):
            name, index = found
            advise(
                f"{node.place} reads {node.prefix}{name}, but cannot tell whether it is up to "
                "date, since its functions change variables that they use. If those affect "
                "the elements, delete the file. Pass version= to decide this yourself"
            )
        if index is not None:
            self._indexes[name] = index
            self.parts = [_Part(name, index.digest, range(index.count))]
            self.begun, self.passes_on = True, False
            if conditions.met_failures(index.plan):
                self.serves_past_failures()
            return
        if problem:
            advise(f"{node.place} {problem}")
        self._encoder = encoder = BlockEncoder(None, node.allow_pickle, fingerprint)
        target = Target(node.prefix + name, None, "", None, True, None, infers=False)
        self._writer = ShardSet(target, encoder)
        try:
            await self._writer.open()
        except FileExistsError as error:
            if not os.fspath(error.filename).endswith("-lock"):
                raise
            self._writer = None  # Another pass is filling it.
        self.begun = True

    def _find(self, fingerprint: Fingerprint) -> tuple[str, Index | None, str | None]:
        """The name of the file, its index if it can be read, and else what is wrong with it."""
        usual = self.node.file_name(shard_identity(self._plan), fingerprint)
        # A file that is right for other passes stays theirs: they may have checkpoints in it.
        second = f"{usual.removesuffix(SUFFIX)}.{self._conditions.short_name()}{SUFFIX}"
        for name in (usual, second):
            path = self.node.prefix + name
            try:
                index = read_index(path)
            except FileNotFoundError:
                break
            except DataLossError as error:
                return name, None, f"fills its cache again: {error}"
            if difference := first_difference(index.plan, fingerprint):
                return name, None, f"fills {path} again, since {difference}"
            if self._conditions.allow(index.plan):
                return name, index, None
        return name, None, None

    def _find_lookalike(self, fingerprint: Fingerprint) -> tuple[str, Index] | None:
        released = self._digest(ReleasedDigester).stages
        for other in (
            lookalikes.before_earlier_fills(self.node.prefix, fingerprint),
            released + fingerprint[len(released) :],
        ):
            if other != fingerprint:
                name, index, _ = self._find(other)
                if index is not None:
                    return name, index
        return None

    @property
    def _plan(self) -> Node:
        """The user's stages before the cache, whatever the optimizer made of them."""
        return self.context.nodes[self.node.key].input

    def _digest(self, kind: type[Digester] = Digester) -> PlanDigest:
        # A pass that ignored errors may lack elements, so it is not shown to one that does not.
        ignores = bool(self.context.handlers)
        return PlanDigest(self._plan, ignores_errors=ignores, version=self.node.version, kind=kind)

    def _fingerprint(self) -> Fingerprint:
        kinds = [node.kind for node in walk(self._plan)]
        identity = (shard_identity(self._plan), bool(self.context.handlers), *kinds)
        if identity not in self.node.digests:
            self.node.digests[identity] = self._digest()
        digest = self.node.digests[identity]
        if self.context.path:  # There may be any number of inner datasets.
            return digest.with_files()
        if digest not in self.run.shared:  # Files are looked at once for all passes of a repeat.
            self.run.shared[digest] = digest.with_files()
        fingerprint: Fingerprint = self.run.shared[digest]
        return fingerprint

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
        writer, self._writer = self._writer, None
        if writer is not None:
            with anyio.move_on_after(_CLEAN_UP_SECONDS, shield=True):
                await writer.close()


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
