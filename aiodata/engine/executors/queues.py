"""Which of a stage's admitted elements its lanes may start."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from aiodata.elements.keys import as_key
from aiodata.engine.executors.lanes import Work
from aiodata.engine.executors.slot import FAILED, Slot
from aiodata.plan.calls.functions import is_awaitable


class CallQueue:
    """Lets every call start, in the order of arrival. All its methods run on the loop."""

    waiting = 0  # slots that no lane may take yet

    def __init__(self, work: Work) -> None:
        self.work = work

    def add(self, slots: Sequence[Slot]) -> None:
        self.work.todo.extend(slots)

    def finished(self, slots: Sequence[Slot]) -> None:
        """Told of slots that have an output, or were dropped. One that failed is not finished."""

    def clear(self) -> None:
        self.work.todo.clear()


class KeyedQueue(CallQueue):
    """Lets one call for each key start at a time. It remembers only keys that are at work."""

    def __init__(self, work: Work, key_of: Callable[[Any], Any]) -> None:
        super().__init__(work)
        self._key_of = key_of
        self._started: dict[Slot, Hashable] = {}
        self._behind: dict[Hashable, deque[Slot] | None] = {}

    def add(self, slots: Sequence[Slot]) -> None:
        work, behind = self.work, self._behind
        for slot in slots:
            try:
                key = self._key_of(slot.value)
                if is_awaitable(key):
                    raise TypeError(f"key must be a plain function, but it returned {key!r}")
                is_taken = (key := as_key(key)) in behind
            except Exception as error:
                slot.fail(error)
                work.completed.append(slot)
                work.changed.notify()
                continue
            if is_taken:
                line = behind[key] = behind[key] or deque()
                line.append(slot)
                self.waiting += 1
            else:
                behind[key], self._started[slot] = None, key
                work.todo.append(slot)

    def finished(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            if slot not in self._started or slot.outcome == FAILED:
                continue
            key = self._started.pop(slot)
            if line := self._behind[key]:
                self.waiting -= 1
                self._started[following := line.popleft()] = key
                self.work.todo.appendleft(following)  # it is older than those that are queued
            else:
                del self._behind[key]

    def clear(self) -> None:
        super().clear()
        self._started.clear()
        self._behind.clear()
