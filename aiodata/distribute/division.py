"""How many copies of a pipeline there are, and which share of the data each one reads.

A copy is a worker of `auto_shard`. Where the plan has no such request, one goes as near each source
as the stages allow. These rules decide the order for a seed, so they must not change.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from aiodata.errors import ShardingError
from aiodata.io.reading.blockwise.splitting import split
from aiodata.io.reading.stage import Read
from aiodata.options import AutoShardPolicy as Policy
from aiodata.plan.node import Node, Trait, find, rewrite, walk
from aiodata.plan.nodes.batch import Batch
from aiodata.plan.nodes.calls import Call, Calls
from aiodata.plan.nodes.passing import DeclaredLength, Repeat
from aiodata.plan.nodes.shard import BlockShard, PermutesBlocks, Shard, element_shards
from aiodata.plan.optimizer import SHARD_PUSHDOWN
from aiodata.plan.seeds import Seeded, mix
from aiodata.plan.sharding import (
    AutoShard,
    Sharder,
    after_requests,
    requests,
    unsharded_inputs,
)
from aiodata.storage.files import open_stream
from aiodata.urls import for_each_file, is_url

MOST_SHARDS = 16  # under AUTOTUNE
_MOST_REREADING = 4  # so many copies may each read everything, to share the work that follows
_EVEN = 1.1  # the largest share over the smallest
_LEAST_SHARE_BYTES = 64 << 10  # smaller ones are dealt row by row
_LEAST_SHARE_ROWS = 10  # with fewer, one row more is not even
_FEW_ROWS_BYTES = 1 << 10
# Reading a small file again costs little, and its rows may well stand for much work.
_MANIFEST_BYTES = 16 << 20
_MANIFEST_PART_BYTES = 16 << 10
_MOST_LOOKED_AT = 1024  # with more files, shares even out by themselves
_USUAL_BYTES = 1 << 30


@dataclass(frozen=True)
class Division:
    plan: Node  # its requests are those of the rank
    count: int
    note: str = ""
    draws_apart: bool = False  # random stages after the shard differ between the copies
    by_blocks: frozenset[int] = frozenset()  # the requests whose files are cut once more, in turn
    advice: str | None = None

    def share(self, index: int, seed: int = 0) -> Node:
        """The plan of one copy. Stages without a seed draw from `seed`."""
        turns = iter(range(len(requests(self.plan))))

        def divide(node: Node) -> Node | None:
            if isinstance(node, Seeded) and self.draws_apart and requests(node):
                return node.changed(copy=index + 1)  # or each round would be a run of neighbours
            if not isinstance(node, AutoShard):
                return None
            if next(turns) in self.by_blocks:
                return _cut_into_blocks(node, self.count, index)
            ranks, is_span = node.workers, node.policy is Policy.BLOCK
            return node.changed(
                workers=ranks * self.count,
                index=node.index * self.count + index if is_span else index * ranks + node.index,
                even=node.even if ranks > 1 else None,  # it evens out ranks, not copies
                copies=1 if node.virtual_shards else self.count,
                block=node.block,
            )

        return rewrite(with_drawn_seeds(self.plan, seed), divide)


def with_drawn_seeds(plan: Node, seed: int) -> Node:
    tokens: dict[int, int] = {}  # a stage that occurs twice draws the same in both places

    def draw(node: Node) -> Node | None:
        if not isinstance(node, Seeded) or node.seed is not None:
            return None
        return node.changed(drawn=mix(seed ^ mix(tokens.setdefault(node.token, len(tokens)))))

    return rewrite(plan, draw)


def _cut_into_blocks(request: AutoShard, count: int, index: int) -> Node:
    shard = BlockShard(count=count, index=index, automatic=True, of_files=True)
    own_files = Sharder(Policy.FILE).apply(request)
    return rewrite(own_files, lambda node: shard.over(node) if isinstance(node, Read) else None)


def check_divisible(plan: Node) -> None:
    for node in after_requests(plan):
        if node.has(Trait.POSITIONAL):
            raise ShardingError(
                f"{node.place} comes after auto_shard, so it would apply to each copy's own "
                "elements. Put it before auto_shard, or after distribute"
            )
        for branch in unsharded_inputs(node):
            source = next(each for each in walk(branch) if not each.inputs)
            raise ShardingError(
                f"every copy would give all of {source.place}, as only other branches have an "
                "auto_shard. Give it one too, or leave them all out"
            )


def at_the_end(plan: Node) -> Node:
    return plan if requests(plan) else AutoShard(inputs=(plan,), workers=1, index=0)


def virtual_share(plan: Node) -> int | None:
    """How many virtual shards this rank has."""
    counts = {(each.virtual_shards or 0) // each.workers for each in requests(plan)}
    return counts.pop() or None if len(counts) == 1 else None


SHARD_EARLIER = "Put auto_shard() before it, and stages such as take after distribute"


def listed_files(reader: Read) -> Sequence[str]:
    """Empty if the names are not known beforehand."""
    names = find(reader.input, Trait.LISTS_FILES)
    paths = names.files()[0] if names else ()
    return paths if len(paths) == reader.input.cardinality() else ()


class Sizes:
    """How large a reader's files are, and how many parts they have. Looks at each file once."""

    def __init__(self) -> None:
        self._bytes: dict[str, int] = {}
        self._blocks: dict[str, int] = {}

    def of(self, reader: Read, paths: Sequence[str]) -> list[int]:
        if len(paths) > _MOST_LOOKED_AT:
            return [_USUAL_BYTES] * len(paths)
        new = [path for path in paths if path not in self._bytes]
        sizes = for_each_file(lambda path: _size(path, reader.storage_options), new, new)
        self._bytes.update(zip(new, sizes, strict=True))
        return [self._bytes[path] for path in paths]

    def parts(self, reader: Read, paths: Sequence[str]) -> int:
        """An estimate, from the blocks of the largest file."""
        sizes = self.of(reader, paths)
        largest, path = max(zip(sizes, paths, strict=True), default=(0, ""))
        if not largest:
            return len(paths)
        if path not in self._blocks:
            with closing(open_stream(path, reader.storage_options)) as stream:
                blocks = split(path, stream, reader.file_format, reader.compression)
            self._blocks[path] = len(blocks.sizes)
        return sum(size * self._blocks[path] // largest or 1 for size in sizes)


def _size(path: str, storage_options: Any) -> int:
    try:
        if not is_url(path):
            return os.path.getsize(path) if os.path.isfile(path) else 0
        with closing(open_stream(path, storage_options)) as stream:
            return stream.seek(0, os.SEEK_END)
    except (FileNotFoundError, IsADirectoryError):  # the reader reports these
        return 0


class _Fit(IntEnum):
    POOR = 0  # copies would be idle, or repeat the user's functions
    FAIR = 1  # some data is read twice
    GOOD = 2


class _Cut(NamedTuple):
    policy: Policy | None  # None leaves it to the options
    fit: _Fit = _Fit.GOOD
    why: str = ""  # it is no better
    by_blocks: bool = False
    fix: str | None = None


class Divider:
    def __init__(self, plan: Node, policy: Policy, sizes: Sizes) -> None:
        """`plan` is configured, and its stages have seeds."""
        self._plan, self._policy, self._sizes = plan, policy, sizes

    def tuned(self) -> Division:
        """The most copies that fit. Of several sources, the one that allows the most decides."""
        tried: dict[int, tuple[Division, _Cut]] = {}
        for needed, fewest in ((_Fit.GOOD, MOST_SHARDS // 2), (_Fit.FAIR, 2), (_Fit.POOR, 1)):
            for count in range(MOST_SHARDS if needed else 1, fewest - 1, -1):
                division, cut = tried[count] = tried.get(count) or self._divide(count)
                if cut.fit >= needed:
                    more = tried[count + 1][1] if count < MOST_SHARDS else _Cut(None)
                    why = more.why or "it never takes more"
                    note = f"AUTOTUNE chose {count} shard{'s' * (count > 1)}, since {why}"
                    advice = more.fix and f"distribute uses one core: {note}. {more.fix}"
                    return replace(division, note=note, advice=advice)
        raise AssertionError

    def into(self, count: int) -> Division:
        return self._divide(count)[0]

    def _divide(self, count: int) -> tuple[Division, _Cut]:
        plan = self._plan
        if self._policy is Policy.AUTO and not requests(plan):
            plan = self._near_sources(plan, count, endless=False)
        plan = at_the_end(plan)
        (sharder := Sharder(self._policy)).apply(plan)
        policies = iter(map(Policy, sharder.chosen))
        endless = any(map(_is_endless, walk(plan)))
        cuts: list[_Cut] = []

        def choose(node: Node) -> Node | None:
            if not isinstance(node, AutoShard):
                return None
            cuts.append(self._cut(node, next(policies), count, endless))
            return node.changed(policy=cuts[-1].policy)

        plan = rewrite(plan, choose)
        by_blocks = frozenset(turn for turn, cut in enumerate(cuts) if cut.by_blocks)
        return Division(plan, count, "", True, by_blocks), max(cuts, key=lambda cut: cut.fit)

    def _near_sources(self, node: Node, count: int, *, endless: bool, block: int = 1) -> Node:
        """`block`: whole batches are dealt where possible, which keeps the pipeline's own order."""
        if isinstance(node, DeclaredLength) and find(node, Trait.READS_FILES):
            node = node.input  # it is not true of one copy's files
        if isinstance(node, Read | PermutesBlocks) and all(map(listed_files, _readers(node))):
            block = 1
        elif _is_endless(node) and self._favours_rows(node.input, count):
            # Dealt after the repeat, every row has its turn.
            return AutoShard(inputs=(node,), workers=1, index=0, policy=Policy.DATA)
        elif node.inputs and not (_sees_everything(node) or node.has(Trait.LOOKUP)):
            endless |= _is_endless(node)
            if isinstance(node, Batch) and node.cardinality() >= 0 and not endless:
                block *= node.sizes[0]
            elif not node.has(Trait.ONE_TO_ONE):
                block = 1
            inputs = (
                self._near_sources(n, count, endless=endless, block=block) for n in node.inputs
            )
            return node.over(*inputs)
        return AutoShard(inputs=(node,), workers=1, index=0, block=block, origin=node.origin)

    def _favours_rows(self, plan: Node, count: int) -> bool:
        """Whether a source is too small for even shares, so that some would come round sooner."""
        for reader in _readers(plan):
            if paths := listed_files(reader):
                is_tiny = sum(self._sizes.of(reader, paths)) < _FEW_ROWS_BYTES * count
                return is_tiny and not self._deals_evenly(reader, paths, count)
        source = next(n for n in walk(plan) if n.has(Trait.LOOKUP) or not n.inputs)
        rows = source.cardinality()
        if find(source, Trait.PER_EPOCH):  # each row falls to each share equally often
            return 0 <= rows < count
        return 0 <= rows < _LEAST_SHARE_ROWS * count and rows % count > 0

    def _cut(self, request: AutoShard, of_rank: Policy, count: int, endless: bool) -> _Cut:
        """A rank's share stays what it is without copies, so ranks need not agree on `count`."""
        if of_rank not in (Policy.FILE, Policy.BLOCK):
            return _by_rows(request, count, of_rank if of_rank is Policy.DATA else None)
        ranks, readers = request.workers, list(_readers(request))
        lists = [node for node in walk(request) if node.has(Trait.LISTS_FILES)]
        files = min((node.cardinality() // ranks for node in lists), default=count)
        is_free = self._policy is Policy.AUTO
        can_cut = len(readers) == len(lists) > 0 and all(map(listed_files, readers))
        if of_rank is Policy.FILE:
            if files >= count and not (can_cut and is_free and (endless or ranks == 1)):
                return _Cut(Policy.FILE)
            if not (can_cut and is_free):
                instead = Policy.DATA if is_free and ranks == 1 else Policy.FILE
                return _Cut(instead, _Fit.POOR, _only(files, "file"))
        elif files >= count or not can_cut:
            return _Cut(Policy.BLOCK)
        own = slice(request.index, None, ranks) if of_rank is Policy.FILE else slice(None)
        shares = [(reader, listed_files(reader)[own]) for reader in readers]
        if of_rank is Policy.FILE and all(self._deals_evenly(*each, count) for each in shares):
            return _Cut(Policy.FILE)
        parts = max(self._sizes.parts(*each) for each in shares)
        parts //= ranks if of_rank is Policy.BLOCK else 1
        has_blocks = parts >= max(count, 2 * max(len(paths) for _, paths in shares))
        size = max(sum(self._sizes.of(*each)) for each in shares)
        if size <= _MANIFEST_BYTES and any(map(_is_users, walk(self._plan))):
            parts = max(parts, size // _MANIFEST_PART_BYTES)
        fit = _Fit.GOOD if has_blocks else _Fit.FAIR if parts >= count else _Fit.POOR
        why = "more would not get equal shares of whole files" if fit else _only(parts, "part")
        if of_rank is Policy.FILE and ranks > 1:
            return _Cut(Policy.FILE, fit, why, by_blocks=True)
        is_small = of_rank is Policy.FILE and size < _LEAST_SHARE_BYTES * count
        is_plain = isinstance(request.input, Read)
        return _Cut(Policy.DATA if is_small and is_plain else Policy.BLOCK, fit, why)

    def _deals_evenly(self, reader: Read, paths: Sequence[str], count: int) -> bool:
        if len(paths) < count or find(reader, Trait.PER_EPOCH):  # then shares take turns
            return len(paths) >= count
        sizes = self._sizes.of(reader, paths)
        shares = [sum(sizes[index::count]) for index in range(count)]
        return max(shares) <= _EVEN * min(shares)


def _by_rows(request: AutoShard, count: int, policy: Policy | None) -> _Cut:
    shard = Shard(inputs=request.inputs, count=2, index=0, automatic=True, block=request.block)
    shard = element_shards(SHARD_PUSHDOWN.apply(shard))[0]
    if policy is not None and (repeated := next(filter(_is_users, walk(shard)), None)):
        why = f"each would run '{repeated.label}' on all elements"
        return _Cut(
            policy, _Fit.POOR, why, fix=SHARD_EARLIER if isinstance(repeated, Calls) else None
        )
    if policy is not None and find(shard, Trait.READS_FILES):
        fit = _Fit.FAIR if count <= _MOST_REREADING else _Fit.POOR
        return _Cut(policy, fit, "each must read all the files")
    if 0 <= (rows := request.input.cardinality()) <= (count - 1) * request.workers * request.block:
        parts = -(-rows // (request.workers * request.block))
        return _Cut(policy, _Fit.POOR, _only(parts, "part"))
    return _Cut(policy)


def _only(count: int, noun: str) -> str:
    return f"the data has only {count} {noun}{'s' * (count != 1)}"


def _readers(plan: Node) -> Iterator[Read]:
    return (node for node in walk(plan) if isinstance(node, Read))


def _is_endless(node: Node) -> bool:
    return isinstance(node, Repeat) and node.count is None


def _sees_everything(node: Node) -> bool:
    is_keyed = isinstance(node, Call) and node.key_of is not None
    return node.has(Trait.POSITIONAL) or node.title == "group_by_window" or is_keyed


def _is_users(node: Node) -> bool:
    return isinstance(node, Calls) or node.has(Trait.STREAMS | Trait.EXPANDS)
