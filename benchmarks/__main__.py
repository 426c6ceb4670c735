"""Race aiodata against baselines and the installed peers, and print each ratio and its target.

The exit status is 1 if an entrant failed or gave a wrong answer. A missed target is only printed.
"""

import argparse
import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

from benchmarks.race import race
from benchmarks.report import text_table
from benchmarks.row import groups, rows_of

LIBRARIES = (
    "aiodata-pipelines anyio uvloop numpy aiostream grain ray spdl streamable tensorflow "
    "tensorflow-cpu tfrecord torch pyarrow datasets webdataset aiohttp aiokafka zephon bytewax"
)


def describe_machine() -> dict:
    processor, cores = platform.machine(), os.cpu_count()
    if sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
        _, found, rest = Path("/proc/cpuinfo").read_text().partition("model name")
        if found:
            processor = rest.splitlines()[0].strip("\t: ")
    versions = {}
    for library in LIBRARIES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    gpu = None
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
        gpu = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return {
        "gpu": gpu,
        "processor": processor,
        "cores": cores,
        "system": platform.system(),
        "python": platform.python_version(),
        "versions": versions,
    }


def main(arguments=None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help="names of rows or groups, or globs (default: all with a target)"
    )
    parser.add_argument("--list", action="store_true", help="list the rows and run nothing")
    parser.add_argument("--rounds", type=int, help="default: 3, or 1 with --quick")
    parser.add_argument("--quick", action="store_true", help="a tenth of the input: a smoke test")
    parser.add_argument("--no-peers", action="store_true", help="only aiodata and the baselines")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    parser.add_argument(
        "--free-threaded",
        type=os.path.abspath,
        metavar="PYTHON",
        help="a Python without the GIL that has aiodata, for the row no-gil",
    )
    args = parser.parse_args(arguments)
    rounds = (1 if args.quick else 3) if args.rounds is None else args.rounds
    if rounds < 1:
        parser.error(f"--rounds must be at least 1, got {rounds}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")

    everything = [(group, row) for group in groups() for row in rows_of(group).values()]
    chosen = {}
    if not args.rows:
        chosen = {row.name: (group, row) for group, row in everything if row.targets or args.list}
    for pattern in args.rows:
        matches = {
            row.name: (group, row)
            for group, row in everything
            if group == pattern or fnmatch(row.name, pattern)
        }
        if not matches:
            parser.error(f"no row or group matches {pattern!r}; see --list")
        chosen |= matches
    if args.list:
        for group, row in chosen.values():
            print(f"{group:10} {row.name:26} {row.description}")
        return 0

    start = time.monotonic()
    run = {"version": 1, "machine": describe_machine(), "rounds": rounds, "quick": args.quick}
    run["rows"] = []
    settings = {"quick": args.quick, "peers": not args.no_peers}
    for group, row in chosen.values():
        raced = race(group, row, rounds=rounds, free_threaded=args.free_threaded, **settings)
        run["rows"].append(raced)
        run["seconds"] = time.monotonic() - start
        if args.json:  # After every row, so that an interrupted run keeps what it has.
            args.json.write_text(json.dumps(run, indent=1) + "\n")
    print(text_table(run))
    return int(any(each["error"] for row in run["rows"] for each in row["entrants"].values()))


if __name__ == "__main__":
    sys.exit(main())
