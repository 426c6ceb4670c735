"""A small HTTP server on loopback that can misbehave."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Range"]))
        data = server.files.get(self.path)
        if data is None or server.statuses:
            self.send_error(server.statuses.pop(0) if server.statuses else 404)
            return
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.ranges else 0
        if start and start >= len(data):
            self.send_error(416)
            return
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        if server.ranges:
            self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", str(len(data) - start))
        self.end_headers()
        try:
            if server.drops:
                self.wfile.write(data[start : server.drops.pop(0)])
                server.may_drop.acquire(timeout=30)
            else:
                self.wfile.write(data[start:])
        except ConnectionError:
            pass  # The client had read all that it wanted.

    def log_message(self, *args):
        pass


@contextmanager
def web_server(*, ranges=True):
    """Serve `.files`. Each request uses up one of `.statuses`, or else stops at one of `.drops`,
    where it hangs up as soon as `.may_drop` is released."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.ranges, server.may_drop = ranges, threading.Semaphore(0)
        server.files, server.requests, server.statuses, server.drops = {}, [], [], []
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
