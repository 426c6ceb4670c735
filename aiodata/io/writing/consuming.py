"""Feeds a dataset to a set of files, and acknowledges once the set is committed."""

from __future__ import annotations

from aiodata.engine.running.consume import Readable, committing, plan_of
from aiodata.formats.base.encoder import Encoder
from aiodata.io.writing.files import Target
from aiodata.io.writing.shard_set import ShardSet


async def write_set(ds: Readable, encoder: Encoder, target: Target) -> list[str]:
    await plan_of(ds)
    async with ShardSet(target, encoder) as shards:
        await shards.open()  # First, so that a refusal takes nothing from the source.
        async with committing(ds, columns=encoder.takes_columns) as it:
            while chunk := await it.next_chunk():
                await shards.write(chunk)
            await shards.commit()
            it.ack()
    return shards.paths
