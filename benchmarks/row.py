"""What a benchmark row is made of. Every `Row` in a `*_rows.py` file here joins the race.

    squares = Row("squares", "square numbers", size=100_000, expected=sum_of_squares)
    squares.target("aiodata", "loop", at_least=0.8)

    @squares.entrant("aiodata")
    async def squares_aiodata(trial):
        ds = aiodata.Dataset.range(trial.size).map(lambda x: x * x)
        with trial.timed():
            return sum([x async for x in ds])

An entrant is a plain or async function, run in a fresh process. What it returns must equal
`expected(trial.size)`, as JSON.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

BEST_PEER = "best peer"
LEADING_GROUPS = ("loop", "worker", "file", "growth")

Role = Literal["ours", "baseline", "peer"]


@dataclass(frozen=True)
class Entrant:
    name: str
    run: Callable[..., Any]
    role: Role
    needs: str | None
    size: int
    free_threaded: bool = False


@dataclass(frozen=True)
class Target:
    """A bound on `subject`'s figure, as a ratio to the best of `against` if that is given."""

    subject: str
    against: tuple[str, ...]
    metric: str
    at_least: float | None
    at_most: float | None


@dataclass
class Row:
    name: str
    description: str
    size: int
    expected: Callable[[int], Any]
    prepare: Callable[[int], Any] | None = None
    """Makes the data files for an input size, before any clock starts."""
    metric: str = "rate"
    """The figure to show: rate, seconds, peak_mib, or one that the entrants record."""
    once: bool = False
    """One round only, for a long run whose figure, such as peak memory, hardly varies."""
    noisy: bool = False
    """Three times the rounds, for a ratio that a shared machine moves by more than its margin."""
    entrants: dict[str, Entrant] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)

    def entrant(
        self, name, role: Role = "ours", *, needs=None, size=None, free_threaded=False, **settings
    ):
        """Register a function, to be called with a `Trial` and `settings`.

        It sits out if the module `needs` is not installed. `size` replaces the row's own.
        A `free_threaded` one runs on the interpreter that the command was given for that.
        """

        def register(function):
            run = partial(function, **settings)
            self.entrants[name] = Entrant(name, run, role, needs, size or self.size, free_threaded)
            return function

        return register

    def target(self, subject, *against, at_least=None, at_most=None, metric=None):
        self.targets.append(Target(subject, against, metric or self.metric, at_least, at_most))


def groups() -> list[str]:
    found = {path.stem.removesuffix("_rows") for path in Path(__file__).parent.glob("*_rows.py")}
    return [*LEADING_GROUPS, *sorted(found - set(LEADING_GROUPS))]


def rows_of(group: str) -> dict[str, Row]:
    module = importlib.import_module(f"benchmarks.{group}_rows")
    return {row.name: row for row in vars(module).values() if isinstance(row, Row)}
