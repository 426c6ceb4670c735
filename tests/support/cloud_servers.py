"""Azurite and the GCS emulator on loopback. Each has one bucket, named "bucket"."""

import json
import os
import socket
import subprocess
import time
import zlib
from contextlib import contextmanager, suppress
from urllib.parse import quote

import fsspec

from support.faulty_proxy import Reply
from support.s3_server import free_ports

AZURE_KEY = "ZHVtbXkta2V5"

# Else gcsfs asks for the kind of each bucket over gRPC, which the emulator does not speak.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"


def azure_options(port):
    endpoint = f"BlobEndpoint=http://127.0.0.1:{port}/test"
    account = f"AccountName=test;AccountKey={AZURE_KEY}"
    return {"connection_string": f"DefaultEndpointsProtocol=http;{account};{endpoint}"}


def gcs_options(port):
    return {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}", "project": "test"}


@contextmanager
def _serving(command, port, folder, **variables):
    options = {"cwd": folder, "env": os.environ | variables}
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, **options) as server,
    ):
        try:
            while True:
                with suppress(ConnectionRefusedError):
                    socket.create_connection(("127.0.0.1", port)).close()
                    break
                assert server.poll() is None, (folder / "log").read_text()[-3000:]
                time.sleep(0.1)
            yield
        finally:
            server.kill()


@contextmanager
def azurite(folder):
    """Gives its port."""
    (port,) = free_ports(1)
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    with _serving(command, port, folder, AZURITE_ACCOUNTS=f"test:{AZURE_KEY}"):
        fsspec.filesystem("az", **azure_options(port)).mkdir("bucket")
        yield port


@contextmanager
def gcs_emulator(folder):
    """Gives its port."""
    (port,) = free_ports(1)
    command = ["gcp-storage-emulator", "start", "-H", "127.0.0.1", "--port", str(port)]
    with _serving([*command, "--in-memory", "--default-bucket", "bucket"], port, folder):
        yield port


def with_generations(request, path):
    """For a proxy: GCS tells an object's generation with its bytes, and checks it for a write."""
    bucket, _, key = path.partition("/")
    described = request.ask_server("GET", f"/storage/v1/b/{bucket}/o/{quote(key, safe='')}")
    details = json.loads(described.data) if described.status == 200 else None
    # The emulator's own generations count seconds.
    generation = str(zlib.crc32(details["md5Hash"].encode())) if details else "0"
    if request.query.get("ifGenerationMatch", generation) != generation:
        return Reply(412, {})
    reply = request.ask_server()
    reply.headers["x-goog-generation"] = generation
    return reply
