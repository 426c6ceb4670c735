"""The state of a tree of stages, in terms of the user's plan."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from aiodata.codec import values
from aiodata.elements.structure import detach
from aiodata.engine.stats.meter import Meter
from aiodata.errors import CheckpointError
from aiodata.plan.history import Later
from aiodata.plan.node import Node, State


@dataclass(frozen=True, slots=True)
class Redo:
    """A held element whose call failed. It goes through the stages after key `after` again."""

    after: int
    value: Any


@dataclass(frozen=True, slots=True)
class Unfinished:
    """Stands for the outputs that a snapshot with an ended input still has to give."""

    snapshot: State


@dataclass(frozen=True, slots=True)
class Rewind:
    """An earlier snapshot of a stage, and how many of its outputs to make again and skip."""

    snapshot: State
    skip: int
    fingerprint: int | None = None  # of the last of those


values.register(
    Rewind, "rewind", lambda r: (r.snapshot, r.skip, r.fingerprint), lambda p: Rewind(*p)
)
values.register(Redo, "redo", lambda redo: (redo.after, redo.value), lambda plain: Redo(*plain))
values.register(Unfinished, "unfinished", lambda work: work.snapshot, Unfinished)


def needs_pickle(node: Node, type_name: str) -> CheckpointError:
    return CheckpointError(
        f"{node.place} gives or holds values of type {type_name}, which a checkpoint cannot "
        "store. Use builtins, NumPy values, tensors, dataclasses or named tuples, or pass "
        "allow_pickle=True to both checkpoint() and open()"
    )


class Saveable(Protocol):
    """What a snapshot needs of a stage."""

    meter: Meter
    finished: bool

    @property
    def node(self) -> Node: ...

    def save(self, snapshot: "Snapshot") -> None: ...

    def may_go_on(self) -> bool: ...

    def tree(self) -> Iterable["Saveable"]: ...


class Snapshot:
    """By node key: its own progress, the elements waiting at its output, and whether it ended.

    No key says who held a waiting element, so buffers and fusion may differ on resume.
    """

    def __init__(
        self, plain: State | None = None, *, allow_pickle: bool = False, copies: bool = False
    ) -> None:
        self.plain: State = plain or {"states": {}, "waiting": {}, "ended": []}
        self.states: dict[int, State] = self.plain["states"]
        self.waiting: dict[int, list[Any]] = self.plain["waiting"]
        self.ended: list[int] = self.plain["ended"]
        self.allow_pickle = allow_pickle
        self.copies = copies  # it is kept while the pipeline goes on, which may change elements
        self.blocking_steps: list[Callable[[], object]] = []  # run off the loop, before encoding
        self.deferred: list[Callable[[Snapshot], object]] | None = None  # a list in a mark

    def defer(self, step: Callable[["Snapshot"], object]) -> None:
        """Most marks are never used. So there this step, which must not depend on when it is
        run, waits for `complete`."""
        if self.deferred is None:
            step(self)
        else:
            self.deferred.append(step)

    def complete(self) -> None:
        while self.deferred:
            self.deferred[0](self)
            del self.deferred[0]

    def add(self, stage: Saveable) -> None:
        if stage.finished and not stage.may_go_on():
            self.ended.append(stage.node.key)
            if not self.allow_pickle and any(each.meter.foreign_type for each in stage.tree()):
                stage.save(Snapshot())  # refuses what it would have refused a moment earlier
        else:
            stage.save(self)

    def hold(self, stage: Saveable, elements: Iterable[Any]) -> None:
        """Saves outputs of `stage`. Those nearer the consumer must be saved first."""
        self.check(stage)
        self.hold_at(stage.node.key, elements)

    def hold_at(self, key: int, elements: Iterable[Any]) -> None:
        self.hold_shared(key, map(detach, elements) if self.copies else elements)

    def hold_shared(self, key: int, elements: Iterable[Any]) -> None:
        """`hold_at`, for elements that nothing will change."""
        if held := list(elements):
            self.waiting.setdefault(key, []).extend(held)

    def kept(self, value: Any) -> Any:
        """For a part of a stage's own state that may be changed in place later."""
        if type(value) is Later:
            state: State = {}
            self.defer(lambda _: state.update(value.make()))
            return state
        if self.copies and values.foreign_type(value):  # `detach` would share such objects
            with contextlib.suppress(Exception):  # what cannot be copied cannot be pickled either
                return copy.deepcopy(value)
        return detach(value) if self.copies else value

    @property
    def rewinds(self) -> dict[int, Rewind]:
        """By key: what stands for the state of that node and all above it."""
        found: dict[int, Rewind] = self.plain.get("rewinds", {})
        return found

    def rewind(self, key: int, rewind: Rewind) -> None:
        self.plain.setdefault("rewinds", {})[key] = rewind

    @property
    def unsigned(self) -> set[int]:
        """The keys of the readers whose file names are saved without their signatures."""
        return set(self.plain.get("unsigned", ()))

    def mark_unsigned(self, keys: set[int]) -> None:
        if keys:
            self.plain["unsigned"] = sorted(self.unsigned | keys)

    def part(self, keys: set[int]) -> "Snapshot":
        """The snapshot of the nodes with these keys alone."""
        plain: State = {}
        for name, held in self.plain.items():
            kept = [key for key in held if key in keys]
            plain[name] = {key: held[key] for key in kept} if isinstance(held, dict) else kept
        return Snapshot(plain)

    def merge(self, other: "Snapshot") -> None:
        """Adds an earlier snapshot of the stages further up."""
        self.states.update(other.states)
        self.ended += other.ended
        self.mark_unsigned(other.unsigned)
        self.blocking_steps += other.blocking_steps
        for key, held in other.waiting.items():
            self.hold_shared(key, held)
        for key, rewind in other.rewinds.items():
            self.rewind(key, rewind)

    def check(self, stage: Saveable) -> None:
        """Refuses by type, so that success does not depend on what a buffer holds just now."""
        meter = stage.meter
        if meter.foreign_type and not self.allow_pickle:
            while meter.node and meter.node.internal and len(meter.inputs) == 1:
                (meter,) = meter.inputs.values()
            raise needs_pickle(
                (meter.node or stage.node).parts()[-1], stage.meter.foreign_type or ""
            )

    def nested(self, stage: Saveable, *, even_if_finished: bool = False) -> State:
        """The snapshot of a pass or an inner dataset, to keep inside a node's own state."""
        inner = Snapshot(allow_pickle=self.allow_pickle, copies=self.copies)
        inner.blocking_steps = self.blocking_steps
        inner.deferred = None if self.deferred is None else []
        stage.save(inner) if even_if_finished else inner.add(stage)
        if inner.deferred:
            self.defer(lambda _: inner.complete())
        return inner.plain

    def mentions(self, key: int) -> bool:
        return (
            key in self.waiting or key in self.ended or key in self.rewinds or key in self.unsigned
        )
