"""The exceptions and the warning that aiodata raises, and its notes on a user's exception."""

from aiodata.urls import redacted, redacted_text


class AiodataError(RuntimeError):
    """The base of every error that is aiodata's own."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted_text(a) if type(a) is str else a for a in args))


class ShardingError(AiodataError):
    """The pipeline cannot be spread over workers without losing or repeating elements."""


class CheckpointError(AiodataError):
    """A state cannot be saved, or cannot be resumed exactly."""


class WorkerError(AiodataError):
    """An element keeps killing workers, or a function or an outcome cannot change process."""


class DataLossError(AiodataError):
    """Stored data is damaged. `offset` counts bytes of the decompressed content of `path`."""

    def __init__(self, message: str, path: str | None = None, offset: int | None = None) -> None:
        super().__init__(message)
        self.path = redacted(path) if isinstance(path, str) else path
        self.offset = offset


class AiodataWarning(UserWarning):
    """The pipeline runs, but probably not as its author meant.

    Where warnings are errors, advice on what may be intended goes to the `aiodata` logger instead.
    """


def add_note(error: BaseException, text: str) -> None:
    """Unlike the method, this works on a frozen exception, and adds the same note only once."""
    note, notes = f"aiodata: {text}", getattr(error, "__notes__", [])
    if note not in notes:
        error.__dict__["__notes__"] = [*notes, note]
