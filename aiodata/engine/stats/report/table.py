"""Statistics as a table of text."""

from aiodata.engine.stats.records import CONSUMER, Figures
from aiodata.engine.stats.report import figures
from aiodata.engine.stats.report.figures import duration
from aiodata.plan.text import printable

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
                ", ".join(figures.remarks(row)),
            ]
        )
    name = ("> " if figures.consumer_limits(stats) else "  ") + CONSUMER
    times = map(duration, (figures.consumer_working(stats), stats.consumer_waited))
    rows.append([name, "", *times, "", "", ""])

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), remarks]).rstrip()
        for name, *numbers, remarks in rows
    ]
    summary = f"{figures.delivered(stats):,} elements in {stats.elapsed:,.2f} s"
    lines += ["", f"{summary}, {figures.rate(stats)} a second."]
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
