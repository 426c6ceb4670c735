"""Put the results of `python -m benchmarks --json FILE` into the manual."""

import argparse
import json
from pathlib import Path

from benchmarks.chart import svg
from benchmarks.report import machine_text, medians_table, summary, targets_table
from benchmarks.row import groups, rows_of

DOCS = Path(__file__).parent.parent / "docs"
START, END = "<!-- results: written by benchmarks.publish -->", "<!-- end of results -->"

# The rows of performance.md, by heading. benchmarks.md has the others.
MAIN_ROWS = {
    "Training data": "pretrain parquet csv arrays rebatch huggingface tfrecord tar jsonl",
    "Object stores": "many large remote-parquet",
    "Calls and services": "io tail keyed stream expand kafka latency",
    "Work on the CPU": "jpeg python no-gil tiny",
}


def main_page(run: dict, rows: dict[str, dict]) -> list[str]:
    parts = [f"From one run on {machine_text(run)}. A result in bold misses its target."]
    for heading, names in MAIN_ROWS.items():
        parts += [f"### {heading}", targets_table([rows[name] for name in names.split()])]
    return parts


def detail_page(run: dict, others: list[dict]) -> list[str]:
    versions = ", ".join(f"{name} {each}" for name, each in run["machine"]["versions"].items())
    return [
        f"{summary(run)} It had {versions}.",
        "![Elements a second, for aiodata, the baselines and the peers](performance.svg)",
        "### Further rows",
        targets_table(others),
        "### Every entrant",
        medians_table(run["rows"]),
    ]


def with_results(page: Path, parts: list[str]) -> str:
    before, _, rest = page.read_text().partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} must hold {START} and then {END}")
    return before + "\n\n".join([START, *parts, END]) + after


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--docs", type=Path, default=DOCS)
    args = parser.parse_args(arguments)

    run = json.loads(args.results.read_text())
    if run.get("version") != 1:
        parser.error(f"{args.results} is not a results file of version 1")
    if run["quick"] or run["rounds"] < 3:
        parser.error(f"{args.results} is from a run with --quick or with fewer than three rounds")
    rows = {row["name"]: row for row in run["rows"]}
    if missing := [name for group in groups() for name in rows_of(group) if name not in rows]:
        parser.error(f"{args.results} is not from a whole run: it lacks {', '.join(missing)}")

    shown = " ".join(MAIN_ROWS.values()).split()
    others = [row for name, row in rows.items() if name not in shown]
    pages = {"performance.md": main_page(run, rows), "benchmarks.md": detail_page(run, others)}
    try:
        texts = {name: with_results(args.docs / name, parts) for name, parts in pages.items()}
    except ValueError as error:
        parser.error(str(error))
    texts["performance.svg"] = svg([rows[name] for name in shown])
    for name, text in texts.items():
        (args.docs / name).write_text(text)


if __name__ == "__main__":
    main()
