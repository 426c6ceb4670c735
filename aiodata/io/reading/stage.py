"""The stage that reads files: each open file has a thread that decodes ahead."""

import dataclasses
import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import partial
from typing import Any, cast

from aiodata.arguments import AUTOTUNE
from aiodata.elements.columns.block import as_rows
from aiodata.engine.checkpoint.resharding import Resharder, reshards
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.failures import GAP
from aiodata.engine.stages.sources.file_list import FileList
from aiodata.engine.tasks.channel import Channel
from aiodata.engine.tasks.threads import ThreadReader
from aiodata.errors import CheckpointError
from aiodata.fields import NO_EFFECT
from aiodata.formats.base.blocks import Block, Deferred, blocks_of
from aiodata.formats.base.columnar import ColumnarFormat
from aiodata.formats.base.format import Format
from aiodata.io.reading.blocks import read_steps
from aiodata.plan.node import Node, State, Trait, plan_node
from aiodata.plan.nodes.calls import shown
from aiodata.plan.nodes.passing import relayed
from aiodata.plan.tree import find
from aiodata.storage.files import identity

_TUNED_READS = 4
# A thread that had to be woken for each block would wait for the GIL until the loop ran dry.
_BLOCKS_AHEAD = 2


@plan_node
class Read(Node):
    kind = "read"
    declares = Trait.READS_FILES | Trait.SELF_CONTAINED
    file_format: Format
    compression: str | None
    reads: int | None = field(metadata=NO_EFFECT)
    storage_options: Mapping[str, Any] | None = field(metadata=NO_EFFECT)

    def traits(self) -> Trait:
        columnar = isinstance(self.file_format, ColumnarFormat)
        return self.declares | Trait.MAKES_COLUMNS if columnar else self.declares

    @property
    def title(self) -> str:
        return f"read_{self.file_format.name}"

    def arguments(self) -> Mapping[str, Any]:
        """The format's settings that the user changed, so that a new one keeps states valid."""
        return {
            setting.name: value
            for setting in dataclasses.fields(self.file_format)  # type: ignore[arg-type]
            if (value := getattr(self.file_format, setting.name)) != setting.default
            and setting.metadata != NO_EFFECT
            and setting.name != "max_record_bytes"
            and " at 0x" not in repr(value)
        }

    def tuning(self) -> Mapping[str, Any]:
        listed = len(self.input.data) if isinstance(self.input, FileList) else None
        return {"files": listed, "num_parallel_reads": shown(self.reads)}


class _OpenFile:
    """The position is `skip` items after `start`, a block's end. A damage counts as one item."""

    def __init__(self, item: Any, path: str, saved: State) -> None:
        self.item = item
        self.path = path
        self.start = saved.get("start")
        self.skip: int = saved.get("skip", 0)
        self.identity: str | None = saved.get("identity")
        self.blocks = Channel()
        self.block: Block | None = None
        self.undecoded: Deferred = iter(())
        self.thread: ThreadReader | None = None

    def take(self, want: int) -> Sequence[Any]:
        """The next records. Empty at a damage, and when the thread's next step is needed."""
        while (block := self.block or next(self.undecoded, None)) is not None:
            self.block = block
            if chunk := block.records[self.skip : self.skip + want]:
                self.skip += len(chunk)
                return chunk
            if block.damage is not None and self.skip == len(block.records):
                break
            self.skip -= len(block.records) + (block.damage is not None)
            self.start, self.block = block.end, None
            del block  # so that the next records are made in the memory that these free
        return []


@runs(Read)
class _ReadStage(Stage):
    node: Read

    def __init__(self, node: Read, context: Context) -> None:
        self.most_open = _TUNED_READS if node.reads == AUTOTUNE else node.reads or 1
        ahead = [relayed(node.input, 1)] if self.most_open > 1 else None
        super().__init__(node, context, ahead)
        saved = context.state(node).get("files", ())
        self.files = deque(_OpenFile(None, _present(file["path"], node), file) for file in saved)
        self._stops = find(node, Trait.STREAMS) is None  # a stream's names cannot be read again

    async def generate(self) -> Chunks:
        while not (self._stops and self.drained) and (file := await self._current()):
            if chunk := file.take(self.want):
                yield self._outputs(file, chunk)
            elif (block := file.block) is not None and block.damage is not None:
                leaves_gap = self.context.gaps and block.lost_one
                await self.report(file.path, block.damage, leaves_gap=leaves_gap)
                file.skip += 1
                if leaves_gap:
                    yield self._outputs(file, [GAP])
            else:
                await self._next_block(file)

    def at_hand(self, want: int) -> Chunk:
        return self._outputs(self.files[0], self.files[0].take(want)) if self.files else []

    def _outputs(self, file: _OpenFile, records: Sequence[Any]) -> Chunk:
        chunk = cast("Chunk", records) if self.node.columnar else as_rows(records)
        outputs: Chunk = file.item.expand(chunk) if self.tracked else chunk
        return outputs

    async def _current(self) -> _OpenFile | None:
        files, names = self.files, self.upstream
        while not files or (
            len(files) < self.most_open and isinstance(names, BufferedStage) and names.channel.items
        ):
            if not (chunk := await self.pull(1)):
                return None
            files.append(_OpenFile(chunk[0], _as_path(self.value(chunk[0])), {}))
            if len(files) > 1:
                self._begin(files[-1])
        return files[0]

    def _begin(self, file: _OpenFile) -> None:
        def blocks() -> Any:
            node = self.node
            if file.identity is not None:
                _check_unchanged(file, node.storage_options)
            return read_steps(
                file.path,
                node.file_format,
                compression=node.compression,
                storage_options=node.storage_options,
                start=file.start,
            )

        channel = file.blocks
        file.thread = ThreadReader(
            blocks,
            channel,
            lambda: len(channel.items) < _BLOCKS_AHEAD,
            lambda block: channel.put((block,)),
        )

    async def _next_block(self, file: _OpenFile) -> None:
        if file.thread is None:
            self._begin(file)
        await file.blocks.readable.wait(
            lambda: file.blocks.is_ready() or (self._stops and self.drained)
        )
        if file.blocks.items:
            (step,) = file.blocks.pop(1)
            file.undecoded = blocks_of(step)
        elif file.blocks.error is not None:
            raise file.blocks.error
        elif file.blocks.closed:
            self.discard([self.files.popleft().item])

    def drain(self) -> None:
        for file in self.files:
            file.blocks.readable.notify()

    def cancel(self) -> None:
        for file in self.files:
            if file.thread is not None:
                file.thread.cancel()

    async def release(self) -> None:
        for file in list(self.files):
            if file.thread is not None:
                await file.thread.stop()
        self.files.clear()

    def state(self, snapshot: Snapshot) -> State:
        saved = []
        for file in self.files:
            state = {"path": file.path, "start": file.start, "skip": file.skip}
            if file.start is not None or file.skip:
                snapshot.blocking_steps.append(partial(self._identify, file, state))
            saved.append(state)
        return {"files": saved}

    def _identify(self, file: _OpenFile, state: State) -> None:
        file.identity = file.identity or identity(file.path, self.node.storage_options)
        state["identity"] = file.identity


def _present(path: str, node: Read) -> str:
    """Where a saved file is now. No checkpoint lists an inner dataset's files, so go by name."""
    if not isinstance(node.input, FileList) or path in node.input.data:
        return path
    name = os.path.basename(path)
    found: list[str] = [each for each in node.input.data if os.path.basename(each) == name]
    return found[0] if len(found) == 1 else path


def _as_path(name: Any) -> str:
    if not isinstance(name, str | bytes | os.PathLike):
        raise TypeError(f"a dataset of file names must give paths, got {name!r}")
    return os.fsdecode(name)


def _check_unchanged(file: _OpenFile, storage_options: Mapping[str, Any] | None) -> None:
    try:
        unchanged = identity(file.path, storage_options) == file.identity
    except FileNotFoundError as error:
        raise CheckpointError(f"{file.path} was being read, and is gone") from error
    if not unchanged:
        raise CheckpointError(f"{file.path} has changed since the checkpoint")


@reshards(Read)
def _reshard_read(node: Read, resharder: Resharder) -> None:
    resharder.new.states[node.key] = {"files": resharder.share_held(node, lambda old: old["files"])}
    resharder.visit(node.input)
