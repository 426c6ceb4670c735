"""What the consumer and its workers say to each other.

The consumer sends `(verb, number, argument)`, where `number` names a copy or a claim.
"""

from collections.abc import Sequence
from logging import LogRecord
from typing import Any, NamedTuple

from aiodata.engine.stats.report import StageStats
from aiodata.workers.errors import CarriedError

OPEN = 0  # with an `Opening`
FETCH = 1  # asks for one reply, of at most so many bytes
MARK = 2  # asks for a checkpoint now
GRANT = 3  # the limits have counted a `Claimed`

TO_THE_END = 1 << 62  # as a `skip`: the copy had ended


class PickledCheckpoint:
    """No dataclass, so that only a checkpoint with `allow_pickle=True` can store or load it."""

    def __init__(self, data: bytes) -> None:
        self.data = data


Checkpoint = bytes | PickledCheckpoint | list["Checkpoint"]  # a list has those of all old copies
# Shows that a replay has come to the same place: a fingerprint of the last element, and how many
# failures were ignored since the last checkpoint.
Check = tuple[int, int]


class Opening(NamedTuple):
    share: int  # which of the shipped plans
    checkpoint: Checkpoint | None  # None is the start of the pass
    skip: int  # so many elements after it were received already
    check: tuple[int, Check] | None  # of the element with this count, at or after those


class Reply(NamedTuple):
    number: int
    rows: Sequence[Any]
    marks: list[tuple[int, Checkpoint | None, Check]]  # each is after so many of the rows
    failures: Sequence[tuple[int, str, Any, CarriedError]] = ()  # for a later `ignore_errors`
    was_fetched: bool = True
    ended: bool = False
    error: CarriedError | None = None  # comes after the rows
    no_checkpoint: str | None = None  # why there will be no more of them
    stages: tuple[StageStats, ...] = ()
    log: Sequence[LogRecord] = ()


class Claimed(NamedTuple):
    """A call waits for rate limits, which the consumer keeps for all workers."""

    number: int
    costs: dict[int, float]


def is_pickled(saved: Checkpoint | None) -> bool:
    if isinstance(saved, list):
        return any(map(is_pickled, saved))
    return isinstance(saved, PickledCheckpoint)


def states_in(saved: Checkpoint) -> list[bytes]:
    if isinstance(saved, list):
        return [state for each in saved for state in states_in(each)]
    return [saved.data if isinstance(saved, PickledCheckpoint) else saved]
