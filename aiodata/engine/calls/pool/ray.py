"""Ray's actors as workers."""

import contextlib
import functools
import importlib
import importlib.util
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import BrokenExecutor, Future
from typing import Any

import anyio

from aiodata import arguments
from aiodata.engine.calls.pool.sources import Link, WorkerSource, opened
from aiodata.engine.tasks.backend import GRACE_SECONDS
from aiodata.engine.tasks.signal import Signal
from aiodata.engine.tasks.threads import in_thread, settled
from aiodata.errors import WorkerError
from aiodata.log import warn
from aiodata.workers.messages import Pickled
from aiodata.workers.shipment import Delivery, Shipment, new_number

_SILENT_SECONDS = 10.0  # a longer wait for resources gets a warning
_LOOK_EVERY_SECONDS = 0.25


def connected_ray() -> Any:
    """Left to itself, Ray would start a local cluster, and hide that the real one is not used."""
    ray = importlib.import_module("ray")
    if not ray.is_initialized():
        raise WorkerError("Ray is not connected. Call ray.init() before opening the pipeline")
    return ray


@functools.cache
def _remote_class(kind: type) -> Any:
    return connected_ray().remote(kind)


class _Callee:
    """`chunks.answer_calls` as a plain actor. Each call's result is its reply."""

    def ready(self) -> None:
        pass

    def run(self, delivery: Delivery, number: int) -> list[Pickled]:
        self._steps = delivery.install(number)
        return [Pickled.of(None)]

    def put(self, message: Pickled) -> list[Pickled]:
        fn, *args = message.open()
        return [Pickled.of(fn(self._steps, *args))]


class _Mailbox:
    """An async actor that is the worker's end of the line. Ray may reorder the calls of `put`."""

    def __init__(self, serve: Callable[..., Any]) -> None:
        self._serve = serve  # given here, so that an actor that cannot import it dies
        self._received: deque[Any] = deque()
        self._to_send: list[Pickled] = []
        self._changed = Signal()

    async def ready(self) -> None:
        pass

    async def run(self, delivery: Delivery, number: int) -> None:
        await self._serve(self, delivery, number)

    async def put(self, message: Pickled) -> None:
        self._received.append(message.open())
        self._changed.notify()

    async def get(self) -> list[Pickled]:
        await self._changed.wait(lambda: self._to_send)
        await anyio.lowlevel.checkpoint()
        sent, self._to_send = self._to_send, []
        return sent

    async def send(self, message: Any) -> None:
        self._to_send.append(Pickled.of(message))
        self._changed.notify()

    async def receive(self) -> Any:
        await self._changed.wait(lambda: self._received)
        if (message := self._received.popleft()) is None:
            raise EOFError
        return message

    def allocate(self, size: int) -> None:
        return None


class _Actor:
    """The link to a `_Callee`. Ray never restarts an actor: its owner makes a new one.

    `team` has the running actors that can do its work. While there is one, it may wait for ever.
    """

    kind: type = _Callee

    def __init__(
        self, executor: "RayExecutor", shipment: Shipment, team: set["_Actor"], *args: Any
    ) -> None:
        self._executor, self._shipment, self._team, self._args = executor, shipment, team, args
        self._handle: Any = None
        self._arrived: deque[Pickled] = deque()
        self._is_stopped = False
        self._lifetime = threading.Lock()

    def start(self) -> None:
        with self._lifetime:
            if self._is_stopped:
                return
            connected_ray()
            kind = _remote_class(self.kind).options(**self._executor._options)
            self._handle = kind.remote(*self._args)
            placed = self._call("ready")
            self._run = self._last_call = self._call("run", self._shipment.delivery, new_number())
        self._wait_for_place(placed, self._executor._start_timeout)
        with self._lifetime:
            if not self._is_stopped:
                self._team.add(self)

    def _wait_for_place(self, placed: Future[None], timeout: float) -> None:
        needed_since = time.monotonic()
        warns_at = needed_since + min(_SILENT_SECONDS, timeout / 2)
        while not (futures.wait([placed], _LOOK_EVERY_SECONDS).done or self._is_stopped):
            now = time.monotonic()
            if self._team:
                needed_since = now
            if now - needed_since > timeout:
                raise WorkerError(
                    f"Ray could not start a worker within {timeout:g} s: "
                    f"{self._executor._shortage()}. Ask for fewer workers or resources, add nodes, "
                    "or raise RayExecutor(start_timeout=...)"
                )
            if now > warns_at:
                warns_at = float("inf")
                warn(f"still waiting for Ray to start a worker: {self._executor._shortage()}")

    def _call(self, method: str, *args: Any) -> Future[Any]:
        call: Future[Any] = Future()
        if importlib.import_module("ray").is_initialized():
            call = getattr(self._handle, method).remote(*args).future()
        else:
            call.set_exception(WorkerError("Ray was shut down while the pipeline was open"))
        return call

    def post(self, message: Any) -> None:
        self._last_call = self._call("put", Pickled.of(message))

    async def send(self, message: Any) -> None:
        self.post(message)

    def _next_replies(self) -> Future[list[Pickled]]:
        return self._last_call

    async def receive(self) -> Any:
        if not self._arrived:
            await settled(replies := self._next_replies())
            self._arrived += _result(replies)
        message = await opened(self._arrived.popleft())
        self._last_call = self._run  # a finished call would pin its reply in the object store
        return message

    def receive_blocking(self, timeout: float) -> Any:
        return _result(self._next_replies(), timeout)[0].open()

    def stop(self, patience: float = GRACE_SECONDS) -> None:
        """An idle actor is not kept: it would hold resources that other jobs wait for."""
        with self._lifetime, contextlib.suppress(WorkerError, ValueError):  # after ray.shutdown()
            self._is_stopped = True
            self._team.discard(self)
            if self._handle is not None:
                connected_ray().kill(self._handle)


class _MailboxActor(_Actor):
    kind = _Mailbox

    def post(self, message: Any) -> None:
        self._call("put", Pickled.of(message))

    async def send(self, message: Any) -> None:
        await in_thread(self.post, message)  # it may hold a whole checkpoint

    def _next_replies(self) -> Future[list[Pickled]]:
        return self._call("get")

    def stop(self, patience: float = GRACE_SECONDS) -> None:
        try:
            if self in self._team:
                self.post(None)  # killing alone would skip the `finally` of the user's generators
                futures.wait([self._run], patience)
        finally:
            super().stop()


def _result(call: Future[list[Pickled]], timeout: float = 0.0) -> list[Pickled]:
    if (error := call.exception(timeout)) is not None:
        raise _translated(error)
    return call.result()


def _translated(error: BaseException) -> BaseException:
    errors = importlib.import_module("ray.exceptions")
    if isinstance(error, errors.RayTaskError) and isinstance(error.cause, Exception):
        return _lost(error) if _is_raylet_gone(error.cause) else error.cause
    # A large result lies on the node that made it, and is lost with that node.
    losses = (
        errors.RayActorError,
        errors.ObjectLostError,
        errors.NodeDiedError,
        errors.OutOfMemoryError,
        errors.WorkerCrashedError,
    )
    return _lost(error) if isinstance(error, losses) else error


def _is_raylet_gone(error: Exception) -> bool:
    """An actor outlives its node's raylet for a moment, and then fails to store its reply."""
    signs = ("Broken pipe", "Connection reset", "End of file", "unexpected EOF")
    is_rays = type(error) is OSError and error.errno is None
    return is_rays and any(sign in str(error) for sign in signs)


def _lost(error: BaseException) -> BrokenExecutor:
    lost = BrokenExecutor(f"a Ray actor was lost: {error}")
    lost.__cause__ = error
    return lost


_teams: weakref.WeakKeyDictionary[Shipment, set[_Actor]] = weakref.WeakKeyDictionary()

# These have an argument of their own, or would let an actor outlive or repeat its work.
_RESERVED_OPTIONS = frozenset(
    {"num_cpus", "num_gpus", "memory", "resources"}
    | {"name", "get_if_exists", "lifetime", "max_restarts", "max_task_retries", "max_concurrency"}
)


class RayExecutor(WorkerSource):
    """Runs the calls of a `map`, or the workers of `distribute`, on Ray actors.

    Each actor holds `num_cpus`, `num_gpus`, `memory` (bytes) and the custom `resources`. In a map
    it makes one call at a time, and keeps its copy of the function until the stage ends. An actor
    that is needed and finds no place within `start_timeout` seconds is a `WorkerError`.
    `actor_options` has further options of Ray's, such as `runtime_env`.

    >>> print(RayExecutor(num_gpus=0.5))
    ray(CPU=1, GPU=0.5)
    """

    def __init__(
        self,
        *,
        num_cpus: float = 1,
        num_gpus: float = 0,
        memory: int | None = None,
        resources: Mapping[str, float] | None = None,
        start_timeout: float = 300.0,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        if importlib.util.find_spec("ray") is None:
            raise ModuleNotFoundError("running on a cluster needs Ray: pip install ray", name="ray")
        further = _named("actor_options", actor_options)
        if reserved := sorted(_RESERVED_OPTIONS.intersection(further)):
            raise ValueError(
                f"actor_options must leave {reserved[0]} to RayExecutor, got {further}"
            )
        self._start_timeout = arguments.real("start_timeout", start_timeout)
        self._options: dict[str, Any] = {
            "num_cpus": arguments.real("num_cpus", num_cpus, allow_zero=True),
            "num_gpus": arguments.real("num_gpus", num_gpus, allow_zero=True),
            "memory": arguments.optional_integer("memory", memory, 1),
            "resources": {
                name: arguments.real(f"resources[{name!r}]", amount)
                for name, amount in sorted(_named("resources", resources).items())
            },
            "scheduling_strategy": "SPREAD",  # a node's disks and network serve fewer workers
            **further,
        }

    def callee(self, steps: Shipment, workers: int) -> Link:
        return _Actor(self, steps, _teams.setdefault(steps, set()))

    def server(self, serve: Callable[..., Any], shipment: Shipment, threads: int) -> Link:
        return _MailboxActor(self, shipment, set(), serve)

    def _needs(self) -> dict[str, float]:
        """What an actor holds, by Ray's names for resources."""
        names = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
        amounts = {name: self._options[option] for name, option in names.items()}
        amounts |= self._options["resources"]
        return {name: amount for name, amount in amounts.items() if amount}

    def _shortage(self) -> str:
        try:
            ray = connected_ray()
            free, total = ray.available_resources(), ray.cluster_resources()
        except Exception as error:
            return f"the cluster does not answer ({error})"
        lines = [
            f"it needs {amount:g} {name}, and {free.get(name, 0):g} of the cluster's "
            f"{total.get(name, 0):g} are free"
            for name, amount in self._needs().items()
        ]
        return "; ".join(lines) or "it needs no resources, so see Ray's own logs"

    def most_workers(self) -> int:
        needs = self._needs() or {"CPU": 1.0}
        nodes = [node["Resources"] for node in connected_ray().nodes() if node["Alive"]]
        fitting = (min(has.get(name, 0) / needs[name] for name in needs) for has in nodes)
        return max(1, sum(int(count + 1e-9) for count in fitting))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RayExecutor) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(self._needs().items()))

    def __repr__(self) -> str:
        needs = self._needs()
        shown = ", ".join(f"{name}={amount:g}" for name, amount in needs.items())
        return "ray" if needs == {"CPU": 1} else f"ray({shown})"


def _named(argument: str, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError(f"{argument} must be a dict with names as its keys, got {value!r}")
    return dict(value)
