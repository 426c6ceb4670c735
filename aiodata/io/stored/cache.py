"""cache(filename) and snapshot: the first whole pass is written, and later ones read it."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import anyio

from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk, Chunks, runs
from aiodata.engine.stages.cache import FillingStage
from aiodata.engine.tasks.threads import in_thread
from aiodata.errors import AiodataError, CheckpointError, DataLossError
from aiodata.io.provenance.files import note_opened, watching
from aiodata.io.stored.file import BLOCK_BYTES, BlockEncoder, Index, read_index
from aiodata.io.stored.finding import CacheFinder, DiskCache
from aiodata.io.stored.reader import BlockReader
from aiodata.io.writing.files import Target
from aiodata.io.writing.shard_set import ShardSet
from aiodata.log import advise
from aiodata.plan.node import Trait
from aiodata.plan.tree import find

_BYTES_A_WRITE = 4 * BLOCK_BYTES
_MOST_PACKED = 512  # elements in one go, on the loop
_CLEAN_UP_SECONDS = 2  # On hung storage the rest is left to the thread, or to the next writer.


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
        if self.drained:
            return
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
                if self.drained:
                    return
                found = found or await self._read(self._reader, positions[:LARGEST_CHUNK])
                chunk = found[: self.want]
                del found[: len(chunk)]
                positions = positions[len(chunk) :]
                self.parts[0] = _Part(name, digest, positions)
                yield chunk
            self._reader.close()
            del self.parts[0]
        if (fill := self._fill) is None:
            while self.passes_on and (chunk := await self.pull(self.want)):
                yield chunk
            return

        while chunk := await self._pull_for(fill):
            self.held = chunk
            if self.may_keep:
                await fill.add(chunk)  # Now, since a later stage may change its input in place.
            self.held = []
            yield chunk
        if not self.may_keep:
            self.say_why_not_kept()
        elif not self.run.draining:
            with watching(None):
                await fill.commit(self.met_failures)

    async def _pull_for(self, fill: "_Fill") -> Chunk:
        with watching(fill.watch):
            return await self.pull(min(self.want, _MOST_PACKED))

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
        finder = await in_thread(CacheFinder, node, plan, self.context)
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

    def __init__(self, node: DiskCache, name: str, finder: CacheFinder) -> None:
        self._node = node
        self._finder = finder
        self._encoder = _PackedEncoder(None, node.allow_pickle)
        target = Target(node.prefix + name, None, "", None, True, None, infers=False)
        self.writer = ShardSet(target, self._encoder)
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
