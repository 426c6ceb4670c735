"""A stored checkpoint: its form, what it records of the pipeline and its files, and the checks.

A listed URL with a secret is recorded by its place in the list, so a resume reads it under the
signature that it was given itself.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property, reduce
from typing import Any

from aiodata.codec import values
from aiodata.elements.keys import fingerprint
from aiodata.engine.checkpoint.file_records import FileRecord, Identify, ListedFiles, digest
from aiodata.engine.stages.lookup import Items, listed_texts
from aiodata.errors import CheckpointError
from aiodata.migrations.checkpoints import upgraded
from aiodata.plan.node import Node, State, Trait, find
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.placing import Placed, first_unordered, scope_of
from aiodata.plan.text import signature
from aiodata.urls import is_url, may_have_secrets

_KIND = b"checkpoint"
_VERSION = 3


def stand_ins(nodes: Mapping[int, Node]) -> dict[str, str]:
    """What a checkpoint has for each URL with a secret in it."""
    return {url: name for name, url in listed_urls(nodes).items() if may_have_secrets(url)}


def listed_urls(nodes: Mapping[int, Node]) -> dict[str, str]:
    """The URL that each stand-in means now."""
    return {
        f"aiodata signed URL {key}/{position}": url
        for key, node in nodes.items()
        for position, url in enumerate(node.files()[0] or listed_texts(node))
        if is_url(url)
    }


class Manifest:
    def __init__(self, placed: Placed, identify: Identify) -> None:
        self.placed = placed
        self._identify = identify

    @cached_property
    def _signatures(self) -> dict[int, str]:
        return {key: _signature(node) for key, node in self.placed.nodes.items()}

    @cached_property
    def _file_lists(self) -> dict[int, ListedFiles]:
        nodes = self.placed.nodes
        by_file = any(isinstance(node, Shard) and node.of_files for node in nodes.values())
        share = self.placed.worker if by_file else (1, 0)
        return {
            key: ListedFiles(*files, share, self._identify if node.checks_contents else None)
            for key, node in nodes.items()
            if (files := node.files())[0]
        }

    @cached_property
    def _data(self) -> dict[int, int]:
        """A checksum of each source in memory. A list of files has a record of its own."""
        nodes = self.placed.nodes.items()
        sources = {key: n for key, n in nodes if isinstance(n, Items) and not n.files()[0]}
        return {key: reduce(_add_to_checksum, n.sample(), 0) for key, n in sources.items()}

    @cached_property
    def _batch_sizes(self) -> dict[int, tuple[int, ...]]:
        return {key: n.sizes for key, n in self.placed.nodes.items() if isinstance(n, Batch)}

    def header(self, **fields: Any) -> State:
        """Reads from each of the worker's files, the first time."""
        workers, index = self.placed.worker
        return {
            "pipeline": self._signatures,
            "workers": workers,
            "index": index,
            "data": self._data,
            "batch_sizes": self._batch_sizes,
            "by_position": self.placed.by_position,
            "files": {key: tuple(files.record) for key, files in self._file_lists.items()},
            **fields,
        }

    def check_pipeline(self, state: State) -> None:
        """The datasets of a mix that only one side has are left out."""
        placed, now, was = self.placed, self._signatures, state["pipeline"]
        if was != now:
            shared = set(map(scope_of, was)) & set(map(scope_of, now))
            for key in sorted(was.keys() | now.keys()):
                is_same = key in now and was.get(key) in (now[key], signature(placed.nodes[key]))
                if scope_of(key) in shared and not is_same:
                    place = f" at {placed.nodes[key].origin}" if key in now else ""
                    raise CheckpointError(
                        "the checkpoint is of another pipeline: where it had "
                        f"{was.get(key, 'no more stages')}, this one has "
                        f"{now.get(key, 'no more stages')}{place}"
                    )
        for key, checksum in state["data"].items():
            if self._data.get(key, checksum) != checksum:
                raise CheckpointError(
                    f"the data of {placed.nodes[key].place} has changed since the checkpoint, or "
                    "has another order. Build it the same way in every run, as with sorted()"
                )
        for key, sizes in state["batch_sizes"].items():
            keeps_steps = not state["by_position"] and first_unordered(placed.plan) is None
            if keeps_steps and self._batch_sizes.get(key, sizes) != sizes:
                raise CheckpointError(
                    f"the checkpoint holds values, with batches of {sizes[0]}, so "
                    f"{placed.nodes[key].place} cannot change its size. That needs "
                    'Options(checkpoint="positions"), the default with virtual shards'
                )
        if state["placements"][state["epoch"]].get("fixed") != placed.placement.get("fixed"):
            raise CheckpointError("the checkpoint is of another pipeline: its shards differ")

    def _records(self, state: State) -> Iterator[tuple[ListedFiles, FileRecord]]:
        lists, saved = self._file_lists, state["files"]
        return ((lists[key], FileRecord(*saved[key])) for key in lists if key in saved)

    def moved_files(self, state: State, known: dict[Any, dict[str, str]]) -> dict[str, str]:
        """The new path of each file that has moved. `known` spares the work for later states."""
        records = list(self._records(state))
        alike = tuple((r.length, r.folder, r.names, *(r.paths or ())) for _, r in records)
        if alike not in known:
            moves = [files.moves(record) for files, record in records]
            known[alike] = {was: now for each in moves for was, now in each.items()}
        return known[alike]

    def check_files(self, states: list[State]) -> None:
        """Reads from each of the worker's files that may have been touched since."""
        for state in states:
            for files, record in self._records(state):
                files.check(record)


def _add_to_checksum(checksum: int, item: Any) -> int:
    return fingerprint(item, checksum)


def _signature(node: Node) -> str:
    """The batch size after virtual shards changes with the number of workers."""
    if isinstance(node, Batch) and find(node, Trait.VIRTUAL_SHARDS):
        return signature(node.changed(sizes=(0,) * len(node.sizes)))
    return signature(node)


def read_checkpoint(data: Any, allow_pickle: bool) -> State:
    from aiodata.codec.envelope import unseal

    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(
            f"resume must be the bytes of a checkpoint, or a list of them, got {data!r}"
        )
    try:
        version, payload = unseal(_KIND, _VERSION, bytes(data))
        state: State = values.decode(payload, allow_pickle=allow_pickle)
    except ValueError as error:
        raise CheckpointError(f"cannot read the checkpoint: {error}") from error
    return upgraded(version, state, digest)


def write_checkpoint(state: State, allow_pickle: bool) -> bytes:
    from aiodata.codec.envelope import seal

    return seal(_KIND, _VERSION, values.encode(state, allow_pickle=allow_pickle))
