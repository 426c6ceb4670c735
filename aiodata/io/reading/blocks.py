"""Reads one file as blocks of records."""

from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from aiodata.formats.base.compression import check_compression, decompressed
from aiodata.formats.base.format import BLOCK_BYTES, END, Block, Content, Deferred, Format
from aiodata.storage.files import File, open_stream
from aiodata.urls import redacted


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
