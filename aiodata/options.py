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
_CHECKS: dict[str, Any] = {  # any other field is a flag, or a group
    "auto_shard_policy": _policy,
    "checkpoint": partial(arguments.choice, options=("values", "positions")),
    **dict.fromkeys(["cpu_budget", "ram_budget", "max_unacked"], _positive),
}
_ALIAS = "experimental_"  # begins tf.data's names for some fields


class _Group:
    """Checked fields. The class has the defaults, and an instance only what was set."""

    _types: ClassVar[dict[str, Any]] = {}
    _names: ClassVar[list[str]]  # without the aliases
    _groups: ClassVar[list[str]]  # the fields that have no default

    def __init_subclass__(cls) -> None:
        cls._types = {**cls._types, **cls.__annotations__}
        cls._names = [name for name in cls._types if not name.startswith(_ALIAS)]
        cls._groups = [name for name in cls._names if not hasattr(cls, name)]

    def __init__(self, **fields: Any) -> None:
        vars(self).update({name: self._types[name]() for name in self._groups})
        for name, value in fields.items():
            setattr(self, self._resolved(name, TypeError), value)

    def _resolved(self, name: str, error: type[Exception] = AttributeError) -> str:
        if name in self._types:
            return name.removeprefix(_ALIAS)
        import difflib

        close = [f"{group}.{name}" for group in self._groups if name in self._types[group]._names]
        close = close or difflib.get_close_matches(name, self._names, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(self._names)}"
        raise error(f"{type(self).__name__} has no option {name!r}; {hint}")

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, self._resolved(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if (name := self._resolved(name)) in self._groups:
            if not isinstance(value, kind := self._types[name]):
                raise TypeError(f"{name} must be {kind.__name__}, got {value!r}")
            vars(self)[name] = value
        elif value is None:
            vars(self).pop(name, None)
        else:
            check: Callable[[str, Any], Any] = _CHECKS.get(name, arguments.flag)
            vars(self)[name] = check(name, value)

    def __copy__(self, memo: object = None) -> Self:
        return type(self)().merge(self)  # with groups of its own

    __deepcopy__ = __copy__
    __hash__ = None  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in self._names)

    def __repr__(self) -> str:
        unset = [name for name in self._groups if getattr(self, name) == self._types[name]()]
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name not in unset)
        return f"{type(self).__name__}({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **vars(self)), ()

    def _chosen(self, name: str) -> Any:
        """The value that the user set, or None where the default depends on the pipeline."""
        return vars(self).get(name)

    def merge(self, other: Self) -> Self:
        """A copy of these options in which each field that `other` sets has its value."""
        groups = {name: getattr(self, name).merge(getattr(other, name)) for name in self._groups}
        return type(self)(**{**vars(self), **vars(other), **groups})


class OptimizationOptions(_Group):
    """Switches for the plan's rewrites. Each is True, False, or None for its default.

    The manual's page on tuning lists them. `apply_default_optimizations=False` leaves only those
    that are set to True.

    >>> OptimizationOptions(map_fusion=True)
    OptimizationOptions(map_fusion=True)
    """

    apply_default_optimizations: bool | None = None
    noop_elimination: bool | None = None
    shuffle_and_repeat_fusion: bool | None = None
    shard_pushdown: bool | None = None
    filter_pushdown: bool | None = None
    map_fusion: bool | None = None
    filter_fusion: bool | None = None
    map_and_filter_fusion: bool | None = None
    map_parallelization: bool | None = None
    filter_parallelization: bool | None = None
    map_and_batch_fusion: bool | None = None
    parallel_batch: bool | None = None
    columnar_batching: bool | None = None
    seq_interleave_prefetch: bool | None = None
    inject_prefetch: bool | None = None


class DistributeOptions(_Group):
    """How a pipeline is spread over workers.

    `auto_shard_policy` is an `AutoShardPolicy` or its name, and by default `AUTO`.

    >>> DistributeOptions(auto_shard_policy="file").auto_shard_policy
    <AutoShardPolicy.FILE: 1>
    """

    auto_shard_policy: AutoShardPolicy = AutoShardPolicy.AUTO


class AutotuneOptions(_Group):
    """Limits for `AUTOTUNE`, for each open pipeline.

    - `cpu_budget`: threads and processes; by default, this rank's share of the cores.
    - `ram_budget`: bytes in all tuned buffers together; by default 256 MiB.
    - `enabled`: False keeps fixed settings.

    >>> AutotuneOptions().ram_budget
    268435456
    """

    enabled: bool = True
    cpu_budget: int | None = None
    ram_budget: int = 256 * 2**20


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

    checkpoint: Literal["values", "positions"] = "values"
    deterministic: bool | None = None
    max_unacked: int = 100_000
    statistics: bool = True
    optimization: OptimizationOptions
    distribute: DistributeOptions
    autotune: AutotuneOptions
    experimental_optimization: OptimizationOptions
    experimental_distribute: DistributeOptions
    experimental_deterministic: bool | None
