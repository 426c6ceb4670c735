"""cache in memory, and what it has in common with the caches on disk."""

import traceback
from collections.abc import Sequence
from dataclasses import field
from functools import cached_property
from typing import Any

from aiodata.arguments import NO_EFFECT
from aiodata.elements.structure import detach
from aiodata.engine.core.context import Context
from aiodata.engine.core.resharding import Resharder, reshards
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Chunks, Stage, runs
from aiodata.engine.failures import Failure
from aiodata.engine.stages.passing import IgnoreErrors
from aiodata.errors import DataLossError
from aiodata.log import advise
from aiodata.plan.functions import Function
from aiodata.plan.node import Node, State, Trait, find, rewrite, walk
from aiodata.plan.nodes.calls import Calls
from aiodata.plan.nodes.shard import Shard, shard_identity

_BAD_DATA = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


class FillingStage(Stage):
    """Reads its input for passes to come, which may treat failures in another way."""

    met_failures = False  # that a later stage ignored
    may_keep = True  # False after a failure that might not happen again

    def input_context(self) -> Context:
        context = super().input_context()
        handlers = (self._note_failure, *context.handlers) if context.handlers else ()
        # What is cached must not depend on the epoch in which a worker happened to fill it.
        return context.but(
            epoch=0, handlers=handlers, on_missing=(self._note_missing, *context.on_missing)
        )

    def build_inputs(self, nodes: Sequence[Node]) -> list[Stage]:
        return super().build_inputs([rewrite(node, self._overhearing) for node in nodes])

    def _overhearing(self, node: Node) -> Node | None:
        """Failures that are ignored before the cache do not reach its handler."""
        if not isinstance(node, IgnoreErrors):
            return None

        def on_error(failure: Failure) -> Any:
            self._judge(failure)
            return node.on_error and node.on_error.given(failure)

        return node.changed(on_error=Function.of("on_error", on_error))

    def _note_missing(self) -> None:
        self.met_failures = True

    async def _note_failure(self, failure: Failure) -> bool:
        self._note_missing()
        self._judge(failure)
        return False

    def _judge(self, failure: Failure) -> None:
        error = failure.error
        lasts = _shows_bad_data(error) and failure.stage not in self._service_calls
        if self.may_keep and not (lasts or isinstance(error, DataLossError)):
            self.may_keep = False
            self._passing = f"{type(error).__name__} in stage '{failure.stage}'"

    @cached_property
    def _service_calls(self) -> set[str]:
        """The stages that seem to call a service, whose bad day can show as any exception."""
        return {
            call.label
            for node in walk(self.node)
            if isinstance(node, Calls)
            for call in node.members()
            if call.is_async or call.has_attempts or call.resource is not None
        }

    def say_why_not_kept(self) -> None:
        advise(
            f"{self.node.place} does not keep this pass, as the {self._passing} might not happen "
            "again. To keep it all the same, catch that error inside the function and filter"
        )

    def serves_past_failures(self) -> None:
        """The failures are not reported again, yet a cache filled from this one lacks the same."""
        for tell in self.context.on_missing:
            tell()


def _shows_bad_data(error: Exception) -> bool:
    if not isinstance(error, OSError):
        return isinstance(error, _BAD_DATA)
    # Pillow reports a damaged image as an OSError without a number.
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    homes = (type(error).__module__, *modules[-1:])
    return error.errno is None and any(str(home).startswith("PIL") for home in homes)


class Cache(Node):
    kind = "cache"
    declares = Trait.SELECTS | Trait.UNTRACKABLE | Trait.KEEPS_GAPS
    # Finished passes. Workers in one process share this node, and each has its own elements.
    passes: dict[Any, Chunk] = field(default_factory=dict, metadata=NO_EFFECT)

    def cardinality(self) -> int:
        return self.input.cardinality()


@runs(Cache)
class _CacheStage(FillingStage):
    node: Cache

    def __init__(self, node: Cache, context: Context) -> None:
        # Another policy gives the worker other elements.
        shards = (n for n in walk(node) if isinstance(n, Shard) and n.count > 1)
        policy = tuple((type(n), n.of_files) for n in shards)
        # A pass that ignored errors may lack elements, so it is not shown to one that does not.
        self.identity = (shard_identity(node), policy, bool(context.handlers))
        state = context.state(node)
        self.treatment = context.treatment_of_failures
        self.met_failures = bool(state and context.handlers)  # perhaps, before the checkpoint
        flawless = node.passes.get((self.identity, None))
        alike = node.passes.get((self.identity, self.treatment))
        stored = None if state else alike if flawless is None else flawless
        self.items: Chunk = list(state.get("items", ())) if stored is None else stored
        self.is_stored = stored is not None
        self.position: int = state.get("position", 0)
        self.whole: bool = state.get("whole", stored is not None)
        self.keeps: bool = state.get("keeps", True)  # a pass that was dealt anew is not a share
        super().__init__(node, context, inputs=() if self.whole else None)
        self.is_source = self.whole
        self._reads_once = find(node, Trait.ONE_SHOT) is not None  # no pass could do better
        if self.is_stored and flawless is None:
            self.serves_past_failures()

    async def generate(self) -> Chunks:
        while not self.whole and (chunk := await self.pull(self.want)):
            if self.keeps:
                self.items += map(detach, chunk)
                self.position = len(self.items)
            yield chunk
        if self.keeps and not (self.may_keep or self._reads_once):
            self.say_why_not_kept()
        elif self.keeps and not self.cut_short and not self.is_stored:
            treatment = self.treatment if self.met_failures else None
            self.node.passes[self.identity, treatment] = self.items
        while chunk := self.items[self.position : self.position + self.want]:
            self.position += len(chunk)
            yield list(map(detach, chunk))

    def state(self, snapshot: Snapshot) -> State:
        snapshot.check(self)
        if self.whole:
            snapshot.ended.append(self.node.input.key)
        keeps = self.keeps and self.may_keep
        return {
            "items": list(self.items),
            "position": self.position,
            "whole": self.whole,
            "keeps": keeps,
        }


@reshards(Cache)
def _reshard_cache(node: Cache, resharder: Resharder) -> None:
    unread = resharder.share_held(node, lambda old: old["items"][old["position"] :])
    resharder.new.hold_at(node.key, unread)
    resharder.new.states[node.key] = {
        "items": [],
        "position": 0,
        "whole": False,
        "keeps": False,
    }
    resharder.visit(node.input)
