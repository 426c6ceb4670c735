"""unique: the first occurrence of each element."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from itertools import chain, islice
from typing import Any

from aiodata.contract import Operator
from aiodata.elements.keys import as_key
from aiodata.engine.tasks.backend import wall_clock
from aiodata.plan.calls.functions import Function, then
from aiodata.plan.history import Journal, Later
from aiodata.plan.node import Pass, Trait, plan_node
from aiodata.plan.nodes.operator import OperatorNode


@plan_node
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
        bounded = self.limit is not None or self.ttl is not None
        return _Forgetting(self) if bounded else _Deduplicating(self)


class _Deduplicating(Operator[Any, Any]):
    def __init__(self, node: Unique) -> None:
        self.key_of = node.key_of
        self.seen: dict[Hashable, None] = {}  # in order, so its start is each earlier state

    def process(self, element: Any) -> Any:
        if self.key_of is None:
            return self.first(element, element)
        return then(self.key_of.call(element), lambda key: self.first(key, element))

    def first(self, key: Any, element: Any) -> tuple[Any, ...]:
        return (element,) if self.remember(as_key(key)) else ()

    def remember(self, key: Hashable) -> bool:
        """Whether the key is new."""
        if key in self.seen:
            return False
        self.seen[key] = None
        return True

    def get_state(self) -> Any:
        seen, count = self.seen, len(self.seen)
        return Later(lambda: {"seen": list(islice(seen, count))})

    def set_state(self, state: Any) -> None:
        self.seen = dict.fromkeys(state["seen"])


class _Forgetting(_Deduplicating):
    """Forgets keys in the order in which they came. A repeat does not renew its key."""

    def __init__(self, node: Unique) -> None:
        super().__init__(node)
        self.limit, self.ttl = node.limit or math.inf, node.ttl
        self.expiry: OrderedDict[Hashable, float] = OrderedDict()  # by the wall clock
        self.next_expiry = -math.inf
        self.forgotten = Journal()

    @cached_property
    def now(self) -> Callable[[], float]:
        return wall_clock()

    def remember(self, key: Hashable) -> bool:
        expiry, until = self.expiry, math.inf
        if self.ttl is not None:
            if (now := self.now()) >= self.next_expiry:
                self.forget_expired(now)
            until = now + self.ttl
        if key in expiry:
            return False
        expiry[key] = until
        if len(expiry) > self.limit:
            self.forgotten.add(expiry.popitem(last=False))
            self.record("forgotten")
        return True

    def forget_expired(self, now: float) -> None:
        while self.expiry:
            self.next_expiry = next(iter(self.expiry.values()))
            if self.next_expiry > now:
                return
            self.forgotten.add(self.expiry.popitem(last=False))

    def get_state(self) -> Any:
        forgotten, count = self.forgotten.from_now(), len(self.expiry)

        def state() -> dict[str, Any]:
            then = dict(islice(chain(forgotten(), self.expiry.items()), count))
            return {"seen": list(then), "expiry": self.ttl and list(then.values())}

        return Later(state)

    def set_state(self, state: Any) -> None:
        times = state["expiry"] or [math.inf] * len(state["seen"])
        self.expiry = OrderedDict(zip(state["seen"], times, strict=True))
