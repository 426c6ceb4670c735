"""lockstep: all ranks take the same number of steps."""

import io
from collections import deque
from collections.abc import AsyncIterable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Generic, Literal, Self, TypeVar, overload

import anyio.lowlevel
import torch
import torch.distributed as dist

from aiodata.dataset import Dataset
from aiodata.engine.running.iterator import DatasetIterator, SyncDatasetIterator
from aiodata.engine.running.pipeline import OpenPipeline
from aiodata.engine.tasks.threads import settled, start_call
from aiodata.errors import AiodataError, WorkerError
from aiodata.integrations.torch.ranks import is_alone, talking_group
from aiodata.plan.node import INFINITE, Trait
from aiodata.plan.tree import find

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Even = Literal["drop", "pad", "stop"]

_NOTHING: Any = object()

# If gloo's thread is the last to hold a tensor, it needs the GIL to free it. torch 2.5 holds the
# GIL while it waits for that thread, so a destroy_process_group after the last vote would hang.
_recent_ballots: deque[torch.Tensor] = deque(maxlen=8)


class Vote(IntEnum):
    READY = 0
    ENDED = 1
    NEEDS_FILLER = 2  # has ended without an element to repeat
    FAILED = 3


@dataclass(frozen=True)
class Tally:
    votes: list[int]  # by rank
    lent: bytes | None = None  # an element for the ranks that need filler

    def borrowed(self) -> Any:
        """Call it on the trainer's thread, whose current device gets the lender's GPU tensors."""

        def on_own_device(storage: Any, location: str) -> Any:
            kind = location.partition(":")[0]
            return storage if kind == "cpu" else storage.to(device=torch.device(kind))

        assert self.lent is not None
        return torch.load(io.BytesIO(self.lent), on_own_device, weights_only=False)


def hold_vote(own: Vote, element: Any, group: Any) -> Tally:
    """Blocks until every rank has voted."""
    group = talking_group(group)
    rank = dist.get_rank(group)
    ballots = torch.zeros(dist.get_world_size(group), dtype=torch.uint8, device="cpu")
    ballots[rank] = int(own)
    _recent_ballots.append(ballots)
    dist.all_reduce(ballots, group=group)
    votes = ballots.tolist()
    if Vote.NEEDS_FILLER not in votes or Vote.READY not in votes or Vote.FAILED in votes:
        return Tally(votes)
    lender = votes.index(Vote.READY)
    message: list[Any] = [_packed(element) if rank == lender else None]
    dist.broadcast_object_list(message, dist.get_global_rank(group, lender), group)
    if isinstance(message[0], str):
        raise WorkerError(
            f"rank {votes.index(Vote.NEEDS_FILLER)} has no element to pad with, and that of rank "
            f"{lender} cannot be sent to it: {message[0]}. Give lockstep a filler="
        )
    return Tally(votes, message[0])


def _packed(element: Any) -> bytes | str:
    """The element's bytes, or why it has none: the other ranks are waiting for either."""
    buffer = io.BytesIO()
    try:
        torch.save(element, buffer)
    except Exception as error:
        return str(error)
    return buffer.getvalue()


class _Steps:
    """Everything but the waiting. A step is: fetch, vote, and then hand the element out."""

    def __init__(self, source: object, even: Even, filler: Any, group: Any) -> None:
        self.steps = 0
        self.dropped = 0
        self.padded = 0
        self.active_ranks = 0
        self.leftover: list[Any] = []
        self._even = even
        self._group = group
        self._alone = is_alone(group, "lockstep")
        self._filler = _NOTHING if filler is None else filler
        self._repeats_last = even == "pad" and filler is None
        is_pipeline = isinstance(source, DatasetIterator | SyncDatasetIterator)
        self._pipeline: OpenPipeline | None = source._pipeline if is_pipeline else None  # type: ignore[attr-defined]
        self._fetched: Any = _NOTHING
        self._exhausted = False
        self._error: Exception | None = None
        self._stopped = False
        self._endless = False
        if self._pipeline is not None and even == "drop":
            self._endless = self._pipeline.plan.cardinality() == INFINITE
            if live := find(self._pipeline.plan, Trait.LIVE):
                raise AiodataError(
                    f'lockstep(even="drop") would throw away what only this rank has received '
                    f'from {live.place}. Use even="pad" or "stop"'
                )

    def _needs_element(self) -> bool:
        return self._fetched is _NOTHING and not self._exhausted and self._error is None

    def _received(self, element: Any, *, dropping: bool) -> None:
        if element is _NOTHING:
            self._exhausted = True
        elif dropping:
            self.dropped += 1
        else:
            self._peeked(element)

    def _peeked(self, element: Any) -> None:
        """Until the ranks agree to step on it, a pipeline's element stays in the pipeline."""
        self._fetched = element
        if self._pipeline is not None:
            self._pipeline.put_back(element)

    def _vote(self) -> Tally:
        if self._error is not None:
            own = Vote.FAILED
        elif not self._exhausted:
            own = Vote.READY
        else:
            needy = self._even == "pad" and self._filler is _NOTHING
            own = Vote.NEEDS_FILLER if needy else Vote.ENDED
        return Tally([own]) if self._alone else hold_vote(own, self._fetched, self._group)

    def _goes_on(self, tally: Tally) -> bool:
        votes = tally.votes
        if self._error is None and Vote.FAILED in votes:
            self._error = WorkerError(
                f"the input of rank {votes.index(Vote.FAILED)} failed after {self.steps} steps; "
                "that rank raises the cause"
            )
        ready = votes.count(Vote.READY)
        if self._error is None and ready >= (1 if self._even == "pad" else len(votes)):
            self.active_ranks = ready
            return True
        self._stopped = True
        if self._fetched is not _NOTHING and self._pipeline is None:
            self.leftover.append(self._fetched)
            self.dropped += 1
        self._fetched = self._filler = _NOTHING
        return False

    def _step(self, tally: Tally) -> Any:
        self.steps += 1
        if self._exhausted:
            if self._filler is _NOTHING:
                self._filler = tally.borrowed()
            self.padded += 1
            return self._filler, True
        element, self._fetched = self._fetched, _NOTHING
        if self._pipeline is not None:
            self._pipeline.pop(1)
        if self._repeats_last:
            self._filler = element
        return (element, False) if self._even == "pad" else element

    def _must_count_rest(self) -> bool:
        """Called once the steps are over. Raises what ended them, if that was a failure."""
        if self._error is not None:
            raise self._error
        if self._endless and not self._exhausted:
            self.dropped = INFINITE
        return self._even == "drop" and not (self._exhausted or self._endless)


class Lockstep(_Steps, Generic[T_co]):
    """What `lockstep` makes of an async iterator. A read is safe to cancel.

    `steps`, `dropped` and `padded` count for this rank. `active_ranks` is how many ranks have a
    real element in the current step. `leftover` has the element that was fetched and not stepped
    on, unless a pipeline took it back.
    """

    def __init__(self, source: AsyncIterable[Any], even: Even, filler: Any, group: Any) -> None:
        self._source = aiter(source)
        super().__init__(self._source, even, filler, group)
        self._voting: Future[Tally] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        if not self._stopped:
            await self._fetch()
            tally = self._vote() if self._alone else await self._vote_on_thread()
            if self._goes_on(tally):
                return self._step(tally)  # type: ignore[no-any-return]
        while self._must_count_rest():
            await anyio.lowlevel.checkpoint()
            await self._fetch(dropping=True)
        raise StopAsyncIteration

    async def _fetch(self, *, dropping: bool = False) -> None:
        if self._needs_element():
            try:
                self._received(await anext(self._source, _NOTHING), dropping=dropping)
            except Exception as error:
                self._error = error

    async def _vote_on_thread(self) -> Tally:
        # The vote outlives a cancelled read, or this rank would cast it twice.
        if self._voting is None:
            self._voting = start_call("lockstep", self._vote)
        await settled(self._voting)
        tally, self._voting = self._voting.result(), None
        return tally


class SyncLockstep(_Steps, Generic[T_co]):
    """The blocking twin of `Lockstep`."""

    def __init__(self, source: Iterable[Any], even: Even, filler: Any, group: Any) -> None:
        self._source = iter(source)
        super().__init__(self._source, even, filler, group)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        if not self._stopped:
            self._fetch()
            if self._goes_on(tally := self._vote()):
                return self._step(tally)  # type: ignore[no-any-return]
        while self._must_count_rest():
            self._fetch(dropping=True)
        raise StopIteration

    def _fetch(self, *, dropping: bool = False) -> None:
        if self._needs_element():
            try:
                self._received(next(self._source, _NOTHING), dropping=dropping)
            except Exception as error:
                self._error = error


@overload
def lockstep(
    iterator: AsyncIterable[T], *, even: Literal["drop", "stop"], group: Any = ...
) -> Lockstep[T]: ...
@overload
def lockstep(
    iterator: AsyncIterable[T], *, even: Literal["pad"], filler: T | None = ..., group: Any = ...
) -> Lockstep[tuple[T, bool]]: ...
@overload
def lockstep(
    iterator: Iterable[T], *, even: Literal["drop", "stop"], group: Any = ...
) -> SyncLockstep[T]: ...
@overload
def lockstep(
    iterator: Iterable[T], *, even: Literal["pad"], filler: T | None = ..., group: Any = ...
) -> SyncLockstep[tuple[T, bool]]: ...
def lockstep(
    iterator: Any, *, even: Even | None = None, filler: Any = None, group: Any = None
) -> Any:
    """Gives every rank the same number of steps, however long its own async or sync iterator is.

    `even` is required. "pad" goes on to the end of the longest rank, in pairs of
    `(element, is_filler)`. The filler is `filler`, or else the rank's last element; a rank that has
    had none borrows one, as a pickle. "stop" ends with the shortest rank, and leaves the others'
    rest unread. "drop" reads that rest, to count it. So it refuses a live source, and for a
    pipeline that is known to be endless it sets `dropped` to `INFINITE`.

    The ranks vote before each step, over a gloo group that is made on first use, so no vote waits
    for a GPU. For some of the ranks, or a timeout, pass `group=new_group(..., backend="gloo")`. A
    pipeline keeps the fetched element until all agree, so its checkpoints and acknowledgements
    cover exactly the steps taken. If one rank's iterator fails, all ranks raise.

    >>> steps = lockstep(iter("ab"), even="pad")
    >>> list(steps), steps.padded
    ([('a', False), ('b', False)], 0)
    """
    if even not in ("drop", "pad", "stop"):
        raise ValueError(
            'even must be "pad", to go on with filler until the longest rank ends, or "stop" or '
            f'"drop", to end with the shortest and leave out the rest of the others; got {even!r}'
        )
    if filler is not None and even != "pad":
        raise ValueError(f'filler needs even="pad", got even={even!r}')
    if isinstance(iterator, Dataset):
        raise TypeError("iterator must be open, got a Dataset; pass ds.open() or ds.open_sync()")
    if isinstance(iterator, AsyncIterable):
        return Lockstep(iterator, even, filler, group)
    if isinstance(iterator, Iterable):
        return SyncLockstep(iterator, even, filler, group)
    raise TypeError(f"iterator must be a sync or async iterable, got {iterator!r}")
