"""From the meters: each stage's figures, which stage limits the rate, and what to do."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

from aiodata.engine.stats.meter import Meter
from aiodata.engine.stats.report import CONSUMER, StageStats, Stats
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.calls import Calls, Filter, Interleave
from aiodata.plan.nodes.operator import is_endless
from aiodata.plan.text import settings_text

_LONG_BLOCK_SECONDS = 0.1
_MOSTLY = 0.8  # of the elapsed time

_DISTRIBUTE = " If it computes, and does not wait, distribute() runs the pipeline on every core."
_UNEXPLAINED = " Finished work explains little of the wait, though: a call may still be running."


def collect(consumer: Meter, elapsed: float, waited: float, *, timed: bool = True) -> Stats:
    table = _Table()
    table.visit(consumer, 1)
    rows = table.rows
    slowest = max(range(len(rows)), key=lambda index: rows[index].working, default=None)
    if not timed:
        rows = [replace(row, working=0.0, starved=0.0, blocked=0.0) for row in rows]
        limit, advice = "unknown", "Times are not measured with Options(statistics=False)."
    elif slowest is None or not elapsed:
        limit, advice = CONSUMER, "Nothing has been read yet."
    elif _consumer_limits(rows[slowest].working, table.loop_held, elapsed, waited):
        limit, advice = CONSUMER, _advice_for_consumer(elapsed, waited)
    elif (quiet := table.quietest(waited)) is not None:
        place = f"'{quiet.label}' ({os.path.basename(quiet.origin)})"
        limit = "input"
        advice = f"The pipeline is waiting for input from {place}, and keeps up with what arrives."
    else:
        rows[slowest] = row = replace(rows[slowest], is_bottleneck=True)
        limit, fix = row.name, _fix(table.nodes[slowest], row.settings)
        advice = f"Most time goes to '{row.name}' ({os.path.basename(row.origin)}): {fix}."
        if table.own_process_limits(table.nodes[slowest]):
            advice += _DISTRIBUTE
        if sum(each.working for each in rows) < (1 - _MOSTLY) * waited:
            advice += _UNEXPLAINED
    return Stats(tuple(rows), limit, advice, tuple(table.warnings), elapsed, waited)


def _consumer_limits(most_work: float, loop_held: float, elapsed: float, waited: float) -> bool:
    """Whoever blocks a shared loop lengthens the other's awaits, so some times are too long."""
    if loop_held > _MOSTLY * elapsed:
        return False
    return elapsed - waited >= min(max(most_work, waited), _MOSTLY * elapsed)


class _Table:
    """A row for each stage that the user wrote. Hidden stages add to the next one's row."""

    def __init__(self) -> None:
        self.rows: list[StageStats] = []
        self.nodes: list[Node] = []
        self.warnings: list[str] = []
        self.loop_held = 0.0  # by plain functions that run inline

    def own_process_limits(self, slowest: Node) -> bool:
        """Whether more processes could share its work: it neither waits nor has any already."""
        cannot_leave = Trait.LIVE | Trait.ONE_SHOT | Trait.PACED | Trait.STREAMS
        if any(node.has(cannot_leave) or node.kind == "distribute" for node in self.nodes):
            return False
        return not (isinstance(slowest, Calls) and slowest.runs_as_tasks)

    def quietest(self, waited: float) -> Node | None:
        """The live source that was waited for longest, if no stage has worked for longer."""
        waits = {n: row.starved for n, row in zip(self.nodes, self.rows, strict=True)}
        quiet = max(filter(_is_live_source, waits), key=waits.__getitem__, default=None)
        most_work = max(row.working for row in self.rows)
        return quiet if quiet and most_work < min(waits[quiet], waited / 2) else None

    def visit(self, meter: Meter, copies: int) -> tuple[tuple[int, ...], float]:
        """Adds rows. Returns where the output comes from, and work that has no row yet.

        `copies` of the stage run at once and share the meter, if it is in an inner dataset.
        """
        node, feeders = meter.node, list(meter.inputs.values())
        inner_copies = copies * _open_at_once(node, feeders)
        visited = [self.visit(f, inner_copies if i else copies) for i, f in enumerate(feeders)]
        inputs = tuple(index for indices, _ in visited for index in indices)
        hidden = sum(seconds for _, seconds in visited)
        if meter.copies is not None and node is not None:
            inputs = self._add_copies(node, *meter.copies())
        own = meter.working if meter.working is not None else meter.seconds - meter.starved
        starved = meter.starved
        if node is not None and _is_live_source(node):  # its time passes until something arrives
            own, starved = 0.0, starved + max(own, 0.0)
            if (since := meter.waiting_since) is not None:  # The meter counts only finished waits.
                starved += perf_counter() - since
        working = max(own, 0.0) / copies + hidden
        if node is None or node.internal:
            if node is not None and node.notes and inputs:
                above = self.rows[inputs[0]]
                self.rows[inputs[0]] = replace(above, notes=(*above.notes, *node.notes))
            return inputs, working

        parts = node.parts()
        shares = meter.part_seconds if any(meter.part_seconds) else [1.0] * len(parts)
        if meter.longest_block and not (isinstance(node, Calls) and node.is_async):
            self.loop_held += working
        if meter.longest_block > _LONG_BLOCK_SECONDS:
            culprit = parts[shares.index(max(shares))]
            self.warnings.append(_advice_for_blocking(culprit, meter.longest_block))
        fill = meter.fill_total / meter.fill_samples if meter.fill_samples else None
        for index, part in enumerate(parts):
            last = index == len(parts) - 1
            row = StageStats(
                name=part.label,
                kind=part.title,
                origin=part.origin,
                arguments=settings_text(part),
                notes=node.notes,
                inputs=inputs,
                inner=meter.inner,
                elements=meter.elements + sum(meter.part_dropped[index + 1 :]),
                working=working * shares[index] / sum(shares),
                starved=0.0 if index else max(starved / copies - hidden, 0.0),
                blocked=meter.blocked / copies if last else 0.0,
                queue_fill=fill if last else None,
                settings=dict(meter.settings),
                counts=dict(meter.counts) if last else {},
                lag=meter.lag() if meter.lag else None,
            )
            inputs = (len(self.rows),)
            self.rows.append(row)
            self.nodes.append(part)
        return inputs, 0.0

    def _add_copies(
        self, node: Node, copies: list[tuple[StageStats, ...]], workers: int
    ) -> tuple[int, ...]:
        """One row for each stage inside `distribute`. Its times are those of a mean worker."""
        first, longest = len(self.rows), max(copies, key=len)
        for index, row in enumerate(longest):
            same = [r[index] for r in copies if len(r) > index and r[index].kind == row.kind]
            counts: Counter[str] = Counter()
            for each in same:
                counts.update(each.counts)
            times: dict[str, Any] = {
                name: sum(getattr(each, name) for each in same) / workers
                for name in ("working", "starved", "blocked")
            }
            row = replace(
                row,
                inputs=tuple(first + at for at in row.inputs),
                elements=sum(each.elements for each in same),
                counts=dict(counts),
                is_bottleneck=False,
                **times,
            )
            self.rows.append(row)
            self.nodes.append(node)
        return (len(self.rows) - 1,) if len(self.rows) > first else ()


def _is_live_source(node: Node) -> bool:
    return not node.inputs and (node.has(Trait.LIVE) or is_endless(node))


def _open_at_once(node: Node | None, feeders: list[Meter]) -> int:
    """How many inner datasets the stage reads at the same time. Its own input is fed first."""
    if not isinstance(node, Interleave) or not feeders:
        return 1
    cycle, calls = node.cycle_length, node.calls
    if not (calls or node.prefetches_inputs):
        return 1
    return max(1, min(calls if calls and calls > 0 else cycle, cycle, feeders[0].elements))


def _advice_for_consumer(elapsed: float, waited: float) -> str:
    if waited < 0.1 * elapsed:
        return "The pipeline is ahead of its consumer: speed up the loop that reads it."
    return (
        f"Most time goes to the loop that reads the pipeline. That loop also waits "
        f"{min(waited / elapsed, 1):.0%} of the time; if it blocks, open(background=True) helps."
    )


def _fix(node: Node, tuned: Mapping[str, Any]) -> str:
    if node.kind == "distribute":
        return "make it faster, or give distribute more shards and workers if cores are idle"
    if node.has(Trait.READS_FILES) or node.kind == "read_files":
        return "raise num_parallel_reads, or use faster storage or lighter compression"
    if node.has(Trait.PACED):
        return "it holds elements back as it was told to, so only a higher limit helps"
    if node.has(Trait.LOOKUP):
        return "end the pipeline with distribute(), or look the items up in a parallel map"
    if not node.inputs or node.has(Trait.STREAMS):
        return "make the source faster, read several with interleave, or move its work to a map"
    if isinstance(node, Interleave):
        if node.calls or node.prefetches_inputs:
            return "read more inputs at once, with a larger cycle_length and num_parallel_calls"
        return "read several inputs at once, in an interleave with num_parallel_calls=AUTOTUNE"
    if not isinstance(node, Calls):
        return "give it less to do"
    if node.calls is None and isinstance(node, Filter):
        return "mark it stateless and switch on filter_parallelization, or move its work to a map"
    if node.calls is None:
        return "run it in parallel, with num_parallel_calls=AUTOTUNE"
    if tuned.get("num_parallel_calls") == "inline":
        return "each call is too quick for threads, so batch first and work on whole arrays"
    return "allow more parallel calls, or make each call faster"


def _advice_for_blocking(node: Node, seconds: float) -> str:
    fix = "Move its work to a map with num_parallel_calls"
    if isinstance(node, Calls | Interleave) and not isinstance(node, Filter):
        fix = "Move its function to a thread with num_parallel_calls"
    return f"{node.place} held the event loop for {seconds:.2f} s. {fix}, or make it async."
