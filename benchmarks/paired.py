"""Run aiodata's entrants on another commit and on this checkout in turn, and compare the two.

A row that the other commit cannot run is left out.
"""

import argparse
import statistics
import subprocess
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.race import ROOT, TrialError, run_trial
from benchmarks.row import groups, rows_of

CLEAR_GAIN = 1.5  # two pairs above this end a row: further ones would only be slow


def checkout(commit: str, folder: Path) -> None:
    """That commit's package, beside today's benchmarks."""
    archive = subprocess.run(
        ["git", "archive", commit, "aiodata"], cwd=ROOT, capture_output=True, check=True
    )
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    (folder / "benchmarks").symlink_to(ROOT / "benchmarks")


def speed_ratios(group, row, entrant, other: Path, pairs: int) -> list[float]:
    """Above 1 where this checkout is better. The two take turns at going first."""
    ratios = []
    for pair in range(pairs):
        figures = {
            root: run_trial(group, row.name, entrant.name, entrant.size, root)["figures"]
            for root in ((other, ROOT) if pair % 2 else (ROOT, other))
        }
        ratio = figures[ROOT][row.metric] / figures[other][row.metric]
        ratios.append(ratio if row.metric == "rate" else 1 / ratio)
        if len(ratios) > 1 and min(ratios) > CLEAR_GAIN:
            break
    return ratios


def main(arguments=None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paired", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("rows", nargs="*", default=["*"], help="names of rows, or globs")
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args(arguments)
    everything = [(group, row) for group in groups() for row in rows_of(group).values()]
    with tempfile.TemporaryDirectory() as folder:
        checkout(args.commit, Path(folder))
        for group, row in everything:
            if not any(fnmatch(row.name, pattern) for pattern in args.rows):
                continue
            for name in dict.fromkeys(target.subject for target in row.targets):
                entrant = row.entrants[name]
                if entrant.free_threaded:
                    continue
                if row.prepare:
                    row.prepare(entrant.size)
                try:
                    ratios = speed_ratios(group, row, entrant, Path(folder), args.pairs)
                except TrialError as error:
                    print(f"{row.name}: {name}: left out: {str(error).splitlines()[-1]}")
                    continue
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}, {len(ratios)} pairs"
                print(
                    f"{row.name}: {name}: {statistics.median(ratios):.2f}x ({spread})", flush=True
                )


if __name__ == "__main__":
    main()
