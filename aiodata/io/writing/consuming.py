"""Feeds a dataset to a set of files, and acknowledges once the set is committed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import anyio

from aiodata.engine.running.consume import Readable, committing, plan_of
from aiodata.formats.base.blocks import Encoder
from aiodata.io.writing.shard_set import ShardSet

# A cancelled writer waits this long for its files to be removed. On hung storage it then leaves
# that to the thread, or to the next writer.
CLEAN_UP_SECONDS = 10


@dataclass(frozen=True)
class Target:
    """The files to write: the arguments that all writers share."""

    basename: str | os.PathLike[str]
    num_shards: int | None
    suffix: str
    compression: str | None
    overwrite: bool
    storage_options: Mapping[str, Any] | None
    #: Whether, without `compression`, a suffix such as ".gz" chooses the codec.
    infers: bool = True

    @property
    def codec(self) -> str | None:
        return self.compression or ("infer" if self.infers else None)


async def write_set(ds: Readable, encoder: Encoder, target: Target) -> list[str]:
    await plan_of(ds)
    shards = ShardSet(
        target.basename,
        target.num_shards,
        encoder,
        suffix=target.suffix,
        compression=target.codec,
        overwrite=target.overwrite,
        storage_options=target.storage_options,
    )
    try:
        await shards.open()  # First, so that a refusal takes nothing from the source.
        async with committing(ds, columns=encoder.takes_columns) as it:
            while chunk := await it.next_chunk():
                await shards.write(chunk)
            await shards.commit()
            it.ack()
    finally:
        with anyio.move_on_after(CLEAN_UP_SECONDS, shield=True):
            await shards.close()
    return shards.paths
