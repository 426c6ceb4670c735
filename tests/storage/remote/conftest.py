"""The servers of the heavy tests. Each starts when it is first needed."""

from contextlib import ExitStack
from functools import cache
from itertools import count

import fsspec
import pytest

from aiodata import Retry
from aiodata.storage.remote import retrying
from support.cloud_servers import azure_options, azurite, gcs_emulator, gcs_options
from support.faulty_proxy import faulty_proxy
from support.s3_server import options_for, s3_server

SERVERS = {
    "s3": (s3_server, options_for),
    "az": (azurite, azure_options),
    "gs": (gcs_emulator, gcs_options),
}

_numbers = count()


class Bucket:
    """A folder of a test's own, with options for the server and for a proxy in front of it."""

    def __init__(self, scheme, port, proxy):
        make_options = SERVERS[scheme][1]
        self.path = f"bucket/{next(_numbers)}"
        self.scheme, self.url, self.proxy = scheme, f"{scheme}://{self.path}", proxy
        self.direct = {"storage_options": make_options(port)}
        quick = {"retry": Retry(3, backoff=0.001)}
        self.proxied = {"storage_options": make_options(proxy.server_port) | quick}
        self.fs = fsspec.filesystem(scheme, **make_options(port))

    def names(self):
        self.fs.invalidate_cache()
        return sorted(name.rpartition("/")[2] for name in self.fs.ls(self.path, detail=False))


@pytest.fixture(scope="session")
def port_of(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(
            lambda name: stack.enter_context(SERVERS[name][0](tmp_path_factory.mktemp(name)))
        )


@pytest.fixture
def bucket(scheme, port_of):
    """`scheme` is a parameter of the test, or a fixture of its module."""
    with faulty_proxy(port_of(scheme)) as proxy:
        yield Bucket(scheme, port_of(scheme), proxy)


@pytest.fixture
def waits(monkeypatch):
    """The seconds that retries were to wait. They do not."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr(retrying, "sleep", sleep)
    return asked
