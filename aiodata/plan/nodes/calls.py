"""The nodes that call a function for each element: map, filter, interleave and flat_map."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any, ClassVar

from aiodata.arguments import AUTOTUNE, NO_EFFECT, shown
from aiodata.options import Options
from aiodata.plan.attempts import RateLimit, Retry
from aiodata.plan.functions import Function
from aiodata.plan.node import UNKNOWN, Node, Trait, argument
from aiodata.plan.nodes.passing import NOOP

_UNORDERED = "has deterministic=False, so its order differs between workers; let it keep the order"


class Reorderable(Node):
    """May overlap its calls, and give up their order."""

    calls: int | None = field(default=None, metadata=NO_EFFECT)
    deterministic: bool | None = field(default=None, metadata=NO_EFFECT)

    def configured(self, options: Options) -> Node:
        wish = options.deterministic if self.deterministic is None else self.deterministic
        order = False if wish is False and (self.calls or self.is_parallel) else None
        return self if order is self.deterministic else self.changed(deterministic=order)

    def in_step(self) -> Node:
        return self.changed(deterministic=None)

    def varies(self) -> str | None:
        is_unordered = self.deterministic is False and (self.calls or self.is_parallel)
        return _UNORDERED if is_unordered else None


class Calls(Reorderable):
    """Runs each element through one or more functions."""

    # "thread", or the workers of another process or machine.
    executor: object = field(default=None, metadata=NO_EFFECT)
    window: int | None = field(default=None, metadata=NO_EFFECT)
    # A rule, not the user, made it parallel.
    starts_inline: bool = field(default=False, metadata=NO_EFFECT)
    # A batch follows, so workers may send their results stacked.
    stacks: bool = field(default=False, metadata=NO_EFFECT)

    def members(self) -> Sequence["Call"]:
        raise NotImplementedError

    def execution(self) -> dict[str, Any]:
        """The settings that two stages must share to become one."""
        names = ("calls", "executor", "window", "deterministic")
        return {name: getattr(self, name) for name in names}

    @property
    def is_parallel(self) -> bool:
        return self.calls is not None or self.executor is not None

    @property
    def is_async(self) -> bool:
        return all(call.fn.is_async for call in self.members())

    @property
    def has_attempts(self) -> bool:
        return any(call.retry or call.timeout or call.limits for call in self.members())

    @property
    def has_key_or_resource(self) -> bool:
        return any(call.key_of or call.resource is not None for call in self.members())

    @property
    def stands_alone(self) -> bool:
        """Whether it has settings that a fused stage would apply to other functions too."""
        return self.has_attempts or self.has_key_or_resource

    @property
    def runs_as_tasks(self) -> bool:
        return self.has_attempts or (self.is_async and self.executor is None)

    @property
    def is_adaptive(self) -> bool:
        left_open = self.calls == AUTOTUNE and self.executor is None and self.window is None
        return left_open and not (self.runs_as_tasks or self.members()[0].key_of)

    def traits(self) -> Trait:
        members = self.members()
        filters = [call.is_filter for call in members]
        traits = self.declares
        traits |= Trait.READS_VALUES if any(filters) else Trait.ONE_TO_ONE | Trait.KEEPS_GAPS
        if all(filters):
            traits |= Trait.SELECTS
        if all(call.fn.stateless for call in members):
            traits |= Trait.STATELESS
        if self.is_parallel and not self.is_adaptive:
            traits |= Trait.CONCURRENT
        return traits & ~Trait.KEEPS_GAPS if self.deterministic is False else traits


class Call(Calls):
    is_filter: ClassVar[bool] = False

    fn: Function
    retry: Retry | None = field(default=None, metadata=NO_EFFECT)
    timeout: float | None = None
    key_of: Function | None = field(default=None, metadata=NO_EFFECT)
    limits: tuple[RateLimit, ...] = field(default=(), metadata=NO_EFFECT)
    resource: Callable[[], Any] | None = None

    def members(self) -> Sequence["Call"]:
        return (self,)

    def subject(self) -> str | None:
        return self.fn.name

    def tuning(self) -> Mapping[str, Any]:
        return {
            "fn": self.fn.name,
            "num_parallel_calls": shown(self.calls),
            "deterministic": self.deterministic,
            "executor": self.executor,
            "window": self.window,
            "retries": self.retry.retries if self.retry else None,
            "timeout": self.timeout,
            "key": self.key_of and str(self.key_of),
            "limits": list(self.limits) or None,
            "resource": self.resource and str(Function.of("resource", self.resource)),
        }


class Map(Call):
    kind = "map"

    @property
    def is_identity(self) -> bool:
        # With parallel calls or attempts, `lambda c: c` is the way to await elements.
        return self.fn.is_identity and not (self.is_parallel or self.stands_alone)

    def traits(self) -> Trait:
        return NOOP if self.is_identity else super().traits()


class Filter(Call):
    kind = "filter"
    is_filter = True


class Fused(Calls):
    kind = "fused"
    fused: tuple[Call, ...]

    def members(self) -> Sequence[Call]:
        return self.fused

    def parts(self) -> tuple[Node, ...]:
        return tuple(call.changed(**self.execution()) for call in self.fused)

    @property
    def label(self) -> str:
        return " + ".join(call.label for call in self.fused)


class Interleave(Reorderable):
    kind = "interleave"
    declares = Trait.READS_VALUES | Trait.EXPANDS
    fn: Function
    cycle_length: int = argument(default=1)
    block_length: int = argument(default=sys.maxsize)
    prefetches_inputs: bool = field(default=False, metadata=NO_EFFECT)

    def subject(self) -> str | None:
        return self.fn.name

    def cardinality(self) -> int:
        return 0 if self.input.cardinality() == 0 else UNKNOWN

    def tuning(self) -> Mapping[str, Any]:
        return {
            "fn": self.fn.name,
            "num_parallel_calls": shown(self.calls),
            "deterministic": self.deterministic,
            "prefetched_inputs": self.prefetches_inputs or None,
        }


class FlatMap(Interleave):
    kind = "flat_map"

    def arguments(self) -> Mapping[str, Any]:
        return {}
