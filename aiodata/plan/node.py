"""The node type, the properties that rules, sharding and resume consult, and walks over a plan."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import MISSING, FrozenInstanceError, dataclass, field
from enum import IntFlag, auto
from functools import cache, cached_property
from typing import Any, ClassVar, Protocol, Self, TypeVar, dataclass_transform

from aiodata.arguments import NO_EFFECT
from aiodata.errors import AiodataError, CheckpointError
from aiodata.log import user_line
from aiodata.options import Options

INFINITE = -1
UNKNOWN = -2
LIVE_SOURCE = "is a live source: only this worker receives its elements, so do not shard it"

State = dict[str, Any]
_N = TypeVar("_N")


class Trait(IntFlag):
    NONE = 0
    ONE_TO_ONE = auto()  # one output for each input, in order
    STATELESS = auto()  # an output follows from its input alone, so other inputs may be left out
    LOOKUP = auto()  # turns positions into the elements of a random-access source
    SELECTS = auto()  # its outputs are its inputs, unchanged
    POSITIONAL = auto()  # the result depends on where an element stands in the sequence
    READS_VALUES = auto()  # which elements it gives, or their order, depends on their values
    EXPANDS = auto()  # may give several outputs for one input
    GROUPS_BY_KEY = auto()  # collects the elements that the user says belong together
    SHUFFLES = auto()  # changes only the order
    PER_EPOCH = auto()  # the sequence changes with the epoch
    KEEPS_GAPS = auto()  # leaves the place of an ignored failure open for a later stage
    COUNTS_FAILURES = auto()  # an ignored failure above it uses up a position
    LISTS_FILES = auto()
    READS_FILES = auto()
    STREAMS = auto()  # runs a user's iterator, which may be quiet or endless
    SELF_CONTAINED = auto()  # runs none of the user's code, and brings in none of their objects
    ONE_SHOT = auto()  # what is read and not delivered is gone
    LIVE = auto()  # only this worker receives these elements
    ACKNOWLEDGES = auto()  # its source is told when each element is finished
    COMMITS = auto()  # its source is told when a checkpoint past each element is committed
    SHARDS_ITSELF = auto()  # a source that can read just one worker's share
    UNTRACKABLE = auto()  # cannot tell which inputs an output was made from
    CONCURRENT = auto()  # works ahead of its consumer, into a buffer of its own
    PACED = auto()  # when an element is delivered matters, so nothing may read it ahead
    MAKES_COLUMNS = auto()  # can give blocks of columns in place of lists of rows
    PASSES_COLUMNS = auto()  # chooses rows without making them, so also from such blocks
    IGNORES_ERRORS = auto()
    WORKER_SHARD = auto()  # placed by auto_shard: above it, all workers see the same sequence
    REDEALT = auto()  # a resume may give it other weights, datasets or shards
    VIRTUAL_SHARDS = auto()  # its shards stay the same on any number of workers
    NOOP = auto()  # changes nothing at all
    TRANSPARENT = auto()  # passes the sequence on as it is, so a checkpoint does not know of it


def argument(shown_as: str = "", *, default: Any = MISSING) -> Any:
    """A field that is one of the node's `arguments`, under its own name unless another is given."""
    return field(default=default, metadata={"arguments": shown_as})


def tuning(shown_as: str = "", *, default: Any = MISSING) -> Any:
    """The same for the node's `tuning`."""
    return field(default=default, metadata={"tuning": shown_as})


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(field, argument, tuning)
)
class _Frozen:
    """Each subclass is a frozen dataclass. They share these methods, since generating them for
    each would double the import time."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__
        dataclass(init=False, kw_only=True, eq=False, repr=False, match_args=False)(cls)

    def __init__(self, **given: Any) -> None:
        for name, declared in self.__dataclass_fields__.items():
            if name not in given and declared.default_factory is not MISSING:
                given[name] = declared.default_factory()
        self.__dict__.update(given)
        self.__post_init__()  # type: ignore[attr-defined]

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"cannot assign to {name!r}: use changed()")


class Node(_Frozen):
    """One step of a plan. A subclass declares its properties, and the engine has its stage."""

    kind: ClassVar[str]
    declares: ClassVar[Trait] = Trait.NONE
    checks_contents: ClassVar[bool] = True  # of its `files`, and not only their names
    _known_traits: ClassVar[Trait | None] = None  # each node keeps its own, once asked

    inputs: tuple["Node", ...] = field(default=(), metadata=NO_EFFECT)
    name: str | None = field(default=None, metadata=NO_EFFECT)
    origin: str = field(default_factory=user_line, metadata=NO_EFFECT)
    # Names this node's output in a checkpoint; given when the plan is opened.
    key: int = field(default=-1, metadata=NO_EFFECT)
    # What sharding and the optimizer did here.
    notes: tuple[str, ...] = field(default=(), metadata=NO_EFFECT)
    # Part of another stage, and not shown on its own.
    internal: bool = field(default=False, metadata=NO_EFFECT)
    fused_with_input: bool = field(default=False, metadata=NO_EFFECT)
    # Its reader takes blocks of columns as well as lists.
    columnar: bool = field(default=False, metadata=NO_EFFECT)

    def __post_init__(self) -> None:
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name must be a string, got {self.name!r}")

    def traits(self) -> Trait:
        return self.declares

    def cardinality(self) -> int:
        return self.input.cardinality() if self.has(Trait.ONE_TO_ONE | Trait.SHUFFLES) else UNKNOWN

    def rows(self) -> int | None:
        """The length of every element's first axis, if it is fixed and known."""
        lengths = {node.rows() for node in self.inputs} if self.has(Trait.SELECTS) else set()
        return lengths.pop() if len(lengths) == 1 else None

    def first_name(self) -> str | None:
        """The first element of a list in memory, if it is text or a path and so may name a file."""
        return None

    def arguments(self) -> Mapping[str, Any]:
        """The settings that decide the sequence. A checkpoint only resumes on equal ones."""
        return {shown: getattr(self, name) for shown, name in self._marked("arguments")}

    def tuning(self) -> Mapping[str, Any]:
        """Further settings to show in the plan's text."""
        return {shown: getattr(self, name) for shown, name in self._marked("tuning")}

    @classmethod
    @cache
    def _marked(cls, mark: str) -> list[tuple[str, str]]:
        marked = (each for each in cls.__dataclass_fields__.values() if mark in each.metadata)
        return [(each.metadata[mark] or each.name, each.name) for each in marked]

    def varies(self) -> str | None:
        """Why the sequence differs between workers, and the fix; None if it does not."""
        return LIVE_SOURCE if self.has(Trait.LIVE) else None

    def unordered(self) -> str | None:
        """Why it would not give the same sequence again. Checkpoints record unset seeds."""
        return self.varies()

    def cannot_resume(self) -> str | None:
        """Why this node has no checkpoint, and the fix; None if it has one."""
        return None

    def queue(self) -> Hashable:
        """For a live source: equal for the nodes that take their elements from the same place."""
        return id(self)

    @cached_property
    def depth(self) -> int:
        """The length of the longest chain of nodes that ends here, as the user wrote it."""
        return 1 + max([node.depth for node in self.inputs], default=0)

    @property
    def may_grow(self) -> bool:
        """Whether a resume may give it more input, also after it has ended."""
        return not self.has(Trait.UNTRACKABLE) and any(node.may_grow for node in self.inputs)

    def configured(self, options: Options) -> "Node":
        """This node with the settings that it leaves to the options filled in."""
        return self

    def in_step(self) -> "Node":
        """This node, made to keep the order and never to wait for more input before it gives."""
        return self

    def in_worker(self) -> "Node":
        """This node, for a process that does nothing but run the pipeline."""
        return self

    def indexed(self) -> "Node":
        """The same elements, from readers that go by position where they can. It may block."""
        return self.over(*(node.indexed() for node in self.inputs))

    def files(self) -> tuple[tuple[str, ...], Mapping[str, Any] | None]:
        """The paths that a checkpoint must find unchanged, and their storage options."""
        return (), None

    def worker_shares(self) -> set[tuple[int, int]]:
        """Each number of workers, with this one's index, that it was told to share among."""
        return set()

    def epochs(self) -> int:
        """How many epochs one pass over this node uses up."""
        return max((node.epochs() for node in self.inputs), default=1)

    @property
    def is_parallel(self) -> bool:
        """Whether it works on several elements at once, or away from the loop."""
        return False

    @property
    def input(self) -> "Node":
        return self.inputs[0]

    @property
    def title(self) -> str:
        """The call that made this node."""
        return self.kind

    @property
    def label(self) -> str:
        subject = self.subject()
        return self.name or (f"{self.title}({subject})" if subject else self.title)

    def subject(self) -> str | None:
        """The name of the user's function or class, to show in the label."""
        return None

    @property
    def place(self) -> str:
        return f"stage '{self.label}' (created at {self.origin})"

    def parts(self) -> tuple["Node", ...]:
        """The user's own stages that this node runs, first to last."""
        return (self,)

    def has(self, traits: Trait) -> bool:
        """Whether the node has any of the traits."""
        if (own := self._known_traits) is None:
            own = self.__dict__["_known_traits"] = self.traits()
        return int.__and__(own, traits) != 0  # a flag's own & is ten times slower

    def changed(self, **fields: Any) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, _known_traits=None, **fields)
        return copy

    def over(self, *inputs: "Node") -> Self:
        return self.changed(inputs=inputs)

    def noting(self, *notes: str) -> Self:
        return self.changed(notes=tuple(dict.fromkeys((*self.notes, *notes))))


class Pass(Protocol):
    """What a node may know of the pass that runs it."""

    epoch: int
    held_back: int  # how many epochs a later split has taken off that, to keep its members
    path: tuple[int, ...]  # which inner dataset this is; empty at the top
    nodes: dict[int, Node]  # the user's plan by key, before the optimizer

    @property
    def entropy(self) -> dict[Any, int]:
        """The seeds of unseeded stages."""

    @property
    def tracking(self) -> bool:
        """Whether a source waits to hear that its elements are finished."""

    def state(self, node: Node) -> State:
        """The node's own saved state; empty on a fresh start."""


def regrouped_cardinality(node: Node) -> int:
    """Of groups whose sizes depend on the elements of `node`."""
    size = node.cardinality()
    return size if size in (0, INFINITE) else UNKNOWN


def total_cardinality(nodes: Iterable[Node]) -> int:
    sizes = [node.cardinality() for node in nodes]
    return INFINITE if INFINITE in sizes else UNKNOWN if UNKNOWN in sizes else sum(sizes)


class HasPlan:
    """What the engine knows of a `Dataset`."""

    _node: Node


# Rewriting a plan recurses, so a chain of stages has a limit.
_MOST_STAGES = 500
_FRAMES_A_STAGE = 14
_SPARE_FRAMES = 500  # for the program around the pipeline, and for the user's functions


def walk(plan: Node) -> Iterator[Node]:
    """Every node, each before its inputs."""
    stack = [plan]
    while stack:
        node = stack.pop()
        yield node
        stack += node.inputs[::-1]


def find(plan: Node, traits: Trait) -> Node | None:
    for node in walk(plan):
        if node.has(traits):
            return node
    return None


def of_kind(plan: Node, kind: type[_N]) -> list[_N]:
    return [node for node in walk(plan) if isinstance(node, kind)]


def is_self_contained(plan: Node) -> bool:
    """Whether reading it early runs none of the user's code."""
    return all(node.has(Trait.SELF_CONTAINED) for node in walk(plan))


def rewrite(plan: Node, change: Callable[[Node], Node | None]) -> Node:
    """Applies `change` to every node, sources first. None leaves a node as it is."""
    if len(plan.inputs) == 1:  # most nodes, and every rule passes each of them
        inputs: tuple[Node, ...] = (rewrite(plan.inputs[0], change),)
    else:
        inputs = tuple([rewrite(node, change) for node in plan.inputs])
    if inputs != plan.inputs:
        plan = plan.over(*inputs)
    return change(plan) or plan


def first_varying(plan: Node) -> str | None:
    """Says which stage makes the sequence differ between workers, if one does."""
    return next((f"{node.place} {why}" for node in walk(plan) if (why := node.varies())), None)


def past_transparent(node: Node) -> Node:
    while node.has(Trait.TRANSPARENT):
        node = node.input
    return node


def refuse_unresumable(nodes: dict[int, Node]) -> None:
    for node in nodes.values():
        if reason := node.cannot_resume():
            raise CheckpointError(f"{node.place} cannot be resumed: {reason}")


def make_room(depth: int) -> None:
    """Raises Python's recursion limit, if a chain of this many stages would reach it."""
    needed = _SPARE_FRAMES + _FRAMES_A_STAGE * depth
    if needed <= sys.getrecursionlimit():
        return
    if depth > _MOST_STAGES:
        raise AiodataError(
            f"a pipeline may have {_MOST_STAGES} stages in a row, those of inner datasets "
            "included, and this one has more. Join neighbouring functions into one"
        )
    sys.setrecursionlimit(needed)
