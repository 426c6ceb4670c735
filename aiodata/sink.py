"""Sink: what to write for an output of your own."""

from typing import Generic, TypeVar

In = TypeVar("In")


class Sink(Generic[In]):
    """An output for `write`, which calls one method at a time, all from one task.

    Only `write` is required, and then each element is stored at least once. A sink that commits
    the elements and the pipeline's state together has each exactly once, whenever it is killed.

    >>> import aiodata, asyncio
    >>> database = {"rows": [], "state": None}
    >>> class Table(Sink[int]):
    ...     async def open(self):
    ...         self.pending = []
    ...         return database["state"]
    ...
    ...     async def write(self, elements):
    ...         self.pending += elements
    ...
    ...     async def commit(self, state):
    ...         database.update(rows=database["rows"] + self.pending, state=state)
    ...         self.pending = []
    >>> [asyncio.run(aiodata.write(aiodata.Dataset.range(3), Table)) for _ in range(2)]
    [3, 0]
    >>> database["rows"]
    [0, 1, 2]
    """

    keeps_state: bool = True
    """If not, or if `commit` is not defined, no checkpoint is taken and every run starts afresh."""

    batch_size: int = 4096
    """The most elements that one `write` gets."""

    start_again: str = "delete what the sink has stored"
    """How to discard an earlier run, for the error that refuses to go on from it."""

    _takes_columns = False  # in place of a list, `write` also takes a block of columns

    async def open(self) -> bytes | None:
        """Connects, and gives the state of the last commit, or None if there was none."""
        return None

    async def write(self, elements: list[In]) -> None:
        """Adds the elements that are ready, at least one. The list is the sink's to keep."""
        raise NotImplementedError(f"{type(self).__name__} must define write()")

    async def commit(self, state: bytes | None) -> None:
        """Makes `state` and all that was written since the last commit last, both or neither.

        Their source is acknowledged once this returns. `state` is None if the sink keeps none.
        No two commits get the same one, so after a lost connection the stored state shows whether
        the commit was made: if it differs, write the elements again, and commit again.
        """

    def uncommitted(self) -> tuple[int, int] | None:
        """The rows and the bytes written since the last commit, for a `Roll`.

        By default they are the number of elements and their size in memory.
        """
        return None

    async def aclose(self) -> None:
        """Drops what was not committed, and disconnects. It also follows an `open` that failed."""
