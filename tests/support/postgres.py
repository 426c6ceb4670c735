"""A real PostgreSQL server on loopback, with a data folder and a port of its own."""

import contextlib
import glob
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from .brokers import free_port

PASSWORD = "hunter2-of-the-tests"
_NOBODY = 65534


class Postgres:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"postgresql://tests:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        debians = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))
        self._programs = Path(shutil.which("initdb") or debians[-1]).resolve().parent
        self._prefix, self._settings = [], {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # which PostgreSQL refuses
            try:
                os.chown(folder, _NOBODY, _NOBODY)
                self._settings |= {"user": _NOBODY, "group": _NOBODY}
            except OSError:  # root only in the namespace of .ci/loopback-only
                self._prefix = ["unshare", f"--map-user={_NOBODY}"]
        Path(folder, "password").write_text(PASSWORD)
        flags = "-D data -U tests --pwfile=password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
        assert self._run("initdb", *flags.split()).wait() == 0

    def _run(self, program, *flags, **settings):
        command = [*self._prefix, self._programs / program, *flags]
        return subprocess.Popen(command, **self._settings, **settings)

    def start(self):
        where = ["-h", "127.0.0.1", "-p", str(self.port)]
        self.process = self._run(
            "postgres", "-D", "data", "-k", "", *where, stderr=subprocess.DEVNULL
        )
        while self._run("pg_isready", "-U", "tests", *where).wait():
            assert self.process.poll() is None, "postgres has ended"
            time.sleep(0.02)

    def crash(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


@contextlib.contextmanager
def postgres_server():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder)
        server.start()
        try:
            yield server
        finally:
            server.crash()
