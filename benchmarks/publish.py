"""Put the results of `python -m benchmarks --json FILE` into the performance page and its chart."""

import argparse
import json
from pathlib import Path

from benchmarks.chart import svg
from benchmarks.report import markdown

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
START, END = "<!-- results: written by benchmarks.publish -->", "<!-- end of results -->"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="later files replace earlier rows")
    parser.add_argument("--page", type=Path, default=PAGE)
    args = parser.parse_args(arguments)

    runs = [json.loads(path.read_text()) for path in args.results]
    for path, run in zip(args.results, runs, strict=True):
        if run.get("version") != 1:
            parser.error(f"{path} is not a results file of version 1")
        if run["quick"] or run["rounds"] < 3:
            parser.error(f"{path} is from a run with --quick or with fewer than three rounds")
        if run["machine"] != runs[0]["machine"]:
            parser.error(f"{path} is from another machine, or other versions, than the first file")
    rows = {row["name"]: row for run in runs for row in run["rows"]}
    merged = {**runs[0], "rows": list(rows.values()), "seconds": sum(r["seconds"] for r in runs)}

    before, _, rest = args.page.read_text().partition(START)
    _, found, after = rest.partition(END)
    if not found:
        parser.error(f"{args.page} must hold {START} and then {END}")
    chart = args.page.with_suffix(".svg")
    chart.write_text(svg(merged))
    args.page.write_text(f"{before}{START}\n\n{markdown(merged, chart.name)}\n\n{END}{after}")


if __name__ == "__main__":
    main()
