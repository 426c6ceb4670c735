"""A plan as text."""

from collections.abc import Mapping
from typing import Any

from aiodata.plan.node import Node


def _settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)


def signature(node: Node) -> str:
    """What a checkpoint records of a node, to know the pipeline again."""
    return f"{node.title}({_settings(node.arguments())})"


def describe(node: Node) -> str:
    calls = []
    for part in node.parts():
        name = f" '{part.name}'" if part.name else ""
        calls.append(f"{part.title}({_settings({**part.arguments(), **part.tuning()})}){name}")
    return " + ".join(calls)


def plan_text(plan: Node) -> str:
    """One stage a line, sources first. The branches of a joining stage are indented above it."""
    return "\n".join(_lines(plan))


def _lines(node: Node) -> list[str]:
    lines = []
    for branch in node.inputs:
        above = _lines(branch)
        if len(node.inputs) > 1:
            above = [("| " if i else "+ ") + line for i, line in enumerate(above)]
        lines += above
    notes = "".join(f"  [{note}]" for note in node.notes)
    if node.fused_with_input and lines:
        call, _, earlier = lines[-1].partition("  [")
        lines[-1] = f"{call} + {describe(node)}{'  [' + earlier if earlier else ''}{notes}"
    elif not node.internal:
        lines.append(describe(node) + notes)
    elif lines:
        lines[-1] += notes
    return lines
