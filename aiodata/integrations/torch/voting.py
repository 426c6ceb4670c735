"""What the ranks tell each other before each step."""

import io
from collections import deque
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from aiodata.errors import WorkerError
from aiodata.integrations.torch.ranks import talking_group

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
