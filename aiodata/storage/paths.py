"""Turns the files argument of a reader into paths: it expands folders, globs, ranges and sets."""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from aiodata.engine.tasks.group import in_pipeline
from aiodata.errors import not_found
from aiodata.storage.finding import Finder, LocalFinder, finder_for
from aiodata.storage.shard_names import ShardName, parse_shard_name, sharded_filename
from aiodata.storage.tables import current_files
from aiodata.urls import StorageOptions, is_http, is_url, redacted

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
#: Given a folder and its files, returns those that are wanted.
Choose = Callable[[str, list[str]], list[str]]

_PATTERN = re.compile(r"[*?\[{]|@[0-9]+[^/]*$")
_AT_COUNT = re.compile(r"(.*)@([0-9]+)((?:[._-][^/\\@]*)?)", re.DOTALL)
_FILESPEC = re.compile(r"(.*)-\?{5,}-of-([0-9]{5,})([^/\\*?]*)", re.DOTALL)
_RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")
_MOST_NAMES_ASKED_ABOUT = 8


def list_paths(
    files: Files,
    storage_options: StorageOptions = None,
    *,
    sort: bool = False,
    choose: Choose | None = None,
) -> tuple[str, ...]:
    """Expand a path, URL, folder, glob, `basename@N` or `{000..009}` range, or a list of them.

    The matches of one pattern are sorted; a list keeps its order unless `sort` is set.
    """
    entries = [files] if isinstance(files, str | bytes | os.PathLike) else files
    if not hasattr(entries, "__iter__"):
        raise TypeError(f"files must be a path, a pattern or a list of them, got {files!r}")
    entries = list(entries)
    # A request for each name would hold up a long list, or the loop under `interleave`.
    may_ask = len(entries) <= _MOST_NAMES_ASKED_ABOUT and not in_pipeline.get()
    paths: list[str] = []
    for entry in entries:
        if not isinstance(entry, str | bytes | os.PathLike):
            raise TypeError(f"files must hold paths or patterns, got {entry!r}")
        paths += _entry(os.fsdecode(entry), storage_options, choose, may_ask=may_ask)
    if not paths:
        raise FileNotFoundError("the list of files is empty")
    return tuple(sorted(paths) if sort else paths)


def _entry(
    path: str, options: StorageOptions, choose: Choose | None, *, may_ask: bool
) -> list[str]:
    if is_url(path):
        is_literal = not _PATTERN.search(path)
        may_be_folder = path.partition("::")[0].endswith("/") or (may_ask and _is_folder_like(path))
    elif os.path.isfile(path):
        return [path]
    else:
        is_literal = os.path.exists(path) or os.path.exists(path := os.path.expanduser(path))
        may_be_folder = os.path.isdir(path)
    if is_literal and (not may_be_folder or is_http(path)):
        return [path]
    if is_literal:
        return expand_folder(path, options, choose) or [path]
    if not _PATTERN.search(path):
        raise _no_such_local_file(path)
    return _expand(path, finder_for(path, options), choose)


def _is_folder_like(url: str) -> bool:
    """Whether the name is worth a request now. Any other folder is found when it is opened."""
    name = url.partition("::")[0].rpartition("/")[2]
    return parse_shard_name(name) is None and os.path.splitext(name)[1] in ("", ".parquet")


def expand_folder(path: str, options: StorageOptions, choose: Choose | None) -> list[str] | None:
    """The data files of a folder, sorted. None if `path` is no folder."""
    return _in_folder(path, finder_for(path, options), choose)


def _in_folder(path: str, finder: Finder, choose: Choose | None) -> list[str] | None:
    if (listing := finder.below(path)) is None:
        return None
    paths = current_files(sorted(listing.files), finder, path, listing.hidden)
    if not (paths := choose(path, paths) if choose else paths):
        raise not_found(path, "No data file is in this folder")
    _check_sets(paths, "*")
    return paths


def _no_such_local_file(path: str) -> FileNotFoundError:
    stem, _, _ = os.path.basename(path).partition(".")
    for basename in (path, os.path.join(os.path.dirname(path), stem)):
        if names := _shards_called(basename, LocalFinder()):
            spec = f"{basename}@{min(name.num_shards for name in names.values())}"
            return not_found(path, f"No such file; for the set of shards, read {spec!r}")
    return not_found(path, "No such file")


def _shards_called(basename: str, finder: Finder) -> dict[str, ShardName]:
    """Those of every set with this name, whatever its count and suffix, by their file's name."""
    paths = finder.glob(f"{basename.replace('[', '[[]')}-*-of-*")
    names = {name: parse_shard_name(name) for name in map(os.path.basename, paths)}
    own = os.path.basename(basename)
    return {name: parts for name, parts in names.items() if parts and parts.basename == own}


def _expand(pattern: str, finder: Finder, choose: Choose | None) -> list[str]:
    shards = _AT_COUNT.fullmatch(pattern) or _FILESPEC.fullmatch(pattern)
    numbers = _RANGE.search(pattern)
    if not finder.can_list and not shards and not numbers and "*" not in pattern.partition("?")[0]:
        return [pattern]  # Its "?" starts a query.
    if finder.shows(pattern):
        return _in_folder(pattern, finder, choose) or [pattern]
    if numbers:
        width = len(numbers[1]) if numbers[1].startswith("0") else 1
        before, after = pattern[: numbers.start()], pattern[numbers.end() :]
        if int(numbers[1]) > int(numbers[2]):
            raise ValueError(f"the range in {redacted(pattern)!r} must run from low to high")
        return [
            path
            for number in range(int(numbers[1]), int(numbers[2]) + 1)
            for path in _expand(f"{before}{number:0{width}d}{after}", finder, choose)
        ]
    if shards and int(shards[2]) > 0:
        if not re.search(r"[*?]", shards[1]):
            return _members(shards[1], int(shards[2]), shards[3], finder)
        pattern = f"{shards[1]}-*-of-{int(shards[2]):05d}{shards[3]}"
    for reading in _readings(pattern, finder):
        if paths := current_files(sorted(set(finder.glob(reading))), finder):
            _check_sets(paths, os.path.basename(reading))
            return paths
    raise not_found(pattern, "No file matches")


def _readings(pattern: str, finder: Finder) -> list[str]:
    """The globs that `pattern` may mean: brackets are part of a name before they are a class."""
    if "[" not in pattern:
        return [pattern]
    literal = pattern.replace("[", "[[]")
    for slash in reversed(list(re.finditer(r"[/\\]", pattern))):
        folder = pattern[: slash.start()]
        if "[" in folder and finder.shows(folder):
            return [literal, folder.replace("[", "[[]") + pattern[slash.start() :]]
    return [literal, pattern]


def _members(basename: str, num_shards: int, suffix: str, finder: Finder) -> list[str]:
    names = _shards_called(basename, finder) if finder.can_list else {}
    suffixes = {name.suffix for name in names.values() if name.num_shards == num_shards}
    if names and not suffixes:
        other = f"{basename}@{min(name.num_shards for name in names.values())}"
        problem = f"No set has this number of shards; there is {redacted(other)!r}"
        raise not_found(f"{basename}@{num_shards}{suffix}", problem)
    if not suffix and suffixes and "" not in suffixes:
        if len(suffixes) > 1:
            called = f"{redacted(basename)}@{num_shards}"
            choices = " or ".join(f"'{called}{each}'" for each in sorted(suffixes))
            raise ValueError(f"several sets are called {called}; pass {choices}")
        (suffix,) = suffixes
    paths = []
    for shard in range(num_shards):
        path = sharded_filename(basename, shard, num_shards) + suffix
        if not (os.path.basename(path) in names if finder.can_list else finder.exists(path)):
            raise _missing(path, num_shards)
        paths.append(path)
    return paths


def _check_sets(paths: list[str], name_pattern: str) -> None:
    """Raise if a shard is missing that the pattern would have matched."""
    sets: dict[tuple[str, int, str], set[int]] = defaultdict(set)
    for name in filter(None, map(parse_shard_name, paths)):
        sets[name.basename, name.num_shards, name.suffix].add(name.shard)
    for (basename, num_shards, suffix), present in sets.items():
        first = int(num_shards in present)  # Some tools count from 1.
        for shard in range(first, min(num_shards, 1_000_000)):
            if shard not in present:
                path = sharded_filename(basename, shard, num_shards) + suffix
                # A suffix that differs for each shard, such as a hash, makes sets of one.
                others = (key for key in sets if key[:2] == (basename, num_shards))
                if len(present) == 1 and any(shard in sets[key] for key in others):
                    break
                if fnmatch.fnmatchcase(os.path.basename(path), name_pattern):
                    raise _missing(path, num_shards)


def _missing(path: str, num_shards: int) -> FileNotFoundError:
    return not_found(path, f"A member of a set of {num_shards} shards is missing")
