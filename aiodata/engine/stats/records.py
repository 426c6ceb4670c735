"""The figures of a stage."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StageStats:
    """One stage's figures. Times are seconds; parallel work is divided by the calls allowed."""

    name: str  #: Its `name=`, or a label such as "map(decode)".
    kind: str  #: The transform, such as "map".
    origin: str  #: The line of your code that made it.
    arguments: str  #: As `explain()` shows them.
    notes: tuple[str, ...]  #: What sharding and the optimizer did here.
    inputs: tuple[int, ...]  #: Where the stages that feed this one stand in `Stats.stages`.
    inner: bool  #: Whether it is part of the datasets that a `flat_map` or `interleave` opens.
    elements: int  #: Its outputs so far.
    working: float  #: Time in its own work.
    starved: float  #: Time spent waiting for input.
    blocked: float  #: Time spent waiting for room in its buffer.
    queue_fill: float | None  #: How full its buffer was on average, from 0 to 1; None without one.
    settings: Mapping[str, Any]  #: What `AUTOTUNE` has chosen.
    counts: Mapping[str, int]  #: Events, such as "failed", "retried", "dropped" and "padded".
    is_bottleneck: bool = False  #: Tells the bottleneck from other stages of the same name.
    lag: int | None = None  #: Messages that wait at the broker, if the source knows.
