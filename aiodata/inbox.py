"""Inbox: lets producers push elements into a pipeline."""

from typing import Generic, TypeVar

import anyio

from aiodata import arguments
from aiodata.dataset import Dataset
from aiodata.engine.stages.inbox import InboxSource, Mailbox
from aiodata.errors import AiodataError

T = TypeVar("T")


class InboxFullError(AiodataError, anyio.WouldBlock):
    """`put_nowait` found no room. The element was not accepted."""


class InboxClosedError(AiodataError, anyio.ClosedResourceError):
    """The inbox was closed or drained. The element was not accepted."""


class Inbox(Generic[T]):
    """A bounded queue in front of a pipeline. Its producers may be on any loop or thread.

    >>> inbox = Inbox(maxsize=8)
    >>> inbox.put_nowait("hello")
    >>> inbox.close()
    >>> list(inbox.dataset())
    ['hello']
    """

    def __init__(self, maxsize: int) -> None:
        self._maxsize = arguments.integer("maxsize", maxsize, 1)
        self._mailbox = Mailbox()

    def qsize(self) -> int:
        """How many accepted elements no pipeline has taken yet."""
        return len(self._mailbox.items)

    def _offer(self, element: T) -> bool:
        mailbox = self._mailbox
        with mailbox.accepting:
            if mailbox.closed:
                raise InboxClosedError("the inbox is closed, so the element was not accepted")
            if len(mailbox.items) >= self._maxsize:
                return False
            mailbox.items.append(element)
        if mailbox.readable.waiters:
            mailbox.readable.notify()
        return True

    async def put(self, element: T) -> None:
        """Waits for room. If the wait is cancelled, the element was not accepted."""
        mailbox = self._mailbox
        while not self._offer(element):
            try:
                await mailbox.room.wait_in_scope(
                    lambda: mailbox.closed or self.qsize() < self._maxsize
                )
            except BaseException:
                mailbox.room.notify(1)  # the room may have been meant for this producer
                raise

    def put_nowait(self, element: T) -> None:
        """Accepts the element at once, or raises `InboxFullError`."""
        if not self._offer(element):
            raise InboxFullError(f"the inbox already holds {self._maxsize} elements")

    def close(self) -> None:
        """Accepts nothing more. The dataset ends after the elements accepted so far."""
        self._mailbox.close()

    def dataset(self, *, name: str | None = None) -> Dataset[T]:
        """The accepted elements, in order. Each goes to one reader."""
        return Dataset(InboxSource(mailbox=self._mailbox, name=name))
