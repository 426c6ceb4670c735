"""examples/ingest_service.py, as a process."""

import http.client
import json
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from support.redis_server import redis_server  # noqa: F401

ROOT = Path(__file__).parents[3]
MESSAGES, STOPS = 100_000, 20


class Service:
    def __init__(self, folder):
        self.folder = folder
        self.process = None

    def start(self, *flags):
        command = [sys.executable, ROOT / "examples/ingest_service.py", "--port", "0", *flags]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, text=True)
        self.address = self.process.stdout.readline().split()[-1]

    def stop(self, number):
        self.address = None  # its port may soon be another program's
        self.process.send_signal(number)
        output = self.process.communicate(timeout=60)[0]
        expected = (-number, "") if number == signal.SIGKILL else (0, "drained\n")
        assert (self.process.returncode, output) == expected

    def post(self, body):
        if (address := self.address) is None:
            raise ConnectionRefusedError
        with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request("POST", "/messages", body)
            response = connection.getresponse()
            return response.status, json.load(response)

    def query(self, sql):
        with closing(sqlite3.connect(self.folder / "messages.db", timeout=60)) as db:
            return db.execute(sql).fetchall()

    def stored(self):
        return self.query("SELECT max(rowid) FROM messages")[0][0] or 0

    def dead_letters(self):
        lines = (self.folder / "dead-letters.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def deliveries(self):
        counts = Counter(dict(self.query("SELECT id, deliveries FROM messages")))
        return counts + Counter(letter["message"]["id"] for letter in self.dead_letters())


@pytest.fixture
def service(tmp_path):
    service = Service(tmp_path)
    yield service
    if service.process.returncode is None:
        service.process.kill()
        service.process.communicate()


def messages(start, stop):
    """One in a thousand cannot be enriched."""
    return json.dumps(
        [{"id": str(n), "text": f"word {n}" if n % 1000 else " "} for n in range(start, stop)]
    )


def test_on_an_inbox_it_refuses_bad_requests_and_drains_the_good_ones(service):
    service.start()
    for body, status, reason in [
        (b"x" * (2**20 + 1), 413, "at most 1048576 bytes"),
        (b"", 400, "not JSON"),
        (b"\xff\xfe{", 400, "not JSON"),
        (b"[" * 100_000, 400, "not JSON"),
        (b'[{"id": "a", "text": "b"}, 3]', 400, "message 1 must be an object"),
        (b'{"id": "a"}', 400, 'just "id" and "text"'),
        (b'{"id": 1, "text": "b"}', 400, '"id" of message 0 must be a string'),
        (rb'{"id": "a", "text": "\ud800"}', 400, "not valid Unicode"),
    ]:
        got, answer = service.post(body)
        assert got == status
        assert reason in answer["error"]
    assert service.post(messages(0, 1234)) == (202, {"accepted": 1234})
    service.stop(signal.SIGTERM)
    assert service.deliveries() == Counter(map(str, range(1234)))
    assert service.query("SELECT * FROM messages WHERE id = '7'") == [("7", "word 7", 2, 1)]
    assert service.dead_letters()[1] == {
        "message": {"id": "1000", "text": " "},
        "stage": "map(enrich)",
        "error": "ValueError: the text has no words",
    }


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Producer(threading.Thread):
    """Sends each request until it gets a 202. It is held back, so that stops meet requests."""

    def __init__(self, service):
        super().__init__(daemon=True)
        self.service = service
        self.allowed = self.sent = 0
        self.cancelled = False

    def run(self):
        while self.sent < MESSAGES and not self.cancelled:
            if self.sent < self.allowed and self.accepted(messages(self.sent, self.sent + 250)):
                self.sent += 250
            else:
                time.sleep(0.01)

    def accepted(self, body):
        try:
            return self.service.post(body)[0] == 202
        except (OSError, http.client.HTTPException, json.JSONDecodeError):
            return False


def pass_through(service, server, number, *, restart_server):
    """Sends all messages while the service is stopped again and again. Gives their repeats."""
    started, chance = time.monotonic(), random.Random(0)
    producer, share, pending_at_stops = Producer(service), MESSAGES // (STOPS + 1), []

    def group():
        with server.client() as client:
            return client.xinfo_groups("messages")[0]

    service.start("--redis", server.url)
    producer.start()
    try:
        for stop in range(1, STOPS + 1):
            target = stop * share + chance.randrange(-1000, 1000)
            producer.allowed = target + 3000
            if restart_server and stop == STOPS // 2:
                wait_until(lambda: service.stored() >= target - 2000)
                server.kill()
                time.sleep(0.5)
                server.start()
            wait_until(lambda: service.stored() >= target)
            time.sleep(chance.uniform(0, 0.03))
            service.stop(number)
            pending_at_stops.append(group()["pending"])
            service.start("--redis", server.url)
        producer.allowed = MESSAGES
        wait_until(lambda: producer.sent == MESSAGES)
    finally:
        producer.cancelled = True
        producer.join()
    with server.client() as client:
        [(newest, _)] = client.xrevrange("messages", count=1)
    wait_until(lambda: group()["last-delivered-id"] == newest)
    service.stop(signal.SIGTERM)

    deliveries = service.deliveries()
    assert deliveries.keys() == set(map(str, range(MESSAGES)))
    assert group()["pending"] == 0
    repeats = deliveries.total() - MESSAGES
    print(f"{time.monotonic() - started:.0f} s, {repeats} repeats, pending: {pending_at_stops}")
    return repeats, pending_at_stops


@pytest.mark.heavy
def test_kills_and_a_server_restart_lose_nothing(service, server):
    _, pending_at_stops = pass_through(service, server, signal.SIGKILL, restart_server=True)
    assert sum(map(bool, pending_at_stops)) >= STOPS // 2  # the kills did meet unfinished work


@pytest.mark.heavy
def test_sigterm_alone_repeats_nothing(service, server):
    outcome = pass_through(service, server, signal.SIGTERM, restart_server=False)
    assert outcome == (0, [0] * STOPS)
