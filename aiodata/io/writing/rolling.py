"""What the writers call when they are given `roll=`."""

import errno

from aiodata.engine.running.consume import Readable, plan_of
from aiodata.formats.base.encoder import PartEncoder
from aiodata.io.writing.consuming import write
from aiodata.io.writing.files import Target
from aiodata.io.writing.job import CannotGoOn
from aiodata.io.writing.part_set import PartSet
from aiodata.io.writing.roll import Roll


async def write_parts(
    source: Readable, file_format: str, encoder: PartEncoder, target: Target, roll: Roll
) -> list[str]:
    if target.num_shards not in (None, 1):
        raise ValueError(
            f"roll= writes one part after another, so leave out num_shards, got {target.num_shards}"
        )
    parts = PartSet(target, file_format, encoder, await plan_of(source))
    try:
        await write(source, lambda: parts, roll=roll)
    except CannotGoOn as error:
        message = f"{error}. Pass overwrite=True to remove the parts and start again"
        raise FileExistsError(errno.EEXIST, message, parts.shown) from None
    return parts.paths
