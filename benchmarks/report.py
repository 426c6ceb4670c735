"""A run's results as tables, for the terminal and for the docs."""

from collections import Counter

from benchmarks.row import BEST_PEER

UNITS = {
    "seconds": " s",
    "peak_mib": " MiB",
    "held_mib": " MiB",
    "ms": " ms",
    "checkpoint_ms": " ms for a checkpoint",
    "longest_pause_ms": " ms without a new call",
    "bytes": " bytes",
    "cpu_percent": "% of a core",
    "consumer": " of the cores' time in the consumer",
    "pause_ms": " ms for the longest pause",
}
RATIO_OF = {"rate": "rate", "peak_mib": "peak memory", "seconds": "time", "ms": "time"}
TARGET_HEADINGS = ("Row", "Comparison", "Result", "Target", "Verdict")


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_figure(metric: str, value: float) -> str:
    if metric != "rate":
        return three_digits(value) + UNITS.get(metric, f" {metric}")
    for factor, prefix in ((1e6, "M"), (1e3, "k")):
        if value >= factor:
            return f"{three_digits(value / factor)}{prefix}/s"
    return f"{three_digits(value)}/s"


def target_cells(row: dict, target: dict) -> tuple[str, ...]:
    against, metric, rival = target["against"], target["metric"], target["rival"]
    if against:
        other = rival or " or ".join(against)
        if rival and (BEST_PEER in against or len(against) > 1):
            other += f" ({BEST_PEER if BEST_PEER in against else 'best setting'})"
        comparison = f"{RATIO_OF.get(metric, metric)}: {target['subject']} / {other}"
    else:
        comparison = target["subject"]

    def show(value):
        if not against:
            return format_figure(metric, value)
        return f"{value:.2f}x" if value >= 0.01 else f"{value:.1g}x"

    if target["at_least"] is None:
        bound = f"at most {show(target['at_most'])}"
    else:
        bound = f"at least {show(target['at_least'])}"
    result = "-" if target["value"] is None else show(target["value"])
    if against and target["verdict"] == "missed" and bound.endswith(f" {result}"):
        result = f"{target['value']:.4f}x"  # Rounding would hide the miss.
    return row["name"], comparison, result, bound, target["verdict"]


def all_target_cells(run: dict) -> list[tuple[str, ...]]:
    return [target_cells(row, target) for row in run["rows"] for target in row["targets"]]


def entrant_figures(row: dict) -> str:
    def show(name, result):
        if result["error"]:
            return f"{name}: failed"
        cap = f" (first {result['size']:,})" if result["capped"] else ""
        median = result["median"]
        if "start" in median:
            cap += f" (first batch in {median['start']:.2f} s, consumer {median['consumer']:.1%})"
        return f"{name}: {format_figure(row['metric'], median[row['metric']])}{cap}"

    return "; ".join(show(name, result) for name, result in row["entrants"].items())


def summary(run: dict) -> str:
    verdicts = Counter(cells[-1] for cells in all_target_cells(run))
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    text = f"Targets: {counts}. Rounds: {run['rounds']}. The run took {run['seconds']:.0f} s."
    if run["quick"]:
        text += " A quick run shows that the entrants work; its figures mean little."
    return text


def text_table(run: dict) -> str:
    figures = [f"{row['name']}: {entrant_figures(row)}" for row in run["rows"]]
    table = [TARGET_HEADINGS, *all_target_cells(run)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    return "\n".join(["", *figures, "", *lines, "", summary(run)])


def markdown_table(headings, rows) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def machine_text(run: dict) -> str:
    machine = run["machine"]
    host = f"{machine['cores']} cores of {machine['processor']}"
    host += f" and an {machine['gpu']}" if machine.get("gpu") else ""
    return f"{host}, {machine['system']}, Python {machine['python']}"


def targets_table(rows: list[dict]) -> str:
    """A line for each row. A result that misses its target is bold."""

    def show(row, target):
        _, comparison, result, bound, verdict = target_cells(row, target)
        result = {"met": result, "missed": f"**{result}**"}.get(verdict, verdict)
        bound = bound.replace("at least ", "≥ ").replace("at most ", "≤ ")
        return f"{comparison.removeprefix('rate: ')}: {result} ({bound})"

    lines = [
        (row["name"], row["description"], "<br>".join(show(row, each) for each in row["targets"]))
        for row in rows
    ]
    return markdown_table(("Row", "Workload", "Result (target)"), lines)


def medians_table(rows: list[dict]) -> str:
    return markdown_table(("Row", "Median"), [(row["name"], entrant_figures(row)) for row in rows])
