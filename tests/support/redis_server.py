"""A real redis-server on loopback, with an append-only file."""

import socket
import subprocess
import time

import pytest


class RedisServer:
    def __init__(self, folder):
        self.folder = folder
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"

    def client(self):
        import redis

        return redis.from_url(self.url, decode_responses=True)

    def start(self):
        import redis

        settings = {"bind": "127.0.0.1", "port": self.port, "appendonly": "yes", "save": ""}
        flags = [str(part) for name, value in settings.items() for part in (f"--{name}", value)]
        self.process = subprocess.Popen(
            ["redis-server", *flags], cwd=self.folder, stdout=subprocess.DEVNULL
        )
        while self.process.poll() is None:
            try:
                with self.client() as client:
                    client.dbsize()  # refused until the file is loaded
                return
            except redis.ConnectionError:
                time.sleep(0.01)
        raise RuntimeError(f"redis-server ended with status {self.process.returncode}")

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(name="server")
def redis_server(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    server.start()
    yield server
    server.kill()
