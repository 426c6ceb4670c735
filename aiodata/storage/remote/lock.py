"""Keeps a second writer out of a set of remote files, with a file that names the first.

A killed writer leaves that file behind. So a newcomer adds its own name to it, and a writer that
is alive takes that out again. If nothing happens, the newcomer takes over. Should the first writer
only have been stalled, it finds out before its next rename.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from aiodata.errors import another_writer

CHECK_SECONDS = 2.0  # how often a writer looks at its lock
ANSWER_SECONDS = 10.0  # how long a newcomer waits for that
_LOOKS = 20

_claims: set[bytes] = set()  # of this process's writers


class RemoteLock:
    """It runs on the storage loop. `get` and `swap` are those of a `Folder`, for the one file."""

    def __init__(
        self,
        url: str,
        get: Callable[[], Awaitable[bytes | None]],
        swap: Callable[[bytes | None, bytes], Awaitable[bool]],
    ) -> None:
        self.is_wanted = True  # Else a wait for the holder's answer ends.
        self._url, self._get, self._swap = url, get, swap
        self._claim = f"{_machine()} {os.getpid()} {os.urandom(8).hex()}".encode()
        self._answering: asyncio.Task[None] | None = None

    async def acquire(self) -> None:
        _claims.add(self._claim)
        try:
            await self._acquire()
        except FileExistsError:
            _claims.discard(self._claim)
            raise
        self._answering = asyncio.create_task(self._answer())

    async def _acquire(self) -> None:
        seen = await self._get()
        if seen is not None:
            is_alive = _is_alive(_holder(seen))
            if is_alive is None:
                seen = await self._ask_holder(seen)
            elif is_alive:
                raise another_writer(self._url)
        if not await self._swap(seen, self._claim):
            raise another_writer(self._url)

    async def _ask_holder(self, seen: bytes) -> bytes:
        """Returns the content of the file if its holder does not answer."""
        question = _holder(seen) + b"\n" + self._claim
        if not await self._swap(seen, question):
            raise another_writer(self._url)
        for _ in range(_LOOKS):
            await asyncio.sleep(ANSWER_SECONDS / _LOOKS)
            if not self.is_wanted or await self._get() != question:
                raise another_writer(self._url)
        return question

    async def _answer(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            with suppress(Exception):  # The writer meets the same fault, and reports it.
                await self.confirm()

    async def confirm(self) -> None:
        """After this, no newcomer takes over for `ANSWER_SECONDS`."""
        while (seen := await self._get()) != self._claim:
            if seen is None or _holder(seen) != self._claim:
                raise another_writer(self._url)
            await self._swap(seen, self._claim)

    async def release(self) -> bool:
        """Whether the file is still this writer's, to remove."""
        if self._answering is not None:
            self._answering.cancel()
            await asyncio.wait([self._answering])
        try:
            return _holder(await self._get() or b"") == self._claim
        finally:
            _claims.discard(self._claim)


def _holder(content: bytes) -> bytes:
    return content.partition(b"\n")[0]


def _is_alive(claim: bytes) -> bool | None:
    """None if only the writer itself can tell."""
    machine, _, rest = claim.decode(errors="replace").partition(" ")
    pid = rest.partition(" ")[0]
    if pid == str(os.getpid()) and claim in _claims:
        return True
    if not machine or machine != _machine() or not pid.isdecimal():
        return None
    if int(pid) == os.getpid():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return False if isinstance(error, ProcessLookupError) else None
    return None


def _machine() -> str:
    """The same for processes that see each other's ids. Only Linux tells."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return ""
