"""A proxy on loopback that drops connections, stalls, and answers 429 and 503.

A test can also answer in the server's place, to do what a real service does and its stand-in
does not: `proxy.answer(request)` gives a `Reply`, or None for the server's own.
"""

import random
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from support.web_server import Server

# A reply is "lost" when the server has carried the request out, and "cut" half way through.
FAULTS = {"429": 8, "503": 8, "dropped": 8, "lost": 8, "cut": 8, "slow": 4, "silent": 1}
BUSY = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class Reply(NamedTuple):
    status: int
    headers: dict
    data: bytes = b""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        self.body = body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        self.query = dict(parse_qsl(urlsplit(self.path).query, keep_blank_values=True))
        self.server.requests.append((self.command, self.path))
        fault = self.server.next_fault()
        self.close_connection = fault not in (None, "429", "503", "slow") or len(body) < length
        if fault == "silent":
            self.rfile.read(1)  # until the client gives up
        if fault in ("dropped", "silent") or len(body) < length:
            return
        if fault in ("429", "503"):
            status, data = int(fault), BUSY if fault == "503" else b""
            headers = {"Retry-After": "0"}
        else:
            status, headers, data = self.server.answer(self) or self.ask_server()
        time.sleep(0.05 * (fault == "slow"))
        if fault != "lost":
            self.send_response_only(status)
            for header in {"content-length": len(data), **lowered(headers.items())}.items():
                self.send_header(*header)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    def ask_server(self, method=None, path=None, headers=None):
        """The server's reply to this request, or to another that has no body."""
        with closing(HTTPConnection("127.0.0.1", self.server.target)) as connection:
            if method is None:
                headers = {name: value for name, value in self.headers.items() if name != "Expect"}
                connection.request(self.command, self.path, self.body, headers)
            else:
                connection.request(method, path, headers=headers or {})
            reply = connection.getresponse()
            data = reply.read()
        headers = lowered(reply.getheaders())
        headers.pop("transfer-encoding", None)
        return Reply(reply.status, headers, data)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward  # noqa: N815


def lowered(headers):
    return {name.lower(): value for name, value in headers}


class Proxy(Server):
    block_on_close = False  # The client's pool keeps its connections.

    def begin(self, seed, fault_rate):
        self.rng, self.fault_rate = random.Random(seed), fault_rate

    def next_fault(self):
        is_faulty = self.rng.random() < self.fault_rate
        fault = self.rng.choices(list(FAULTS), FAULTS.values())[0] if is_faulty else None
        self.counts[fault or "none"] += 1
        return fault


@contextmanager
def faulty_proxy(port):
    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        proxy.target, proxy.counts, proxy.requests = port, Counter(), []
        proxy.answer = lambda request: None
        proxy.begin(0, fault_rate=0)
        thread = threading.Thread(target=proxy.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            thread.join()
