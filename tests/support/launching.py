"""Real ranks under torchrun, with gloo on loopback."""

import contextlib
import os
import socket
import subprocess
import sys


@contextlib.contextmanager
def torchrun(ranks, *command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    tests = os.path.dirname(os.path.dirname(__file__))  # so that a rank finds `support`
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), tests]))
    with subprocess.Popen(
        [*launcher, *command],
        env={
            **os.environ,
            "GLOO_SOCKET_IFNAME": loopback,
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": path,
        },
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun passes it on to the ranks
