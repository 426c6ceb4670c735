"""One file of a reader: the fetching of its bytes, its decoder, and the position in it.

A decoder has a thread of its own. Starting one takes several times as long as a small file does, so
small local files share a thread, and a small remote one that has arrived is decoded on the loop.
"""

import os
import stat
from collections.abc import Awaitable, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from time import perf_counter
from typing import Any, Protocol

import anyio

from aiodata.engine.core.context import Run
from aiodata.engine.tasks.channel import Channel
from aiodata.engine.tasks.signal import Signal
from aiodata.engine.tasks.threads import ThreadReader, in_thread
from aiodata.errors import CheckpointError
from aiodata.formats.base.compression import check_compression, decompressed, is_uncompressed
from aiodata.formats.base.format import (
    BLOCK_BYTES,
    END,
    Block,
    Content,
    Deferred,
    Format,
    all_blocks,
    blocks_of,
)
from aiodata.io.reading.names import Partitioning, files_in
from aiodata.plan.node import State
from aiodata.storage.files import File, identity, open_stream
from aiodata.storage.remote.access import Remote
from aiodata.storage.remote.download import Download, Fetcher
from aiodata.urls import StorageOptions, is_url, redacted

# A thread that had to be woken for each block would wait for the GIL until the loop ran dry.
_BLOCKS_AHEAD = 2
_SMALL_FILE_BYTES = 128 << 10
_MOST_SMALL_STEPS = 4
_GROUP_SECONDS = 0.004  # It bounds the memory of a group of small files, and its first one's wait.


def read_steps(
    path: str,
    file_format: Format,
    *,
    compression: str | None = "infer",
    storage_options: Mapping[str, Any] | None = None,
    start: Any = None,
    block_bytes: int = BLOCK_BYTES,
    stream: File | None = None,
) -> Generator[Block | Deferred, None, None]:
    """Yield the blocks of `path` after `start`, an earlier block's `end`. Every step may block.

    Faults in the content are reported in the blocks. Faults that skipping would only hide are
    raised: a missing file, a lasting network fault, arguments that do not fit the file. `stream`
    is the file, if it is open already.
    """
    compression = check_compression(compression)
    if start == END:
        return
    with closing(stream or open_stream(path, storage_options)) as file:
        raw = Content(file, redacted(path), live=not file.seekable(), block_bytes=block_bytes)
        content = decompressed(raw, compression, file_format)
        for step in file_format.decode(content, start):
            yield step
            if isinstance(step, Block) and step.end == END:
                return
        if content.damage:
            yield Block([], END, content.damage)


@dataclass(frozen=True, init=False, match_args=False)
class ReadNode(Protocol):
    """What its stages need of `Read`, whose module imports them."""

    key: int
    file_format: Format
    compression: str | None
    reads: int | None
    storage_options: StorageOptions
    partitioning: Partitioning
    survey: Callable[[Any], Awaitable[Format]] | None
    pruner: Any


class Reading:
    """How one stage reads its files."""

    def __init__(self, run: Run, node: ReadNode) -> None:
        self.run, self.node, self.file_format = run, node, node.file_format
        self.remote = Remote(node.storage_options)
        self.changed = Signal()  # a file has something new
        self.has_decoded = False

    async def reconcile(self) -> None:
        """Learns the columns of the reader's files. Copies of one reader ask only once."""
        if (survey := self.node.survey) is not None:
            async with self.run.shared.setdefault(survey, anyio.Lock()):
                self.file_format = await survey(self.node)
        if self.node.pruner is not None:
            self.file_format = self.file_format.knowing(pruner=self.node.pruner)

    def download(self, url: str, *, whole: bool, **order: Any) -> Download:
        jumps, fetcher = self.file_format.random_access, shared_fetcher(self.run)
        return Download(url, self.remote, fetcher, whole=whole and not jumps, tail=jumps, **order)

    def files_in(self, folder: str) -> list[str] | None:
        node = self.node
        return files_in(folder, node.file_format, node.storage_options, node.partitioning)


def shared_fetcher(run: Run) -> Fetcher:
    """All readers of a pipeline share one, and with it one buffer's part of `ram_budget`."""
    shared, budget = run.shared, run.budget
    if Fetcher not in shared:
        shared[Fetcher] = Fetcher(lambda: budget.elements(1), tuning=budget.tuning)
        budget.buffers.add(Fetcher)
    fetcher: Fetcher = shared[Fetcher]
    return fetcher


class OpenFile:
    """The position is `skip` items after `start`, a block's end. A damage counts as one item.

    Call `fetch`, then `decode` once `can_decode`, then `take`, and `advance` whenever that gives
    nothing and `blocks` is ready.
    """

    def __init__(self, reading: Reading, item: Any, path: str, saved: State) -> None:
        self.item = item
        self.path = path
        self.start = saved.get("start")
        self.skip: int = saved.get("skip", 0)
        self.identity: str | None = saved.get("identity")
        self.blocks = Channel()
        self.blocks.readable = reading.changed
        self.block: Block | None = None
        self.download: Download | None = None
        self.is_decoding = self.is_whole = False
        self._reading = reading
        self._undecoded: Deferred = iter(())
        self._thread: ThreadReader | None = None

    def take(self, want: int) -> Sequence[Any]:
        """The next records. Empty at a damage, and when the decoder's next step is needed."""
        while (block := self.block or next(self._undecoded, None)) is not None:
            self.block = block
            if chunk := block.records[self.skip : self.skip + want]:
                self.skip += len(chunk)
                return chunk
            if block.damage is not None and self.skip == len(block.records):
                break
            self.skip -= len(block.records) + (block.damage is not None)
            self.skip -= min(self.skip, block.pruned)
            self.start, self.block = block.end, None
            if block.end == END:  # A decoder that has read on can only find more damage.
                self.cancel()
                self.blocks = Channel()
                self.blocks.close()
            del block  # so that the next records are made in the memory that these free
        return []

    def advance(self) -> bool:
        """Moves to the decoder's next step, or raises its error. False at the end of the file."""
        if self.blocks.items:
            self._undecoded = blocks_of(*self.blocks.pop(1))
            self._reading.has_decoded = True
            return True
        if self.blocks.error is not None:
            raise self.blocks.error
        self.cancel()
        return False

    def fetch(self, **order: Any) -> None:
        """Starts to download a remote file. `order` is its place among others, as in `Download`."""
        if self.download is None and is_url(self.path):
            self.download = self._reading.download(self.path, whole=self.start is None, **order)

    def can_decode(self) -> bool:
        """Whether enough has arrived to tell if the file needs a thread."""
        if (download := self.download) is None or not self._may_be_inline():
            return True
        return download.has_first_piece() or (download.has_begun() and not self.is_small())

    def is_small(self) -> bool:
        size = self.download.size if self.download else None
        return size is not None and size <= _SMALL_FILE_BYTES

    def _may_be_inline(self) -> bool:
        # The first file goes to a thread, since a format may import its library then.
        reading, is_fresh = self._reading, self.start is None and self.identity is None
        return is_fresh and reading.has_decoded and not reading.file_format.random_access

    def decode(self) -> None:
        self.is_decoding, channel = True, self.blocks
        if self._may_be_inline() and self._is_plain_and_here():
            channel.put((all_blocks(self._steps()),))
            channel.close()
            return
        self._thread = ThreadReader(
            self._steps,
            channel,
            lambda: len(channel.items) < _BLOCKS_AHEAD,
            lambda block: channel.put((block,)),
        )

    def steps_if_small(self) -> list[Block | Deferred] | None:
        """All steps of a small file. None leaves it, and any error, to `decode`. It blocks."""
        with suppress(Exception):
            found = os.stat(self.path)
            if stat.S_ISREG(found.st_mode) and found.st_size <= _SMALL_FILE_BYTES:
                with closing(self._steps()) as steps:
                    first = list(islice(steps, _MOST_SMALL_STEPS))
                return first if len(first) < _MOST_SMALL_STEPS else None
        return None

    def is_unread_and_local(self) -> bool:
        return not (self.is_decoding or self.start or self.identity or is_url(self.path))

    def put_whole(self, steps: list[Block | Deferred]) -> None:
        self.is_decoding = self.is_whole = True
        self._undecoded = all_blocks(iter(steps))
        self.blocks.close()

    def _is_plain_and_here(self) -> bool:
        download, reading = self.download, self._reading
        if download is None or not (self.is_small() and download.is_in_memory()):
            return False
        raw = Content(download, self.path)
        is_plain = is_uncompressed(raw, reading.node.compression, reading.file_format)
        download.seek(0)
        return is_plain

    def _steps(self) -> Generator[Block | Deferred, None, None]:
        if self.identity is not None:
            self._check_unchanged()
        file_format, compression = self._reading.file_format, self._reading.node.compression
        return read_steps(
            self.path, file_format, compression=compression, start=self.start, stream=self.download
        )

    def identify(self, state: State) -> None:
        """Adds what a checkpoint knows the file by. It blocks."""
        self.identity = self.identity or identity(self.path, self._reading.node.storage_options)
        state["identity"] = self.identity

    def _check_unchanged(self) -> None:
        try:
            unchanged = identity(self.path, self._reading.node.storage_options) == self.identity
        except FileNotFoundError as error:
            raise CheckpointError(f"{redacted(self.path)} was being read, and is gone") from error
        if not unchanged:
            raise CheckpointError(f"{redacted(self.path)} has changed since the checkpoint")

    def cancel(self) -> None:
        if self._thread is not None:
            self._thread.cancel()
        if self.download is not None:
            self.download.close()

    async def close(self) -> None:
        self.cancel()
        if self._thread is not None:
            await self._thread.stop()


async def decode_small(files: Iterable[OpenFile]) -> int:
    """Reads as many as are small and local on one thread, and returns their number."""
    group = list(takewhile(OpenFile.is_unread_and_local, files))

    def read() -> list[list[Block | Deferred]]:
        found, deadline = [], perf_counter() + _GROUP_SECONDS
        for file in group:
            if (steps := file.steps_if_small()) is None:
                break
            found.append(steps)
            if perf_counter() > deadline:
                break
        return found

    found = await in_thread(read)
    for file, steps in zip(group, found, strict=False):
        file.put_whole(steps)
    return len(found)
