"""Dataset: thin chainable methods, each of which checks its arguments and adds to the plan."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from concurrent.futures import Executor
from datetime import datetime, timedelta
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Protocol,
    TypedDict,
    TypeGuard,
    TypeVar,
    Unpack,
    overload,
)

import numpy as np

from aiodata import arguments as check
from aiodata import mistakes
from aiodata.codec import values
from aiodata.codec.registry import UnsupportedValue
from aiodata.contract import Operator, Source
from aiodata.elements.structure import map_leaves
from aiodata.engine.calls.pool.sources import ExecutorSource, WorkerSource
from aiodata.errors import AiodataError
from aiodata.migrations.moved import unpickle
from aiodata.options import Options
from aiodata.plan.attempts import RateLimit, Retry, checked_limits
from aiodata.plan.functions import Function, is_awaitable, stateless
from aiodata.plan.launcher import workers_so_far
from aiodata.plan.node import INFINITE, UNKNOWN, HasPlan, Node, Trait, find, make_room
from aiodata.plan.nodes.batch import (
    MAX_KEYS,
    Batch,
    GroupedBatch,
    GroupedPaddedBatch,
    PaddedBatch,
    Rebatch,
)
from aiodata.plan.nodes.calls import Filter, FlatMap, Interleave, Map
from aiodata.plan.nodes.mix import Mix, checked_weights
from aiodata.plan.nodes.passing import Prefetch, Repeat, WithOptions
from aiodata.plan.nodes.shard import SHARD_HINT, Shard
from aiodata.plan.random_access import Counter, Range
from aiodata.plan.sharding import AutoShard
from aiodata.plan.text import plan_text

# Methods import their stages, and the engine, on first use: a program needs few of them.
if TYPE_CHECKING:
    from pyarrow.compute import Expression

    from aiodata.engine.acks.orders import AckOrder
    from aiodata.engine.failures import Failure
    from aiodata.engine.running.iterator import ChunkIterator, DatasetIterator, SyncDatasetIterator
    from aiodata.engine.running.pipeline import OpenPipeline
    from aiodata.operators.event_time import Window

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
V = TypeVar("V")
S = TypeVar("S")

Path = str | os.PathLike[str]
ExecutorChoice = Literal["thread", "process", "ray"] | Executor | WorkerSource | None
Elements = Iterable[U] | AsyncIterable[U]
Resume = bytes | Sequence[bytes] | None


class _MapSettings(TypedDict, total=False):
    executor: ExecutorChoice
    window: int | None
    retries: int | Retry
    timeout: float | None
    name: str | None


class _CallSettings(_MapSettings, total=False):
    key: Callable[..., object] | None
    limits: Sequence[RateLimit]


class _Indexable(Protocol[T_co]):
    def __len__(self) -> int: ...
    def __getitem__(self, position: int, /) -> T_co: ...


class Dataset(HasPlan, Generic[T_co]):
    """An immutable, re-iterable pipeline. Start from a static method or a reader.

    >>> list(Dataset.range(6).map(lambda x: x * x).filter(lambda x: x % 2 == 0))
    [0, 4, 16]
    """

    def __init__(self, node: Node) -> None:
        from aiodata.engine.running.opener import Opener

        if not isinstance(node, Node):
            raise TypeError("make a Dataset with a source, such as Dataset.from_iterable(...)")
        make_room(node.depth)
        self._node = node
        self._opener = Opener()

    if not TYPE_CHECKING:
        __getattr__ = mistakes.no_such_attribute

    def _then(self, kind: type[Node], /, **fields: Any) -> Dataset[Any]:
        return Dataset(kind(inputs=(self._node,), **fields))

    # Sources.

    @staticmethod
    def range(*args: int, name: str | None = None) -> Dataset[int]:
        """The numbers of Python's `range(*args)`.

        >>> list(Dataset.range(1, 7, 2))
        [1, 3, 5]
        """
        bounds = [check.integer("each argument of range", bound) for bound in args]
        if bounds[2:] == [0]:
            raise ValueError(f"the step must not be 0, got range{args}")
        return Dataset(Range(numbers=builtins.range(*bounds), name=name))

    @staticmethod
    def counter(start: int = 0, step: int = 1, *, name: str | None = None) -> Dataset[int]:
        """Counts for ever.

        >>> list(Dataset.counter(5, 5).take(3))
        [5, 10, 15]
        """
        start, step = check.integer("start", start), check.integer("step", step)
        if step == 0:
            return Dataset.from_tensors(start, name=name).repeat()
        numbers = builtins.range(start, start + step * 2**100, step)
        return Dataset(Counter(numbers=numbers, name=name))

    @staticmethod
    def random(seed: int | None = None, *, name: str | None = None) -> Dataset[int]:
        """Endless random integers below 2**32. With a seed, every epoch has the same ones.

        >>> list(Dataset.random(1).take(3)) == list(Dataset.random(1).take(3))
        True
        """
        from aiodata.engine.stages import sources

        seed = check.optional_integer("seed", seed)
        return Dataset(sources.Random(seed=seed, reshuffle=seed is None, name=name))

    @staticmethod
    def from_tensors(tensors: U, *, name: str | None = None) -> Dataset[U]:
        """One element: `tensors` itself.

        >>> list(Dataset.from_tensors([1, 2]))
        [[1, 2]]
        """
        return _listed((tensors,), name, copies=True)

    @staticmethod
    def from_tensor_slices(tensors: Any, *, name: str | None = None) -> Dataset[Any]:
        """Slices lists and arrays along their first axis, inside tuples, dicts and dataclasses.

        Rows are copies, so a function may change them.

        >>> list(Dataset.from_tensor_slices({"x": [1, 2], "y": ["a", "b"]}))
        [{'x': 1, 'y': 'a'}, {'x': 2, 'y': 'b'}]
        """
        from aiodata.engine.stages import sources

        return Dataset(sources.slices_of(tensors, name))

    @staticmethod
    def from_sequence(seq: _Indexable[U], *, name: str | None = None) -> Dataset[U]:
        """`seq[0]`, `seq[1]` and so on, each looked up when it is needed.

        `len(seq)` is read once, at this call.

        >>> list(Dataset.from_sequence("abc"))
        ['a', 'b', 'c']
        """
        from aiodata.engine.stages import sources

        return Dataset(sources.sequence(seq, name))

    @staticmethod
    def from_iterable(it: Elements[U], *, name: str | None = None) -> Dataset[U]:
        """The elements of any sync or async iterable. A set is sorted.

        An iterator is good for one pass, and a second is an error. A generator is closed after it.

        >>> list(Dataset.from_iterable({3, 1, 2}))
        [1, 2, 3]
        """
        from aiodata.engine.stages import sources

        return Dataset(it._node if isinstance(it, Dataset) else sources.iterable(it, name))

    @staticmethod
    def from_generator(
        fn: Callable[..., Elements[U]] | None = None,
        args: Sequence[Any] = (),
        *,
        generator: Callable[..., Elements[U]] | None = None,
        ack: Callable[[list[U]], object] | None = None,
        ack_order: AckOrder = "source",
        replayable: bool = False,
        name: str | None = None,
    ) -> Dataset[U]:
        """What `fn(*args)` yields, called anew for each pass. A sync generator gets a thread.

        - `ack`: is called with lists of the elements, once all that was made from them is finished.
        - `ack_order`: which earlier elements a finished one waits for. With "source" it waits for
          all, with "any" for none, and with a function for those that get the same key.
        - `replayable`: every call yields the same, so a resume may run it again and skip.
        - `generator`: tf.data's name for `fn`.

        >>> list(Dataset.from_generator(reversed, args=("abc",)))
        ['c', 'b', 'a']
        """
        from aiodata.engine.acks.orders import checked_order
        from aiodata.engine.stages.acknowledge import Acknowledge
        from aiodata.engine.stages.streams import Generated

        fn = check.either("fn", fn, "generator", generator)
        if not callable(fn):
            raise TypeError(f"fn must be callable, got {fn!r}; for an iterator, use from_iterable")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, got {args!r}")
        replayable = check.flag("replayable", replayable)
        source = Generated(
            make=partial(fn, *args), replayable=replayable, live=ack is not None, name=name
        )
        if ack is None:
            if ack_order != "source":
                raise ValueError("ack_order needs ack=, the function that it orders the calls of")
            return Dataset(source)
        order, acknowledge = checked_order(ack_order), Function.of("ack", ack)
        return Dataset(Acknowledge(inputs=(source,), ack=acknowledge, order=order, internal=True))

    @staticmethod
    def from_source(make_source: Callable[[], Source[U]], *, name: str | None = None) -> Dataset[U]:
        """Your own `Source`: its class, or a function that makes one for each pass."""
        from aiodata.engine.driver.sources import from_source

        return Dataset(from_source(make_source, name))

    @staticmethod
    def list_files(
        pattern: Path | Sequence[Path] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        *,
        file_pattern: Path | Sequence[Path] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Dataset[str]:
        """The sorted paths that match, listed now. No match is a `FileNotFoundError`.

        `file_pattern` is tf.data's name for `pattern`.
        """
        from aiodata.engine.stages.lookup import file_list
        from aiodata.storage.paths import list_paths

        wanted = check.either("pattern", pattern, "file_pattern", file_pattern)
        paths = list_paths(wanted, storage_options, sort=True)
        names: Dataset[str] = Dataset(file_list(paths, storage_options, name))
        return names.shuffle(len(paths), seed) if check.flag("shuffle", shuffle) else names

    @staticmethod
    def load(path: Path, *, allow_pickle: bool = False, name: str | None = None) -> Dataset[Any]:
        """The elements that `save` stored at `path`."""
        from aiodata.io.stored.nodes import load_node

        return Dataset(load_node(path, allow_pickle=allow_pickle, name=name))

    @overload
    @staticmethod
    def zip(
        first: Dataset[U], second: Dataset[V], /, *, name: str | None = None
    ) -> Dataset[tuple[U, V]]: ...
    @overload
    @staticmethod
    def zip(*datasets: Any, name: str | None = None) -> Dataset[Any]: ...
    @staticmethod
    def zip(*datasets: Any, name: str | None = None) -> Dataset[Any]:
        """Tuples with one element of each, to the end of the shortest. Takes a tuple or dict too.

        >>> list(Dataset.zip({"n": Dataset.range(9), "c": Dataset.from_iterable("ab")}))
        [{'n': 0, 'c': 'a'}, {'n': 1, 'c': 'b'}]
        """
        from aiodata.engine.stages.joins import Zip

        is_nested = len(datasets) == 1 and not isinstance(datasets[0], Dataset)
        layout = datasets[0] if is_nested else datasets
        found: list[Any] = []

        def number(dataset: Any) -> int:
            found.append(dataset)
            return len(found) - 1

        layout = map_leaves(number, tuple(layout) if isinstance(layout, list) else layout)
        flat = type(layout) is tuple and layout == tuple(builtins.range(len(found)))
        return Dataset(Zip(inputs=_nodes(found), layout=None if flat else layout, name=name))

    @staticmethod
    def choose_from_datasets(
        datasets: Sequence[Dataset[U]],
        choice_dataset: Dataset[Any],
        stop_on_empty_dataset: bool = True,
        *,
        name: str | None = None,
    ) -> Dataset[U]:
        """For each number in `choice_dataset`, the next element of that dataset.

        >>> sources = [Dataset.from_iterable("ab"), Dataset.from_iterable("xy")]
        >>> list(Dataset.choose_from_datasets(sources, Dataset.from_iterable([1, 0, 1])))
        ['x', 'a', 'y']
        """
        from aiodata.engine.stages.turns import Choose

        inputs = (*_nodes(datasets), *_nodes([choice_dataset], "choice_dataset"))
        stops = check.flag("stop_on_empty_dataset", stop_on_empty_dataset)
        return Dataset(Choose(inputs=inputs, stop_on_empty=stops, name=name))

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence[Dataset[U]],
        weights: Sequence[float] | None = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
        *,
        name: str | None = None,
    ) -> Dataset[U]:
        """Draws each element from a dataset picked at random. One of weight 0 is never read.

        >>> sources = [Dataset.range(2), Dataset.range(10, 12)]
        >>> sorted(Dataset.sample_from_datasets(sources, [0.9, 0.1], seed=0))
        [0, 1, 10, 11]
        """
        from aiodata.engine.stages.turns import Sample

        nodes = _nodes(datasets)
        shares = check.weights("weights", [1.0] * len(nodes) if weights is None else weights)
        if len(shares) != len(nodes):
            raise ValueError(f"weights must have {len(nodes)} entries, got {len(shares)}")
        return Dataset(
            Sample(
                inputs=tuple(node for node, share in zip(nodes, shares, strict=True) if share),
                weights=tuple(share for share in shares if share),
                seed=check.optional_integer("seed", seed),
                stop_on_empty=check.flag("stop_on_empty_dataset", stop_on_empty_dataset),
                name=name,
            )
        )

    @staticmethod
    def mix(
        datasets: Mapping[str, Dataset[U]],
        weights: Mapping[str, float] | Callable[[float], Mapping[str, float]],
        *,
        cost: Callable[[U], float] | None = None,
        seed: int | None = None,
        exhausted: Literal["continue", "stop"] = "continue",
        name: str | None = None,
    ) -> Dataset[U]:
        """Keeps each dataset's share of the `cost`, such as tokens, at its weight all the way.

        `weights` may be a function of the cost delivered so far in this shard. On a resume the
        weights may change, and datasets may come or go.

        >>> texts = {"web": Dataset.from_tensors("w" * 9), "code": Dataset.from_tensors("c")}
        >>> endless = {name: ds.repeat() for name, ds in texts.items()}
        >>> mixed = "".join(Dataset.mix(endless, {"web": 1, "code": 1}, cost=len).take(1000))
        >>> round(mixed.count("w") / len(mixed), 1)
        0.5
        """
        if not isinstance(datasets, Mapping):
            raise TypeError(f"datasets must be a dict of datasets by name, got {datasets!r}")
        if not all(isinstance(each, str) for each in datasets):
            raise TypeError(f"the names of the datasets must be strings, got {list(datasets)}")
        names = tuple(sorted(datasets))
        node = Mix(
            inputs=_nodes([datasets[each] for each in names]),
            names=names,
            weights=weights if callable(weights) else checked_weights(names, weights),
            cost=Function.optional("cost", cost),
            seed=check.optional_integer("seed", seed) or 0,
            stops=check.choice("exhausted", exhausted, ("continue", "stop")) == "stop",
            name=name,
        )
        return Dataset(node)

    @staticmethod
    def merge(*datasets: Dataset[U], name: str | None = None) -> Dataset[U]:
        """Whichever dataset has an element first. Those that are ready take turns.

        An error in one ends the whole.

        >>> sorted(Dataset.merge(Dataset.range(2), Dataset.range(10, 12)))
        [0, 1, 10, 11]
        """
        from aiodata.engine.stages.joins import Merge

        return Dataset(Merge(inputs=_nodes(datasets), name=name))

    # Functions of each element.

    @overload
    def map(
        self,
        map_func: Callable[[T_co], Awaitable[U]],
        num_parallel_calls: int | None = ...,
        deterministic: bool | None = ...,
        **settings: Unpack[_CallSettings],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self,
        map_func: Callable[[T_co], U],
        num_parallel_calls: int | None = ...,
        deterministic: bool | None = ...,
        **settings: Unpack[_CallSettings],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self: Dataset[tuple[Any, ...]],
        map_func: Callable[..., Awaitable[U]],
        num_parallel_calls: int | None = ...,
        deterministic: bool | None = ...,
        **settings: Unpack[_CallSettings],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self: Dataset[tuple[Any, ...]],
        map_func: Callable[..., U],
        num_parallel_calls: int | None = ...,
        deterministic: bool | None = ...,
        **settings: Unpack[_CallSettings],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self,
        map_func: Callable[..., Awaitable[U]],
        num_parallel_calls: int | None = ...,
        deterministic: bool | None = ...,
        *,
        resource: Callable[[], object] | None,
        **settings: Unpack[_CallSettings],
    ) -> Dataset[U]: ...
    @overload
    def map(
        self,
        map_func: Callable[..., U],
        num_parallel_calls: int | None = ...,
        deterministic: bool | None = ...,
        *,
        resource: Callable[[], object] | None,
        **settings: Unpack[_CallSettings],
    ) -> Dataset[U]: ...
    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        executor: ExecutorChoice = None,
        window: int | None = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        key: Callable[..., object] | None = None,
        limits: Sequence[RateLimit] = (),
        resource: Callable[[], object] | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """`map_func(element)` for each element.

        - `num_parallel_calls`: a number, or `AUTOTUNE`. Async functions then run as tasks, and
          plain ones on threads. Without it there is one call at a time.
        - `deterministic`: False delivers each result when it is ready, out of order.
        - `executor`: "thread", "process", "ray", a `RayExecutor` or a `concurrent.futures` pool.
        - `window`: the most elements that may be started but not yet delivered.
        - `retries`: how often to try a failed call again, as a number or a `Retry`.
        - `timeout`: the seconds that each attempt has.
        - `key`: calls with an equal `key(element)` run one at a time, in order.
        - `limits`: a list of `RateLimit` objects. Each attempt waits for all of them.
        - `resource`: a function that gives a context manager, plain or async. That is entered
          once where the calls run, and the call is `map_func(element, resource)`.

        >>> async def double(x):
        ...     return 2 * x
        >>> list(Dataset.range(3).map(double, num_parallel_calls=8))
        [0, 2, 4]
        """
        fn = Function.of("map_func", map_func)
        settings = _execution(num_parallel_calls, deterministic, executor, window, retries, timeout)
        return self._then(Map, fn=fn, name=name, **settings, **_resources(key, limits, resource))

    def map_batches(
        self,
        fn: Callable[..., Iterable[U] | Awaitable[Iterable[U]]],
        batch_size: int,
        num_parallel_calls: int | None = None,
        *,
        max_wait: float | None = None,
        cost: Callable[..., float] | None = None,
        deterministic: bool | None = None,
        executor: ExecutorChoice = None,
        window: int | None = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        key: Callable[..., object] | None = None,
        limits: Sequence[RateLimit] = (),
        resource: Callable[[], object] | None = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """A `map` whose `fn` takes a list of elements, and gives one result for each.

        After its retries, a failing batch is halved until the culprits stand alone, and only they
        fail. If four lone elements fail in a row, the service counts as down: batches then fail
        whole, each element by itself, until a call succeeds.

        - `batch_size`: the most elements in a call. With `cost`, the most that their
          `cost(element)` may add up to; one that costs more goes alone.
        - `max_wait`: sends a batch that many seconds after its first element, full or not. Unset,
          it is 0.1 after a broker, an `Inbox` or `follow=True`, and endless elsewhere.
        - The others are those of `map`. `window`, `key` and a limit's `cost` go by elements.

        >>> list(Dataset.range(5).map_batches(lambda xs: [x / len(xs) for x in xs], 4))
        [0.0, 0.25, 0.5, 0.75, 4.0]
        """
        from aiodata.engine.stages.map_batches import MapBatches

        settings = _execution(num_parallel_calls, deterministic, executor, window, retries, timeout)
        return self._then(
            MapBatches,
            call=Map(fn=Function.of("fn", fn), **settings, **_resources(key, limits, resource)),
            size=check.integer("batch_size", batch_size, 1),
            max_wait=check.optional_seconds("max_wait", max_wait, allow_zero=True),
            cost_of=Function.plain("cost", cost),
            name=name,
        )

    @overload
    def random_map(
        self,
        fn: Callable[[T_co, np.random.Generator], Awaitable[U]],
        seed: int | None = ...,
        num_parallel_calls: int | None = ...,
        deterministic: bool | None = ...,
        **settings: Unpack[_MapSettings],
    ) -> Dataset[U]: ...
    @overload
    def random_map(
        self,
        fn: Callable[[T_co, np.random.Generator], U],
        seed: int | None = ...,
        num_parallel_calls: int | None = ...,
        deterministic: bool | None = ...,
        **settings: Unpack[_MapSettings],
    ) -> Dataset[U]: ...
    @overload
    def random_map(
        self,
        fn: Callable[..., U],
        seed: int | None = ...,
        num_parallel_calls: int | None = ...,
        deterministic: bool | None = ...,
        *,
        global_rng: Literal[True],
        **settings: Unpack[_MapSettings],
    ) -> Dataset[U]: ...
    def random_map(
        self,
        fn: Callable[..., Any],
        seed: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        global_rng: bool = False,
        executor: ExecutorChoice = None,
        window: int | None = None,
        retries: int | Retry = 0,
        timeout: float | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """`fn(element, rng)`, with a NumPy generator for each element, epoch and shard.

        With `global_rng=True` the call is `fn(element)`, and the global generators of Python, NumPy
        and torch are seeded for it, as torchvision's transforms need. So that yours stay as they
        are, it runs in the workers of a later `distribute`, or else in a process of its own;
        threads are refused. The other arguments are those of `map`.

        >>> noisy = Dataset.range(3).random_map(lambda x, rng: x + rng.random(), seed=0)
        >>> [int(x) for x in noisy]
        [0, 1, 2]
        """
        from aiodata.operators.random_map import random_map

        settings = _execution(num_parallel_calls, deterministic, executor, window, retries, timeout)
        seed = check.optional_integer("seed", seed)
        is_global = check.flag("global_rng", global_rng)
        call = Function.of("fn", fn)
        return Dataset(random_map(self._node, call, seed, is_global, name, **settings))

    @overload
    def filter(
        self, predicate: Callable[[T_co], TypeGuard[U]], *, name: str | None = ...
    ) -> Dataset[U]: ...
    @overload
    def filter(
        self, predicate: Callable[[T_co], object], *, name: str | None = ...
    ) -> Dataset[T_co]: ...
    @overload
    def filter(
        self, predicate: Callable[..., object] | Expression, *, name: str | None = ...
    ) -> Dataset[T_co]: ...
    def filter(self, predicate: Any, *, name: str | None = None) -> Dataset[Any]:
        """The elements for which `predicate` is true.

        Dicts can also be filtered by a `pyarrow.compute.Expression`, which drops a row where it
        gives null, and fails one that lacks a field. Rows in columns stay in columns. Straight
        after `read_parquet` or `read_arrow`, partitions and Parquet's row groups that cannot match
        are not read, so faults in them go unseen; shards of blocks read them all.

        >>> list(Dataset.range(5).filter(lambda n: n % 2))
        [1, 3]
        >>> from pyarrow.compute import field
        >>> list(Dataset.from_sequence([{"n": 1}, {"n": None}, {"n": 3}]).filter(field("n") > 2))
        [{'n': 3}]
        """
        if isinstance(predicate, getattr(sys.modules.get("pyarrow.compute"), "Expression", ())):
            from aiodata.io.tables.filtering import Where

            return self._then(Where, expression=predicate, name=name)
        return self._then(Filter, fn=Function.of("predicate", predicate), name=name)

    def flat_map(
        self,
        map_func: Callable[..., Elements[U] | Awaitable[Elements[U]]],
        *,
        name: str | None = None,
    ) -> Dataset[U]:
        """The elements of each dataset or iterable that `map_func` returns, end to end.

        >>> list(Dataset.range(4).flat_map(lambda n: [n] * n))
        [1, 2, 2, 3, 3, 3]
        """
        return self._then(FlatMap, fn=Function.of("map_func", map_func), name=name)

    def interleave(
        self,
        map_func: Callable[..., Elements[U] | Awaitable[Elements[U]]],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        name: str | None = None,
    ) -> Dataset[U]:
        """Takes `block_length` (1) elements in turn from `cycle_length` (8) open results.

        >>> list(Dataset.from_iterable(["abc", "xyz"]).interleave(list, cycle_length=2))
        ['a', 'x', 'b', 'y', 'c', 'z']
        """
        calls = check.parallelism(num_parallel_calls)
        cycle = check.parallelism(cycle_length, "cycle_length")
        cycle = 8 if cycle is None or cycle == check.AUTOTUNE else cycle
        if calls is not None and calls > cycle:
            raise ValueError(
                f"num_parallel_calls must be at most cycle_length ({cycle}), got {calls}"
            )
        return self._then(
            Interleave,
            fn=Function.of("map_func", map_func),
            cycle_length=cycle,
            block_length=check.optional_integer("block_length", block_length, 1) or 1,
            calls=calls,
            deterministic=check.optional_flag("deterministic", deterministic),
            name=name,
        )

    def scan(
        self,
        initial_state: S,
        scan_func: Callable[[S, T_co], tuple[S, U] | Awaitable[tuple[S, U]]],
        *,
        key: Callable[..., object] | None = None,
        ttl: float | None = None,
        name: str | None = None,
    ) -> Dataset[U]:
        """A map with memory: `scan_func(state, element)` returns `(new state, output)`.

        Each `key(element)` has a state of its own, from a copy of `initial_state`. It starts anew
        after `ttl` seconds without an element, which also pass between a checkpoint and its resume.
        An output must not be an object that a later call changes.

        >>> list(Dataset.range(1, 5).scan(0, lambda total, x: (total + x, total + x)))
        [1, 3, 6, 10]
        """
        from aiodata.operators.scan import Scan

        fn, key_of = Function.of("scan_func", scan_func), Function.plain("key", key)
        ttl = check.optional_seconds("ttl", ttl)
        return self._then(Scan, initial=initial_state, fn=fn, key_of=key_of, ttl=ttl, name=name)

    def reduce_by_time(
        self,
        initial: S,
        fn: Callable[[S, T_co], S | Awaitable[S]],
        *,
        time: Callable[..., float | datetime],
        size: float | timedelta | None = None,
        step: float | timedelta | None = None,
        gap: float | timedelta | None = None,
        key: Callable[..., object] | None = None,
        lateness: float | timedelta = 0,
        idle: float | timedelta | None = None,
        on_late: Callable[..., object] | None = None,
        name: str | None = None,
    ) -> Dataset[Window]:
        """A `Window` for each `key(element)` and span of `time(element)`, ordered by their ends.

        Its value is folded with `fn(value, element)`, from a copy of `initial`. Times are seconds
        or datetimes. The end of the data closes every window.

        - `size`: windows of that many seconds, one after another, or one every `step`.
        - `gap`: sessions, each ended by that long a pause. A session keeps its elements until it
          closes, and `fn` then gets them in the order of their times.
        - `lateness`: a window closes once every partition of the source is this far past its end.
        - `idle`: a partition that has been quiet for so long is not waited for. When all are, every
          window closes, also the present one. So make it longer than `size`, or than `gap`.
        - `on_late`: gets each element that a closed window has missed; those of its windows that
          are still open count it. Without this, such an element fails.

        >>> [*Dataset.from_iterable([1, 70, 59]).reduce_by_time(
        ...     0, lambda count, _: count + 1, time=float, size=60, lateness=15)]
        [Window(key=None, start=0, end=60, value=2), Window(key=None, start=60, end=120, value=1)]
        """
        from aiodata.operators.event_time import ReduceByTime, seconds

        spans = {"size": size, "step": step, "gap": gap, "idle": idle}
        return self._then(
            ReduceByTime,
            initial=initial,
            fn=Function.of("fn", fn),
            time_of=Function.plain("time", time) or Function.of("time", time),
            key_of=Function.plain("key", key),
            lateness=seconds("lateness", lateness, allow_zero=True),
            on_late=Function.optional("on_late", on_late),
            name=name,
            **{argument: seconds(argument, value) for argument, value in spans.items()},
        )

    def through(
        self, make_operator: Callable[[], Operator[T_co, U]], *, name: str | None = None
    ) -> Dataset[U]:
        """Your own `Operator`: its class, or a function that makes one for each pass."""
        from aiodata.operators.through import through

        return Dataset(through(self._node, make_operator, name))

    def transform(
        self, fn: Callable[[AsyncIterator[T_co]], AsyncIterable[U]], *, name: str | None = None
    ) -> Dataset[U]:
        """Your own stage: an async generator function of the upstream iterator.

        >>> async def twice(upstream):
        ...     async for x in upstream:
        ...         yield x
        ...         yield x
        >>> list(Dataset.range(2).transform(twice))
        [0, 0, 1, 1]
        """
        from aiodata.engine.stages.streams import Transform

        return self._then(Transform, fn=Function.of("fn", fn), name=name)

    def apply(self, transformation_func: Callable[[Dataset[T_co]], Dataset[U]]) -> Dataset[U]:
        """`transformation_func(self)`, for chaining.

        >>> list(Dataset.range(5).apply(lambda ds: ds.skip(1).take(2)))
        [1, 2]
        """
        result = Function.of("transformation_func", transformation_func).given(self)
        if not isinstance(result, Dataset):
            raise TypeError(f"transformation_func must return a Dataset, got {result!r}")
        return result

    # Batches and groups.

    def batch(
        self,
        batch_size: float,
        drop_remainder: bool = False,
        *,
        timeout: float | None = None,
        collate: Callable[[list[T_co]], Any] | Literal["arrow"] | None = None,
        key: Callable[..., Any] | None = None,
        cost: Callable[..., Any] | None = None,
        max_keys: int = MAX_KEYS,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Stacks numbers and arrays through the structure; other values gather in lists.

        - `collate`: a function of the list of elements, in place of the stacking. `list` leaves
          them as they are, and "arrow" makes a `pyarrow.RecordBatch` of dicts.
        - `timeout`: sends a batch that many seconds after its first element, full or not. With 0,
          a batch is whatever is ready.
        - `key`: each `key(element)` gets batches of its own. Past `max_keys` unfinished ones, the
          oldest goes out short.
        - `cost`: `batch_size` then bounds the sum of `cost(element)`, and may be a float.

        >>> list(Dataset.range(3).map(lambda n: (n, str(n))).batch(2))
        [(array([0, 1]), ['0', '1']), (array([2]), ['2'])]
        >>> list(Dataset.from_iterable(["a", "bb", "ccc", "d"]).batch(4, cost=len))
        [['a', 'bb'], ['ccc', 'd']]
        """
        size, settings = _batch_settings(batch_size, drop_remainder, timeout, cost)
        settings.update(collate=_collate(collate, self._node), name=name)
        if key is None and cost is None and timeout != 0:
            return self._then(Batch, sizes=(size,), **settings)
        return self._then(
            GroupedBatch,
            size=size,
            key_of=Function.optional("key", key),
            cost_of=Function.optional("cost", cost),
            max_keys=check.integer("max_keys", max_keys, 1),
            **settings,
        )

    def padded_batch(
        self,
        batch_size: float,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
        *,
        timeout: float | None = None,
        cost: Callable[..., Any] | None = None,
        sort_window: int | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Like `batch`, but pads each dimension at its end, to the longest or to `padded_shapes`.

        - `cost`: `batch_size` then bounds the number of rows times the largest `cost(element)`,
          and may be a float. An element that costs more by itself is an error.
        - `sort_window`: sorts so many elements at a time by cost, which leaves little to pad, and
          shuffles the batches that they make, by `seed` and anew in each epoch. A checkpoint holds
          the window, so sort small elements, such as a manifest's rows, where you can.

        >>> list(Dataset.from_iterable([[1], [2, 3]]).padded_batch(2))[0].tolist()
        [[1, 0], [2, 3]]
        >>> rows = Dataset.from_iterable([[1], [2, 3], [4], [5, 6, 7]])
        >>> [batch.tolist() for batch in rows.padded_batch(5, cost=len)]
        [[[1, 0], [2, 3]], [[4]], [[5, 6, 7]]]
        """
        from aiodata.elements.padding import pad_and_stack

        size, settings = _batch_settings(batch_size, drop_remainder, timeout, cost)
        cost_of = Function.optional("cost", cost)
        pad = partial(pad_and_stack, padded_shapes=padded_shapes, padding_values=padding_values)
        if sort_window is None:
            if seed is not None:
                raise ValueError("seed orders the batches of a sort_window, so pass that too")
            settings.update(stacker=pad, name=name)
            if timeout == 0 or cost_of:
                return self._then(GroupedPaddedBatch, size=size, cost_of=cost_of, **settings)
            return self._then(PaddedBatch, sizes=(size,), **settings)
        from aiodata.operators.grouping import PadSorted, SortByCost

        if cost_of is None:
            raise ValueError("sort_window sorts by cost, so pass that too, such as cost=len")
        if timeout is not None:
            raise ValueError("sort_window waits for a whole window, which timeout forbids")
        window = check.integer("sort_window", sort_window, 1)
        seed = check.optional_integer("seed", seed)
        rows = self._then(
            SortByCost, budget=size, window=window, cost_of=cost_of, seed=seed, name=name
        )
        return rows._then(PadSorted, fn=Function(pad, pad), name=name, internal=True)

    def pack(
        self,
        length: int,
        method: Literal["concat", "best_fit"] = "concat",
        *,
        bins: int = 64,
        overlong: Literal["error", "split", "truncate", "drop"] = "error",
        padding_values: float | Mapping[Any, float] = 0,
        eos: int | None = None,
        name: str | None = None,
    ) -> Dataset[dict[str, Any]]:
        """Packs 1-D sequences, or dicts of equally long ones, into rows of `length`.

        "concat" cuts the joined stream. "best_fit" keeps sequences whole in `bins` open rows, and
        `overlong` says what to do with one that no row can hold. A row is a dict of the same
        fields ("tokens" for a bare sequence), `segment_ids` (0 is padding) and `positions`. A field
        that is one value for a document, such as an id, becomes a list with one for each segment.

        `padding_values` is a number, or a dict by field. `labels` are padded with -100, unless the
        dict names them or the number is negative. `eos` is added to the tokens of each document,
        before it is cut, and to its `labels` unless the last is negative; other fields repeat their
        last value. Arrays keep their dtype until a wider one is needed, and lists become int64.

        >>> [row] = Dataset.from_sequence([[7, 8], [9]]).pack(4)
        >>> {name: array.tolist() for name, array in row.items()}
        {'tokens': [7, 8, 9, 0], 'segment_ids': [1, 1, 2, 0], 'positions': [0, 1, 0, 0]}
        """
        from aiodata.operators.packing import Pack, checked_padding

        check.choice("method", method, ("concat", "best_fit"))
        check.choice("overlong", overlong, ("error", "split", "truncate", "drop"))
        bins = check.integer("bins", bins, 1)
        return self._then(
            Pack,
            length=check.integer("length", length, 1),
            bins=bins if method == "best_fit" else None,
            overlong="split" if (method, overlong) == ("concat", "error") else overlong,
            padding_values=checked_padding(padding_values),
            eos=check.optional_integer("eos", eos, 0),
            name=name,
        )

    def unbatch(self, *, name: str | None = None) -> Dataset[Any]:
        """Splits each batch into its rows, along the first axis of every field.

        >>> list(Dataset.from_iterable("abc").batch(2).unbatch())
        ['a', 'b', 'c']
        """
        from aiodata.operators.unbatch import Unbatch

        return self._then(Unbatch, name=name)

    def rebatch(
        self,
        batch_size: int | Sequence[int],
        drop_remainder: bool = False,
        *,
        name: str | None = None,
    ) -> Dataset[Any]:
        """The same rows in batches of another size. A list of sizes is used in turn.

        >>> list(Dataset.range(4).batch(3).rebatch(2))
        [array([0, 1]), array([2, 3])]
        """
        from aiodata.operators.unbatch import Unbatch

        sizes = check.integers("batch_size", batch_size if np.ndim(batch_size) else [batch_size], 1)
        if not sizes:
            raise ValueError("batch_size must hold at least one size, got none")
        rows = self._then(Unbatch, name=name or Rebatch.kind, internal=True)
        drops = check.flag("drop_remainder", drop_remainder)
        return rows._then(Rebatch, sizes=sizes, drop_remainder=drops, name=name)

    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        *,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Sliding windows, each a dataset. A tuple or dict gives a tuple or dict of datasets.

        >>> [list(window) for window in Dataset.range(4).window(2, shift=1, drop_remainder=True)]
        [[0, 1], [1, 2], [2, 3]]
        """
        from aiodata.operators.grouping import SlidingWindows

        return self._then(
            SlidingWindows,
            size=check.integer("size", size, 1),
            shift=check.integer("shift", size if shift is None else shift, 1),
            stride=check.integer("stride", stride, 1),
            drop_remainder=check.flag("drop_remainder", drop_remainder),
            as_dataset=_window,
            name=name,
        )

    def group_by_window(
        self,
        key_func: Callable[..., Any],
        reduce_func: Callable[[Any, Dataset[T_co]], Elements[U] | Awaitable[Elements[U]]],
        window_size: int | None = None,
        window_size_func: Callable[[Any], Any] | None = None,
        *,
        name: str | None = None,
    ) -> Dataset[U]:
        """Collects elements by key, and gives `reduce_func(key, window)` of each full window.

        At the end, the unfinished windows follow in the order of their keys.

        >>> list(Dataset.range(4).group_by_window(lambda x: x % 2, lambda _, w: w.batch(2), 2))
        [array([0, 2]), array([1, 3])]
        """
        from aiodata.operators.grouping import group_by_window

        if (window_size is None) == (window_size_func is None):
            raise ValueError("give exactly one of window_size and window_size_func")
        key_of = Function.of("key_func", key_func)
        reduce = Function.of("reduce_func", reduce_func).given
        size_of = Function.optional("window_size_func", window_size_func)
        size = size_of or check.integer("window_size", window_size, 1)
        node = group_by_window(
            self._node, key_of, lambda key, rows: reduce(key, _listed(rows)), size, name
        )
        return Dataset(node)

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
        *,
        name: str | None = None,
    ) -> Dataset[Any]:
        """Padded batches of elements of similar length.

        >>> texts = Dataset.from_iterable([[1], [2, 3, 4], [5, 6]])
        >>> [batch.tolist() for batch in texts.bucket_by_sequence_length(len, [3], [2, 2])]
        [[[1, 0], [5, 6]], [[2, 3, 4]]]
        """
        from aiodata.operators.grouping import Buckets

        buckets = Buckets(
            Function.of("element_length_func", element_length_func),
            check.integers("bucket_boundaries", bucket_boundaries, 0),
            check.integers("bucket_batch_sizes", bucket_batch_sizes, 1),
            padded_shapes,
            padding_values,
            check.flag("pad_to_bucket_boundary", pad_to_bucket_boundary),
            check.flag("no_padding", no_padding),
        )
        return Dataset(buckets.over(self._node, check.flag("drop_remainder", drop_remainder), name))

    # Order and selection.

    def shuffle(
        self,
        buffer_size: int,
        seed: int | None = None,
        reshuffle_each_iteration: bool = True,
        *,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """Draws each element at random from a buffer. The order follows from seed and epoch.

        >>> sorted(Dataset.range(4).shuffle(4, seed=0))
        [0, 1, 2, 3]
        """
        from aiodata.engine.stages.shuffle import Shuffle

        if check.integer("buffer_size", buffer_size) in (INFINITE, UNKNOWN):
            raise ValueError(
                f"buffer_size must be at least 1, got {buffer_size}; a shuffle cannot be sized by "
                "AUTOTUNE, or by a cardinality that is INFINITE or UNKNOWN"
            )
        return self._then(
            Shuffle,
            size=check.integer("buffer_size", buffer_size, 1),
            seed=check.optional_integer("seed", seed),
            reshuffle=check.flag("reshuffle_each_iteration", reshuffle_each_iteration),
            name=name,
        )

    def global_shuffle(
        self,
        seed: int | None = None,
        reshuffle_each_iteration: bool = True,
        *,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """A permutation of a whole random-access source, in constant memory.

        Those are `range`, `from_sequence`, `from_tensor_slices`, `list_files`, `load`, `read_files`
        and `read_arrow`. A `map`, `take`, `skip`, `shard`, `split`, `concatenate` or `zip` may
        stand between the sources and this call.

        >>> next(iter(Dataset.range(10**9).global_shuffle(seed=0))) < 10**9
        True
        """
        from aiodata.plan.random_access import global_shuffle

        seed = check.optional_integer("seed", seed)
        reshuffle = check.flag("reshuffle_each_iteration", reshuffle_each_iteration)
        return Dataset(global_shuffle(self._node, seed, reshuffle, name))

    def weighted_sample(
        self,
        weights: Sequence[float] | np.ndarray[Any, Any],
        count: int | None = None,
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """`count` draws with replacement, anew in each epoch; as many as it has elements if unset.

        `weights` has a number for each element, and need not add up to 1. The input needs random
        access, as for `global_shuffle`, and only the elements that are drawn are read.

        >>> list(Dataset.from_sequence("ab").weighted_sample([0, 5], 3, seed=0))
        ['b', 'b', 'b']
        """
        from aiodata.plan.random_access import weighted_sample

        count = check.optional_integer("count", count, 0)
        seed = check.optional_integer("seed", seed)
        return Dataset(weighted_sample(self._node, weights, count, seed, name))

    def block_shuffle(
        self,
        seed: int | None = None,
        *,
        blocks: int = 16,
        reshuffle_each_iteration: bool = True,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """Straight after a reader: permutes the blocks of all files, and mixes `blocks` at a time.

        A block is a row group, or a range of lines. A checkpoint holds positions, and no rows.

        >>> import aiodata, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "a.txt").write_text("a\\nb\\nc\\n")
        ...     sorted(aiodata.read_lines(folder).block_shuffle(seed=0))
        ['a', 'b', 'c']
        """
        from aiodata.io.reading.blockwise.stage import block_shuffle

        seed, blocks = check.optional_integer("seed", seed), check.integer("blocks", blocks, 1)
        reshuffle = check.flag("reshuffle_each_iteration", reshuffle_each_iteration)
        return Dataset(block_shuffle(self._node, seed, blocks, reshuffle, name))

    def repeat(self, count: int | None = None, *, name: str | None = None) -> Dataset[T_co]:
        """`count` passes, each the next epoch; for ever if `count` is None or negative.

        >>> list(Dataset.range(2).repeat(2))
        [0, 1, 0, 1]
        """
        count = check.optional_integer("count", count)
        return self._then(Repeat, count=None if count is None or count < 0 else count, name=name)

    def take(self, count: int, *, name: str | None = None) -> Dataset[T_co]:
        """The first `count` elements; all, if it is negative.

        >>> list(Dataset.range(5).take(2))
        [0, 1]
        """
        from aiodata.operators.positions import Take

        return self._then(Take, count=check.integer("count", count), name=name)

    def skip(self, count: int, *, name: str | None = None) -> Dataset[T_co]:
        """All but the first `count` elements; none, if it is negative.

        >>> list(Dataset.range(5).skip(3))
        [3, 4]
        """
        from aiodata.operators.positions import Skip

        return self._then(Skip, count=check.integer("count", count), name=name)

    def assert_cardinality(
        self, expected_cardinality: int, *, name: str | None = None
    ) -> Dataset[T_co]:
        """Declares the length, for `cardinality()`. A pass that finds another is a `ValueError`.

        >>> Dataset.range(6).filter(lambda x: x % 2).assert_cardinality(3).cardinality()
        3
        """
        from aiodata.operators.positions import AssertCardinality

        count = check.integer("expected_cardinality", expected_cardinality, INFINITE)
        return self._then(AssertCardinality, count=count, name=name)

    def take_while(
        self, predicate: Callable[..., object], *, name: str | None = None
    ) -> Dataset[T_co]:
        """The elements before the first for which `predicate` is false.

        >>> list(Dataset.counter().take_while(lambda n: n < 3))
        [0, 1, 2]
        """
        from aiodata.operators.positions import TakeWhile

        return self._then(TakeWhile, predicate=Function.of("predicate", predicate), name=name)

    def enumerate(self, start: int = 0, *, name: str | None = None) -> Dataset[tuple[int, T_co]]:
        """Pairs of a running number and the element.

        >>> list(Dataset.from_iterable("ab").enumerate(1))
        [(1, 'a'), (2, 'b')]
        """
        from aiodata.operators.positions import Enumerate

        return self._then(Enumerate, first=check.integer("start", start), name=name)

    def concatenate(self, dataset: Dataset[U], *, name: str | None = None) -> Dataset[T_co | U]:
        """This dataset, then the other.

        >>> list(Dataset.range(2).concatenate(Dataset.range(1)))
        [0, 1, 0]
        """
        from aiodata.engine.stages.joins import concatenate

        (other,) = _nodes([dataset], "dataset")
        return Dataset(concatenate(self._node, other, name))

    def unique(
        self,
        key: Callable[..., Any] | None = None,
        *,
        limit: int | None = None,
        ttl: float | None = None,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """The first element with each `key(element)`; without `key`, with each value.

        It remembers every key, or only the newest `limit` of them, each for `ttl` seconds from
        when it passed: a repeat does not renew that, and it also runs between a checkpoint and its
        resume. `stats()` counts the keys that `limit` pushes out as `forgotten`.

        >>> list(Dataset.from_iterable("aAbcA").unique(str.lower, limit=2))
        ['a', 'b', 'c', 'A']
        """
        from aiodata.operators.unique import Unique

        return self._then(
            Unique,
            key_of=Function.optional("key", key),
            limit=check.optional_integer("limit", limit, 1),
            ttl=check.optional_seconds("ttl", ttl),
            name=name,
        )

    def rejection_resample(
        self,
        class_func: Callable[..., Any],
        target_dist: Sequence[float],
        initial_dist: Sequence[float] | None = None,
        seed: int | None = None,
        *,
        name: str | None = None,
    ) -> Dataset[tuple[int, T_co]]:
        """`(class, element)` pairs, thinned out so that the classes follow `target_dist`.

        `initial_dist` has the classes' shares in the input. Without it they are estimated, by each
        worker anew, and the first thousands of elements have too many of the common classes.
        """
        from aiodata.operators.rejection_resample import rejection_resample

        fn, seed = Function.of("class_func", class_func), check.optional_integer("seed", seed)
        return Dataset(rejection_resample(self._node, fn, target_dist, initial_dist, seed, name))

    def split(
        self,
        fractions: Sequence[float],
        *,
        seed: int = 0,
        key: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> tuple[Dataset[T_co], ...]:
        """Disjoint datasets whose members are the same in every epoch and process.

        >>> [part.cardinality() for part in Dataset.range(100).split([0.8, 0.2])]
        [80, 20]
        """
        from aiodata.operators.split import split

        shares, seed = check.weights("fractions", fractions), check.integer("seed", seed)
        parts = split(self._node, shares, seed, Function.optional("key", key), name)
        return tuple(Dataset(part) for part in parts)

    # Workers.

    def shard(
        self,
        num_shards: int,
        index: int,
        require_non_empty: bool = False,
        *,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """The elements whose position `i` has `i % num_shards == index`.

        >>> list(Dataset.range(7).shard(3, 1))
        [1, 4]
        """
        if check.integer("num_shards", num_shards) == SHARD_HINT:
            check.integer("index", index, SHARD_HINT)
        else:
            num_shards, index = check.shard_index("num_shards", num_shards, index)
        strict = check.flag("require_non_empty", require_non_empty)
        return self._then(Shard, count=num_shards, index=index, require_non_empty=strict, name=name)

    def auto_shard(
        self,
        num_workers: int | None = None,
        index: int | None = None,
        *,
        even: Literal["drop", "pad"] | None = None,
        virtual_shards: int | None = None,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """This worker's share, placed by the policy in the options. Unset, asks the launcher.

        With `virtual_shards`, the data is cut into that many shares, and the worker reads its part
        of them in turn. Each step then holds the same elements on any number of workers.
        `even` gives all workers the same count, by dropping or padding the last round.

        >>> list(Dataset.range(1, 6).auto_shard(2, 1, even="pad"))
        [2, 4, 1]
        """
        check.choice("even", even, ("drop", "pad", None))
        if (num_workers is None) != (index is None):
            raise ValueError(
                f"give both num_workers and index, or neither; got {num_workers} and {index}"
            )
        if asks := num_workers is None:
            num_workers, index = workers_so_far()
        workers, index = check.shard_index("num_workers", num_workers, index)
        virtual = check.optional_integer("virtual_shards", virtual_shards, 1)
        if virtual is not None and virtual % workers:
            raise ValueError(f"num_workers ({workers}) must divide virtual_shards ({virtual})")
        return self._then(
            AutoShard,
            workers=workers,
            index=index,
            asks_launcher=asks,
            even=even,
            virtual_shards=virtual,
            name=name,
        )

    def distribute(
        self,
        num_workers: int = check.AUTOTUNE,
        *,
        executor: Literal["process", "ray"] | WorkerSource = "process",
        shards: int | None = None,
        deterministic: bool = True,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """Runs all that comes before it, reading included, in worker processes.

        The data is divided among `shards` copies of the pipeline, which give one element each in
        turn. So the order follows from the seeds and `shards`, and not from the machine. Each copy
        has its own shuffle buffer, and may end with a short batch. After an `auto_shard`, they
        divide this rank's share. A worker that dies is replaced, and nothing is lost or repeated.

        - `num_workers`: how many processes. By default, this rank's share of the cores.
        - `executor`: "process", "ray" or a `RayExecutor`.
        - `shards`: by default `num_workers`, if that is a number. Otherwise 16, or fewer where
          the data has fewer parts or more copies would repeat the work. `explain()` says which.
        - `deterministic`: False takes each element from whichever copy has one.
        """
        from aiodata.distribute.node import distributed

        workers = _executor(executor) if executor in ("process", "ray") else executor
        node = distributed(self._node, num_workers, workers, shards, deterministic, name)
        return Dataset[T_co](node).with_options(self.options())  # they cover the consumer too

    # How it runs.

    def prefetch(self, buffer_size: int, *, name: str | None = None) -> Dataset[T_co]:
        """Works up to `buffer_size` elements ahead of the reader."""
        return self._then(Prefetch, size=check.tunable("buffer_size", buffer_size, 0), name=name)

    def cache(
        self,
        filename: Path | None = None,
        *,
        version: str | int | None = None,
        allow_pickle: bool = False,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """Keeps the first finished pass, in memory or at `filename`, and gives it from then on.

        A file is filled again when the stages before it change. With `version`, a change of your
        functions does not count, and a change of `version` does.

        >>> list(Dataset.from_iterable(iter("ab")).cache().repeat(2))
        ['a', 'b', 'a', 'b']
        """
        from aiodata.engine.stages.cache import Cache

        if filename is None or filename == "":
            return self._then(Cache, name=name)
        from aiodata.io.stored.nodes import disk_cache_node

        return Dataset(disk_cache_node(self._node, filename, version, allow_pickle, name))

    def snapshot(
        self,
        path: Path,
        *,
        version: str | int | None = None,
        allow_pickle: bool = False,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """Like `cache(filename)`, but `path` keeps a copy for each version of the pipeline."""
        from aiodata.io.stored.nodes import disk_cache_node

        node = disk_cache_node(self._node, path, version, allow_pickle, name, snapshot=True)
        return Dataset(node)

    def ignore_errors(
        self,
        *types: type[Exception],
        on_error: Callable[[Failure], object] | None = None,
        limit: int | None = None,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """Drops each element on which an earlier stage fails, at most `limit` of them.

        With `types`, other exceptions are still raised. `on_error` is called with a `Failure`.

        >>> list(Dataset.from_iterable(["1", "x", "3"]).map(int).ignore_errors(ValueError))
        [1, 3]
        """
        from aiodata.engine.stages.passing import IgnoreErrors

        return self._then(
            IgnoreErrors,
            types=check.exception_types("types", types),
            on_error=Function.optional("on_error", on_error),
            limit=check.optional_integer("limit", limit, 0),
            name=name,
        )

    def rate_limit(
        self,
        count: int | RateLimit,
        per: float = 1.0,
        *,
        cost: Callable[..., float] | None = None,
        name: str | None = None,
    ) -> Dataset[T_co]:
        """At most `count` elements in any span of `per` seconds; each counts as `cost(element)`.

        `count` may be a `RateLimit` that other stages or pipelines use too.

        >>> list(Dataset.from_iterable(["a", "bc"]).rate_limit(1000, cost=len))
        ['a', 'bc']
        """
        from aiodata.engine.stages.passing import Throttle

        if not isinstance(count, RateLimit):
            limit = RateLimit(count, per, cost=cost)
            return self._then(Throttle, limit=limit, shared=False, name=name)
        if per != 1.0 or cost is not None:
            raise TypeError(f"{count!r} has its own per and cost, so leave them out here")
        return self._then(Throttle, limit=count, shared=True, name=name)

    def progress(self, description: str | None = None, *, name: str | None = None) -> Dataset[T_co]:
        """Shows a tqdm bar of the elements that pass, with a total where it is known.

        After a resume it counts from 0, without a total.
        """
        from aiodata.engine.stages.passing import Progress

        return self._then(Progress, description=description, name=name)

    def with_options(self, options: Options, *, name: str | None = None) -> Dataset[T_co]:
        """Options cover the whole pipeline. Field by field, the last one set wins.

        >>> Dataset.range(2).with_options(Options(deterministic=False)).options()
        Options(deterministic=False)
        """
        if not isinstance(options, Options):
            raise TypeError(f"options must be Options, got {options!r}")
        return self._then(WithOptions, options=Options().merge(options), name=name)

    # Looking at it.

    def cardinality(self) -> int:
        """The number of elements, `INFINITE` or `UNKNOWN`, without running anything.

        >>> Dataset.range(10).batch(4).cardinality()
        3
        """
        from aiodata.plan.placing import place

        return place(self._node).plan.cardinality()

    def options(self) -> Options:
        """A copy of all attached options, merged."""
        from aiodata.plan.placing import options_of

        return options_of(self._node)

    def explain(self) -> str:
        """The plan as it will run, with each rule that fired and where the shard went.

        With `auto_shard`, the last line says whether the number of workers can change, or why not.

        >>> print(Dataset.range(8).auto_shard(2, 0).explain())
        range(start=0, stop=8)
        shard(num_shards=2, index=0)  [auto_shard: AUTO chose DATA, since it reads no files]
        prefetch(buffer_size=AUTOTUNE)  [inject_prefetch]
        can resume on another number of workers
        """
        from aiodata.engine.running.opener import explain

        return explain(self._node)

    def __repr__(self) -> str:
        return f"<Dataset {' -> '.join(plan_text(self._node).splitlines())}>"

    def _repr_html_(self) -> str:
        from aiodata.engine.running.opener import Preparer
        from aiodata.engine.stats.report import plan_fragment
        from aiodata.plan.placing import place

        return plan_fragment(Preparer(place(self._node)).plan)

    def __reduce__(self) -> tuple[Any, ...]:
        from aiodata.codec.pickling import dumps  # so that lambdas travel too

        return _unpickled, (dumps((self._node, self._opener)),)

    # Running it.

    def _pipeline(self, **settings: Any) -> OpenPipeline:
        return self._opener.open(self._node, _identify, **settings)

    def open(
        self,
        *,
        resume: Resume = None,
        epoch: int | None = None,
        background: bool = False,
        ack: Literal["auto", "manual"] = "auto",
        allow_pickle: bool = False,
    ) -> DatasetIterator[T_co]:
        """One pass, as an async iterator and context manager.

        - `resume`: a checkpoint, or a list with those of all old workers. None starts afresh.
        - `epoch`: decides the order of shuffles. By default the nth opening is epoch n, from 0.
        - `background`: runs the pipeline on a thread with its own loop, for a consumer that blocks.
        - `ack`: with "auto", an element is finished when you ask for the next; with "manual", when
          you call `ack()`. It matters only where the source acknowledges.
        - `allow_pickle`: lets `resume` hold pickled objects. Use it only on states that you trust.
        """
        settings = {"resume": resume, "epoch": epoch, "ack": ack, "allow_pickle": allow_pickle}
        return self._opener.iterator(self._node, _identify, background=background, **settings)

    def open_sync(
        self,
        *,
        resume: Resume = None,
        epoch: int | None = None,
        ack: Literal["auto", "manual"] = "auto",
        allow_pickle: bool = False,
    ) -> SyncDatasetIterator[T_co]:
        """The blocking twin of `open`.

        >>> with Dataset.range(4).open_sync() as it:
        ...     first, state = next(it), it.checkpoint()
        >>> list(Dataset.range(4).open_sync(resume=state))
        [1, 2, 3]
        """
        from aiodata.engine.running.iterator import SyncDatasetIterator

        settings = {"resume": resume, "epoch": epoch, "ack": ack, "allow_pickle": allow_pickle}
        return SyncDatasetIterator(self._pipeline(background=True, **settings))

    def __aiter__(self) -> AsyncIterator[T_co]:
        from aiodata.engine.running.direct import direct_iterator

        return direct_iterator(self._node) or self.open()

    def __iter__(self) -> SyncDatasetIterator[T_co]:
        return self.open_sync()

    def _chunks(self, consumer: str, **settings: Any) -> ChunkIterator[T_co]:
        from aiodata.engine.running.iterator import ChunkIterator

        if source := find(self._node, Trait.ACKNOWLEDGES):
            raise AiodataError(
                f"{consumer} cannot know when you have finished with an element, and "
                f"{source.place} acknowledges them. Use async for, or a writer"
            )
        return ChunkIterator(self._pipeline(**settings))

    async def to_list(self) -> list[T_co]:
        """All elements."""
        elements: list[T_co] = []
        async with self._chunks("to_list") as chunks:
            while chunk := await chunks.next_chunk():
                elements += chunk
        return elements

    async def count(self) -> int:
        """The number of elements: from the plan and the files' footers, or else by reading them.

        >>> import asyncio
        >>> asyncio.run(Dataset.range(10).filter(lambda x: x % 2).count())
        5
        """
        from aiodata.io.tables.footers import known_count

        if (count := await known_count(self._node)) == INFINITE:
            raise ValueError("count needs a dataset that ends, and this one is infinite")
        if count == UNKNOWN:
            count, epoch = 0, self._opener.next_epoch  # Counting must not use up an epoch.
            async with self._chunks("count", epoch=epoch, columns=True) as chunks:
                while chunk := await chunks.next_chunk():
                    count += len(chunk)
        return count

    async def reduce(
        self, initial_state: S, reduce_func: Callable[[S, T_co], S | Awaitable[S]]
    ) -> S:
        """Folds the elements with `reduce_func(state, element)`.

        >>> import asyncio
        >>> asyncio.run(Dataset.range(4).reduce(0, lambda total, n: total + n))
        6
        """
        fold, state = Function.of("reduce_func", reduce_func).given, initial_state
        async with self._chunks("reduce") as elements:
            async for element in elements:
                result = fold(state, element)
                state = await result if is_awaitable(result) else result
        return state

    async def get_single_element(self) -> T_co:
        """The one element. No element, or several, is a `ValueError`."""
        found: list[T_co] = []
        async with self._chunks("get_single_element") as elements:
            async for element in elements:
                if found:
                    raise ValueError("get_single_element needs one element, but there are more")
                found.append(element)
        if not found:
            raise ValueError("get_single_element needs one element, but the dataset is empty")
        return found[0]

    async def save(
        self,
        path: Path,
        *,
        num_shards: int = 1,
        compression: str | None = None,
        overwrite: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        """Stores the elements at `path`, for `Dataset.load`.

        >>> import asyncio, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     asyncio.run(Dataset.range(3).save(f"{folder}/numbers"))
        ...     list(Dataset.load(f"{folder}/numbers"))
        [0, 1, 2]
        """
        from aiodata.io.stored.nodes import save

        await save(self, path, num_shards, compression, overwrite, allow_pickle)


def _nodes(datasets: Any, argument: str = "datasets") -> tuple[Node, ...]:
    if not isinstance(datasets, list | tuple):
        raise TypeError(f"{argument} must be a list of datasets, got {datasets!r}")
    if not datasets:
        raise ValueError(f"{argument} must hold at least one dataset, got none")
    for dataset in datasets:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"{argument} must be Dataset objects, got {dataset!r}")
    return tuple(dataset._node for dataset in datasets)


def _batch_settings(size: Any, drops: Any, timeout: Any, cost: Any) -> tuple[float, dict[str, Any]]:
    if check.flag("drop_remainder", drops) and timeout is not None:
        raise ValueError("timeout gives short batches, which drop_remainder=True forbids")
    if drops and cost is not None:
        raise ValueError("cost gives batches of any length, which drop_remainder=True forbids")
    is_count = cost is None or hasattr(size, "__index__")
    size = check.integer("batch_size", size, 1) if is_count else check.real("batch_size", size)
    seconds = check.optional_seconds("timeout", timeout, allow_zero=True)
    return size, {"drop_remainder": drops, "timeout": seconds}


def _collate(collate: Any, rows: Node) -> Function | None:
    if not isinstance(collate, str):
        return Function.optional("collate", collate)
    if collate != "arrow":
        raise TypeError(f'collate must be callable or "arrow", got {collate!r}')
    from aiodata.io.tables.batches import ArrowCollate

    return Function.of("collate", stateless(ArrowCollate(rows)))


def _execution(
    calls: Any, deterministic: Any, executor: Any, window: Any, retries: Any, timeout: Any
) -> dict[str, Any]:
    calls = check.parallelism(calls)
    window = check.optional_integer("window", window, 1)
    retry = retries if isinstance(retries, Retry) else Retry(retries)
    return {
        "calls": 1 if calls is None and window is not None else calls,
        "deterministic": check.optional_flag("deterministic", deterministic),
        "executor": _executor(executor),
        "window": window,
        "retry": retry if retry.retries or retry.wait else None,
        "timeout": check.optional_seconds("timeout", timeout),
    }


def _resources(key: Any, limits: Any, resource: Any) -> dict[str, Any]:
    if resource is not None and not callable(resource):
        raise TypeError(
            f"resource must be a function that returns a context manager, got {resource!r}"
        )
    key_of = Function.plain("key", key)
    return {"key_of": key_of, "limits": checked_limits(limits), "resource": resource}


def _executor(choice: Any) -> Any:
    if choice is None or choice == "thread" or isinstance(choice, WorkerSource):
        return choice
    if isinstance(choice, Executor):
        return ExecutorSource(choice)
    if choice == "process":
        from aiodata.engine.calls.pool.processes import Processes

        return Processes()
    if choice == "ray":
        from aiodata.engine.calls.pool.ray import RayExecutor

        return RayExecutor()
    error = ValueError if isinstance(choice, str) else TypeError
    raise error(f'executor must be "thread", "process", "ray" or an Executor, got {choice!r}')


def _identify(path: str, storage_options: Any) -> str:
    from aiodata.storage.files import identity

    return identity(path, storage_options)


def _unpickled(data: bytes) -> Dataset[Any]:
    node, opener = unpickle(data)
    dataset: Dataset[Any] = Dataset(node)
    dataset._opener = opener
    return dataset


def _listed(elements: Sequence[Any], name: str | None = None, copies: bool = False) -> Dataset[Any]:
    from aiodata.engine.stages.lookup import Copies, Items, items

    return Dataset(items(elements, Copies if copies else Items, name))


def _window(elements: list[Any]) -> Dataset[Any]:
    return _listed(elements, "window", copies=True)


def _window_elements(dataset: Dataset[Any]) -> list[Any]:
    from aiodata.engine.stages.lookup import Copies

    if type(dataset._node) is not Copies:
        raise UnsupportedValue("aiodata.Dataset")
    return list(dataset._node.data)


mistakes.guard_combiners(Dataset)
values.register(Dataset, "window", _window_elements, _window)
