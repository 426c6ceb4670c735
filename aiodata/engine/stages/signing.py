"""Keeps the signed URLs that a pipeline makes out of its checkpoints, and makes them again.

A stage that reads files saves the names that it and the stages above it hold without their
secrets. A resume runs the stages above once more, until they have given those names afresh.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any, TypeVar, cast

import numpy as np

from aiodata.elements.structure import children_of, kind_of, rebuild
from aiodata.engine.core.context import Context
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunks, Stage, build, start
from aiodata.engine.failures import Failure
from aiodata.engine.stages.lookup import Items
from aiodata.errors import CheckpointError
from aiodata.plan.node import Node, Trait, is_self_contained, rewrite, walk
from aiodata.urls import redacted, token_digest

_SCHEME_END = 100  # bytes that name a URL show it by then


def with_names(value: Any, change: Callable[[str], str]) -> Any:
    """File names wait in buffers like any other element, so every text is a candidate.

    Only what holds a changed name is copied.
    """
    cls: Any = type(value)
    if isinstance(value, str | os.PathLike) or (cls is bytes and b"://" in value[:_SCHEME_END]):
        old = os.fsdecode(value)
        if (new := change(old)) == old:
            return value
        return os.fsencode(new) if cls is bytes else cls(new)
    if cls is np.ndarray and value.dtype.kind in "OSTU":
        listed = value.tolist()
        changed = with_names(listed, change)
        return value if changed is listed else np.array(changed, value.dtype.kind)
    kind = kind_of(cls)
    if kind == "leaf" and cls is not list:
        return value
    try:
        before = value if cls is list else list(children_of(value, kind))
    except AttributeError:  # a dataclass with a field that was never set
        return value
    after = [with_names(child, change) for child in before]
    if all(map(is_, before, after)):
        return value
    return after if cls is list else rebuild(value, kind, after)


def with_moved_paths(value: Any, moves: dict[str, str]) -> Any:
    return with_names(value, lambda name: moves.get(name, name))


T = TypeVar("T")

MOST_SEARCHED = 1_000_000  # elements; the search must end also where the names do not


def _prefix(reader: Stage) -> str:
    """Readers may lie above each other, and each makes its own names again."""
    return f"aiodata unsigned URL {len(reader.context.path)}/{reader.node.key} "


def has_plain_names(reader: Node) -> bool:
    """Whether its inputs need no waiting and none of the user's code."""
    # The checkpointer finds the URLs in a list of names, and not those in the fields of rows.
    return is_self_contained(names := reader.input) and not any(
        node.has(Trait.READS_FILES) or (isinstance(node, Items) and node.first_name() is None)
        for node in walk(names)
    )


def may_hold_signatures(reader: Stage) -> bool:
    """Beyond those that the whole pipeline lists, which the checkpointer takes out."""
    return bool(reader.context.path) or not has_plain_names(reader.node)


def unsigned(reader: Stage, value: T, snapshot: Snapshot) -> T:
    """`value`, with a stand-in for each signed URL in it."""
    prefix = _prefix(reader)

    def stand_in(name: str) -> str:
        if (public := redacted(name)) != name:
            token = token_digest(name)
            name = prefix + (f"{token} {public}" if token else public)
        if name.startswith(prefix):
            snapshot.mark_unsigned({reader.node.key})
        return name

    return cast("T", with_names(value, stand_in))


def save_unsigned(reader: Stage, save: Callable[[Snapshot], None], snapshot: Snapshot) -> None:
    """Calls `save`, and takes the secrets out of what it saved of the stages above `reader`.

    The reader's own state also holds what it has read, which must stay as it is.
    """
    if not may_hold_signatures(reader):
        save(snapshot)
        return
    part = Snapshot(allow_pickle=snapshot.allow_pickle, copies=snapshot.copies)
    save(part)
    snapshot.states[reader.node.key] = part.states.pop(reader.node.key)
    snapshot.blocking_steps += part.blocking_steps
    snapshot.merge(Snapshot(unsigned(reader, part.plain, snapshot)))


def save_unless_signed(save: Callable[[Snapshot], None], snapshot: Snapshot) -> None:
    """For a stage that has given nothing, and so cannot tell yet whether it reads files.

    Saving nothing makes it start again, which loses nothing either way.
    """
    part = Snapshot(allow_pickle=snapshot.allow_pickle, copies=snapshot.copies)
    save(part)
    if with_names(part.plain, redacted) is part.plain:
        snapshot.merge(part)


class SigningStage(Stage):
    """Finds the names that the checkpoint has stand-ins for, and then starts the real stage."""

    counts_own_output = True  # it shares that stage's meter

    def __init__(self, node: Node, context: Context) -> None:
        super().__init__(node, context, inputs=())
        assert context.saved is not None
        self._saved = context.saved.part({each.key for each in walk(context.nodes[node.key])})
        # What waits at the output is not this stage's to deliver.
        self._saved.waiting.pop(node.key, None)
        # By redacted URL: the stand-ins still to be found, each with the digest of its token.
        self._missing: dict[str, dict[str, str]] = {}
        self._other_tokens: dict[str, set[str]] = defaultdict(set)  # URLs that differ only in that
        self._found: dict[str, str] = {}
        self._failure: Exception | None = None
        self._running: Stage | None = None
        self._has_started = False

    def children(self) -> list[Stage]:
        return [] if self._running is None else [self._running]

    async def generate(self) -> Chunks:
        with_names(self._saved.plain, self._want)
        for plan in _searches(self.context.nodes[self.node.key].input):
            if self._missing:
                await self._search(plan)
                self._accept_fresh_tokens()
        if self._missing:
            raise CheckpointError(
                f"{self.node.place} has still to read {min(self._missing)}. The checkpoint has no "
                "signature for it, and the stages before did not give that URL again. If they "
                "give another each time, sign inside the function of an interleave"
            ) from self._failure
        context = self.context.resuming(with_moved_paths(self._saved.plain, self._found))
        self._running, self._has_started = start(self.node, context), True
        while chunk := await self._running.take(self.want):
            yield chunk

    def _want(self, name: str) -> str:
        if name.startswith(prefix := _prefix(self)):
            token, url = "", name.removeprefix(prefix)
            if url.startswith("~"):
                token, _, url = url.partition(" ")
            self._missing.setdefault(redacted(url), {})[name] = token
        return name

    def _look_at(self, name: str) -> str:
        if (public := redacted(name)) in self._missing and public != name:
            self._other_tokens[public].add(name)
            wanted, token = self._missing[public], token_digest(name)
            for stand_in in [each for each in wanted if wanted[each] in ("", token)]:
                self._found[stand_in] = name
                del wanted[stand_in]
            if not wanted:
                del self._missing[public]
        return name

    def _accept_fresh_tokens(self) -> None:
        """If only one URL has the same address, its token gives access and names nothing."""
        for public, urls in self._other_tokens.items():
            if len(urls) == 1:
                self._found.update(dict.fromkeys(self._missing.pop(public, ()), *urls))

    async def _pass_over(self, failure: Failure) -> bool:
        """The real stages report a failure when they come to it."""
        self._failure = failure.error
        return True

    async def _search(self, plan: Node) -> None:
        self._running = stage = build(plan, self.context.aside(handlers=(self._pass_over,)))
        for _ in range(max(MOST_SEARCHED, plan.cardinality())):
            if not self._missing or not (chunk := await stage.take(1)):
                break
            with_names(chunk, self._look_at)
        await stage.close()

    def save(self, snapshot: Snapshot) -> None:
        if self._running is not None and self._has_started:
            snapshot.add(self._running)
        else:
            snapshot.merge(self._saved)


def _searches(names: Node) -> Iterator[Node]:
    """The plans that may give a held name, the likeliest first.

    It may come from another worker's shard or a later pass, and a filter may yet drop it.
    """
    for node in walk(names):
        if not node.has(Trait.SELECTS):
            yield (unselective := rewrite(node, _without_selection))
            if unselective is not node:
                yield node


def _without_selection(node: Node) -> Node | None:
    """A filter stays, since what it drops may make a later function fail."""
    stays = node.has(Trait.READS_VALUES | Trait.SHUFFLES | Trait.PACED) or len(node.inputs) != 1
    return node.input if node.has(Trait.SELECTS) and not stays else None
