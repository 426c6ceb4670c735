"""unique: the first occurrence of each element."""

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import Any

from aiodata.contract import Operator
from aiodata.elements.keys import as_key
from aiodata.engine.tasks.backend import wall_clock
from aiodata.plan.functions import Function, then
from aiodata.plan.history import Journal, Later
from aiodata.plan.node import Pass, Trait
from aiodata.plan.nodes.operator import OperatorNode


class Unique(OperatorNode):
    kind = "unique"
    declares = Trait.POSITIONAL | Trait.SELECTS
    key_of: Function | None = None
    limit: int | None = None
    ttl: float | None = None

    def arguments(self) -> Mapping[str, Any]:
        return {"by": self.key_of and "key", "limit": self.limit, "ttl": self.ttl}

    def varies(self) -> str | None:
        if self.ttl is None:
            return None
        return "forgets by time, which differs between workers; use limit=, or shard before it"

    def operator(self, context: Pass) -> Operator[Any, Any]:
        return _Deduplicating(self)


class _Deduplicating(Operator[Any, Any]):
    """Forgets keys in the order in which they came. A repeat does not renew its key."""

    def __init__(self, node: Unique) -> None:
        self.key_of, self.limit, self.ttl = node.key_of, node.limit or sys.maxsize, node.ttl
        # By the wall clock. A plain dict takes half the memory, but is slow to lose its first key.
        self.expiry: Any = OrderedDict() if node.limit or node.ttl else {}
        self.next_expiry = -math.inf
        self.forgotten = Journal()

    @cached_property
    def now(self) -> Callable[[], float]:
        return wall_clock()

    def process(self, element: Any) -> Any:
        if self.key_of is None:
            return self.first(element, element)
        return then(self.key_of.call(element), lambda key: self.first(key, element))

    def first(self, key: Any, element: Any) -> tuple[Any, ...]:
        key, expiry, until = as_key(key), self.expiry, None
        if self.ttl is not None:
            if (now := self.now()) >= self.next_expiry:
                self.forget_expired(now)
            until = now + self.ttl
        if key in expiry:
            return ()
        expiry[key] = until
        if len(expiry) > self.limit:
            self.forgotten.add(expiry.popitem(last=False))
            self.record("forgotten")
        return (element,)

    def forget_expired(self, now: float) -> None:
        while self.expiry:
            self.next_expiry = next(iter(self.expiry.values()))
            if self.next_expiry > now:
                return
            self.forgotten.add(self.expiry.popitem(last=False))

    def get_state(self) -> Any:
        forgotten, count = self.forgotten.from_now(), len(self.expiry)

        def state() -> dict[str, Any]:
            gone = forgotten()
            seen = list(islice(chain((key for key, _ in gone), self.expiry), count))
            times = islice(chain((until for _, until in gone), self.expiry.values()), count)
            return {"seen": seen, "expiry": self.ttl and list(times)}

        return Later(state)

    def set_state(self, state: Any) -> None:
        self.expiry.update(zip_longest(state["seen"], state.get("expiry") or ()))
