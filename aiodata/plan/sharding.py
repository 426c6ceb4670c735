"""auto_shard: turns each request into shards, by the policy in the options."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from aiodata.arguments import NO_EFFECT
from aiodata.errors import DataLossError, ShardingError
from aiodata.options import AutoShardPolicy as Policy
from aiodata.options import Options
from aiodata.plan.launcher import current_workers
from aiodata.plan.node import (
    UNKNOWN,
    Node,
    Trait,
    find,
    first_varying,
    of_kind,
    rewrite,
    tuning,
    walk,
)
from aiodata.plan.nodes.calls import Interleave
from aiodata.plan.nodes.passing import DeclaredLength, Relay
from aiodata.plan.nodes.shard import (
    BlockShard,
    Even,
    PermutesBlocks,
    Shard,
    SourceShard,
    VirtualShards,
    element_shards,
    why_no_blocks,
)
from aiodata.plan.random_access import Fetching

_LOOKS_LIKE_A_FILE = r"\S*[/\\]|\S+\.[A-Za-z]\S*$"


@dataclass(eq=False, repr=False)
class FilePlacement:
    """Puts `shard` before each stage that opens file names, and notes what AUTO must know."""

    shard: Shard
    takes_lists: bool = False  # whether a plain list of text before an interleave counts too
    positional: list[Node] = field(default_factory=list)  # stages that now apply per worker
    counts: list[int] = field(default_factory=list)  # the names that reach each shard

    def place(self, node: Node) -> Node:
        if _gives_names(node):
            return self._shard_names(node)
        is_listed = self.takes_lists and (isinstance(node, Fetching) or _listed_name(node))
        if node.has(Trait.READS_FILES) or is_listed:
            return node.over(self._shard_names(node.input))
        if not node.inputs or node.has(Trait.LOOKUP):
            raise ShardingError(
                f"the FILE policy needs files in every branch, but {node.place} has 0 files for "
                f"{self.shard.count} workers. Use the AUTO or DATA policy"
            )
        if node.has(Trait.POSITIONAL):
            self.positional.append(node)
        if isinstance(node, DeclaredLength):  # It is not true of one worker's files.
            return self.place(node.input)
        return node.over(*map(self.place, node.inputs))

    def _shard_names(self, names: Node) -> Node:
        if (reason := first_varying(names)) is None:
            self.counts.append(names.cardinality())
            return self.shard.over(names)
        # Each worker may shuffle its own names in its own way, as long as it keeps all of them.
        permutes = names.has(Trait.LOOKUP) and names.varies()  # so it picks other names for a share
        if names.has(Trait.POSITIONAL | Trait.LIVE) or permutes or not names.inputs:
            raise ShardingError(f"cannot shard the file names before {names.place}: {reason}")
        return names.over(*map(self._shard_names, names.inputs))

    def too_few(self) -> int | None:
        return next((count for count in self.counts if 0 <= count < self.shard.count), None)

    def obstacle(self) -> str | None:
        """Why this placement might not give every record exactly once."""
        if self.positional:
            return f"'{self.positional[0].label}' depends on position"
        if (count := self.too_few()) is not None:
            return f"{count} files are too few for {self.shard.count} workers"
        return "the number of files is not known" if UNKNOWN in self.counts else None


def _gives_names(node: Node) -> bool:
    if node.has(Trait.LISTS_FILES):
        return True
    return node.has(Trait.SELECTS) and all(map(_gives_names, node.inputs))


def _listed_name(node: Node) -> str:
    """For the first interleave after a plain list of text, the list's first item. Else ""."""
    if not isinstance(node, Interleave) or find(node.input, Trait.LISTS_FILES | Trait.READS_FILES):
        return ""
    before = () if of_kind(node.input, Interleave) else walk(node.input)
    return next(filter(None, (each.first_name() for each in before)), "")


def opener_of_unlisted_files(plan: Node) -> Node | None:
    """A stage that seems to open files from a plain list of names, which AUTO leaves whole."""
    openers = of_kind(plan, Interleave)
    return next((n for n in openers if re.match(_LOOKS_LIKE_A_FILE, _listed_name(n)[:1000])), None)


class BlockPlacement(FilePlacement):
    """Shards each reader by blocks. Files that a function opens can only be dealt out whole."""

    def place(self, node: Node) -> Node:
        if not isinstance(node, PermutesBlocks) and not node.has(Trait.READS_FILES):
            if not find(node, Trait.READS_FILES | Trait.LISTS_FILES):
                raise ShardingError(
                    f"the BLOCK policy needs files in every branch, but {node.place} reads none. "
                    "Use the AUTO or DATA policy"
                )
            return super().place(node)
        reader = node.input if isinstance(node, PermutesBlocks) else node
        if reason := why_no_blocks(reader) or first_varying(node):
            raise ShardingError(f"cannot deal out the blocks of {reader.place}: {reason}")
        return BlockShard(**vars(self.shard)).over(node)


class AutoShard(Node):
    """A request, which stays in the plan until it is opened, so that later options count."""

    kind = "auto_shard"
    workers: int = tuning("num_workers")
    index: int = tuning()
    even: Even = tuning(default=None)
    virtual_shards: int | None = tuning(default=None)
    asks_launcher: bool = field(default=False, metadata=NO_EFFECT)
    # `distribute` sets these: a policy of its own, and the fields of `Shard` that have these names.
    policy: Policy | None = None
    copies: int = 1
    block: int = 1

    def worker_shares(self) -> set[tuple[int, int]]:
        return {(self.workers, self.index)}

    def configured(self, options: Options) -> Node:
        """A script often builds its pipeline before its launcher or process group is set up."""
        if not self.asks_launcher:
            return self
        workers, index = current_workers((self.workers, self.index))
        return self.changed(workers=workers, index=index, asks_launcher=False)


def _is_hint(node: Node) -> TypeGuard[Shard]:
    return isinstance(node, Shard) and node.is_hint


@dataclass(eq=False, repr=False)
class Sharder:
    policy: Policy
    saved: Sequence[int] | None = None  # what a checkpoint's pass used, for each request in turn
    chosen: list[int] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # of pipelines that are right, but slow

    def apply(self, plan: Node) -> Node:
        for node in walk(plan):
            if isinstance(node, Shard) and node.count > 1 and (reason := first_varying(node.input)):
                raise ShardingError(f"{node.place} would lose and repeat elements: {reason}")
            if isinstance(node, AutoShard) and requests(node.input):
                raise ShardingError(
                    f"{node.place} comes after another auto_shard, so elements would be lost"
                )
        return with_requests(plan, self._place)

    def _place(self, request: AutoShard) -> Node:
        count, workers = request.virtual_shards, request.workers
        if count is None or self.policy is Policy.OFF:
            return self._place_one(request)
        if count % workers:
            raise ShardingError(
                f"{request.place} has {count} virtual shards, which {workers} workers cannot "
                "share equally. Use a number of workers that divides it"
            )
        return VirtualShards(
            inputs=(self._place_one(request.changed(workers=count)),),
            count=count,
            workers=workers,
            index=request.index,
            origin=request.origin,
        )

    def _place_one(self, request: AutoShard) -> Node:
        turn = len(self.chosen)
        policy = self.policy if request.policy is None else request.policy
        if self.saved and turn < len(self.saved):
            policy = Policy(self.saved[turn])
        advised = len(self.advice)
        try:
            policy, plan = self._by_policy(request, policy)
        except ShardingError:
            if request.workers > 1:
                raise
            plan = rewrite(request.input, lambda node: node.input if _is_hint(node) else None)
            policy = Policy.OFF
        self.chosen.append(int(policy))
        if request.workers == 1:
            # Its shards keep everything. They stay, so that more workers can resume from it.
            del self.advice[advised:]
            return plan.noting("auto_shard: one worker")
        for node in of_kind(request.input, Shard) if policy is not Policy.OFF else ():
            if (node.count, node.index) == (request.workers, request.index):
                raise ShardingError(
                    f"{node.place} has already picked this worker's share, and {request.place} "
                    "would divide that again. Keep one of the two, or use split to take a part"
                )
        return plan

    def _by_policy(self, request: AutoShard, policy: Policy) -> tuple[Policy, Node]:
        if policy is Policy.OFF:
            return policy, request.input.noting("auto_shard: OFF")
        if policy is not Policy.HINT and find(request, Trait.SHARDS_ITSELF):
            shard = _shard(request, "the source reads its own share", of_files=True)
            try:
                return policy, _at_sources(request.input, SourceShard(**vars(shard)), request.even)
            except ShardingError:
                if find(request, Trait.LIVE):  # no other policy can divide it
                    raise
        if policy is Policy.HINT:
            return policy, _fill_hints(request, request.input)
        if policy in (Policy.FILE, Policy.BLOCK):
            return policy, self._by_files(request, policy)
        if policy is Policy.DATA:
            return policy, _by_data(request.input, _shard(request, "DATA"))
        if of_kind(request, PermutesBlocks):
            policy, note = Policy.BLOCK, "AUTO chose BLOCK, for block_shuffle"
            files: FilePlacement = BlockPlacement(_shard(request, note, of_files=True))
        else:
            note = "AUTO chose FILE, since every branch has a file for each worker"
            policy, files = Policy.FILE, FilePlacement(_shard(request, note, of_files=True))
        try:
            plan = files.place(request.input)
            obstacle = "even= needs equal counts" if request.even else files.obstacle()
        except ShardingError:
            has_files = find(request, Trait.LISTS_FILES | Trait.READS_FILES)
            obstacle = "its file names cannot all be sharded" if has_files else "it reads no files"
        if obstacle is None:
            return policy, plan
        if request.workers > 1 and (opener := opener_of_unlisted_files(request)):
            self.advice.append(
                f"every worker reads all the files that {opener.place} opens, as their names come "
                "from a plain list. Use Dataset.list_files(names), or the FILE policy"
            )
        shard = _shard(request, f"AUTO chose DATA, since {obstacle}")
        return Policy.DATA, _by_data(request.input, shard)

    def _by_files(self, request: AutoShard, policy: Policy) -> Node:
        """Deals out whole files, or their blocks."""
        if request.even and self.saved is None:
            raise ShardingError(
                f"the {policy.name} policy cannot give even={request.even!r}, as "
                f"{policy.name.lower()}s differ in length. Use the AUTO or DATA policy"
            )
        checks = self.saved is None and request.workers > 1
        shard = _shard(request, policy.name, of_files=True, require_non_empty=checks)
        kind = FilePlacement if policy is Policy.FILE else BlockPlacement
        files = kind(shard, takes_lists=True)
        plan = files.place(request.input)
        if (count := files.too_few()) is not None:
            if checks:
                raise shard.too_few(count)
            self.advice.append(
                f"the checkpoint's pass is sharded by file, and has {count} files for "
                f"{request.workers} workers, so some get few elements or none until it ends"
            )
        for placed in of_kind(plan, Shard):
            if placed.of_files:
                _check_same_sequence(placed.input)
        if files.positional and checks:
            self.advice.append(  # as in tf.data, and only where the user chose the policy
                f"under the {policy.name} policy, {files.positional[0].place} applies to each "
                "worker's own elements, not to the whole dataset. The AUTO policy keeps its "
                "meaning"
            )
        return plan

    def check_placed(self, plan: Node) -> None:
        """Called once the shards are in their final places."""
        for shard in of_kind(plan, Shard):
            if shard.count > 1:
                _check_ignored_failures(shard, shard.input, closed_by=None)
        if Policy.DATA not in self.chosen:
            return
        for shard in element_shards(plan):
            if node := next((each for each in walk(shard) if each.is_parallel), None):
                self.advice.append(
                    f"every worker runs {node.place} on all elements, as it comes before the "
                    "shard. Mark its function with aiodata.stateless, or place the shard with "
                    "SHARD_HINT"
                )


def _shard(request: AutoShard, note: str, **settings: Any) -> Shard:
    alone = request.workers == 1
    return Shard(
        count=request.workers,
        index=request.index,
        even=None if settings.get("of_files") else request.even,
        copies=request.copies if request.even else 1,
        block=1 if settings.get("of_files") else request.block,
        automatic=True,
        name=request.name,
        origin=request.origin,
        notes=() if alone else (f"auto_shard: {note}",),
        internal=alone,
        **settings,
    )


def _check_same_sequence(plan: Node) -> None:
    if reason := first_varying(plan):
        raise ShardingError(f"auto_shard would lose and repeat elements: {reason}")


def _by_data(node: Node, shard: Shard) -> Node:
    if isinstance(node, Relay):  # a prefetch should hold only this worker's elements
        return node.over(_by_data(node.input, shard))
    _check_same_sequence(node)
    return shard.over(node)


def _fill_hints(request: AutoShard, node: Node) -> Node:
    if _is_hint(node):
        if second := next(filter(_is_hint, walk(node.input)), None):
            raise ShardingError(
                f"{second.place} and {node.place} both have SHARD_HINT, so elements would be "
                "lost. Keep one on each path"
            )
        _check_same_sequence(node.input)
        shard = _shard(request, "HINT", require_non_empty=node.require_non_empty)
        return shard.changed(inputs=node.inputs, name=node.name, origin=node.origin)
    if not any(map(_is_hint, walk(node))):
        raise ShardingError(
            f"the HINT policy found no shard(SHARD_HINT, SHARD_HINT) up to {node.place}, so "
            "every worker would get all of it. Add one, or use the AUTO policy"
        )
    return node.over(*(_fill_hints(request, each) for each in node.inputs))


def _check_ignored_failures(shard: Shard, node: Node, closed_by: Node | None) -> None:
    """An element that fails on one worker alone must keep its position as far as the shard."""
    if node.has(Trait.IGNORES_ERRORS):
        if (closed_by or shard.even) and node.tuning()["types"] != DataLossError.__name__:
            cause = f"before {closed_by.place}" if closed_by else "under even="
            raise ShardingError(
                f"a failure that {node.place} drops on one worker alone would shift its positions "
                f"{cause}, and {shard.place} would lose and repeat elements. Shard before "
                "ignore_errors"
            )
    elif not node.has(Trait.KEEPS_GAPS):
        closed_by = node
    for each in node.inputs:
        _check_ignored_failures(shard, each, closed_by)


def _at_sources(node: Node, shard: SourceShard, even: Even) -> Node:
    if even or node.has(Trait.POSITIONAL):
        cause = "even= needs equal counts" if even else f"{node.place} must see every element"
        raise ShardingError(
            f"each worker would read its own share of the source, but {cause}. "
            "Put a plain auto_shard() straight after the source"
        )
    if node.has(Trait.SHARDS_ITSELF):
        return shard.over(node)
    if not node.inputs:
        raise ShardingError(f"{node.place} cannot read one share. Shard each source by itself")
    return node.over(*(_at_sources(each, shard, even) for each in node.inputs))


# For adapters that divide a worker's share further.


def requests(plan: Node) -> list[AutoShard]:
    return of_kind(plan, AutoShard)


def with_requests(plan: Node, change: Callable[[AutoShard], Node]) -> Node:
    """The plan with each request changed, and no longer up to the launcher."""
    return rewrite(
        plan, lambda n: change(n.changed(asks_launcher=False)) if isinstance(n, AutoShard) else None
    )


def after_requests(node: Node) -> Iterator[Node]:
    """The nodes that come after a request, each before its inputs."""
    if not isinstance(node, AutoShard) and requests(node):
        yield node
        for each in node.inputs:
            yield from after_requests(each)


def unsharded_inputs(node: Node) -> list[Node]:
    return [branch for branch in node.inputs if not requests(branch)]
