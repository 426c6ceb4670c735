"""A resource for `map` that writes down which processes have entered and left it."""

import os
from contextlib import asynccontextmanager, contextmanager

import anyio


class Journal:
    def __init__(self, path):
        self.path = path

    def _write(self, event):
        with open(self.path, "a") as file:
            file.write(f"{event} {os.getpid()}\n")

    def events(self):
        lines = map(str.split, self.path.read_text().splitlines())
        return [(event, int(pid)) for event, pid in lines]

    def assert_all_left(self):
        """Gives the processes, each of which has entered once and left once."""
        entered = [pid for event, pid in self.events() if event == "enter"]
        left = [pid for event, pid in self.events() if event == "leave"]
        assert sorted(set(entered)) == sorted(entered) == sorted(left) != []
        return entered

    @contextmanager
    def plain(self):
        self._write("enter")
        resource = {"pid": os.getpid()}
        yield resource
        resource.clear()
        self._write("leave")

    @asynccontextmanager
    async def asynchronous(self):
        await anyio.sleep(0)
        with self.plain() as resource:
            yield resource
            await anyio.sleep(0)

    @staticmethod
    def use(x, resource):
        assert resource["pid"] == os.getpid()
        return x, os.getpid()

    @staticmethod
    async def use_later(x, resource):
        await anyio.sleep(0)
        return Journal.use(x, resource)
