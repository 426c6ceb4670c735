"""An asyncio loop on which waits take no time, and a hang is an error."""

import asyncio
import selectors
import threading
import time

_PATIENCE_SECONDS = 30


class Hang(BaseException):
    """Nothing can happen any more, or the program has run for far too long."""


class _Selector(selectors.SelectSelector):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self._deadline = time.monotonic() + _PATIENCE_SECONDS

    def select(self, timeout=None):
        if time.monotonic() > self._deadline:
            raise Hang(f"still running after {_PATIENCE_SECONDS} s")
        # A thread takes real time. It ends only after it has woken the loop, so look first.
        has_threads = timeout != 0 and any("aiodata" in t.name for t in threading.enumerate())
        patience = 0 if not has_threads else 0.0002 if timeout else 0.01
        if events := super().select(patience):
            return events
        if timeout is None and not has_threads:
            raise Hang("every task waits, and no timer or thread can wake one")
        self.now += timeout or 0
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = _Selector()
        super().__init__(self.clock)

    def time(self):
        return self.clock.now


def run_in_virtual_time(coroutine):
    loop = _Loop()
    try:
        result = loop.run_until_complete(coroutine)
        loop.run_until_complete(loop.shutdown_asyncgens())
        assert not asyncio.all_tasks(loop), "tasks were left behind"
        return result
    finally:
        loop.close()
