"""The names of a reader's files: those in its folders, their partitions, and a checkpoint's."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

from aiodata.engine.stages.lookup import FileList, Items, file_list, listed_texts
from aiodata.formats.base.format import Format
from aiodata.formats.base.rows import Partitions, RowFormat, declared_types, partition_types
from aiodata.plan.node import Node, Trait, walk
from aiodata.storage.paths import Files, expand_folder, list_paths
from aiodata.urls import StorageOptions, is_url, redacted

Partitioning = str | Mapping[str, type] | None

# The words by which Hugging Face's datasets tells a file's split.
_SPLIT = re.compile(
    r"(?:^|(?<=[-._ /0-9]))"
    r"(?:(?P<train>train(ing)?)|(?P<validation>val|valid|validation)|(?P<dev>dev)"
    r"|(?P<test>test(ing)?|eval(uation)?))(?=[-._ /0-9]|$)",
    re.IGNORECASE,
)


def reader_input(
    files: Files | Node, file_format: Format, partitioning: Partitioning, options: StorageOptions
) -> tuple[Node, Format]:
    """The names of the data files, and the format with the columns that their folders give."""
    below: list[str] = []

    def choose(folder: str, paths: list[str]) -> list[str]:
        data = _data_of_one_split(folder, paths, file_format)
        below.extend(data.values())
        return list(data)

    if not isinstance(files, Node):
        files = file_list(list_paths(files, options, choose=choose), options).changed(internal=True)
    if not isinstance(file_format, RowFormat):
        return files, file_format
    found: Partitions = ()
    if isinstance(partitioning, Mapping):
        found = tuple((dict(partition_types(below)) | declared_types(partitioning)).items())
    elif partitioning == "infer":
        found = partition_types(below)
    elif partitioning == "hive":
        given = given_names(files)
        is_listed = isinstance(files, FileList) or not any(map(os.path.isdir, given or ()))
        found = partition_types(given) if given is not None and is_listed else "hive"
    return files, file_format.partitioned(found)


def files_in(
    folder: str, file_format: Format, options: StorageOptions, partitioning: Partitioning
) -> list[str] | None:
    """The data files, if a name turns out to be a folder only as it is opened. It blocks."""

    def choose(folder: str, paths: list[str]) -> list[str]:
        data = _data_of_one_split(folder, paths, file_format)
        if partitioning and isinstance(file_format, RowFormat) and file_format.partitions != "hive":
            known = dict(file_format.partitions)  # type: ignore[arg-type]
            if keys := [key for key, _ in partition_types(data.values()) if key not in known]:
                raise ValueError(
                    f"{redacted(folder)} is a folder with the partitions {keys}, which must be "
                    "known beforehand. Give the reader that name with a slash at its end, or their "
                    f"types, as in partitioning={{{keys[0]!r}: str}}, or partitioning=None"
                )
        return list(data)

    return expand_folder(folder, options, choose)


def is_data(path: str, file_format: Format) -> bool:
    """Whether a file of a folder is one of the format's, and not what tools put beside those."""
    others = file_format.others
    return others is None or not others.fullmatch(os.path.basename(path.partition("::")[0]))


def _data_of_one_split(folder: str, paths: list[str], file_format: Format) -> dict[str, str]:
    """Each data file, with its path from the folder on."""

    def unchained(path: str) -> str:
        return path.partition("::")[0] if is_url(path) else path

    top = unchained(folder).rstrip("/" + os.sep)
    rest = {path: unchained(path)[len(top) :].replace(os.sep, "/").lstrip("/") for path in paths}
    data = {path: name for path, name in rest.items() if is_data(name, file_format)}
    names = list(data.values())
    if "dataset_dict.json" in rest.values():
        splits = {name.partition("/")[0]: name.partition("/")[0] for name in names}
    else:
        splits = _splits(names)
    if len(splits) > 1:
        top, one = redacted(top), splits.get("train") or min(splits.values())
        extensions = {os.path.splitext(name)[1] for name in names}
        every = f"**/*{extensions.pop() if len(extensions) == 1 else ''}"
        raise ValueError(
            f"{top} holds the splits {sorted(splits)}, which would be joined. Name one, as in "
            f"'{top}/{one}', or all with '{top}/{every}'"
        )
    return data


def _splits(names: list[str]) -> dict[str, str]:
    """The folder or pattern of each split, if most names have one."""
    found = list(filter(None, map(_SPLIT.search, names)))
    kinds = {str(match.lastgroup): match for match in found}
    # Folders called dev and test are environments as often as splits.
    if 2 * len(found) < len(names) or kinds.keys() <= {"dev", "test"}:
        return {}
    patterns = {}
    for kind, match in kinds.items():
        name = match.string
        end = name.find("/", match.end())
        patterns[kind] = name[:end] if end > 0 else f"{name[: match.end()]}*"
    return patterns


def given_names(names: Node, unless: Trait = Trait.NONE) -> list[str] | None:
    """All the paths that a dataset of names may give, if it only chooses from a list."""
    while names.has(Trait.SELECTS) and not names.has(unless) and len(names.inputs) == 1:
        names = names.input
    if not isinstance(names, Items) or type(names) not in (Items, FileList):
        return None
    return [os.fsdecode(name) for name in names.data if isinstance(name, str | bytes | os.PathLike)]


class GivenNames:
    """A checkpoint holds no signatures, and does not list the files of an inner dataset."""

    def __init__(self, names: Node) -> None:
        self._names = names

    @cached_property
    def _by_public_name(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for node in walk(self._names):
            for path in listed_texts(node):
                found[redacted(path)].add(path)
        return found

    def find(self, saved: str) -> str:
        """Where a saved file is now: under a fresh signature, or in another folder."""
        public = redacted(saved)
        found = self._by_public_name.get(public, set())
        if not found and isinstance(self._names, FileList):
            name = os.path.basename(public)
            found = {path for path in self._names.data if os.path.basename(redacted(path)) == name}
        return next(iter(found)) if len(found) == 1 else saved


def as_path(name: object) -> str:
    if not isinstance(name, str | bytes | os.PathLike):
        raise TypeError(f"a dataset of file names must give paths, got {name!r}")
    return os.fsdecode(name)
