"""Checkpoints of versions 1 and 2, and what holds one: a manifest and a TorchDataset's state."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from aiodata.urls import redacted, without_signature

Digest = Callable[[Sequence[str | None]], bytes]

_DISTRIBUTE = re.compile(
    r"(?P<stages>distribute\(.*\])(, num_workers=\d+)?"
    r"(, shard=(?P<rank>\d+) of (?P<ranks>\d+)[ ,\dof]*)?\)",
    re.DOTALL,
)


def upgraded(version: int, state: dict[str, Any], digest: Digest) -> dict[str, Any]:
    if version == 1:  # It has lists, and the path, identity and stamp of every file.
        stages = dict(enumerate(state["pipeline"]))
        keys = [key for key, call in stages.items() if call.startswith(("list_files(", "load("))]
        records = (_file_record(files, digest) for files in state["files"])
        files = dict(zip(keys, records, strict=True))
        state = {**state, "pipeline": stages, "files": files, "by_position": False}
    if version <= 2:
        state = {**state, "data": {}, "batch_sizes": {}, "pipeline": dict(state["pipeline"])}
        for key, call in state["pipeline"].items():
            if found := _DISTRIBUTE.fullmatch(call):  # It named the actors and the rank.
                state["pipeline"][key] = f"{found['stages']})"
                if found["ranks"]:
                    state |= {"workers": int(found["ranks"]), "index": int(found["rank"])}
    return {**state, "version": version}


def upgrade_long_lists(
    states: list[dict[str, Any]],
    lists: Mapping[int, Sequence[str]],
    digest_of_names: Callable[[list[str]], bytes],
) -> None:
    """Version 2 digested URLs with the values of their queries, which only the pipeline has."""

    @cache
    def digest(key: int, form: Callable[[str], str]) -> bytes:
        return digest_of_names(list(map(form, lists[key])))

    for state in states:
        for key, (length, folder, names, *rest) in state["files"].items():
            if state["version"] == 2 and lists.get(key) and names == digest(key, without_signature):
                state["files"][key] = (length, folder, digest(key, redacted), *rest)


def _file_record(files: Sequence[tuple[str, str, str | None]], digest: Digest) -> tuple[Any, ...]:
    paths = [path for path, _, _ in files]
    contents = b"".join(digest([identity]) for _, identity, _ in files)
    stamps = b"".join(digest([stamp]) for _, _, stamp in files)
    return len(paths), "", b"", paths, 1, 0, 1, contents, stamps


def unused_draws(state: Mapping[str, Any]) -> int:
    """`sample_from_datasets` counted the draw of a choice that it had yet to follow."""
    return int(state.get("choice") is not None)


def manifest_from_version_1(
    manifest: dict[str, Any], encode_state: Callable[..., bytes]
) -> dict[str, Any]:
    """A rolling writer's. That version has the fields of the sink's state among its own."""
    state = {name: manifest.pop(name) for name in ("live", "checkpoint", "finished")}
    return {**manifest, "state": encode_state(**state)}


def torch_state_from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """A pass that has begun must go on with that version's division among the workers."""
    return {**state, "version": 2, "by_rank": state.get("checkpoint") is None}


def version_1_share(ranks: tuple[int, int], workers: tuple[int, int]) -> tuple[int, int]:
    """That version had one auto_shard divide the data among the workers of all ranks."""
    (num_ranks, rank), (num_workers, worker) = ranks, workers
    return num_ranks * num_workers, worker * num_ranks + rank
