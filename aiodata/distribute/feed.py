"""The consumer's end of one copy: its unread elements, and where a new worker would go on."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from aiodata.distribute import protocol
from aiodata.distribute.protocol import Check, Checkpoint, Opening, Reply
from aiodata.elements.columns import RowBuffer
from aiodata.elements.structure import detach
from aiodata.engine.core.snapshot import Snapshot
from aiodata.engine.failures import Failure
from aiodata.engine.stats.report import StageStats
from aiodata.errors import CheckpointError
from aiodata.plan.node import State


class _Mark(NamedTuple):
    position: int  # counts the copy's elements, from where this pass was opened
    checkpoint: Checkpoint | None  # None, in the first mark, is the start of the pass


class _Awaited(NamedTuple):
    """A state that lacks the copy's next checkpoint."""

    elements: list[Any]
    fallback: State
    state: Future[State]


class Feed:
    """Its attributes change in one step for each reply, with no await."""

    def __init__(self, number: int, share: int, saved: State) -> None:
        self.number, self.share = number, share
        self.rows = RowBuffer()
        self.rows += saved.get("elements", ())
        self.ended: bool = saved.get("ended", False)
        self.error: Exception | None = None  # comes after `rows`
        self.failures: deque[tuple[int, Failure]] = deque()  # no row goes on before their report
        self.stages: tuple[StageStats, ...] = ()
        self.post: Callable[[Any], None] | None = None  # while its worker runs
        self.asked = 0
        self.reply_size = 1
        self.received = 0
        skip = saved.get("skip", 0)
        self._marks = deque([_Mark(-skip, saved.get("checkpoint"))])
        self._checks: deque[tuple[int, Check]] = deque()
        if check := saved.get("check"):
            self._checks.append((check[0] - skip, tuple(check[1])))
        self._no_checkpoint: str | None = None
        self._awaited: list[_Awaited] = []

    @property
    def is_over(self) -> bool:
        return self.ended or self.error is not None

    @property
    def checkpoint(self) -> Checkpoint | None:
        """That of the place after the last row received, if there is one."""
        return self._marks[-1].checkpoint if self._marks[-1].position == self.received else None

    def fetch(self, most_bytes: int) -> None:
        assert self.post is not None
        self.asked += 1
        self.post((protocol.FETCH, self.number, most_bytes))

    def accept(self, reply: Reply, rows: Sequence[Any], passed_unread: int) -> None:
        """At most `passed_unread` of the rows that have left are still unread."""
        start = self.received
        self._forget_before(start - len(self.rows) - passed_unread)
        for count, checkpoint, check in reply.marks:
            if count:
                self._checks.append((start + count, check))
            if checkpoint is not None:
                self._marks.append(_Mark(start + count, checkpoint))
        for count, stage, element, carried in reply.failures:
            self.failures.append((start + count, Failure(stage, element, carried.error)))
        self.rows += rows
        self.received += len(rows)
        self.asked -= reply.was_fetched
        self.reply_size = len(rows) or self.reply_size
        self.stages = reply.stages or self.stages
        self._no_checkpoint = reply.no_checkpoint
        self.ended, self.error = reply.ended, reply.error.error if reply.error else None
        if self._awaited:
            self._answer(reply, rows)

    def _forget_before(self, position: int) -> None:
        while len(self._marks) > 1 and self._marks[1].position <= position:
            self._marks.popleft()
        while self._checks and self._checks[0][0] < position:
            self._checks.popleft()

    def fail(self, error: Exception, position: int | None = None) -> None:
        if position is not None:
            self._cut(position)
        self.ended, self.error = False, error
        self.failures.clear()
        self.stop_waiting()

    def _cut(self, position: int) -> None:
        """Forgets what was received after `position`."""
        position = max(min(position, self.received), self.received - len(self.rows))
        kept = self.rows[: len(self.rows) - (self.received - position)]
        self.rows, self.received = RowBuffer(), position
        self.rows += kept
        while self._marks[-1].position > position:
            self._marks.pop()
        while self._checks and self._checks[-1][0] > position:
            self._checks.pop()

    def rewind(self, why_no_replay: str | None) -> None:
        """For a lost worker. Only what has been passed on is made again and skipped."""
        self.post, self.asked = None, 0
        self.stop_waiting()
        if self.is_over:
            return
        mark = self._marks[-1].position
        if mark < self.received - len(self.rows):
            if reason := why_no_replay or self._no_checkpoint:
                raise CheckpointError(f"copy {self.share} cannot be resumed: {reason}")
        elif mark < self.received:
            self._cut(mark)

    def opening(self) -> Opening:
        state = self._replay(self._marks[-1], self.received)
        return Opening(self.share, state["checkpoint"], state["skip"], state.get("check"))

    # Checkpoints.

    def needs_no_values(self, unread: int, replays: bool) -> bool:
        position = self.received - len(self.rows) - unread
        if replays:
            return self._marks[0].position <= position
        return any(mark.position == position for mark in self._marks)

    def state(self, snapshot: Snapshot, unread: Sequence[Any], replays: bool) -> State:
        """As of the consumer, who has yet to read `unread` of the rows that have left.

        Between two checkpoints of the copy, that is the earlier one and a count if the work can
        be done again, and else the later one and the elements up to it.
        """
        position = self.received - len(self.rows) - len(unread)
        if self.ended and position == self.received and not self.failures:
            return {"checkpoint": self.checkpoint, "ended": True}
        if self._no_checkpoint is not None:
            raise CheckpointError(f"copy {self.share} cannot be resumed: {self._no_checkpoint}")
        before = after = None
        for after in self._marks:
            if after.position > position:
                break
            before, after = after, None
        replays = replays or bool(self.failures) or (after is None and self.post is None)
        if before and (replays or before.position == position or (not after and self.is_over)):
            return self._replay(before, position)
        count = (after.position if after else self.received) - position
        elements = list(map(snapshot.kept, islice(chain(unread, self.rows), count)))
        if after:
            ended = self.ended and after.position == self.received
            return {"elements": elements, "checkpoint": after.checkpoint, "ended": ended}
        assert before and self.post
        awaited = _Awaited([*map(detach, elements)], self._replay(before, position), Future())
        self._awaited.append(awaited)
        self.post((protocol.MARK, self.number, None))
        state: State = {}
        snapshot.blocking_steps.append(partial(_fill_in, state, awaited.state.result))
        return state

    def _replay(self, mark: _Mark, position: int) -> State:
        state: State = {"checkpoint": mark.checkpoint, "skip": position - mark.position}
        if state["skip"] and (later := next((c for c in self._checks if c[0] >= position), None)):
            state["check"] = later[0] - mark.position, later[1]
        return state

    def _answer(self, reply: Reply, rows: Sequence[Any]) -> None:
        count, checkpoint = next((m[:2] for m in reply.marks if m[1]), (len(rows), None))
        if not reply.failures:
            for awaited in self._awaited:
                awaited.elements.extend(map(detach, rows[:count]))
                if checkpoint is not None:
                    awaited.state.set_result(
                        {"elements": awaited.elements, "checkpoint": checkpoint}
                    )
        if checkpoint or reply.failures or reply.no_checkpoint or self.is_over:
            self.stop_waiting()

    def stop_waiting(self) -> None:
        for awaited in self._awaited:
            if not awaited.state.done():
                awaited.state.set_result(awaited.fallback)
        self._awaited.clear()


def _fill_in(state: State, wait: Callable[[], State]) -> None:
    state.update(wait())
