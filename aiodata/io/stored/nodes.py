"""What `Dataset.cache(filename)`, `snapshot`, `save` and `load` call."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any

from aiodata import arguments
from aiodata.arguments import NO_EFFECT
from aiodata.engine.core.context import Context
from aiodata.engine.core.stage import runs
from aiodata.engine.stages.lookup import RowsStage
from aiodata.errors import not_found
from aiodata.formats.base.compression import Compressor, check_compression
from aiodata.io.provenance.recipe import checked_version
from aiodata.io.stored.cache import DiskCache, SnapshotCache, names_in_folder
from aiodata.io.stored.file import BLOCK_BYTES, SUFFIX, BlockEncoder, BlockReader, Index, read_index
from aiodata.io.writing.consuming import write_set
from aiodata.io.writing.files import Target
from aiodata.plan.node import Node, Trait, find
from aiodata.plan.random_access import LOOKS_UP, positions
from aiodata.storage.shard_names import sharded_filename
from aiodata.urls import is_url, redacted

_SHARD_STEM = "data"
_FIRST_SHARD = re.compile(rf"{_SHARD_STEM}-0+-of-\d+{re.escape(SUFFIX)}")


def _location(argument: str, path: Any) -> str:
    if not (text := arguments.path(argument, path)):
        raise ValueError(f"{argument} must not be empty")
    return text.rstrip("/") if is_url(text) else os.path.abspath(os.path.expanduser(text))


def disk_cache_node(
    input: Node,  # noqa: A002
    path: str | os.PathLike[str],
    version: str | int | None,
    allow_pickle: bool,
    name: str | None,
    *,
    snapshot: bool = False,
) -> Node:
    """The node of `cache(path)`, or of `snapshot(path)`."""
    prefix = _location("path" if snapshot else "filename", path)
    arguments.flag("allow_pickle", allow_pickle)
    checked_version(version)
    if live := find(input, Trait.LIVE):
        raise ValueError(
            f"cannot cache {live.place} on disk: it gives other elements in each run, which a "
            "finished cache would hide. Use save() or a writer"
        )
    if snapshot:
        prefix += "/"
    elif os.fsdecode(path).endswith(("/", os.sep)) or os.path.isdir(prefix):
        prefix += "/cache"
    kind = SnapshotCache if snapshot else DiskCache
    return kind(
        inputs=(input,), prefix=prefix, version=version, allow_pickle=allow_pickle, name=name
    )


async def save(
    ds: Any,
    path: str | os.PathLike[str],
    num_shards: int,
    compression: str | None,
    overwrite: bool,
    allow_pickle: bool,
) -> list[str]:
    """Write the elements of `ds` into the folder `path`, and return the files' paths."""
    basename = f"{_location('path', path)}/{_SHARD_STEM}"
    codec = check_compression(compression)
    codec = None if codec == "infer" else codec
    if codec:
        Compressor(codec)  # A missing library is named before anything is read.
    encoder = BlockEncoder(codec, arguments.flag("allow_pickle", allow_pickle))
    shards = arguments.integer("num_shards", num_shards, 1)
    return await write_set(ds, encoder, Target(basename, shards, SUFFIX, overwrite=overwrite))


def load_node(path: str | os.PathLike[str], *, allow_pickle: bool, name: str | None) -> Node:
    """The node of `load(path)`. The index is read now, so that the length is known."""
    folder = _location("path", path)
    arguments.flag("allow_pickle", allow_pickle)
    index = read_index(_first_shard(folder))
    stem = f"{folder}/{_SHARD_STEM}"
    paths = tuple(sharded_filename(stem, i, index.shards) + SUFFIX for i in range(index.shards))
    for shard in paths:
        if not is_url(shard) and not os.path.exists(shard):
            raise not_found(shard, "A shard of the saved dataset is missing")
    inputs = positions(index.count)
    return Load(inputs=inputs, paths=paths, index=index, allow_pickle=allow_pickle, name=name)


def _first_shard(folder: str) -> str:
    """It is the last file to appear, so it shows that the set was finished."""
    names = sorted(filter(_FIRST_SHARD.fullmatch, names_in_folder(folder)))
    if not names:
        raise not_found(folder, "No finished dataset was saved in this folder")
    if len(names) > 1:
        folder = redacted(folder)
        raise ValueError(f"{folder} holds more than one saved dataset: {', '.join(names)}")
    return f"{folder}/{names[0]}"


# A trip to a thread costs as much as reading 400 small rows, and a checkpoint has these positions.
_FEWEST_A_READ, _MOST_A_READ = 256, 2048


class Load(Node):
    kind = "load"
    declares = LOOKS_UP | Trait.SELF_CONTAINED
    paths: tuple[str, ...]
    index: Index
    allow_pickle: bool = field(metadata=NO_EFFECT)

    def tuning(self) -> Mapping[str, Any]:
        return {"files": len(self.paths), "length": self.index.count}

    def files(self) -> tuple[tuple[str, ...], Mapping[str, Any] | None]:
        return self.paths[:1], None  # It ends in a digest of all shards.


@runs(Load)
class _LoadStage(RowsStage):
    node: Load

    def __init__(self, node: Load, context: Context) -> None:
        in_a_block = BLOCK_BYTES * node.index.count // (sum(node.index.sizes) or 1)
        super().__init__(node, context, min(max(in_a_block, _FEWEST_A_READ), _MOST_A_READ))
        self._reader = BlockReader(node.paths, node.index, node.allow_pickle)

    def read(self, positions: list[int]) -> Iterable[list[Any]]:
        return self._reader.pieces(positions)

    def row_name(self, position: int) -> str:
        return f"row {position} of {redacted(os.path.dirname(self.node.paths[0]))}"

    async def release(self) -> None:
        self._reader.close()
