"""Keeps the workers of one pass running: gives each its copies, and replaces one that is lost."""

from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from functools import partial

import anyio

from aiodata.distribute import protocol
from aiodata.distribute.feed import Feed
from aiodata.distribute.links import Link
from aiodata.distribute.protocol import Claimed, Reply
from aiodata.engine.core.buffered import BufferedStage
from aiodata.engine.stages.passing import spend
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.threads import in_thread, settled, start_call
from aiodata.errors import CheckpointError, WorkerError
from aiodata.log import logger
from aiodata.plan.calls.rate_limit import Claim

_MOST_DEATHS = 3  # in a row, without a new element between them


class Crew:
    def __init__(
        self,
        stage: BufferedStage,
        new_link: Callable[[], Link],
        why_no_replay: str | None,
        on_change: Callable[..., None],
    ) -> None:
        self._stage, self._new_link, self._on_change = stage, new_link, on_change
        self._why_no_replay = why_no_replay
        self._links: set[Link] = set()

    def start(self, feeds: list[Feed], workers: int, *, only_catches_up: bool = False) -> None:
        """`only_catches_up`: each copy just gives the checkpoint of where its feed is."""
        for first in range(min(workers, len(feeds))):
            self._stage.spawn(partial(self._keep, feeds[first::workers], only_catches_up))

    async def _keep(self, feeds: list[Feed], only_catches_up: bool) -> None:
        deaths, most_received = 0, 0
        while feeds := [feed for feed in feeds if not feed.is_over]:
            self._links.add(link := self._new_link())
            try:
                try:
                    await self._serve(link, feeds, only_catches_up)
                except BrokenExecutor as loss:
                    received = sum(feed.received for feed in feeds)
                    deaths = 1 if received > most_received else deaths + 1
                    most_received = max(received, most_received)
                    self._after_loss(feeds, loss, deaths)
            except Exception as error:
                for feed in feeds:
                    if not feed.is_over:
                        feed.fail(error)
                self._on_change()
            for feed in feeds:
                feed.post = None
            await in_thread(link.stop)
            self._links.discard(link)

    async def _serve(self, link: Link, feeds: list[Feed], only_catches_up: bool) -> None:
        await in_thread(link.start)
        running = {feed.number: feed for feed in feeds}
        for feed in feeds:
            await link.send((protocol.OPEN, feed.number, feed.opening()))
        for feed in feeds:
            feed.post = link.post
            if only_catches_up:
                link.post((protocol.MARK, feed.number, None))
        self._on_change()
        while not all(feed.is_over for feed in feeds):
            message: Reply | Claimed = await link.receive()
            if isinstance(message, Claimed):
                self._stage.spawn(partial(self._grant, link, message))
            elif not (feed := running[message.number]).is_over:
                if only_catches_up:
                    marks = [mark for mark in message.marks if not mark[0]]
                    message = message._replace(rows=[], marks=marks, ended=not message.error)
                self._on_change(feed, message)
            del message

    async def _grant(self, link: Link, claimed: Claimed) -> None:
        await spend(Claim.on_behalf(claimed.costs))
        if link in self._links:
            link.post((protocol.GRANT, claimed.number, None))

    def _after_loss(self, feeds: list[Feed], loss: BrokenExecutor, deaths: int) -> None:
        if deaths == _MOST_DEATHS:
            raise WorkerError(
                f"{deaths} workers of distribute in a row were lost before they gave another "
                f"element. The last: {loss}"
            ) from loss
        try:
            for feed in feeds:
                feed.rewind(self._why_no_replay)
        except CheckpointError as error:
            raise WorkerError(f"a worker of distribute was lost, and {error}") from loss
        self._stage.meter.count("restarted")
        logger.warning("a worker of distribute was lost, and a new one goes on: %s", loss)

    async def stop(self) -> None:
        stopping = [start_call("release", link.stop) for link in self._links]
        self._links.clear()
        with anyio.move_on_after(2 * GRACE_SECONDS, shield=True):
            for each in stopping:
                await settled(each)
