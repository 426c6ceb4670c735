"""The only ways in which a released program may break. Each is under a heading of CHANGELOG.md."""

from typing import NamedTuple


class Upgrade(NamedTuple):
    """The changelog's upgrade step, made in a file of the release before its code is run."""

    heading: str
    file: str
    old: str
    new: str


class Changed(NamedTuple):
    """A pipeline of pipelines.py that is refused, or gives another sequence."""

    heading: str
    pipeline: str


_TRAINERS = "Trainers that would skip data are refused", "tests/integrations/trainer_recipes.py"

CHANGES = [
    Upgrade(*_TRAINERS, "numbers, num_ranks=4, rank=0)", "numbers)"),
    Upgrade(*_TRAINERS, "samples.filter(bool)", "samples.filter(bool).assert_cardinality(64)"),
    Upgrade(*_TRAINERS, '{"samples": unknown})', '{"samples": unknown.assert_cardinality(64)})'),
]

UPGRADES = [change for change in CHANGES if isinstance(change, Upgrade)]
CHANGED = {change.pipeline for change in CHANGES if isinstance(change, Changed)}
