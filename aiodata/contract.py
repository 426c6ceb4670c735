"""Operator, Source and Sink: what to write for a stage, a source or an output of your own."""

from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar, cast

In = TypeVar("In")
Out = TypeVar("Out")

Outputs = Iterable[Out] | AsyncIterator[Out] | Awaitable[Iterable[Out] | None] | None


class MadeFrom(NamedTuple):
    """An output on its way to the engine, with the inputs that it names."""

    output: Any
    inputs: list[Any]
    keep: bool


class LargeState(NamedTuple):
    """For `get_state`. `make(allow_pickle)` gives the state, on a thread, while the stage rests."""

    make: Callable[[bool], Any]


class _Recording:
    _events: dict[str, int] | None = None

    def record(self, event: str, number: int = 1) -> None:
        """Call this to add to the stage's `counts` in `stats()`."""
        if self._events is not None:
            self._events[event] = self._events.get(event, 0) + number


class Operator(_Recording, Generic[In, Out]):
    """A stage with a memory, for `Dataset.through`. Each pass gets a new one.

    Only `process` is required. It and `flush` yield their outputs or return a list of them, and
    either may be async.

    >>> import aiodata
    >>> class RunningTotal(Operator[int, int]):
    ...     total = 0
    ...
    ...     def process(self, element):
    ...         self.total += element
    ...         yield self.total
    >>> list(aiodata.Dataset.range(1, 5).through(RunningTotal))
    [1, 3, 6, 10]
    """

    one_to_one: ClassVar[bool] = False
    """Whether `process` gives exactly one output and `flush` none, so that the length is known."""

    positional: ClassVar[bool] = True
    """Whether it must see the whole sequence. If not, each worker may run it on its own share."""

    names_inputs: ClassVar[bool] = False
    """Whether it says with `made_from` and `let_go` what became of each input, in place of `held`.

    An input stays unfinished until then. This costs the same however many it holds.
    """

    flushes_early = False
    """Whether `flush` may also be called midway, when a source waits for what it holds."""

    was_drained = False
    """Set before `flush`: whether a drain ended the input."""

    # What the engine reads and sets.
    _stopped = False
    _timer: float | None = None  # seconds, until the engine has taken them up
    _let_go: list[Any] | None = None  # None unless a source waits to hear of the inputs
    _partition: Callable[[], Hashable] | None = None
    _partitions: Callable[[], Mapping[Hashable, bool]] | None = None
    _culprit: tuple[Any, ...] = ()

    def process(self, element: In) -> Outputs[Out]:
        """Takes one element, and gives any number of outputs. A call that raises gives none."""
        raise NotImplementedError(f"{type(self).__name__} must define process()")

    def flush(self) -> Outputs[Out]:
        """Gives the last outputs, once the input has ended or is drained."""
        return None

    def held(self) -> Iterable[In]:
        """The very objects given to `process` that later outputs will still be made from.

        Their source is not told that they are finished until those outputs are.
        """
        return ()

    def get_state(self) -> Any:
        """All that it remembers, held elements included, for a checkpoint."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_state()")

    def set_state(self, state: Any) -> None:
        """Makes a new operator go on from what `get_state` returned."""
        raise NotImplementedError(f"{type(self).__name__} must define set_state()")

    # Optional, for speed and for time.

    def inputs_needed(self, outputs: int) -> int | None:
        """How many inputs it surely needs for so many outputs. 0 ends the stream; None guesses."""
        return None

    def process_many(self, elements: Sequence[In]) -> Sequence[Out] | None:
        """What `process` would give for each in turn; or None, having changed nothing."""
        return None

    def process_each(self, inputs: Iterator[tuple[Hashable, In]]) -> Outputs[Out]:
        """Stands for `process` in an operator that holds no input, and seldom gives an output.

        It takes pairs of a partition and an element for as long as they give nothing. What it
        returns or raises counts for the last that it took.
        """
        raise NotImplementedError

    def on_ignored(self) -> bool:
        """Stands for `process` where an earlier stage failed, and positions must not shift.

        Returns whether that element would have had an output.
        """
        return True

    def held_as_input(self) -> Iterable[In]:
        """Inputs that a resume gives to `process` again, so that `get_state` can leave them out.

        Unlike a state, they can be shared among other workers one by one.
        """
        return ()

    def on_timer(self) -> Outputs[Out]:
        """Gives outputs when the time of `set_timer` has come, also while the input is quiet."""
        return None

    # For its methods to call.

    def set_timer(self, seconds: float | None) -> None:
        """Has `on_timer` called once, after so long. It replaces the last timer; None cancels.

        In `flush`, 0 has `flush` called again, so that it can give many outputs in parts.
        """
        self._timer = float("inf") if seconds is None else seconds

    def made_from(self, output: Out, inputs: Iterable[In], *, keep: bool = False) -> Out:
        """Give the result in place of `output`. With `keep`, later outputs need the inputs too."""
        return output if self._let_go is None else cast("Out", MadeFrom(output, [*inputs], keep))

    def let_go(self, inputs: Iterable[In]) -> None:
        """Says that no more outputs will be made from these."""
        if self._let_go is not None:
            self._let_go += inputs

    def input_partition(self) -> Hashable:
        """In `process`: the partition that the element came from, or None if that is not known."""
        return self._partition and self._partition()

    def source_partitions(self) -> Mapping[Hashable, bool]:
        """For each partition that the sources read: whether more of its elements are on the way."""
        return self._partitions() if self._partitions else {}

    def blame(self, element: In) -> None:
        """Before `on_timer` or `flush` raises: says which earlier input is the `Failure`'s."""
        self._culprit = (element,)

    def stop(self) -> None:
        """Call this in `process` to take no more input. `flush` follows, and the stream ends."""
        self._stopped = True


class Source(_Recording, Generic[Out]):
    """An async source with a position, for `Dataset.from_source`. Each pass gets a new one.

    Only `read` is required.

    >>> import aiodata
    >>> class Countdown(Source[int]):
    ...     left = 3
    ...
    ...     async def read(self):
    ...         self.left -= 1
    ...         return [self.left] if self.left >= 0 else None
    >>> list(aiodata.Dataset.from_source(Countdown))
    [2, 1, 0]
    """

    ack_order: Literal["source", "any"] | Callable[..., Hashable] = "source"
    """When `ack` hears of a finished element: after all earlier ones, or at once. As a method that
    gives an element's key, such as its partition: after the earlier ones with that key."""

    lag: int | None = None
    """How many elements wait at the service. Keep it current, and `stats()` shows it."""

    endless: bool = False
    """Whether `read` never gives None. A writer's job over it is then never finished."""

    _on_flush: Callable[[], None] | None = None

    def identity(self) -> Hashable:
        """Equal for sources that take their elements from one queue, so that each gets only some.

        Reading two such sources with different filters is refused.
        """
        return None

    def request_flush(self) -> None:
        """Call this when no more can come until earlier elements are acknowledged.

        Batches then go out short, and writers commit, until `read` gives an element again.
        """
        if self._on_flush is not None:
            self._on_flush()

    def shard(self, num_workers: int, index: int) -> None:
        """Makes it read only this worker's share. `auto_shard` calls it, before `set_state`."""
        raise NotImplementedError(f"{type(self).__name__} does not define shard()")

    def partition(self, element: Out) -> Hashable:
        """The ordered stream that an element belongs to, for windows by event time."""
        return None

    def partitions(self) -> Iterable[Hashable]:
        """All that it is reading, also the quiet ones."""
        return ()

    def is_behind(self, partition: Hashable) -> bool:
        """Whether elements of it wait at the service. If so, windows do not take it for quiet."""
        return bool(self.lag)

    async def open(self) -> None:
        """Connects. It runs on the pipeline's loop, after `set_state` and before any `read`."""

    async def read(self) -> Sequence[Out] | None:
        """The next elements, as many as suits the source, or None at the end.

        After an empty list it is called again at once. Closing or draining may cancel it. If it
        catches that and returns what it has already taken, a drain still delivers those.
        """
        raise NotImplementedError(f"{type(self).__name__} must define read()")

    def get_state(self) -> Any:
        """The position after the last `read`, for a checkpoint. It is asked after each one."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_state()")

    def set_state(self, state: Any) -> None:
        """Makes a new source go on from what `get_state` returned."""
        raise NotImplementedError(f"{type(self).__name__} must define set_state()")

    async def ack(self, elements: list[Out]) -> None:
        """Told of elements once all that was made from them is finished.

        A source that defines this is live: only this worker receives its elements. If it also
        defines `get_state`, it is told once a checkpoint that was taken after them is committed.
        """

    async def aclose(self) -> None:
        """Disconnects, after the last `ack`. It runs in the same task as `open` did."""


class Sink(Generic[In]):
    """An output for `write`, which calls one method at a time, all from one task.

    Only `write` is required, and then each element is stored at least once. A sink that commits
    the elements and the pipeline's state together has each exactly once, whenever it is killed.

    >>> import aiodata, asyncio
    >>> database = {"rows": [], "state": None}
    >>> class Table(Sink[int]):
    ...     async def open(self):
    ...         self.pending = []
    ...         return database["state"]
    ...
    ...     async def write(self, elements):
    ...         self.pending += elements
    ...
    ...     async def commit(self, state):
    ...         database.update(rows=database["rows"] + self.pending, state=state)
    ...         self.pending = []
    >>> [asyncio.run(aiodata.write(aiodata.Dataset.range(3), Table)) for _ in range(2)]
    [3, 0]
    >>> database["rows"]
    [0, 1, 2]
    """

    keeps_state: bool = True
    """If not, or if `commit` is not defined, no checkpoint is taken and every run starts afresh."""

    batch_size: int = 4096
    """The most elements that one `write` gets."""

    start_again: str = "delete what the sink has stored"
    """How to discard an earlier run, for the error that refuses to go on from it."""

    _takes_columns = False  # in place of a list, `write` also takes a block of columns

    async def open(self) -> bytes | None:
        """Connects, and gives the state of the last commit, or None if there was none."""
        return None

    async def write(self, elements: list[In]) -> None:
        """Adds the elements that are ready, at least one. The list is the sink's to keep."""
        raise NotImplementedError(f"{type(self).__name__} must define write()")

    async def commit(self, state: bytes | None) -> None:
        """Makes `state` and all that was written since the last commit last, both or neither.

        Their source is acknowledged once this returns. `state` is None if the sink keeps none.
        No two commits get the same one, so after a lost connection the stored state shows whether
        the commit was made: if it differs, write the elements again, and commit again.
        """

    def uncommitted(self) -> tuple[int, int] | None:
        """The rows and the bytes written since the last commit, for a `Roll`.

        By default they are the number of elements and their size in memory.
        """
        return None

    async def aclose(self) -> None:
        """Drops what was not committed, and disconnects. It also follows an `open` that failed."""


def defines(kind: type, method: str) -> bool:
    """Whether a subclass has written this optional method."""
    own = (each for each in kind.__mro__ if each not in (Operator, Source))
    return any(callable(vars(each).get(method)) for each in own)
