"""Options: settings that cover a whole pipeline."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any, ClassVar, Literal, Self

from aiodata import arguments


class AutoShardPolicy(IntEnum):
    """Where `Dataset.auto_shard` puts the shard.

    - `AUTO`: chooses among `BLOCK`, `FILE` and `DATA`.
    - `FILE`: each worker reads its own files.
    - `BLOCK`: each worker reads its own row groups and ranges of lines.
    - `DATA`: each worker keeps every nth element.
    - `HINT`: at each `shard(SHARD_HINT, SHARD_HINT)`.
    - `OFF`: every worker gets everything.
    """

    OFF = -1
    AUTO = 0
    FILE = 1
    DATA = 2
    HINT = 3
    BLOCK = 4


def _policy(name: str, value: Any) -> AutoShardPolicy:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise TypeError(f"{name} must be an AutoShardPolicy or its name, got {value!r}")
    try:
        return AutoShardPolicy[value.upper()] if isinstance(value, str) else AutoShardPolicy(value)
    except (KeyError, ValueError):
        names = ", ".join(AutoShardPolicy.__members__)
        raise ValueError(f"{name} must be one of {names}, got {value!r}") from None


_positive = partial(arguments.integer, minimum=1)


class _Group:
    """Checked fields that remember whether they were set, so that options can be merged."""

    _FIELDS: ClassVar[dict[str, tuple[Callable[[str, Any], Any], Any]]] = {}  # check, default
    _GROUPS: ClassVar[dict[str, type["_Group"]]] = {}
    _ALIASES: ClassVar[dict[str, str]] = {}
    _set: dict[str, Any]

    def __init__(self, **fields: Any) -> None:
        object.__setattr__(self, "_set", {name: kind() for name, kind in self._GROUPS.items()})
        for name, value in fields.items():
            if not self._knows(name):
                raise TypeError(self._unknown(name))
            setattr(self, name, value)

    def _knows(self, name: str) -> bool:
        return name in self._FIELDS or name in self._GROUPS or name in self._ALIASES

    def _unknown(self, name: str) -> str:
        import difflib

        known = [*self._FIELDS, *self._GROUPS]
        close = [f"{at}.{name}" for at, kind in self._GROUPS.items() if name in kind._FIELDS]
        close = close or difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(known)}"
        return f"{type(self).__name__} has no option {name!r}; {hint}"

    def _resolved(self, name: str) -> str:
        if not self._knows(name):
            raise AttributeError(self._unknown(name))
        return self._ALIASES.get(name, name)

    def __getattr__(self, name: str) -> Any:
        name = name if name in self._FIELDS else self._resolved(name)
        return self._set[name] if name in self._set else self._FIELDS[name][1]

    def __setattr__(self, name: str, value: Any) -> None:
        name = self._resolved(name)
        if kind := self._GROUPS.get(name):
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be {kind.__name__}, got {value!r}")
            self._set[name] = value
        elif value is None:
            self._set.pop(name, None)
        else:
            self._set[name] = self._FIELDS[name][0](name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._FIELDS, *self._GROUPS]

    def __copy__(self) -> Self:
        return type(self)().merge(self)  # with groups of its own

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(getattr(self, n) == getattr(other, n) for n in (*self._FIELDS, *self._GROUPS))

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        shown = (f"{n}={v!r}" for n, v in self._set.items() if n in self._FIELDS or v != type(v)())
        return f"{type(self).__name__}({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._set), ()

    def _chosen(self, name: str) -> Any:
        """The value that the user set, or None where the default depends on the pipeline."""
        return self._set.get(name)

    def merge(self, other: Self) -> Self:
        """A copy of these options in which each field that `other` sets has its value."""
        groups = {name: self._set[name].merge(other._set[name]) for name in self._GROUPS}
        return type(self)(**{**self._set, **other._set, **groups})


class OptimizationOptions(_Group):
    """Switches for the plan's rewrites. Each is True, False, or None for its default.

    The manual's page on tuning lists them. `apply_default_optimizations=False` leaves only those
    that are set to True.

    >>> OptimizationOptions(map_fusion=True)
    OptimizationOptions(map_fusion=True)
    """

    apply_default_optimizations: bool | None
    noop_elimination: bool | None
    shuffle_and_repeat_fusion: bool | None
    shard_pushdown: bool | None
    filter_pushdown: bool | None
    map_fusion: bool | None
    filter_fusion: bool | None
    map_and_filter_fusion: bool | None
    map_parallelization: bool | None
    filter_parallelization: bool | None
    map_and_batch_fusion: bool | None
    parallel_batch: bool | None
    columnar_batching: bool | None
    seq_interleave_prefetch: bool | None
    inject_prefetch: bool | None


OptimizationOptions._FIELDS = dict.fromkeys(
    OptimizationOptions.__annotations__, (arguments.flag, None)
)


class DistributeOptions(_Group):
    """How a pipeline is spread over workers.

    `auto_shard_policy` is an `AutoShardPolicy` or its name, and by default `AUTO`.

    >>> DistributeOptions(auto_shard_policy="file").auto_shard_policy
    <AutoShardPolicy.FILE: 1>
    """

    auto_shard_policy: AutoShardPolicy
    _FIELDS: ClassVar = {"auto_shard_policy": (_policy, AutoShardPolicy.AUTO)}


class AutotuneOptions(_Group):
    """Limits for `AUTOTUNE`, for each open pipeline.

    - `cpu_budget`: threads and processes; by default, this rank's share of the cores.
    - `ram_budget`: bytes in all tuned buffers together; by default 256 MiB.
    - `enabled`: False keeps fixed settings.

    >>> AutotuneOptions().ram_budget
    268435456
    """

    enabled: bool
    cpu_budget: int | None
    ram_budget: int
    _FIELDS: ClassVar = {
        "enabled": (arguments.flag, True),
        "cpu_budget": (_positive, None),
        "ram_budget": (_positive, 256 * 2**20),
    }


class Options(_Group):
    """Settings for a whole pipeline, attached with `Dataset.with_options`.

    - `deterministic` (None): False lets parallel stages deliver out of order, unless they say
      otherwise themselves.
    - `max_unacked` (100,000): a source that acknowledges waits at this many unfinished elements.
    - `statistics` (True): False leaves the times out of `stats()`.
    - `checkpoint` ("values"): "positions", the default with virtual shards, saves nothing that was
      only read ahead.
    - `optimization`, `distribute`, `autotune`: an `OptimizationOptions`, a `DistributeOptions`
      and an `AutotuneOptions`.

    All options take keywords, compare by value, and refuse an unknown name or a wrong type.

    >>> options = Options(deterministic=False)
    >>> options.optimization.map_fusion = True
    >>> options == Options(deterministic=False, optimization=OptimizationOptions(map_fusion=True))
    True
    """

    checkpoint: Literal["values", "positions"]
    deterministic: bool | None
    max_unacked: int
    statistics: bool
    optimization: OptimizationOptions
    distribute: DistributeOptions
    autotune: AutotuneOptions
    experimental_optimization: OptimizationOptions
    experimental_distribute: DistributeOptions

    _FIELDS: ClassVar = {
        "checkpoint": (partial(arguments.choice, options=("values", "positions")), "values"),
        "deterministic": (arguments.flag, None),
        "max_unacked": (_positive, 100_000),
        "statistics": (arguments.flag, True),
    }
    _GROUPS: ClassVar = {
        "optimization": OptimizationOptions,
        "distribute": DistributeOptions,
        "autotune": AutotuneOptions,
    }
    _ALIASES: ClassVar = {
        "experimental_optimization": "optimization",
        "experimental_distribute": "distribute",
        "experimental_deterministic": "deterministic",
    }
