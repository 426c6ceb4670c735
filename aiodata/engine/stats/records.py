"""The figures of a stage, and of a whole pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

CONSUMER = "consumer"
INPUT = "input"


@dataclass(frozen=True)
class StageStats:
    """One stage's figures. Times are seconds; parallel work is divided by the calls allowed."""

    name: str
    kind: str
    origin: str
    arguments: str  # as `explain()` shows them
    notes: tuple[str, ...]  # what sharding and the optimizer did here
    inputs: tuple[int, ...]  # where the stages that feed this one stand in `Stats.stages`
    inner: bool  # part of the datasets that a flat_map or interleave opens
    elements: int
    working: float
    starved: float  # waiting for input
    blocked: float  # waiting for room in its buffer
    queue_fill: float | None  # the mean, from 0 to 1; None without a buffer
    settings: Mapping[str, Any]  # what AUTOTUNE has chosen
    counts: Mapping[str, int]  # such as "failed", "retried", "dropped" and "padded"
    is_bottleneck: bool = False  # tells stages of the same name apart


@dataclass(frozen=True)
class Figures:
    """The fields of `Stats`, which the table and the page draw."""

    stages: tuple[StageStats, ...]  # sources first
    bottleneck: str  # a stage's name, "consumer" or "input"; "unknown" if statistics are off
    advice: str
    warnings: tuple[str, ...]
    elapsed: float
    consumer_waited: float
