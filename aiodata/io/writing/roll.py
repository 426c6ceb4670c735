"""Roll: when a writer commits."""

from dataclasses import KW_ONLY, dataclass

from aiodata import arguments
from aiodata.io.provenance.recipe import checked_version


@dataclass(frozen=True)
class Roll:
    """For `roll=`: a writer commits a numbered part, or its `Sink`, at the first of these bounds.

    `bytes` counts before compression, and `seconds` from the part's first row. The source's
    elements are acknowledged after each part. If the dataset can be checkpointed, the same call
    after a kill goes on where the last part ended. `allow_pickle` is for those checkpoints.

    A finished job is refused if its data, functions or files have changed since. As in `cache`,
    `version` stands for your own code and for the files that it opens.

    >>> import aiodata, asyncio, os, tempfile
    >>> ds = aiodata.Dataset.range(5)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     paths = asyncio.run(aiodata.write_jsonl(ds, f"{folder}/a", roll=Roll(rows=3)))
    ...     [(os.path.basename(path), list(aiodata.read_jsonl(path))) for path in paths]
    [('a-00000000', [0, 1, 2]), ('a-00000001', [3, 4])]
    """

    rows: int | None = None
    bytes: int | None = None
    seconds: float | None = None
    _: KW_ONLY
    allow_pickle: bool = False
    version: str | int | None = None

    def __post_init__(self) -> None:
        for name in ("rows", "bytes"):
            vars(self)[name] = arguments.optional_integer(name, getattr(self, name), 1)
        vars(self)["seconds"] = arguments.optional_seconds("seconds", self.seconds)
        arguments.flag("allow_pickle", self.allow_pickle)
        checked_version(self.version)
        if self.rows is None and self.bytes is None and self.seconds is None:
            raise ValueError("Roll needs at least one of rows, bytes and seconds, got none")
