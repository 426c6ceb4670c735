"""Statistics as text."""

from aiodata.engine.stats.records import CONSUMER, Figures, StageStats
from aiodata.plan.text import printable


def duration(seconds: float) -> str:
    if seconds < 0.00005:
        return "0"
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.00995 else 0}f} ms"
    return f"{seconds:,.{2 if seconds < 9.995 else 1}f} s"


def delivered(stats: Figures) -> int:
    """The last stage's outputs. A few may still wait in its buffer."""
    return stats.stages[-1].elements if stats.stages else 0


def rate(stats: Figures) -> str:
    per_second = delivered(stats) / stats.elapsed if stats.elapsed else 0.0
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def consumer_working(stats: Figures) -> float:
    return max(stats.elapsed - stats.consumer_waited, 0.0)


def consumer_limits(stats: Figures) -> bool:
    return stats.bottleneck == CONSUMER and not any(row.is_bottleneck for row in stats.stages)


def remarks(row: StageStats) -> list[str]:
    tuned = [f"{name}={value}" for name, value in row.settings.items()]
    return tuned + [f"{number:,} {event}" for event, number in row.counts.items()]


_HEADINGS = ["  stage", "elements", "working", "starved", "blocked", "queue", ""]


def stats_table(stats: Figures) -> str:
    rows = [_HEADINGS]
    for row, indent in zip(stats.stages, _indents(stats), strict=True):
        rows.append(
            [
                ("> " if row.is_bottleneck else "  ") + indent + printable(row.name),
                f"{row.elements:,}",
                *map(duration, (row.working, row.starved, row.blocked)),
                "" if row.queue_fill is None else f"{row.queue_fill:.0%}",
                ", ".join(remarks(row)),
            ]
        )
    name = ("> " if consumer_limits(stats) else "  ") + CONSUMER
    times = map(duration, (consumer_working(stats), stats.consumer_waited))
    rows.append([name, "", *times, "", "", ""])

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), remarks]).rstrip()
        for name, *numbers, remarks in rows
    ]
    summary = f"{delivered(stats):,} elements in {stats.elapsed:,.2f} s"
    lines += ["", f"{summary}, {rate(stats)} a second."]
    lines.append(printable(f"Bottleneck: {stats.bottleneck}. {stats.advice}"))
    lines += [printable(f"Warning: {warning}") for warning in stats.warnings]
    return "\n".join(lines)


def _indents(stats: Figures) -> list[str]:
    """Marks branches as `explain()` does. An interleave's own input stays on the main line."""
    indents = [""] * len(stats.stages)
    firsts: list[int] = []  # each row's branch reaches from this row to itself
    for index, row in enumerate(stats.stages):
        firsts.append(firsts[row.inputs[0]] if row.inputs else index)
        branches = row.inputs if len(row.inputs) > 1 else ()
        if branches and stats.stages[branches[0]].inner != stats.stages[branches[-1]].inner:
            branches = branches[1:]
        for last in branches:
            for at in range(firsts[last], last + 1):
                indents[at] = ("+ " if at == firsts[last] else "| ") + indents[at]
    return indents
