"""Ray's actors as the workers of a map."""

import contextlib
import functools
import importlib
import importlib.util
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Future, InvalidStateError
from typing import Any

from aiodata import arguments
from aiodata.engine.calls.pool import chunks
from aiodata.engine.calls.pool.sources import Lease, WorkerSource
from aiodata.engine.tasks.threads import start_thread
from aiodata.errors import AiodataWarning, WorkerError
from aiodata.log import warn
from aiodata.workers.shipment import Shipment, new_number

_SILENT_SECONDS = 10.0  # a longer wait for resources gets a warning
_LOOK_EVERY_SECONDS = 0.25


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise ModuleNotFoundError("running on a cluster needs Ray: pip install ray", name="ray")


def connected_ray() -> Any:
    """Left to itself, Ray would start a local cluster, and hide that the real one is not used."""
    ray = importlib.import_module("ray")
    if not ray.is_initialized():
        raise WorkerError("Ray is not connected. Call ray.init() before opening the pipeline")
    return ray


@functools.cache
def _remote_class(kind: type) -> Any:
    return connected_ray().remote(kind)


def demand(options: Mapping[str, Any]) -> dict[str, float]:
    """What an actor with these options holds, by Ray's names for resources."""
    names = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    amounts = {name: options.get(option) for name, option in names.items()}
    amounts |= options.get("resources", {})
    return {name: amount for name, amount in amounts.items() if amount}


class Actor:
    """An instance of `kind` on the cluster. Ray never restarts it: its owner makes a new one."""

    def __init__(self, kind: type, options: Mapping[str, Any], start_timeout: float) -> None:
        self._kind = kind
        self._options = options
        self._start_timeout = start_timeout
        self._handle: Any = None
        self._placed = threading.Event()
        self._calls: set[Future[Any]] = set()
        self._ending: Exception | None = None  # what every call raises from now on
        self._lifetime = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._placed.is_set() and self._ending is None

    def start(self, can_be_spared: Callable[[], bool] = lambda: False) -> None:
        """Asks for the actor, without waiting for it. May block.

        Its calls fail once it has waited `start_timeout` for a place while it could not be spared.
        """
        with self._lifetime:
            if self._ending is not None:
                return
            connected_ray()
            self._handle = _remote_class(self._kind).options(**self._options).remote()
            self.call("__ray_ready__").add_done_callback(lambda _: self._placed.set())
        start_thread("ray start", lambda: self._watch_start(can_be_spared))

    def _watch_start(self, can_be_spared: Callable[[], bool]) -> None:
        asked = needed_since = time.monotonic()
        warned = False
        while not self._placed.wait(_LOOK_EVERY_SECONDS):
            now = time.monotonic()
            if can_be_spared():
                needed_since = now
            if now - needed_since > self._start_timeout:
                self.kill(
                    WorkerError(
                        f"Ray could not start a worker within {self._start_timeout:g} s: "
                        f"{self._shortage()}. Ask for fewer workers or resources, add nodes, or "
                        "raise RayExecutor(start_timeout=...)"
                    )
                )
            elif not warned and now - asked > min(_SILENT_SECONDS, self._start_timeout / 2):
                warned = True
                try:
                    warn(f"still waiting for Ray to start a worker: {self._shortage()}")
                except AiodataWarning as made_fatal:
                    self.kill(made_fatal)

    def _shortage(self) -> str:
        needs = demand(self._options)
        try:
            ray = connected_ray()
            free, total = ray.available_resources(), ray.cluster_resources()
        except Exception as error:
            return f"the cluster does not answer ({error})"
        lines = [
            f"it needs {amount:g} {name}, and {free.get(name, 0):g} of the cluster's "
            f"{total.get(name, 0):g} are free"
            for name, amount in needs.items()
        ]
        return "; ".join(lines) or "it needs no resources, so see Ray's own logs"

    def call(self, method: str, *args: Any) -> Future[Any]:
        call: Future[Any] = Future()
        if not importlib.import_module("ray").is_initialized():
            _fail(call, WorkerError("Ray was shut down while the pipeline was open"))
        elif (handle := self._handle) is not None:
            answer = getattr(handle, method).remote(*args).future()
            self._calls.add(call)
            # No closure over `answer`: that cycle would keep its result until a collection.
            answer.add_done_callback(functools.partial(self._settle, call))
        if self._ending is not None:
            _fail(call, self._ending)
        return call

    def _settle(self, call: Future[Any], answer: Future[Any]) -> None:
        self._calls.discard(call)
        if (error := answer.exception()) is not None:
            _fail(call, _translated(error))
        else:
            with contextlib.suppress(InvalidStateError):
                call.set_result(answer.result())

    def kill(self, reason: Exception | None = None) -> None:
        """Frees the actor's resources, or withdraws the request for them. May block."""
        with self._lifetime:
            self._ending = self._ending or reason or BrokenExecutor("the Ray actor was released")
            handle, self._handle = self._handle, None
            for call in list(self._calls):
                _fail(call, self._ending)
            if handle is not None:
                # After ray.shutdown() the actor is gone already.
                with contextlib.suppress(WorkerError, ValueError):
                    connected_ray().kill(handle)


def _fail(call: Future[Any], error: BaseException) -> None:
    with contextlib.suppress(InvalidStateError):
        call.set_exception(error)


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
        require_ray()
        further = _named("actor_options", actor_options)
        if reserved := sorted(_RESERVED_OPTIONS.intersection(further)):
            raise ValueError(
                f"actor_options must leave {reserved[0]} to RayExecutor, got {further}"
            )
        self._start_timeout = arguments.real("start_timeout", start_timeout)
        self._options = {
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

    def _actor(self, kind: type) -> Actor:
        return Actor(kind, self._options, self._start_timeout)

    def lease(self, steps: Shipment | None, workers: int) -> Lease:
        assert steps is not None
        return _ActorLease(self._actor(_Caller), steps)

    def most_workers(self) -> int:
        needs = demand(self._options) or {"CPU": 1.0}
        nodes = [node["Resources"] for node in connected_ray().nodes() if node["Alive"]]
        fitting = (min(has.get(name, 0) / needs[name] for name in needs) for has in nodes)
        return max(1, sum(int(count + 1e-9) for count in fitting))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RayExecutor) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(demand(self._options).items()))

    def __repr__(self) -> str:
        needs = demand(self._options)
        shown = ", ".join(f"{name}={amount:g}" for name, amount in needs.items())
        return "ray" if needs == {"CPU": 1} else f"ray({shown})"


def _named(argument: str, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise TypeError(f"{argument} must be a dict with names as its keys, got {value!r}")
    return dict(value)


class _Caller:
    def run(self, fn: Callable[..., Any], *args: Any) -> Any:
        return fn(*args)


# The actors that were given one function serve one stage, and can do each other's work.
_teams: weakref.WeakKeyDictionary[object, set[Actor]] = weakref.WeakKeyDictionary()


class _ActorLease(Lease):
    def __init__(self, actor: Actor, steps: Shipment) -> None:
        self._actor, self._steps = actor, steps
        self._team = team = _teams.setdefault(steps, set())
        team.add(actor)
        actor.start(lambda: any(other.is_running for other in list(team)))

    def submit(self, fn: Callable[..., Any], *args: Any) -> Future[Any]:
        return self._actor.call("run", fn, *args)

    def install(self) -> Future[Any]:
        return self.submit(chunks.install, self._steps, new_number())

    def release(self, *, busy: bool) -> None:
        # An idle actor is not kept either: it would hold resources that other jobs wait for.
        self._team.discard(self._actor)
        self._actor.kill()
