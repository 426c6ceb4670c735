"""scan: a map that carries a state from each element to the next."""

import copy
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial
from typing import Any

from aiodata.contract import LargeState, Operator
from aiodata.elements.keys import as_key
from aiodata.elements.structure import IMMUTABLE
from aiodata.engine.tasks.backend import wall_clock
from aiodata.errors import AiodataError
from aiodata.operators.keyed import KeyedState
from aiodata.plan.functions import Function, then
from aiodata.plan.node import Pass, Trait, find
from aiodata.plan.nodes.operator import OperatorNode

_EXPIRIES_A_CALL = 3  # more than a call can add, and few enough to cause no pause


class Folding(OperatorNode):
    """Calls `fn(state, element)`, starting from a copy of `initial`."""

    initial: Any
    fn: Function
    key_of: Function | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if source := find(self.input, Trait.ACKNOWLEDGES):
            raise AiodataError(
                f"{self.kind}'s state would be lost on a restart, while {source.place} takes its "
                'elements for finished. Give the source position="checkpoint" (your own Source '
                "needs get_state), so that both are saved together; or gather elements with batch"
            )

    def fresh(self) -> Any:
        return self.initial if type(self.initial) in IMMUTABLE else copy.deepcopy(self.initial)

    def fold(self) -> Callable[[Any, Any], Any]:
        given = self.fn.given
        if self.fn.spreads_beside_another:
            return lambda state, element: given(state, *element)
        return given


class Scan(Folding):
    kind = "scan"
    declares = Trait.POSITIONAL | Trait.ONE_TO_ONE | Trait.KEEPS_GAPS
    gives_users_objects = True
    ttl: float | None = None

    def arguments(self) -> Mapping[str, Any]:
        return {"by": self.key_of and "key", "expires": self.ttl and True}

    def tuning(self) -> Mapping[str, Any]:
        return {"ttl": self.ttl}

    def varies(self) -> str | None:
        reason = "forgets by time, which differs between workers; shard before it"
        return reason if self.ttl else None

    def operator(self, context: Pass) -> Operator[Any, Any]:
        if self.ttl is not None:
            return _Expiring(self)
        return _Scanning(self) if self.key_of is None else _ByKey(self)


def _checked(result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"scan_func must return (new state, output), got {result!r}")
    return result


class _Scanning(Operator[Any, Any]):
    def __init__(self, node: Scan) -> None:
        self.carried, self.fn = node.fresh(), node.fold()

    def process(self, element: Any) -> Any:
        return then(self.fn(self.carried, element), self.keep)

    def keep(self, result: Any) -> list[Any]:
        self.carried, output = _checked(result)
        return [output]

    def get_state(self) -> Any:
        return {"carried": self.carried}

    def set_state(self, state: Any) -> None:
        self.carried = state["carried"]


class _ByKey(Operator[Any, Any]):
    def __init__(self, node: Scan) -> None:
        self.node, self.fn, self.states = node, node.fold(), KeyedState()
        self.key_of = node.key_of.call if node.key_of else lambda _: None

    def process(self, element: Any) -> Any:
        key = as_key(self.key_of(element))
        return then(self.fn(self.carried(key), element), partial(self.keep, key))

    def carried(self, key: Hashable) -> Any:
        entries = self.states.entries
        return entries[key] if key in entries else self.node.fresh()

    def keep(self, key: Hashable, result: Any) -> list[Any]:
        state, output = _checked(result)
        self.states.put(key, state)
        return [output]

    def get_state(self) -> Any:
        return LargeState(lambda allow_pickle: {"keys": self.states.stored(allow_pickle)})

    def set_state(self, state: Any) -> None:
        self.states.restore(state["keys"])


class _Expiring(_ByKey):
    """Each entry has the time of its last element, by the wall clock, which a resume shares."""

    def __init__(self, node: Scan) -> None:
        super().__init__(node)
        self.ttl = node.ttl or 0.0
        self.queue: deque[tuple[float, Hashable]] = deque()  # each key, and when it was entered

    @cached_property
    def clock(self) -> Callable[[], float]:
        return wall_clock()

    def carried(self, key: Hashable) -> Any:
        entries, queue = self.states.entries, self.queue
        self.now = self.clock()
        expired = self.now - self.ttl
        for _ in range(_EXPIRIES_A_CALL):
            if not queue or queue[0][0] > expired:
                break
            if entries[old := queue.popleft()[1]][0] > expired:
                queue.append((self.now, old))
            else:
                self.states.remove(old)
                self.record("forgotten")
        entry = entries.get(key)
        return entry[1] if entry and entry[0] > expired else self.node.fresh()

    def keep(self, key: Hashable, result: Any) -> list[Any]:
        state, output = _checked(result)
        if key not in self.states.entries:
            self.queue.append((self.now, key))
        self.states.put(key, (self.now, state))
        return [output]

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self.queue += ((entry[0], key) for key, entry in self.states.entries.items())
