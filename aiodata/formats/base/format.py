"""What a file format must do to be read."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from aiodata.formats.base.blocks import Block, Deferred
from aiodata.formats.base.content import Content

#: What tools put beside the data: descriptions, a README, Hadoop's checksums.
DESCRIPTIONS = re.compile(r"(?i:.*\.(json|md|ya?ml|crc))|(README|LICENSE)(\.txt)?")


class Format(ABC):
    """A reader's arguments, as a frozen dataclass, and the decoding that they ask for."""

    name: ClassVar[str]
    max_record_bytes: int
    #: Whether it reads an index at the end, and then jumps. Else it reads straight through.
    random_access: ClassVar[bool] = False
    #: Whether the `records` of its blocks may be `ArrowColumns`, as well as lists.
    columnar: ClassVar[bool] = False
    #: The names of the files in a folder that are not its data.
    others: ClassVar[re.Pattern[str] | None] = None

    @abstractmethod
    def decode(self, content: Content, start: Any) -> Iterator[Block | Deferred]:
        """Yield the blocks after `start`, which is None or an earlier block's `end`.

        The sequence of records and damages must not depend on how `content` is cut into pieces.

        A `Deferred` leaves decoding to the thread that will use the records. That pays for records
        of many small objects: making them holds the GIL on any thread, and using them on another
        core than made them costs more than making them did.
        """

    def recognizes(self, head: bytes) -> bool:
        """Whether a file that starts so is surely in this format as it is, not compressed."""
        return False


class Framer(ABC):
    """Decodes the pieces of a file as it is given them. It never reads, so it can run on the loop.

    Each result must be run to its end before the next is begun.
    """

    has_ended = False  # Nothing more can be read.

    @abstractmethod
    def feed(self, piece: bytes) -> Deferred: ...

    @abstractmethod
    def finish(self, damage: Exception | None) -> Deferred:
        """`damage` is why the content ended, if it ended early."""


class FramedFormat(Format):
    """A format whose positions are offsets, and that needs no thread to be decoded."""

    @abstractmethod
    def framer(self, content: Content, start: int | None) -> Framer:
        """`content` serves only to make errors."""
