"""What happens when a stage fails on one element."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from aiodata.errors import AiodataError, DataLossError, ShardingError, add_note, describe
from aiodata.plan.node import Node
from aiodata.plan.nodes.shard import Shard
from aiodata.plan.text import printable

_NOTE = "aiodata: raised in "
_ORIGIN = "the element is from "
_OTHER_LOOP = (
    "under `for` and background=True each pass has a new event loop. Make locks and connections "
    "anew for each pass, feed it through an Inbox, or use `async for` on your own loop"
)


@dataclass(frozen=True, slots=True)
class Failure:
    """What `ignore_errors` gives to `on_error`.

    `stage` is the name of the stage that failed, `element` its input and `error` the exception.
    `sources` has the elements that this input was made from, if they came from an `Inbox` or a
    source that acknowledges.
    """

    stage: str
    element: Any
    error: Exception
    sources: tuple[Any, ...] = field(default=(), compare=False, repr=False)

    def __repr__(self) -> str:
        error = describe(self.error)  # its own repr may show the request's credentials
        return f"Failure(stage={self.stage!r}, element={self.element!r}, error={error!r})"

    @property
    def source(self) -> Any:
        """The one element in `sources`. None if there are several, as for a batch, or none."""
        return self.sources[0] if len(self.sources) == 1 else None

    @property
    def origin(self) -> str | None:
        """The file or row that the element was read from, where the reader can still tell.

        `read_files` and `read_webdataset` know an element by its `path` or `__key__`. Other readers
        know the rows that they have just given, and not what a function has made of those.
        """
        notes = (str(note).partition(_ORIGIN) for note in getattr(self.error, "__notes__", ()))
        return next(
            (origin for start, _, origin in reversed([*notes]) if start == "aiodata: "), None
        )


Handler = Callable[[Failure], Awaitable[bool]]  # says whether the failure is ignored


def _is_of_another_loop(error: BaseException) -> bool:
    return type(error) is RuntimeError and bool(re.search("different (event )?loop", str(error)))


def blame(error: BaseException, node: Node) -> BaseException:
    """The error to raise for `node`: it has a note of the stage, and cannot pass for an end."""
    if isinstance(error, StopIteration | StopAsyncIteration):
        cause, error = error, RuntimeError(f"a function raised {type(error).__name__}")
        error.__cause__ = cause
    notes = getattr(error, "__notes__", [])
    if not any(str(note).startswith(_NOTE) for note in notes):
        add_note(error, f"raised in {node.place}")
        if _is_of_another_loop(error):
            add_note(error, _OTHER_LOOP)
    return error


def note_origin(error: BaseException, element: Any, place: str | None) -> None:
    """`place` is the file or row, if a reader knows. A sample of a tar also names itself."""
    key = element.get("__key__") if type(element) is dict else None
    names = [f"sample {key!r}"] * (type(key) is str) + [place or ""] * bool(place)
    is_known = any(_ORIGIN in str(note) for note in getattr(error, "__notes__", ()))
    if names and (place or not is_known):  # A worker may have known more.
        add_note(error, _ORIGIN + printable(" of ".join(names)))


def refuse_shift(failed: Node, matcher: Node, error: Exception) -> None:
    """For an ignored failure whose position is lost before `matcher`, a zip or a shard."""
    if not isinstance(matcher, Shard):
        raise AiodataError(
            f"{failed.place} failed, and ignoring that would shift the pairs of {matcher.place}. "
            "Zip the single elements first, and batch, filter or shuffle the pairs"
        ) from error
    if not isinstance(error, DataLossError):  # damage is the same for every worker
        raise ShardingError(
            f"{failed.place} failed, and ignoring that on one worker alone would lose and repeat "
            f"elements at {matcher.place}. Shard before the stage that fails, and before "
            "ignore_errors"
        ) from error
