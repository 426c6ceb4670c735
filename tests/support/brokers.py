"""Kafka, NATS and RabbitMQ servers on loopback. Run as a script, this is the mock Kafka cluster."""

import asyncio
import contextlib
import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import time
from unittest import mock


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port, process):
    while process.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return
        time.sleep(0.02)
    raise RuntimeError(f"{process.args[0]} ended with status {process.returncode}")


@contextlib.contextmanager
def kafka_cluster():
    """The address of librdkafka's mock cluster, or the real one in AIODATA_KAFKA.

    A real cluster must create missing topics with four partitions, as the mock does.
    """
    if address := os.environ.get("AIODATA_KAFKA"):
        yield address
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__], text=True, **pipes) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def serve_mock_kafka():
    import select

    from confluent_kafka import Producer

    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (broker,) = host.list_topics(timeout=30).brokers.values()
    print(f"{broker.host}:{broker.port}", flush=True)
    while not select.select([sys.stdin], [], [], 1)[0]:  # until the parent is gone
        host.poll(0)


def quick_rebalances():
    """Settings for a consumer. The mock fails any SyncGroup that comes after the leader's."""
    from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor

    class SlowLeader(RoundRobinPartitionAssignor):
        @classmethod
        def assign(cls, cluster, members):
            time.sleep(0.5 if len(members) > 1 else 0)
            return super().assign(cluster, members)

    return {
        "partition_assignment_strategy": [SlowLeader],
        "session_timeout_ms": 6000 if os.environ.get("AIODATA_KAFKA") else 3000,
        "heartbeat_interval_ms": 200,
    }


def source_of(read, *arguments, **settings):
    """The `Source` that a reader would make for one pass."""
    with mock.patch("aiodata.Dataset.from_source", lambda make, name: make()):
        return read(*arguments, **settings)


@contextlib.asynccontextmanager
async def opened(source, state=None):
    if state is not None:
        source.set_state(state)
    await source.open()
    try:
        yield source
    finally:
        await source.aclose()


async def read_at_least(source, count):
    elements = []
    async with asyncio.timeout(30):
        while len(elements) < count:
            elements += await source.read()
    return elements


async def eventually(condition):
    """Waits for an async condition, such as what a server says."""
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.01)


async def check_totals_outlive_crashes(messages, number_of, expected):
    """Writes running totals to a sink that fails before and after its commits."""
    from aiodata import Roll, Sink, write
    from support.loops import until

    stored, chance = {"rows": [], "state": None}, random.Random(0)

    class Table(Sink):
        async def open(self):
            self.pending, self.fate = [], chance.choice(["before", "after", "before", "later"])
            return stored["state"]

        async def write(self, elements):
            self.pending += elements

        async def commit(self, state):
            if self.fate != "before":
                stored.update(rows=stored["rows"] + self.pending, state=state)
            self.pending = []
            if self.fate != "later":
                raise ConnectionError
            self.fate = "after"

    async def slowly(message):
        await asyncio.sleep(chance.random() / 500)
        return number_of(message)

    totals = messages.map(slowly, 8).scan(0, lambda total, n: (total + n, (n, total + n)))
    while len(stored["rows"]) < len(expected) / 2:
        with contextlib.suppress(ConnectionError):
            await write(totals, Table, roll=Roll(rows=47))

    class Sound(Table):
        async def commit(self, state):
            self.fate = "later"
            await super().commit(state)

    writing = asyncio.ensure_future(write(totals, Sound))
    await until(lambda: len(stored["rows"]) >= len(expected) or writing.done())
    writing.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await writing
    numbers, sums = zip(*stored["rows"], strict=True)
    assert sorted(numbers) == list(expected)
    assert list(sums) == list(itertools.accumulate(numbers))


class NatsServer:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"

    def start(self):
        flags = ["-js", "-a", "127.0.0.1", "-p", str(self.port), "-sd", str(self.folder)]
        self.process = subprocess.Popen(
            ["/usr/sbin/nats-server", *flags], stderr=subprocess.DEVNULL
        )
        wait_for_port(self.port, self.process)

    def stop(self):
        self.process.terminate()
        self.process.wait()


@contextlib.contextmanager
def rabbitmq_server(folder):
    """The URL of a node with its own port mapper, data and cookie."""
    port, mapper_port = free_port(), free_port()
    (folder / "rabbitmq.conf").write_text(
        f"listeners.tcp.1 = 127.0.0.1:{port}\n"
        "distribution.listener.interface = 127.0.0.1\n"
        "disk_free_limit.absolute = 1MB\n"
    )
    (folder / "plugins").write_text("[].\n")
    (folder / "env.conf").touch()
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "LANG": "C.UTF-8",
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_EPMD_PORT": str(mapper_port),
        "RABBITMQ_NODENAME": "aiodata@localhost",
        "RABBITMQ_DIST_PORT": str(free_port()),
        "RABBITMQ_CONF_ENV_FILE": str(folder / "env.conf"),
        "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(folder / "data"),
        "RABBITMQ_LOG_BASE": str(folder / "log"),
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
            "+S 1 +sbwt none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        ),
    }
    commands = {mapper_port: ["epmd"], port: ["/usr/lib/rabbitmq/bin/rabbitmq-server"]}
    with contextlib.ExitStack() as stack:
        for listens_on, command in commands.items():
            process = subprocess.Popen(
                command, env=env, cwd=folder, stdout=subprocess.DEVNULL, process_group=0
            )
            stack.callback(process.wait)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
            wait_for_port(listens_on, process)
        yield f"amqp://guest:guest@127.0.0.1:{port}/"


if __name__ == "__main__":
    serve_mock_kafka()
