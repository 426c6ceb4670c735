"""A small HTTP server on loopback that can misbehave."""

import re
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        server.requests.append((self.path, asked and int(asked[1])))
        if isinstance(answer := server.on_request(self), tuple):
            self.reply(answer[0], {**answer[1], "Content-Length": 0})
            return
        data = server.files.get(self.path)
        if data is None or server.statuses:
            self.reply(server.statuses.pop(0) if server.statuses else 404, {"Content-Length": 0})
            return
        start, end, headers = 0, len(data), {"ETag": zlib.crc32(data[:4096])}
        if is_range := server.ranges and asked:
            start, end = int(asked[1]), min(int(asked[2]) + 1, end)
            if start >= end:
                self.reply(416, {"Content-Range": f"bytes */{len(data)}", "Content-Length": 0})
                return
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        server.sent.append((self.path, start, end))
        try:
            self.reply(206 if is_range else 200, {**headers, "Content-Length": end - start})
            if self.command == "HEAD":
                return
            if server.drops:
                self.wfile.write(data[start : server.drops.pop(0)])
                server.may_drop.acquire(timeout=30)
            else:
                self.wfile.write(memoryview(data)[start:end])
        except ConnectionError:
            pass  # The client had read all that it wanted.

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, **self.server.headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def web_server(*, ranges=True):
    """Serve `.files`. Each request uses up one of `.statuses`, or else stops at one of `.drops`,
    where it hangs up as soon as `.may_drop` is released. `.headers` go with every reply.
    `.on_request(handler)` may give a status and headers to answer with."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.ranges, server.may_drop = ranges, threading.Semaphore(0)
        server.files, server.requests, server.statuses, server.drops = {}, [], [], []
        server.sent, server.headers, server.on_request = [], {}, lambda handler: None
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
