"""Reads, on the loop, a plain iterator that the function of a flat_map or interleave returned."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from aiodata.elements.fingerprint import fingerprint
from aiodata.engine.checkpoint.snapshot import Snapshot
from aiodata.engine.core.stage import Chunk, Stage
from aiodata.engine.stages.sources.stream_stage import not_replayed, not_the_same
from aiodata.engine.stages.sources.streams import Iterated
from aiodata.engine.tasks.closing import close
from aiodata.plan.node import State

ROUND_SECONDS = 0.001  # after this long, the outputs that are ready go on


class InnerStream(Iterated):
    """An iterator that needs a task or a thread. A checkpoint of it resumes as an `Iteration`."""

    kind = "iterable"


class Iteration:
    """Needs no stage of its own, which would cost far more than a short generator does."""

    PLAN = (f"{InnerStream.kind}()",)

    def __init__(self, owner: Stage, iterator: Iterator[Any], position: int = 0) -> None:
        self._owner = owner
        self._iterator = iterator
        self._read = self._position = position
        self.last: int | None = None  # the fingerprint of the element before `position`
        self.ended = False
        self.error: Exception | None = None

    def resume(self, saved: Snapshot) -> Chunk:
        """Gives what was waiting. The iterator is a new one, so what it gave before is skipped."""
        self._position = saved.states.get(0, {}).get("position", 0)
        self.last = saved.states.get(0, {}).get("last")
        self.ended = 0 in saved.ended
        return saved.waiting.get(0, [])

    def read(self, want: int) -> Chunk:
        chunk: Chunk = []
        if self.ended:
            return chunk
        singly = self._owner.meter.refills.is_watching
        want, deadline = 1 if singly else want, perf_counter() + ROUND_SECONDS
        read, position = self._read, self._position
        try:
            for element in self._iterator:
                if (read := read + 1) > position:
                    chunk.append(element)
                elif read == position and self.last not in (None, fingerprint(element)):
                    raise not_the_same(self._owner.node)
                if len(chunk) >= want or perf_counter() > deadline:
                    break
            else:
                self.ended = True
                if read < position:
                    raise not_replayed(self._owner.node, read, position)
        except Exception as error:
            self.ended, self.error = True, error
        self._read, self._position = read, position + len(chunk)
        if chunk:
            self.last = fingerprint(chunk[-1])
            if singly:
                chunk[0] = self._owner.meter.refills.passed(chunk[0])
        return chunk

    def state(self) -> State:
        snapshot = Snapshot()
        snapshot.states[0] = {"position": self._position, "last": self.last}
        return {"plan": list(self.PLAN), "snapshot": snapshot.plain}

    def close(self) -> None:
        iterator, self._iterator = self._iterator, iter(())
        close(iterator)


def begin(
    owner: Stage, iterator: Iterator[Any], outputs: Chunk, deadline: float
) -> Iteration | None:
    """Adds to `outputs` what the owner's reader wants. None if the iterator has then ended."""
    before, want, failure = len(outputs), owner.want, None
    try:
        for element in iterator:
            outputs.append(element)
            if len(outputs) >= want or perf_counter() > deadline:
                break
        else:
            return None
    except Exception as error:
        failure = error
    rest = Iteration(owner, iterator, len(outputs) - before)
    rest.last = fingerprint(outputs[-1]) if len(outputs) > before else None
    rest.ended, rest.error = failure is not None, failure
    return rest
