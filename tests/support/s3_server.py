"""SeaweedFS, a real S3 server, on loopback. It has one bucket, named "bucket"."""

import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import fsspec

KEY, SECRET = "test-key", "test-secret"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]


def options_for(port, secret=SECRET):
    return {
        "key": KEY,
        "secret": secret,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"retries": {"total_max_attempts": 1}},
    }


@contextmanager
def s3_server(folder):
    """Gives its port."""
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = ["weed", "server", "-s3", f"-s3.config={folder}/s3.json", f"-dir={folder}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=128", "-volume.max=32", "-volume.minFreeSpace=0"]
    command += [f"-{name}={number}" for name, number in ports.items()]
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as server,
    ):
        try:
            fs, deadline = (
                fsspec.filesystem("s3", **options_for(ports["s3.port"])),
                time.time() + 120,
            )
            while True:
                try:
                    fs.makedirs("bucket", exist_ok=True)
                    fs.pipe_file("bucket/ready", b"ready")
                    break
                except Exception:
                    alive = server.poll() is None and time.time() < deadline
                    assert alive, (folder / "log").read_text()[-3000:]
                    time.sleep(0.2)
            yield ports["s3.port"]
        finally:
            server.kill()
            for number in ports.values():
                for path in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                    path.unlink()
