"""A plan as text."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from aiodata.plan.node import Node
from aiodata.urls import redacted_text


def printable(text: str) -> str:
    """`text` on one line, with escapes for what a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)


def signature(node: Node) -> str:
    """What a checkpoint records of a node, to know the pipeline again."""
    return f"{node.title}({_settings(node.arguments())})"


def settings_text(node: Node) -> str:
    return printable(redacted_text(_settings({**node.arguments(), **node.tuning()})))


def _calls(parts: tuple[Node, ...]) -> str:
    return " + ".join(
        f"{part.title}({settings_text(part)})" + (f" '{printable(part.name)}'" if part.name else "")
        for part in parts
    )


class ShownStage(NamedTuple):
    """A stage as it is shown: hidden nodes are left out, and fused ones share a step."""

    parts: tuple[Node, ...]
    notes: tuple[str, ...]
    inputs: tuple["ShownStage", ...]


def steps_of(node: Node) -> tuple[tuple[ShownStage, ...], tuple[str, ...]]:
    """The steps whose output is the node's, and any notes that have found no step yet."""
    visited = [steps_of(branch) for branch in node.inputs]
    inputs = tuple(step for steps, _ in visited for step in steps)
    notes = (*(note for _, loose in visited for note in loose), *node.notes)
    if not (node.internal or node.fused_with_input) or not (inputs or node.internal):
        return (ShownStage(node.parts(), notes, inputs),), ()
    if len(inputs) != 1:
        return inputs, notes
    (last,) = inputs
    parts = last.parts if node.internal else last.parts + node.parts()
    return (ShownStage(parts, (*last.notes, *notes), last.inputs),), ()


def plan_text(plan: Node) -> str:
    """One stage a line, sources first. The branches of a joining stage are indented above it."""
    return "\n".join(line for step in steps_of(plan)[0] for line in _lines(step))


def _lines(step: ShownStage) -> list[str]:
    lines = []
    for branch in step.inputs:
        above = _lines(branch)
        if len(step.inputs) > 1:
            above = [("| " if i else "+ ") + line for i, line in enumerate(above)]
        lines += above
    notes = "".join(f"  [{note}]" for note in dict.fromkeys(step.notes))
    return [*lines, _calls(step.parts) + notes]
