"""What the ranks tell each other: whether to take the next step, and their checkpoints."""

import io
import os
import weakref
from collections import deque
from collections.abc import AsyncIterable, Coroutine, Iterable
from concurrent.futures import Future
from enum import IntEnum
from typing import Any, Generic, Literal, Self, TypeVar, overload

import anyio.lowlevel
import torch
import torch.distributed as dist

from aiodata import arguments as check
from aiodata.dataset import Dataset
from aiodata.engine.running.iterator import DatasetIterator, SyncDatasetIterator
from aiodata.engine.running.pipeline import OpenPipeline
from aiodata.engine.tasks.threads import in_thread, settled, start_call
from aiodata.errors import AiodataError, CheckpointError, WorkerError
from aiodata.plan.launcher import ALONE, detect_workers, ranks_per_replica, torch_ranks
from aiodata.plan.node import INFINITE, Trait, find

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Even = Literal["drop", "pad", "stop"]

_NOTHING: Any = object()

# If gloo's thread is the last to hold a tensor, it needs the GIL to free it. torch 2.5 holds the
# GIL while it waits for that thread, so a destroy_process_group after the last vote would hang.
_recent_ballots: deque[torch.Tensor] = deque(maxlen=8)
# By default group. torch keeps each alive, up to destroy_process_group.
_side_groups: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
_compared: set[str] = set()


def _is_alone(group: Any, caller: str) -> bool:
    """Whether there is no other rank. Refuses a group that cannot carry CPU tensors."""
    if torch_ranks() is None:
        if (count := detect_workers()[0]) > 1:
            raise AiodataError(
                f"{caller} cannot reach the others of the launcher's {count} ranks. "
                "Call torch.distributed.init_process_group first"
            )
        return True
    if group is not None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that has this rank, got {group!r}")
        if "cpu:" not in dist.get_backend_config(group):
            raise ValueError(
                f"group must carry CPU tensors, got one of {dist.get_backend(group)}; "
                'make it with new_group(ranks, backend="gloo")'
            )
    return bool(dist.get_world_size(group) == 1)


def _talking_group(group: Any) -> Any:
    """`group`, or else a gloo group of all ranks. The first call blocks until all have made it.

    On the model's group these messages would have to keep order with DDP's, and wait for the GPU.
    """
    if group is not None:
        return group
    world = dist.group.WORLD
    known = _side_groups.get(world)
    if known is None or (side := known()) is None:
        side = dist.new_group(backend="gloo")
        _side_groups[world] = weakref.ref(side)
    return side


def other_number_of_workers(origin: str, own: int) -> int | None:
    """That of another rank's first loader over the dataset from this line, if it is not `own`.

    It asks the process group's store, and so waits for no rank.
    """
    if origin in _compared or torch_ranks() in (None, ALONE):
        return None
    _compared.add(origin)
    world: Any = dist.group.WORLD
    # torch 2.5 has no public way to the store, and without this check rows are lost and repeated.
    get_store = getattr(world, "get_group_store", None) or dist.distributed_c10d._get_default_store
    key = f"aiodata/num_workers/{os.path.basename(origin)}"
    first = int(get_store().compare_set(key, "", str(own)))
    return None if first == own else first


@overload
def gather_checkpoints(
    iterator: DatasetIterator[Any], *, group: Any = ..., allow_pickle: bool = ...
) -> Coroutine[Any, Any, list[bytes]]: ...
@overload
def gather_checkpoints(
    iterator: SyncDatasetIterator[Any], *, group: Any = ..., allow_pickle: bool = ...
) -> list[bytes]: ...
def gather_checkpoints(iterator: Any, *, group: Any = None, allow_pickle: bool = False) -> Any:
    """The checkpoints of all ranks, for `resume=` on any number of ranks.

    Every rank calls it at the same step, and awaits it if the iterator is async. If one rank
    cannot take its checkpoint, all raise.

    >>> from aiodata import Dataset
    >>> ds = Dataset.range(4).auto_shard()
    >>> with ds.open_sync() as it:
    ...     first, states = next(it), gather_checkpoints(it)
    >>> list(ds.open_sync(resume=states))
    [1, 2, 3]
    """
    if not isinstance(iterator, DatasetIterator | SyncDatasetIterator):
        raise TypeError(f"iterator must be what open() or open_sync() returned, got {iterator!r}")
    check.flag("allow_pickle", allow_pickle)
    alone = _is_alone(group, "gather_checkpoints")
    if isinstance(iterator, DatasetIterator):
        return _gather_async(iterator, group, allow_pickle, alone)
    own: bytes | Exception
    try:
        own = iterator.checkpoint(allow_pickle=allow_pickle)
    except Exception as error:
        own = error
    return _exchange(own, group, alone)


async def _gather_async(
    iterator: DatasetIterator[Any], group: Any, allow_pickle: bool, alone: bool
) -> list[bytes]:
    own: bytes | Exception
    try:
        own = await iterator.checkpoint(allow_pickle=allow_pickle)
    except Exception as error:
        own = error
    return await in_thread(_exchange, own, group, alone)


def _exchange(own: bytes | Exception, group: Any, alone: bool) -> list[bytes]:
    states: list[Any] = [own]
    alike = ranks_per_replica() if group is None else 1  # these have the same data
    if not alone:
        group = _talking_group(group)
        states *= dist.get_world_size(group)
        dist.all_gather_object(states, own if isinstance(own, bytes) else str(own), group)
    if isinstance(own, Exception):
        raise own
    for rank, state in enumerate(states):
        if isinstance(state, str):
            raise CheckpointError(f"rank {rank} could not take its checkpoint: {state}")
    return states[::alike]


class _Vote(IntEnum):
    READY = 0
    ENDED = 1
    NEEDS_FILLER = 2  # has ended without an element to repeat
    FAILED = 3


def _packed(element: Any) -> bytes | str:
    """The element's bytes, or why it has none: the other ranks are waiting for either."""
    buffer = io.BytesIO()
    try:
        torch.save(element, buffer)
    except Exception as error:
        return str(error)
    return buffer.getvalue()


def _on_own_device(storage: Any, location: str) -> Any:
    """On the trainer's thread, whose current device gets the lender's GPU tensors."""
    kind = location.partition(":")[0]
    return storage if kind == "cpu" else storage.to(device=torch.device(kind))


class _Steps:
    """Everything but the waiting. A step is: fetch, vote, and then hand the element out."""

    def __init__(self, source: object, even: Even, filler: Any, group: Any) -> None:
        self.steps = self.dropped = self.padded = self.active_ranks = 0
        self.leftover: list[Any] = []
        self._even = even
        self._group = group
        self._alone = _is_alone(group, "lockstep")
        self._filler = _NOTHING if filler is None else filler
        self._repeats_last = even == "pad" and filler is None
        is_pipeline = isinstance(source, DatasetIterator | SyncDatasetIterator)
        self._pipeline: OpenPipeline | None = source._pipeline if is_pipeline else None  # type: ignore[attr-defined]
        self._fetched: Any = _NOTHING
        self._lent = b""  # an element for the ranks that need filler
        self._error: Exception | None = None
        self._exhausted = self._stopped = self._endless = False
        if self._pipeline is not None and even == "drop":
            self._endless = self._pipeline.plan.cardinality() == INFINITE
            if live := find(self._pipeline.plan, Trait.LIVE):
                raise AiodataError(
                    f'lockstep(even="drop") would throw away what only this rank has received '
                    f'from {live.place}. Use even="pad" or "stop"'
                )

    def _needs_element(self) -> bool:
        return self._fetched is _NOTHING and not self._exhausted and self._error is None

    def _received(self, element: Any) -> None:
        if element is _NOTHING:
            self._exhausted = True
        elif self._stopped:
            self.dropped += 1
        else:
            self._fetched = element
            if self._pipeline is not None:  # it stays there until the ranks agree to step on it
                self._pipeline.put_back(element)

    def _vote(self) -> list[int]:
        """Blocks until every rank has voted, and gives the votes by rank."""
        if self._error is not None:
            own = _Vote.FAILED
        elif not self._exhausted:
            own = _Vote.READY
        else:
            needy = self._even == "pad" and self._filler is _NOTHING
            own = _Vote.NEEDS_FILLER if needy else _Vote.ENDED
        if self._alone:
            return [own]
        group = _talking_group(self._group)
        ballots = torch.zeros(dist.get_world_size(group), dtype=torch.uint8, device="cpu")
        ballots[dist.get_rank(group)] = int(own)
        _recent_ballots.append(ballots)
        dist.all_reduce(ballots, group=group)
        votes: list[int] = ballots.tolist()
        if _Vote.NEEDS_FILLER in votes and _Vote.READY in votes and _Vote.FAILED not in votes:
            self._lend(group, votes.index(_Vote.READY), votes.index(_Vote.NEEDS_FILLER))
        return votes

    def _lend(self, group: Any, lender: int, borrower: int) -> None:
        message: list[Any] = [_packed(self._fetched) if dist.get_rank(group) == lender else None]
        dist.broadcast_object_list(message, dist.get_global_rank(group, lender), group)
        if isinstance(message[0], str):
            raise WorkerError(
                f"rank {borrower} has no element to pad with, and that of rank {lender} cannot "
                f"be sent to it: {message[0]}. Give lockstep a filler="
            )
        if self._exhausted:
            self._lent = message[0]

    def _goes_on(self, votes: list[int]) -> bool:
        if self._error is None and _Vote.FAILED in votes:
            self._error = WorkerError(
                f"the input of rank {votes.index(_Vote.FAILED)} failed after {self.steps} steps; "
                "that rank raises the cause"
            )
        ready = votes.count(_Vote.READY)
        if self._error is None and ready >= (1 if self._even == "pad" else len(votes)):
            self.active_ranks = ready
            return True
        self._stopped = True
        if self._fetched is not _NOTHING and self._pipeline is None:
            self.leftover.append(self._fetched)
            self.dropped += 1
        self._fetched = self._filler = _NOTHING
        return False

    def _step(self) -> Any:
        self.steps += 1
        if self._exhausted:
            if self._filler is _NOTHING:
                lent = io.BytesIO(self._lent)
                self._filler = torch.load(lent, _on_own_device, weights_only=False)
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
        self._voting: Future[list[int]] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        if not self._stopped:
            await self._fetch()
            if self._goes_on(self._vote() if self._alone else await self._vote_on_thread()):
                return self._step()  # type: ignore[no-any-return]
        while self._must_count_rest():
            await anyio.lowlevel.checkpoint()
            await self._fetch()
        raise StopAsyncIteration

    async def _fetch(self) -> None:
        if self._needs_element():
            try:
                self._received(await anext(self._source, _NOTHING))
            except Exception as error:
                self._error = error

    async def _vote_on_thread(self) -> list[int]:
        # The vote outlives a cancelled read, or this rank would cast it twice.
        if self._voting is None:
            self._voting = start_call("lockstep", self._vote)
        await settled(self._voting)
        votes, self._voting = self._voting.result(), None
        return votes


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
            if self._goes_on(self._vote()):
                return self._step()  # type: ignore[no-any-return]
        while self._must_count_rest():
            self._fetch()
        raise StopIteration

    def _fetch(self) -> None:
        if self._needs_element():
            try:
                self._received(next(self._source, _NOTHING))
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
