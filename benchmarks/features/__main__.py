"""Every public source, transform and writer beside its plain alternative, the worst first.

The target is 0.3 times the plain code's speed, or within 1.5 µs of it for each element. "Over"
is the slower of `async for` and `for` as a multiple of that allowance. Times are CPU times of all
threads, except in the rows marked *, which wait. The exit status is 1 if a row failed.
"""

import argparse
import contextlib
import importlib.util
import sys
import traceback
from fnmatch import fnmatch
from pathlib import Path

import uvloop

from benchmarks.__main__ import describe_machine
from benchmarks.features.inputs import Inputs, OtherInputs
from benchmarks.features.row import FEW, Row, Times, all_rows, measure
from benchmarks.report import machine_text

HEADINGS = [
    *["Feature", "Over", "`async for`, µs each", "`for`", "Plain"],
    *["Ten: `async for`, µs in all", "`for`", "Plain"],
]


def over(many: Times, size: int) -> float:
    allowed = max(many.plain / 0.3, many.plain + 1.5e-6 * size)
    return max(many.awaited, many.blocking or 0) / allowed


def cells(row: Row, size: int, many: Times, few: Times) -> list[str]:
    def shown(times, count):
        each = (seconds and seconds * 1e6 / count for seconds in vars(times).values())
        return ["" if n is None else f"{n:,.{2 if n < 10 else 0}f}" for n in each]

    title = row.title + " *" * row.waits
    return [title, f"{over(many, size):.2f}", *shown(many, size), *shown(few, 1)]


def text_table(lines: list[list[str]]) -> str:
    lines = [[heading.replace("`", "") for heading in HEADINGS], *lines]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([title.ljust(first), *map(str.rjust, figures, widths)])
        for title, *figures in lines
    )


def markdown_table(lines: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(HEADINGS) - 1)
    body = [[f"`{title}`", *figures] for title, *figures in lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in [HEADINGS, rule, *body])


def main(arguments=None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("rows", nargs="*", help="globs of titles (default: all)")
    parser.add_argument("--second", action="store_true", help="other shapes and sizes of input")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    parser.add_argument("--scale", type=float, default=1, help="a factor for the large inputs")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the table here too")
    args = parser.parse_args(arguments)
    if args.rounds < 1 or args.scale <= 0:
        parser.error("--rounds and --scale must be above 0")
    if args.markdown and not args.markdown.parent.is_dir():
        parser.error(f"--markdown: there is no folder {args.markdown.parent}")
    for pattern in args.rows:
        if not any(fnmatch(row.title, pattern) for row in all_rows()):
            parser.error(f"no row matches {pattern!r}")

    results, failed, made = [], False, {}
    with contextlib.ExitStack() as stack:
        for row in all_rows():
            if not any(fnmatch(row.title, pattern) for pattern in args.rows or "*"):
                continue
            if row.needs and importlib.util.find_spec(row.needs) is None:
                print(f"{row.title} sits out: {row.needs} is not installed", file=sys.stderr)
                continue
            size = max(int(row.size * args.scale * (0.6 if args.second else 1)), FEW)
            for count in {size, FEW} - made.keys():
                made[count] = stack.enter_context((OtherInputs if args.second else Inputs)(count))
            try:
                many, few = (uvloop.run(measure(row, made[n], args.rounds)) for n in (size, FEW))
            except Exception:
                print(f"{row.title} FAILED\n{traceback.format_exc()}", file=sys.stderr)
                failed = True
            else:
                results.append((over(many, size), cells(row, size, many, few)))
    lines = [line for _, line in sorted(results, reverse=True)]
    print(text_table(lines))
    if args.markdown:
        host = machine_text({"machine": describe_machine()})
        about = " ".join(__doc__.partition(" The exit")[0].split())
        head = (
            f"<!-- Written by benchmarks.features. -->\n\n# Every feature\n\n{about} On {host}.\n\n"
        )
        args.markdown.write_text(head + markdown_table(lines), encoding="utf-8")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
