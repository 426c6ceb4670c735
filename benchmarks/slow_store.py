"""An HTTP server on loopback that is as slow as object storage. It runs in a process of its own."""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

LATENCY = 0.03
BYTES_A_SECOND = 40e6  # for each connection
_BURST = 256 << 10


@contextmanager
def serving(paths):
    """Yields the URL of each file."""
    folder = Path(paths[0]).parent
    command = [sys.executable, __file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        port = int(server.stdout.readline())
        yield [f"http://127.0.0.1:{port}/{Path(path).name}" for path in paths]


async def answer(files, request, writer):
    loop = asyncio.get_running_loop()
    method, path, _ = request.split(" ", 2)
    await asyncio.sleep(LATENCY)
    if (data := files.get(path[1:])) is None:
        writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        return
    head = "HTTP/1.1 200 OK\r\n"
    if asked := re.search(r"(?i)\nrange: bytes=(\d+)-(\d*)", request):
        start, end = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
        head = f"HTTP/1.1 206 Partial\r\nContent-Range: bytes {start}-{end - 1}/{len(data)}\r\n"
        data = data[start:end]
    head += f'Accept-Ranges: bytes\r\nETag: "1"\r\nContent-Length: {len(data)}\r\n\r\n'
    data, started = data[: 0 if method == "HEAD" else None], loop.time()
    writer.write(head.encode() + data[:_BURST])
    for sent in range(_BURST, len(data), _BURST):
        await asyncio.sleep(started + sent / BYTES_A_SECOND - loop.time())
        await writer.drain()
        writer.write(data[sent : sent + _BURST])


async def main(folder):
    files = {path.name: memoryview(path.read_bytes()) for path in Path(folder).iterdir()}

    async def connection(reader, writer):
        try:
            while True:
                await answer(files, (await reader.readuntil(b"\r\n\r\n")).decode(), writer)
        except (asyncio.IncompleteReadError, ConnectionError, RuntimeError):  # The client is gone.
            writer.close()

    server = await asyncio.start_server(connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # It ends with the process that started it.
    os._exit(0)


if __name__ == "__main__":
    import uvloop

    uvloop.run(main(sys.argv[1]))
