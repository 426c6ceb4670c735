"""RayExecutor: each worker of a parallel map is an actor."""

import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from aiodata import arguments
from aiodata.engine.executors.pool import chunks
from aiodata.engine.executors.pool.sources import Lease, WorkerSource
from aiodata.engine.executors.ray.actors import Actor, connected_ray, demand, require_ray
from aiodata.workers.shipment import Shipment, new_number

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
