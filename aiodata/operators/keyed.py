"""A state for each key, whose checkpoint costs as much as has changed since the last one."""

import threading
from collections import deque
from collections.abc import Hashable
from typing import Any

from aiodata.codec import values
from aiodata.codec.registry import UnsupportedValue

_SEGMENT_KEYS = 4096
_SMALL_SEGMENT_BYTES = 16 << 10


class KeyedState:
    """Read `entries`, and change it with `put` and `remove`, or else enter the key in `changed`.

    It is stored as a log of encoded segments, in which a later entry replaces an earlier one.
    """

    def __init__(self, segment_keys: int = _SEGMENT_KEYS) -> None:
        self._segment_keys = segment_keys
        self.entries: dict[Any, Any] = {}
        self.changed: dict[Hashable, None] = {}
        self._segments: deque[tuple[int, Any, tuple[Any, ...]]] = deque()  # number, bytes, keys
        self._latest: dict[Hashable, int] = {}  # the last segment that has each key
        self._storing = threading.Lock()  # each checkpoint has a thread of its own

    def put(self, key: Hashable, value: Any) -> None:
        """Also for a value that was changed in place."""
        self.entries[key] = value
        if self._segments:
            self.changed[key] = None

    def remove(self, key: Hashable) -> Any:
        value = self.entries.pop(key)
        if self._segments:
            self.changed[key] = None
            if len(self.changed) > 2 * len(self.entries) + _SEGMENT_KEYS:  # a new log is shorter
                self.changed, self._segments, self._latest = {}, deque(), {}
        return value

    def stored(self, allow_pickle: bool = False) -> list[Any]:
        with self._storing:
            self._log_changes(allow_pickle)
            return [data for _, data, _ in self._segments]

    def _log_changes(self, allow_pickle: bool) -> None:
        segments, changed, latest = self._segments, self.changed, self._latest
        allowed = 2 * len(changed)
        if segments and changed and len(segments[-1][1]) < _SMALL_SEGMENT_BYTES:
            changed.update(dict.fromkeys(segments.pop()[2]))
        # Replaced entries are dropped a few at a time, so that no checkpoint takes long.
        excess = sum(len(keys) for *_, keys in segments) - 2 * len(self.entries)
        while segments and min(allowed, excess) > 0:
            number, _, oldest = segments.popleft()
            for key in [key for key in oldest if latest.get(key) == number]:
                del latest[key]
                if key in self.entries:
                    changed[key] = None
            allowed, excess = allowed - len(oldest), excess - len(oldest)
        if not segments:
            latest.clear()
        keys, size = list(changed if segments else self.entries), self._segment_keys
        parts = [keys[at : at + size] for at in range(0, len(keys), size)]
        for data, part in [self._segment(part, allow_pickle) for part in parts]:
            self._append(data, part)
        self.changed = {}

    def _append(self, data: Any, keys: list[Hashable]) -> None:
        number = self._segments[-1][0] + 1 if self._segments else 0
        self._segments.append((number, data, tuple(keys)))  # which the collector learns to skip
        self._latest.update(dict.fromkeys(keys, number))

    def _segment(self, keys: list[Hashable], allow_pickle: bool) -> tuple[Any, list[Hashable]]:
        entries = self.entries
        present = [key for key in keys if key in entries]
        removed = [key for key in keys if key not in entries] if len(present) < len(keys) else []
        content = [present, [entries[key] for key in present], removed]
        try:
            return values.encode(content), keys
        except UnsupportedValue:
            if not allow_pickle:
                raise
        # Only pickle can store the first item, so only a resume that allows it gets to the second.
        return [object(), values.encode(content, allow_pickle=True)], keys

    def restore(self, stored: list[Any]) -> None:
        for data in stored:
            is_pickled = type(data[0]) is object
            present, held, removed = values.decode(
                data[1] if is_pickled else data, allow_pickle=is_pickled
            )
            self.entries.update(zip(present, held, strict=True))
            for key in removed:
                self.entries.pop(key, None)
            self._append(data, present + removed)
