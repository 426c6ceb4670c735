"""The short cuts between two neighbouring stages of the engine."""

from collections.abc import Callable
from typing import Any


class ShortCuts:
    """What a reader may ask of the stage above it, to spare the dearest hand-offs.

    A stage that ignores these loses only speed.
    """

    offer: Callable[[Any], bool] | None = None
    """Set by a reader that can take an output without waking, which spares an awaited function
    the way through the generators. It returns False if this output must be yielded after all."""

    def at_hand(self, want: int) -> list[Any]:
        """Up to `want` outputs that need no waiting, and none of the user's code in this task.

        Any task on the loop may call this while the stage rests at a yield.
        """
        return []

    def feeds_batches(self, size: int, missing: int) -> None:
        """Told that its reader can do nothing until `missing` more outputs, then each `size`."""

    def give_ranges(self) -> bool:
        """Asked by a reader that only slices its chunks. True if they will be `range` objects,
        of any length, so that passing over them costs nothing."""
        return False
