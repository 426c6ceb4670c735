"""One file of a reader: the fetching of its bytes, its decoder, and the position in it."""

import asyncio
import os
import stat
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice, takewhile
from time import perf_counter
from typing import Any

import anyio

from aiodata.engine.core.context import Run
from aiodata.engine.core.stage import Stage
from aiodata.engine.tasks.channel import Channel
from aiodata.engine.tasks.signal import Signal
from aiodata.engine.tasks.threads import ThreadReader, in_thread
from aiodata.errors import CheckpointError
from aiodata.formats.base.compression import is_uncompressed
from aiodata.formats.base.format import (
    BLOCK_BYTES,
    END,
    Block,
    Content,
    Deferred,
    Format,
    FramedFormat,
    Framer,
    all_blocks,
    blocks_of,
)
from aiodata.io.reading.blocks import read_steps
from aiodata.plan.node import State
from aiodata.storage.calls import DaemonThread
from aiodata.storage.files import identity, open_stream
from aiodata.storage.local import open_local
from aiodata.storage.remote.access import Remote
from aiodata.storage.remote.download import Download
from aiodata.storage.remote.fetcher import Fetcher
from aiodata.urls import StorageOptions, is_url, redacted

# A thread that had to be woken for each block would wait for the GIL until the loop ran dry.
_BLOCKS_AHEAD = 2
_LARGE = 4 * BLOCK_BYTES
_SMALL_FILE_BYTES = 128 << 10  # Starting a thread takes longer than decoding this much.
_MOST_SMALL_STEPS = 4
_GROUP_SECONDS = 0.004  # It bounds the memory of a group of small files, and its first one's wait.


class Reading:
    """How one stage reads its files."""

    def __init__(
        self, stage: Stage, file_format: Format, compression: str | None, options: StorageOptions
    ) -> None:
        self.spawn = stage.spawn
        self.file_format = file_format
        self.compression = compression
        self.options = options
        self.remote = Remote(options)
        self.changed = Signal()  # a file has something new
        self.has_decoded = False
        self._run = stage.run

    async def reconcile(self, read: Any) -> None:
        """Learns the columns of the reader's files. Copies of one reader ask only once."""
        if read.survey is not None:
            async with self._run.shared.setdefault(read.survey, anyio.Lock()):
                self.file_format = await read.survey(read)
        if (pruner := getattr(read, "pruner", None)) is not None:
            self.file_format = pruner.added_to(self.file_format)

    @property
    def fetcher(self) -> Fetcher:
        return shared_fetcher(self._run)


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
                left, self.blocks = self.blocks, Channel()
                self.blocks.close()
                left.close()
                left.pop(_BLOCKS_AHEAD)  # A task that waits for room ends.
            del block  # so that the next records are made in the memory that these free
        return []

    def advance(self) -> bool:
        """Moves to the decoder's next step, or raises its error. False at the end of the file."""
        if self.blocks.items:
            (step,) = self.blocks.pop(1)
            if isinstance(step, Framer):
                self.blocks = Channel()
                self.blocks.readable = self._reading.changed
                self._reading.spawn(partial(self._feed, step, self.blocks))
                return True
            self._undecoded = blocks_of(step)
            self._reading.has_decoded = True
            return True
        if self.blocks.error is not None:
            raise self.blocks.error
        self.cancel()
        return False

    def fetch(
        self,
        after: "OpenFile | None" = None,
        siblings: int = 0,
        permits: asyncio.Semaphore | None = None,
    ) -> None:
        """Starts to download a remote file, behind the one that will be read before it."""
        if self.download is None and is_url(self.path):
            reading, jumps = self._reading, self._reading.file_format.random_access
            self.download = Download(
                self.path,
                reading.remote,
                reading.fetcher,
                whole=self.start is None and not jumps,
                tail=jumps,
                after=after.download if after else None,
                siblings=siblings,
                permits=permits,
            )

    def can_decode(self) -> bool:
        """Whether enough has arrived to tell if the file needs a thread."""
        if self.download is None or not self._may_be_inline():
            return True
        return self.download.has_first_piece() or (
            self.download.has_begun() and not self.is_small()
        )

    def is_small(self) -> bool:
        size = self.download.size if self.download else None
        return size is not None and size <= _SMALL_FILE_BYTES

    def _may_be_inline(self) -> bool:
        # The first file goes to a thread, since a format may import its library then.
        is_fresh = self.start is None and self.identity is None
        return (
            is_fresh and self._reading.has_decoded and not self._reading.file_format.random_access
        )

    def decode(self) -> None:
        self.is_decoding = True
        channel = self.blocks
        if self._may_be_inline() and self._is_plain_and_here():
            channel.put((all_blocks(self._steps(None)),))
            channel.close()
            return
        self._thread = ThreadReader(
            self._thread_steps,
            channel,
            lambda: len(channel.items) < _BLOCKS_AHEAD,
            lambda block: channel.put((block,)),
        )

    def steps_if_small(self) -> list[Block | Deferred] | None:
        """All steps of a small file. None leaves it, and any error, to `decode`. It blocks."""
        with suppress(Exception):
            found = os.stat(self.path)
            if stat.S_ISREG(found.st_mode) and found.st_size <= _SMALL_FILE_BYTES:
                with closing(self._steps(self._reading.compression)) as steps:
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
        is_plain = is_uncompressed(raw, reading.compression, reading.file_format)
        download.seek(0)
        return is_plain

    def _thread_steps(self) -> Iterator[Block | Deferred | Framer]:
        if self.identity is not None:
            self._check_unchanged()
        framer = None if self.download else self._framer()
        return self._steps(self._reading.compression) if framer is None else iter((framer,))

    def _framer(self) -> Framer | None:
        """For a large local file. Pieces that another core had read would cost a quarter more."""
        reading = self._reading
        if not isinstance(reading.file_format, FramedFormat) or self.start == END:
            return None
        if not os.path.isfile(self.path) or os.path.getsize(self.path) < (self.start or 0) + _LARGE:
            return None
        with closing(open_stream(self.path)) as stream:
            raw = Content(stream, self.path, block_bytes=4096)
            is_plain = is_uncompressed(raw, reading.compression, reading.file_format)
        return reading.file_format.framer(raw, self.start) if is_plain else None

    async def _feed(self, framer: Framer, channel: Channel) -> None:
        thread, offset = DaemonThread(), self.start or 0
        try:
            async with open_local(self.path, "rb", thread) as file:
                while not channel.closed and (piece := await file.read_at(offset, BLOCK_BYTES)):
                    offset += len(piece)
                    channel.put((framer.feed(piece),))
                    await channel.room.wait(lambda: len(channel.items) < _BLOCKS_AHEAD)
            channel.put((framer.finish(None),))
            channel.close()
        except Exception as error:
            channel.close(error)
        finally:
            thread.shutdown()

    def _steps(self, compression: str | None) -> Generator[Block | Deferred, None, None]:
        reading = self._reading
        return read_steps(
            self.path,
            reading.file_format,
            compression=compression,
            storage_options=reading.options,
            start=self.start,
            stream=self.download,
        )

    def identify(self) -> str:
        """What a checkpoint knows the file by. It blocks."""
        self.identity = self.identity or identity(self.path, self._reading.options)
        return self.identity

    def _check_unchanged(self) -> None:
        try:
            unchanged = identity(self.path, self._reading.options) == self.identity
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
