"""The stage that reads files: it opens them ahead, and gives their records in order."""

import asyncio
import dataclasses
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import field
from functools import partial
from itertools import islice, repeat
from operator import itemgetter
from typing import Any, cast

from aiodata.arguments import AUTOTUNE, NO_EFFECT, shown
from aiodata.elements.columns import as_rows
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import LARGEST_CHUNK, Chunk, Chunks, Stage, runs
from aiodata.engine.stages.lookup import FileList
from aiodata.engine.stages.signing import has_plain_names, save_unsigned, unsigned
from aiodata.engine.tasks.channel import Channel
from aiodata.engine.tasks.threads import in_thread
from aiodata.formats.base.format import Format
from aiodata.io.reading.blockwise import stage as _runs_blocks  # noqa: F401
from aiodata.io.reading.names import GivenNames, Partitioning, as_path
from aiodata.io.reading.open_file import OpenFile, Reading, decode_small, shared_fetcher
from aiodata.plan.node import Node, State, Trait, find
from aiodata.plan.nodes.passing import relayed
from aiodata.urls import is_url, redacted

_TUNED_READS = 4
_LEAST_FILE_BYTES = 32 << 10  # what the first request for a file reserves, at the least
_MOST_DECODERS = 8  # of remote files, whose bytes are fetched without a thread
_MOST_SMALL_FILES = 64  # that share a thread


class Read(Node):
    kind = "read"
    declares = Trait.READS_FILES | Trait.SELF_CONTAINED
    file_format: Format
    compression: str | None
    reads: int | None = field(metadata=NO_EFFECT)
    storage_options: Mapping[str, Any] | None = field(metadata=NO_EFFECT)
    partitioning: Partitioning = field(default=None, metadata=NO_EFFECT)  # as it was given
    # Gives the format that knows the columns of all the files, if they may differ.
    survey: Callable[["Read"], Awaitable[Format]] | None = field(default=None, metadata=NO_EFFECT)
    pruner: Any = field(default=None, metadata=NO_EFFECT)  # from filter_pushdown

    def traits(self) -> Trait:
        return self.declares | Trait.MAKES_COLUMNS if self.file_format.columnar else self.declares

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


@runs(Read)
class _ReadStage(Stage):
    node: Read

    def __init__(self, node: Read, context: Context) -> None:
        self._has_plain_names = has_plain_names(node)  # so they can be taken early
        is_relayed = node.reads not in (None, 1) and not self._has_plain_names
        super().__init__(node, context, [relayed(node.input, 1)] if is_relayed else None)
        self.reading = Reading(self.run, node)
        self._names = GivenNames(node.input)
        self.files = deque(
            OpenFile(self.reading, None, self._names.find(file["path"]), file)
            for file in context.state(node).get("files", ())
        )
        self._fetching = 0  # how many of `files` have been started
        self._most_open = _TUNED_READS if node.reads == AUTOTUNE else node.reads or 1
        self._permits = asyncio.Semaphore(node.reads) if node.reads and node.reads > 0 else None
        self._names_ended = False
        self._last_chunk: Chunk | None = None  # until the next is asked for
        # The `record_key` of the latest records, and the file of each.
        self._keys: deque[str] = deque(maxlen=LARGEST_CHUNK)
        self._key_paths: deque[str] = deque(maxlen=LARGEST_CHUNK)
        self._group = 1  # how many local files to try on one thread
        self.is_source = find(node, Trait.STREAMS) is None  # a stream's names cannot be read again
        self._relay: Channel | None = None
        if is_relayed and isinstance(self.upstream, BufferedStage):
            self._relay = self.upstream.channel
            self._relay.readable = self.reading.changed

    async def generate(self) -> Chunks:
        # The first file arrives while the headers are compared. A pruner needs those to choose it.
        is_ahead = self.node.survey and self._has_plain_names and not self.node.pruner
        if is_ahead and (self.files or await self._add_file()):
            self.files[0].fetch(siblings=self._most_open, permits=self._permits)
        await self.reading.reconcile()
        while not self._is_stopped() and (self.files or await self._add_file()):
            if not self.files:
                continue
            file, self._last_chunk = self.files[0], None
            if chunk := file.take(self.want):
                if name := self.node.file_format.record_key:
                    self._keys += map(itemgetter(name), chunk)
                    self._key_paths += repeat(file.path, len(chunk))
                yield self._outputs(file, chunk)
            elif (block := file.block) is not None and block.damage is not None:
                path = redacted(file.path)
                chunk = await self.report(path, block.damage, had_place=block.lost_one)
                file.skip += 1
                if chunk:
                    yield self._outputs(file, chunk)
            else:
                await self._next_step(file)

    def origin_of(self, element: Any) -> str | None:
        name = self.node.file_format.record_key
        if self._keys and isinstance(element, dict) and type(wanted := element.get(name)) is str:
            keys = zip(self._keys, self._key_paths, strict=True)
            paths = {path for key, path in keys if key == wanted}
            return redacted(paths.pop()) if len(paths) == 1 else None
        if not self.files or not isinstance(element, dict | list | str | bytes):
            return None
        file = self.files[0]
        held = (self._last_chunk, file.block.records if file.block else None)
        is_here = any(row is element for rows in held if type(rows) is list for row in rows)
        return redacted(file.path) if is_here else None

    def _outputs(self, file: OpenFile, records: Sequence[Any]) -> Chunk:
        chunk = cast("Chunk", records) if self.node.columnar else as_rows(records)
        self._last_chunk = chunk
        return self.expanded(file.item, chunk)

    def _is_stopped(self) -> bool:
        return self.is_source and self.drained

    async def _add_file(self, most: int = 1) -> bool:
        if self._names_ended or not (chunk := await self.pull(most)):
            self._names_ended = True
            return False
        for item in chunk:
            path, pruner = as_path(self.value(item)), self.node.pruner
            if pruner is not None and pruner.skips_file(self.reading.file_format, path):
                self.discard([item])
            else:
                self.files.append(OpenFile(self.reading, item, path, {}))
        return True

    async def _next_step(self, file: OpenFile) -> None:
        if self.node.reads is None and file.is_unread_and_local():
            while self._has_plain_names and (room := self._group - len(self.files)) > 0:
                if not await self._add_file(room):
                    break
            done = await decode_small(self.files)
            self._group = min(2 * done, _MOST_SMALL_FILES)
            self._fetching += done
            if done:
                return
        if not file.is_whole:
            await self._open_ahead()
        if not file.blocks.is_ready():
            await self._wait(file)
            return
        try:
            goes_on = file.advance()
        except (FileNotFoundError, IsADirectoryError):
            if not await self._open_folder(file):
                raise
            return
        if not goes_on:
            self.discard([self.files.popleft().item])
            self._fetching -= 1

    async def _wait(self, file: OpenFile) -> None:
        def has_news() -> bool:
            is_ready = file.blocks.is_ready() if file.is_decoding else file.can_decode()
            return is_ready or self._is_stopped() or self._has_name_to_open()

        if file.download is not None and not file.is_decoding:
            file.download.watcher = self.reading.changed
            file.download.note_wait()
        await self.reading.changed.wait(has_news)
        if file.download is not None:
            file.download.watcher = None

    def _has_name_to_open(self) -> bool:
        if len(self.files) >= self._most_open or self._names_ended:
            return False
        return self._has_plain_names or bool(self._relay and self._relay.items)

    async def _open_ahead(self) -> None:
        files = self.files
        if self.node.reads is None or self.node.reads == AUTOTUNE:
            self._tune()
        elif self._permits is not None and self.node.reads > 1:
            # Small files that have arrived wait their turn without keeping others from starting.
            first = files[0].download
            are_small = first is not None and first.scales and files[0].is_small()
            if first is None or first.size is not None:
                self._most_open = self.node.reads * (2 if are_small else 1)
        while self._has_name_to_open() and await self._add_file():
            pass
        for index in range(self._fetching, min(len(files), self._most_open)):
            file = files[index]
            before = files[index - 1].download if index else None
            file.fetch(after=before, siblings=self._most_open, permits=self._permits)
            self._fetching += 1
            if file.download is None and not file.is_decoding:
                file.decode()
        # A decoder that starts early pays where it asks for ranges, or where the user wants it.
        starts_early = self.node.reads is not None or self.node.file_format.random_access
        for file in islice(files, min(self._fetching, _MOST_DECODERS if starts_early else 1)):
            if not file.is_decoding and file.can_decode():
                file.decode()

    def _tune(self) -> None:
        """Opens as many remote files as there may be requests, unless a few fill the buffer."""
        download = self.files[0].download
        if not is_url(self.files[0].path):
            self._most_open = _TUNED_READS if self.node.reads == AUTOTUNE else 1
        elif download is None or download.size is None or not download.scales:
            return
        elif self._has_plain_names or self._relay:
            fetcher = shared_fetcher(self.run)
            fit = fetcher.reach // max(download.size, _LEAST_FILE_BYTES)
            least = _MOST_DECODERS // 2 if self.node.file_format.random_access else 2
            self._most_open = min(fetcher.requests, max(fit, least))
            self.meter.settings["num_parallel_reads"] = self._most_open

    async def _open_folder(self, folder: OpenFile) -> bool:
        """Puts the files of a folder in its place. A dataset of names may give one."""
        if folder.start is not None or folder.skip:
            return False
        if not (paths := await in_thread(self.reading.files_in, folder.path)):
            return False
        items = self.expanded(folder.item, paths)
        self.files.popleft().cancel()
        self.discard([folder.item])
        members = [OpenFile(self.reading, *each, {}) for each in zip(items, paths, strict=True)]
        self.files.extendleft(reversed(members))
        self._fetching = 0
        self._permits = None  # Later files hold them, and would wait for these for ever.
        return True

    def drain(self) -> None:
        self.reading.changed.notify()

    def cancel(self) -> None:
        for file in self.files:
            file.cancel()

    async def release(self) -> None:
        for file in list(self.files):
            await file.close()
        self.files.clear()

    def save(self, snapshot: Snapshot) -> None:
        save_unsigned(self, super().save, snapshot)

    def state(self, snapshot: Snapshot) -> State:
        saved = []
        for file in self.files:
            if (path := redacted(file.path)) != file.path and self._names.find(path) != file.path:
                path = unsigned(self, file.path, snapshot)
            state = {"path": path, "start": file.start, "skip": file.skip}
            if file.start is not None or file.skip:
                snapshot.blocking_steps.append(partial(file.identify, state))
            saved.append(state)
        return {"files": saved}


@reshards(Read)
def _reshard_read(node: Read, resharder: Resharder) -> None:
    resharder.new.states[node.key] = {"files": resharder.share_held(node, lambda old: old["files"])}
    resharder.visit(node.input)
