"""How long a chain of stages may be. Building, running and saving one recurse through it."""

import sys

from aiodata.errors import AiodataError

MOST_STAGES = 500
_FRAMES_A_STAGE = 14
_SPARE_FRAMES = 500  # for the program around the pipeline, and for the user's functions


def make_room(depth: int) -> None:
    """Raises Python's recursion limit, if a chain of this many stages would reach it."""
    needed = _SPARE_FRAMES + _FRAMES_A_STAGE * depth
    if needed <= sys.getrecursionlimit():
        return
    if depth > MOST_STAGES:
        raise AiodataError(
            f"a pipeline may have {MOST_STAGES} stages in a row, those of inner datasets "
            "included, and this one has more. Join neighbouring functions into one"
        )
    sys.setrecursionlimit(needed)
