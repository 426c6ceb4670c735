"""The sentences in which statistics say what to do."""

import os
from collections.abc import Mapping
from typing import Any

from aiodata.engine.stats.records import StageStats
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.calls import Calls, Filter
from aiodata.plan.nodes.interleave import Interleave

UNREAD = "Nothing has been read yet."
UNTIMED = "Times are not measured with Options(statistics=False)."
DISTRIBUTE = " If it computes, and does not wait, distribute() runs the pipeline on every core."
UNEXPLAINED = " Finished work explains little of the wait, though: a call may still be running."


def for_consumer(elapsed: float, waited: float) -> str:
    if waited < 0.1 * elapsed:
        return "The pipeline is ahead of its consumer: speed up the loop that reads it."
    return (
        f"Most time goes to the loop that reads the pipeline. That loop also waits "
        f"{min(waited / elapsed, 1):.0%} of the time; if it blocks, open(background=True) helps."
    )


def for_input(node: Node) -> str:
    return (
        f"The pipeline is waiting for input from '{node.label}' ({os.path.basename(node.origin)}), "
        "and keeps up with what arrives."
    )


def for_stage(node: Node, row: StageStats) -> str:
    place = os.path.basename(row.origin)
    return f"Most time goes to '{row.name}' ({place}): {_fix(node, row.settings)}."


def _fix(node: Node, tuned: Mapping[str, Any]) -> str:
    if node.kind == "distribute":
        return "make it faster, or give distribute more shards and workers if cores are idle"
    if node.has(Trait.READS_FILES):
        return "raise num_parallel_reads, or use faster storage or lighter compression"
    if node.has(Trait.PACED):
        return "it holds elements back as it was told to, so only a higher limit helps"
    if node.has(Trait.LOOKUP):
        return "look the items up in a parallel map over Dataset.range"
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
    if node.calls is None or tuned.get("num_parallel_calls") == "inline":
        if node.calls is not None:
            return "each call is too quick for threads, so batch first and work on whole arrays"
        return "run it in parallel, with num_parallel_calls=AUTOTUNE"
    return "allow more parallel calls, or make each call faster"


def for_blocking(node: Node, seconds: float) -> str:
    fix = "Move its work to a map with num_parallel_calls"
    if isinstance(node, Calls | Interleave) and not isinstance(node, Filter):
        fix = "Move its function to a thread with num_parallel_calls"
    return f"{node.place} held the event loop for {seconds:.2f} s. {fix}, or make it async."
