"""A worker process that a test can enter, and look at."""

import anyio

from aiodata.workers import processes


class Worker(processes.Worker):
    async def __aenter__(self):
        try:
            await anyio.to_thread.run_sync(self.start)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.stop)

    @property
    def pid(self):
        """None until the process exists, and after `stop`."""
        return self._process and self._process.pid

    def kill(self):
        if self._process is not None:
            self._process.kill()
