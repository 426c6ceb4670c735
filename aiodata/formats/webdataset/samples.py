"""WebDataset: a tar archive in which neighbouring files with one stem make a sample."""

import io
import numbers
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from aiodata import arguments
from aiodata.formats.base.blocks import (
    END,
    MAX_RECORD_BYTES,
    Block,
    Encoder,
    RecordError,
    Sink,
    brief,
    too_large,
)
from aiodata.formats.base.content import Content
from aiodata.formats.base.format import Format
from aiodata.formats.jsonl.records import to_json
from aiodata.formats.webdataset import tar

_FILE_KINDS = (b"0", b"\0", b"7")
_UNREADABLE_KINDS = {
    b"1": "a hard link; pack the archive with tar --hard-dereference",
    b"2": "a symbolic link; pack the archive with tar --dereference",
    b"S": "a sparse file; pack the archive without --sparse",
}


def _split(name: str) -> tuple[str, str] | None:
    """Return a member's key and extension, or None if it belongs to no sample."""
    dot = name.find(".", start := name.rfind("/") + 1)
    top = name.partition("/")[0]
    if dot <= start or (top.startswith("__") and top.endswith("__")) or top == "__MACOSX":
        return None
    return name[:dot], name[dot + 1 :].lower()


@dataclass(frozen=True)
class WebDataset(Format):
    name: ClassVar[str] = "webdataset"
    max_record_bytes: int = MAX_RECORD_BYTES

    def __post_init__(self) -> None:
        arguments.integer("max_record_bytes", self.max_record_bytes, 1)

    def recognizes(self, head: bytes) -> bool:
        return tar.is_header(head)

    def decode(self, content: Content, start: Any) -> Iterator[Block]:
        return _Samples(content, self.max_record_bytes).blocks(*start or (0, None, False))


class _Samples:
    """A position is an offset, the key whose members are being dropped, and whether the archive
    may end there."""

    def __init__(self, content: Content, limit: int) -> None:
        self._content = content
        self._limit = limit
        self._ready: list[Any] = []
        self._ready_end: Any = None
        self._sample: dict[str, Any] = {}
        self._sample_bytes = 0

    def blocks(self, offset: int, dropping: str | None, may_end: bool) -> Iterator[Block]:
        content = self._content
        entry: tar.Member | tar.Marker | tar.BadHeader | tar.Cut | None = None
        flushed = offset
        while True:
            if entry is None:
                yield from self._flush_if(self._would_read(offset + 2 * tar.BLOCK))
                entry = (
                    tar.next_member(content) if content.skip_to(offset) else tar.Cut(offset, False)
                )
            if isinstance(entry, tar.Cut):
                if not (entry.clean and may_end):
                    # The sample in hand may lack files, so it is not given out.
                    damage = content.cut("the archive is cut short", entry.offset).damage
                    yield Block(self._ready, END, damage)
                else:
                    self._close_sample([offset, None, True])
                    yield from self._flush_if(True)
                return
            if isinstance(entry, tar.BadHeader):
                entry, dropping, block = self._recover(entry, dropping)
                yield block
                if block.end == END:
                    return
                may_end = False
                continue
            if isinstance(entry, tar.Marker):
                offset, dropping, may_end, entry = content.offset, None, True, None
                if content.live:  # Elsewhere, first see whether the zeros are a hole.
                    self._close_sample([offset, None, True])
                continue
            member, entry = entry, None
            parts = _split(member.name)
            if may_end and member.offset % tar.RECORD:
                error = content.error(
                    "zeros stand in place of the tar members before this one", member.offset
                )
                self._sample, dropping = {}, parts[0] if parts else None
                yield Block(self._take_ready(), [member.offset, dropping, False], error)
            elif may_end:  # Archives joined with cat.
                self._close_sample([member.offset, None, False])
            offset, may_end = member.end, False
            if parts is None or member.kind not in (*_FILE_KINDS, *_UNREADABLE_KINDS):
                continue
            key, extension = parts
            if key == dropping:
                continue
            dropping = None
            if key != self._sample.get("__key__"):
                self._close_sample([member.offset, None, False])
                self._sample, self._sample_bytes = {"__key__": key}, 0
            if problem := self._refusal(member, extension):
                error = content.error(problem, member.offset, RecordError)
                self._sample, dropping = {}, key
                yield Block(self._take_ready(), [offset, key, False], error, lost_one=True)
                continue
            if self._would_read(offset) or offset - flushed > content.block_bytes:
                yield from self._flush_if(True)
                flushed = offset
            self._sample[extension] = content.take(member.size)
            self._sample_bytes += member.size

    def _would_read(self, offset: int) -> bool:
        """Whether getting to `offset` may have to wait, which ready samples should not."""
        return self._content.live and offset > self._content.offset + self._content.buffered

    def _flush_if(self, wanted: bool) -> Iterator[Block]:
        if wanted and self._ready:
            yield Block(self._take_ready(), self._ready_end)

    def _take_ready(self) -> list[Any]:
        ready, self._ready = self._ready, []
        return ready

    def _close_sample(self, end: list[Any]) -> None:
        if self._sample:
            self._ready.append(self._sample)
            self._ready_end, self._sample = end, {}

    def _refusal(self, member: tar.Member, extension: str) -> str | None:
        if member.kind in _UNREADABLE_KINDS:
            return f"{member.name} is {_UNREADABLE_KINDS[member.kind]}"
        if extension in self._sample:
            return f"{member.name} occurs twice in one sample"
        if self._sample_bytes + member.size > self._limit:
            return f"{member.name}: {too_large(self._limit)}"
        return None

    def _recover(
        self, bad: tar.BadHeader, dropping: str | None
    ) -> tuple[tar.Member | tar.Cut, str | None, Block]:
        """Find the next good header, and drop the samples that may have lost a file."""
        content = self._content
        problem = "a tar header is damaged" if bad.offset else "this is not a tar archive"
        error = content.error(problem, bad.offset)
        found = tar.next_member(content)
        while not isinstance(found, tar.Member | tar.Cut):
            found = tar.next_member(content)
        before = self._sample.get("__key__", dropping)
        after = None if isinstance(found, tar.Cut) else (_split(found.name) or (None,))[0]
        claimed = (_split(bad.name) or (None,))[0]
        # If only one member is lost and its name is that of a neighbour, the other one is whole.
        alone = isinstance(found, tar.Cut) or found.offset == bad.end
        known = alone and claimed is not None and claimed in (before, after)
        if known and claimed != before:
            self._close_sample([])
        self._sample = {}
        dropping = claimed if known else after
        if isinstance(found, tar.Cut):
            return found, None, Block(self._take_ready(), END, error)
        end = [found.offset, dropping, False]
        return found, dropping, Block(self._take_ready(), end, error, lost_one=known)


class WebDatasetEncoder(Encoder):
    def __init__(self) -> None:
        self._count = 0
        self._last_keys: dict[int, str] = {}
        self._sizes: Counter[int] = Counter()

    def write(self, records: list[Any], sinks: Sequence[Sink]) -> None:
        for record in records:
            if not isinstance(record, Mapping):
                raise TypeError(
                    f"write_webdataset takes a dict for each sample, got {brief(record)}"
                )
            shard = self._count % len(sinks)
            key = str(record.get("__key__", f"{self._count:09d}"))
            if _split(f"{key}.x") != (key, "x") or "\0" in key:
                raise ValueError(f"__key__ must be a name without a dot, got {key!r}")
            if self._last_keys.get(shard) == key:
                raise ValueError(f"two samples in a row have the __key__ {key!r}, and would merge")
            data = _encode_sample(key, record)
            sinks[shard](data)
            self._last_keys[shard] = key
            self._sizes[shard] += len(data)
            self._count += 1

    def finish(self, sinks: Sequence[Sink]) -> None:
        marker = 2 * tar.BLOCK
        for shard, sink in enumerate(sinks):
            sink(bytes(marker + -(self._sizes[shard] + marker) % tar.RECORD))


def _encode_sample(key: str, sample: Mapping[str, Any]) -> bytes:
    extensions = [name for name in sample if not str(name).startswith("__")]
    usable = [name for name in extensions if isinstance(name, str) and not {"/", "\0"} & set(name)]
    if not extensions or len(set(map(str.lower, usable))) != len(extensions):
        raise ValueError(
            f"sample {key!r} needs one or more extensions, without a slash and different in more "
            f"than case, got {extensions}"
        )
    parts: list[bytes] = []
    for extension in extensions:
        name = f"{key}.{extension}"
        parts += tar.encode_member(name, _file_content(name, sample[extension]))
    return b"".join(parts)


def _file_content(name: str, value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        return value.encode()
    if name.lower().endswith(".json"):
        return to_json(value).encode("utf-8", "backslashreplace")
    if name.lower().endswith(".npy"):
        import numpy as np

        output = io.BytesIO()
        np.save(output, value, allow_pickle=False)
        return output.getvalue()
    if isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0:
        return str(value).encode()
    raise TypeError(
        f"{name} must be bytes, text or a number, got {brief(value)}; "
        "the extension 'npy' takes an array, and 'json' a list or a dict"
    )
