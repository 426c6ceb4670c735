"""The two kinds of worker, behind one interface: a process on this machine, and a Ray actor."""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from concurrent import futures
from typing import Any

import anyio

from aiodata.distribute.serving import serve
from aiodata.engine.calls.pool.payload import Payload, pickled
from aiodata.engine.calls.pool.ray import RayExecutor
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.signal import Signal
from aiodata.engine.tasks.threads import in_thread, settled
from aiodata.workers.shipment import Shipment, new_number
from aiodata.workers.worker import Worker


class Link(ABC):
    @abstractmethod
    def start(self) -> None:
        """May block."""

    @abstractmethod
    def post(self, message: Any) -> None:
        """For a short message. It is dropped if the worker has gone."""

    async def send(self, message: Any) -> None:
        await in_thread(self.post, message)

    @abstractmethod
    async def receive(self) -> Any:
        """Raises `BrokenExecutor` if the worker is lost."""

    @abstractmethod
    def stop(self) -> None:
        """Lets the stages clean up, for a moment. May block, and may be called again."""


class ProcessLink(Link):
    def __init__(self, job: Shipment, threads: int) -> None:
        self._worker = Worker(serve, job, new_number(), threads=threads)

    def start(self) -> None:
        self._worker.start()

    def post(self, message: Any) -> None:
        self._worker.connection.send_blocking(message)

    async def send(self, message: Any) -> None:
        await self._worker.connection.send(message)

    async def receive(self) -> Any:
        return await self._worker.connection.receive()

    def stop(self) -> None:
        self._worker.stop()


class RayLink(Link):
    def __init__(self, job: Shipment, executor: RayExecutor) -> None:
        self._job, self._actor = job, executor._actor(_Mailbox)
        self._arrived: deque[Payload] = deque()
        self._serving: futures.Future[Any] | None = None

    def start(self) -> None:
        self._actor.start()
        self._serving = self._actor.call("run", self._job, new_number())

    def post(self, message: Any) -> None:
        self._actor.call("put", pickled(message))

    async def receive(self) -> Any:
        if not self._arrived:
            await settled(call := self._actor.call("get"))
            self._arrived += call.result()
        payload = self._arrived.popleft()
        return await in_thread(payload.open) if payload.is_large else payload.open()

    def stop(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._actor.kill)
            if self._serving is not None and self._actor.is_running:
                self.post(None)  # killing alone would skip the `finally` of the user's generators
                futures.wait([self._serving], GRACE_SECONDS)


class _Mailbox:
    """An async actor that is the worker's end of the line. Ray may reorder the calls of `put`."""

    def __init__(self) -> None:
        self._received: deque[Any] = deque()
        self._to_send: list[Payload] = []
        self._changed = Signal()

    async def run(self, job: Shipment, number: int) -> None:
        await serve(self, job, number)

    async def put(self, message: Payload) -> None:
        self._received.append(message.open())
        self._changed.notify()

    async def get(self) -> list[Payload]:
        await self._changed.wait(lambda: self._to_send)
        await anyio.lowlevel.checkpoint()
        sent, self._to_send = self._to_send, []
        return sent

    async def send(self, message: Any) -> None:
        self._to_send.append(pickled(message))
        self._changed.notify()

    async def receive(self) -> Any:
        await self._changed.wait(lambda: self._received)
        if (message := self._received.popleft()) is None:
            raise EOFError
        return message

    def allocate(self, size: int) -> None:
        return None
