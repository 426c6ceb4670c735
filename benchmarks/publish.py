"""Write the results of `python -m benchmarks --json FILE` as a page of the manual.

It takes a whole run on two cores, or a run of the trainer's rows on more.
"""

import argparse
import json
from pathlib import Path

from benchmarks.chart import svg
from benchmarks.report import machine_text, medians_table, summary, targets_table
from benchmarks.row import groups, rows_of

RESULTS = Path(__file__).parent.parent / "docs" / "results"

# The rows that come first, by heading, and that the chart shows.
MAIN_ROWS = {
    "Feeding a trainer": "clicks text images fast-images photos",
    "With a training step": "clicks-step text-step images-step photos-step",
    "Training data": "pretrain shuffled parquet csv arrays rebatch huggingface tfrecord tar jsonl",
    "Object stores": "many files large remote-parquet",
    "Calls and services": "io tail keyed stream expand kafka latency windows sql",
    "Work on the CPU": "jpeg python no-gil tiny",
}


def sections(rows: list[dict]) -> dict[str, list[dict]]:
    left = {row["name"]: row for row in rows}
    main = {
        heading: [left.pop(name) for name in names.split() if name in left]
        for heading, names in MAIN_ROWS.items()
    }
    return {
        heading: own for heading, own in (main | {"Further rows": [*left.values()]}).items() if own
    }


def page(run: dict, title: str, chart: str) -> str:
    versions = ", ".join(f"{name} {each}" for name, each in run["machine"]["versions"].items())
    parts = [
        "<!-- Written by benchmarks.publish. -->",
        f"# {title}",
        f"One run on {machine_text(run)}. {summary(run)}",
        "A result in bold misses its target. [Benchmarks](../benchmarks.md) has the method.",
        f"![Elements a second, for aiodata, the baselines and the peers]({chart})",
    ]
    for heading, rows in sections(run["rows"]).items():
        parts += [f"## {heading}", targets_table(rows)]
    parts += ["## Every entrant", medians_table(run["rows"]), f"Versions: {versions}."]
    return "\n\n".join(parts) + "\n"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--folder", type=Path, default=RESULTS)
    args = parser.parse_args(arguments)

    run = json.loads(args.results.read_text())
    if run.get("version") != 1:
        parser.error(f"{args.results} is not a results file of version 1")
    if run["quick"] or run["rounds"] < 3:
        parser.error(f"{args.results} is from a run with --quick or with fewer than three rounds")
    if run["machine"]["cores"] > 2:
        name, title, needed = "many-cores", "Results on a trainer's machine", rows_of("trainer")
    else:
        name, title = "two-cores", "Results on two cores"
        needed = [row.name for each in groups() for row in rows_of(each).values() if row.targets]
    if missing := [each for each in needed if each not in {row["name"] for row in run["rows"]}]:
        parser.error(f"{args.results} is not from a whole run: it lacks {', '.join(missing)}")

    shown = " ".join(MAIN_ROWS.values()).split()
    chart = svg([row for row in run["rows"] if row["name"] in shown])
    (args.folder / f"{name}.svg").write_text(chart, encoding="utf-8")
    (args.folder / f"{name}.md").write_text(page(run, title, f"{name}.svg"), encoding="utf-8")


if __name__ == "__main__":
    main()
