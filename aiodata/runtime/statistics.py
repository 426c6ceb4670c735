"""What `stats()` returns: each stage's figures, and which stage limits the rate."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiodata.plan.node import Node, Trait
from aiodata.runtime.meter import Meter

CONSUMER = "consumer"
_LONG_BLOCK_SECONDS = 0.1


@dataclass(frozen=True)
class StageStats:
    """One stage's figures. Times are seconds; parallel work is divided by the calls allowed."""

    name: str
    kind: str
    origin: str
    inputs: tuple[int, ...]  # where the stages that feed this one stand in `Stats.stages`
    inner: bool  # part of the datasets that a flat_map or interleave opens
    elements: int
    working: float
    starved: float  # waiting for input
    blocked: float  # waiting for room in its buffer
    queue_fill: float | None  # the mean, from 0 to 1; None without a buffer
    settings: Mapping[str, Any]  # what AUTOTUNE has chosen
    counts: Mapping[str, int]  # such as "failed", "retried", "dropped" and "padded"


@dataclass(frozen=True)
class Stats:
    """The figures of an open or finished pipeline. `str()` gives a table."""

    stages: tuple[StageStats, ...]  # sources first
    bottleneck: str  # a stage's name, or "consumer"
    advice: str
    warnings: tuple[str, ...]
    elapsed: float
    consumer_waited: float

    def __str__(self) -> str:
        from aiodata.runtime.report import stats_table

        return stats_table(self)

    def _repr_html_(self) -> str:
        from aiodata.runtime.report import stats_fragment

        return stats_fragment(self)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page that draws the pipeline with its figures."""
        from aiodata.runtime.report import stats_page

        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(stats_page(self))


def collect(consumer: Meter, elapsed: float, waited: float) -> Stats:
    rows: list[tuple[StageStats, Node]] = []
    warnings: list[str] = []

    def visit(meter: Meter) -> tuple[tuple[int, ...], float]:
        """Adds rows. Returns where the output comes from, and work that has no row yet."""
        visited = [visit(each) for each in list(meter.inputs.values())]
        inputs = tuple(index for indices, _ in visited for index in indices)
        working = meter.working if meter.working is not None else meter.seconds - meter.starved
        working = max(working, 0.0) + sum(hidden for _, hidden in visited)
        node = meter.node
        if node is None or node.internal:
            return inputs, working
        if meter.longest_block > _LONG_BLOCK_SECONDS:
            warnings.append(
                f"{node.place} held the event loop for {meter.longest_block:.2f} s. Move its "
                "function to a thread with num_parallel_calls, or make it async"
            )
        parts = node.parts()
        shares = meter.part_seconds if any(meter.part_seconds) else [1.0] * len(parts)
        for index, part in enumerate(parts):
            last = index == len(parts) - 1
            row = StageStats(
                name=part.label,
                kind=part.title,
                origin=part.origin,
                inputs=inputs,
                inner=meter.inner,
                elements=meter.elements + sum(meter.part_dropped[index + 1 :]),
                working=working * shares[index] / sum(shares),
                starved=0.0 if index else meter.starved,
                blocked=meter.blocked if last else 0.0,
                queue_fill=meter.fill_total / meter.fill_samples if meter.fill_samples else None,
                settings=dict(meter.settings),
                counts=dict(meter.counts) if last else {},
            )
            inputs = (len(rows),)
            rows.append((row, part))
        return inputs, 0.0

    visit(consumer)
    slowest = max(rows, key=lambda row: row[0].working, default=None)
    if slowest is None or elapsed - waited >= max(slowest[0].working, waited):
        bottleneck, advice = (
            CONSUMER,
            "The pipeline is ahead of its consumer: speed up the loop that reads it.",
        )
    else:
        bottleneck, advice = slowest[0].name, _advice(*slowest)
    stages = tuple(row for row, _ in rows)
    return Stats(stages, bottleneck, advice, tuple(warnings), elapsed, waited)


def _advice(row: StageStats, node: Node) -> str:
    if node.has(Trait.READS_FILES):
        fix = "raise num_parallel_reads, or use faster storage or lighter compression"
    elif not node.inputs or node.has(Trait.LOOKUP):
        fix = "make the source faster, read several with interleave, or move its work to a map"
    elif not hasattr(node, "calls"):
        fix = "give it less to do, or spread the pipeline over workers with auto_shard"
    elif node.has(Trait.CONCURRENT) or row.settings:
        fix = 'allow more parallel calls, or use executor="process" if it runs pure Python'
    else:
        fix = "run it in parallel, in a map or interleave with num_parallel_calls=AUTOTUNE"
    return f"Most time goes to '{row.name}': {fix}."
