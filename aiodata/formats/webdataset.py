"""WebDataset: a tar archive in which neighbouring files with one stem make a sample."""

import io
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from aiodata.formats import tar
from aiodata.formats.base.encoder import PartEncoder, Sink, as_scalar
from aiodata.formats.base.format import (
    DESCRIPTIONS,
    END,
    MAX_RECORD_BYTES,
    Block,
    Content,
    Format,
    RecordError,
    brief,
    too_large,
)
from aiodata.formats.jsonl import to_json

_FILE_KINDS = (b"0", b"\0", b"7")
_UNREADABLE_KINDS = {
    b"1": "a hard link; pack the archive with tar --hard-dereference",
    b"2": "a symbolic link; pack the archive with tar --dereference",
    b"S": "a sparse file; pack the archive without --sparse",
}
# Enough to notice members in any order, or sorted by extension, in bounded memory.
_REMEMBERED_SAMPLES = 4096


class _Unreadable(ValueError):
    """A sound member whose content the archive does not hold as plain bytes."""

    def __init__(self, message: str, path: str | None = None, offset: int | None = None) -> None:
        super().__init__(message)
        self.path, self.offset = path, offset


def split_name(name: str) -> tuple[str, str] | None:
    """Return a member's key and extension, or None if it belongs to no sample."""
    dot = name.find(".", start := name.rfind("/") + 1)
    if dot <= start:
        return None
    if name.startswith("__") and (
        (top := name.partition("/")[0]).endswith("__") or top == "__MACOSX"
    ):
        return None
    return name[:dot], name[dot + 1 :].lower()


@dataclass(frozen=True)
class WebDataset(Format):
    name: ClassVar[str] = "webdataset"
    others = re.compile(rf"{DESCRIPTIONS.pattern}|.*\.(parquet|idx)")  # img2dataset's, and indexes
    record_key = "__key__"
    max_record_bytes: int = MAX_RECORD_BYTES

    def recognizes(self, head: bytes) -> bool:
        return tar.is_header(head)

    def decode(self, content: Content, start: Any) -> Iterator[Block]:
        offset, dropping, may_end, *began = start or (0, None, False)
        samples = _Samples(content, self.max_record_bytes, *began)
        for block in samples.blocks(offset, dropping, may_end):
            if samples.began % tar.RECORD and block.end != END:
                block.end = [*block.end, samples.began]
            yield block


class _Samples:
    """A position is an offset, the key whose members are being dropped, whether the archive
    may end there, and maybe where it began."""

    def __init__(self, content: Content, limit: int, began: int = 0) -> None:
        self.began = began  # Archives may be joined with cat.
        self._content = content
        self._limit = limit
        self._ready: list[Any] = []
        self._ready_end: Any = None
        self._sample: dict[str, Any] = {}
        self._sample_bytes = 0
        #: The extensions of the first samples by key.
        self._earlier: dict[str, tuple[str, ...]] = {}

    def blocks(self, offset: int, dropping: str | None, may_end: bool) -> Iterator[Block]:
        content = self._content
        entry: tar.Member | tar.Marker | tar.BadHeader | tar.Cut | None = None
        flushed = offset
        zeros = offset - 2 * tar.BLOCK  # where the zeros began, if the archive may end
        while True:
            is_usual = entry is None and dropping is None and not may_end
            if is_usual and not self._would_read(offset) and content.skip_to(offset):
                offset = self._take_plain_files()
                if offset - flushed > content.block_bytes // 2:
                    yield from self._flush()
                    flushed = offset
            if entry is None:
                if self._would_read(offset + 2 * tar.BLOCK):
                    yield from self._flush()
                is_there = content.skip_to(offset)
                entry = tar.next_member(content) if is_there else tar.Cut(offset, clean=False)
            if isinstance(entry, tar.Cut):
                if not (entry.clean and may_end):
                    # The sample in hand may lack files, so it is not given out.
                    damage = content.cut("the archive is cut short", entry.offset).damage
                    yield Block(self._ready, END, damage)
                else:
                    self._close_sample([offset, None, True])
                    yield from self._flush()
                return
            if isinstance(entry, tar.BadHeader):
                entry, dropping, block = self._recover(entry, dropping)
                yield block
                if block.end == END:
                    return
                may_end = False
                continue
            if isinstance(entry, tar.Marker):
                zeros = zeros if may_end else entry.offset
                offset, dropping, may_end, entry = content.offset, None, True, None
                if content.live:  # Elsewhere, first see whether the zeros are a hole.
                    self._close_sample([offset, None, True])
                continue
            member, entry = entry, None
            parts = split_name(member.name)
            if may_end and not self._starts_archive(member, zeros):
                error = content.error(
                    "zeros stand in place of the tar members before this one", member.offset
                )
                self._sample, dropping = {}, parts[0] if parts else None
                yield Block(self._take_ready(), [member.offset, dropping, False], error)
            elif may_end:
                self.began = member.offset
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
            if refusal := self._refusal(member, extension):
                self._sample, dropping = {}, key
                yield Block(self._take_ready(), [offset, key, False], refusal, lost_one=True)
                continue
            if self._would_read(offset) or offset - flushed > content.block_bytes:
                yield from self._flush()
                flushed = offset
            self._sample[extension] = content.take(member.size)
            self._sample_bytes += member.size

    def _starts_archive(self, member: tar.Member, zeros: int) -> bool:
        """Whether the zeros before it end an archive. tar pads them, and other writers do not."""
        if not (member.offset - self.began) % tar.RECORD:
            return True
        key, extension = split_name(member.name) or ("", "")
        goes_on = key == self._sample.get("__key__") and extension not in self._sample
        return member.offset - zeros == 2 * tar.BLOCK and not goes_on

    def _take_plain_files(self) -> int:
        """Add the regular files that are already read, and return the offset after them."""
        data, position = self._content.buffer()
        base = self._content.offset - position
        for name, first, start, stop, end in tar.plain_files(data, position):
            if (parts := split_name(name)) is None:
                break
            key, extension = parts
            if key != self._sample.get("__key__"):
                self._close_sample([base + first, None, False])
                self._sample, self._sample_bytes = {"__key__": key}, 0
            if extension in self._sample or self._sample_bytes + stop - start > self._limit:
                break
            self._sample[extension] = data[start:stop]
            self._sample_bytes += stop - start
            position = end
        return base + position

    def _would_read(self, offset: int) -> bool:
        """Whether getting to `offset` may have to wait, which ready samples should not."""
        return self._content.live and offset > self._content.offset + self._content.buffered

    def _flush(self) -> Iterator[Block]:
        if self._ready:
            yield Block(self._take_ready(), self._ready_end)

    def _take_ready(self) -> list[Any]:
        ready, self._ready = self._ready, []
        return ready

    def _close_sample(self, end: list[Any]) -> None:
        if self._sample:
            self._check_together(self._sample)
            self._ready.append(self._sample)
            self._ready_end, self._sample = end, {}

    def _check_together(self, sample: dict[str, Any]) -> None:
        """A key that comes again with other files shows two halves of one sample."""
        earlier, key = self._earlier, sample["__key__"]
        if key not in earlier:
            if len(earlier) < _REMEMBERED_SAMPLES:
                earlier[key] = tuple(sample)[1:]
        elif sample.keys().isdisjoint(earlier[key]):
            raise ValueError(
                f"{self._content.path}: the files of {key!r} are not next to each other, so they "
                "would be separate, partial samples; pack the archive with tar --sort=name"
            )

    def _refusal(self, member: tar.Member, extension: str) -> Exception | None:
        path, offset = self._content.path, member.offset
        if member.kind in _UNREADABLE_KINDS:
            problem = f"{member.name} is {_UNREADABLE_KINDS[member.kind]}"
            return _Unreadable(f"{path}, offset {offset}: {problem}", path, offset)
        if extension in self._sample:
            problem = f"{member.name} occurs twice in one sample"
        elif self._sample_bytes + member.size > self._limit:
            problem = f"{member.name}: {too_large(self._limit)}"
        else:
            return None
        return self._content.error(problem, offset, RecordError)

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
        after = None if isinstance(found, tar.Cut) else (split_name(found.name) or (None,))[0]
        claimed = (split_name(bad.name) or (None,))[0]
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


class WebDatasetEncoder(PartEncoder):
    def __init__(self) -> None:
        self._count = 0
        self._last_keys: dict[int, str] = {}
        self._sizes: Counter[int] = Counter()

    def begin_part(self, carried: Mapping[str, Any]) -> None:
        self._count = carried.get("samples", 0)
        self._last_keys.clear()
        self._sizes.clear()

    def carry(self) -> dict[str, Any]:
        return {"samples": self._count}

    def write(self, records: list[Any], sinks: Sequence[Sink]) -> None:
        for record in records:
            if not isinstance(record, Mapping):
                raise TypeError(
                    f"write_webdataset takes a dict for each sample, got {brief(record)}"
                )
            shard = self._count % len(sinks)
            key = record.get("__key__", f"{self._count:09d}")
            key = os.fsdecode(key) if isinstance(key, bytes) else str(as_scalar(key))
            if split_name(f"{key}.x") != (key, "x") or "\0" in key:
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
        array = np.asanyarray(value)
        texts = array.dtype.kind in "SU" and not isinstance(value, np.ndarray)
        if np.ma.is_masked(array) or (texts and array.tolist() != np.array(value, object).tolist()):
            raise ValueError(f"{name}: an npy file would change the values of {brief(value)}")
        output = io.BytesIO()
        np.save(output, array, allow_pickle=False)
        return output.getvalue()
    if isinstance(scalar := as_scalar(value), bytes):
        return bytes(scalar)
    if isinstance(scalar, numbers.Real | str | np.generic):
        return str(scalar).encode()
    raise TypeError(
        f"{name} must be bytes, text or a number, got {brief(value)}; "
        "the extension 'npy' takes an array, and 'json' a list or a dict"
    )
