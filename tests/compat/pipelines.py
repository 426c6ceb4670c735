"""Pipelines and values that both a release and today's code can build: released calls only."""

import contextlib
import dataclasses
from decimal import Decimal
from functools import partial

import anyio.lowlevel
import numpy as np
import pyarrow as pa

import aiodata
from aiodata import Dataset

RELEASES = FIRST, LATEST = "1188178", "752b075"
SIZE = 24
FEATURES = {"id": aiodata.FixedLenFeature([], np.int64), "tags": aiodata.VarLenFeature(np.int64)}
SETTINGS = {"scale": 3, "retry": aiodata.Retry(2), "options": aiodata.Options(deterministic=True)}


@dataclasses.dataclass
class Scale:
    factor: int

    def __call__(self, x):
        return self.factor * x


class Squares:
    def __len__(self):
        return SIZE

    def __getitem__(self, position):
        return position**2


class Countdown:
    def __iter__(self):
        return iter(range(SIZE, 0, -1))


def double(x):
    return 2 * x


async def double_later(x):
    for _ in range(3 - x % 3):
        await anyio.lowlevel.checkpoint()
    return 2 * x


def not_four(x):
    if x == 4:
        raise KeyError(x)
    return x


def three(x):
    return Dataset.range(3).map(lambda y: 100 * y + x)


async def three_later(x):
    for y in range(3):
        await anyio.lowlevel.checkpoint()
        yield 100 * y + x


async def negate(upstream):
    async for x in upstream:
        yield -x


def ragged(x):
    return [x] * (1 + x % 4)


def hundreds():
    return Dataset.range(100, 108)


def parity(x):
    return x % 2


TRANSFORMS = {
    "map": lambda ds: ds.map(double),
    "map async": lambda ds: ds.map(double_later, 3, retries=1, timeout=60),
    "map threads": lambda ds: ds.map(aiodata.stateless(double), 2, window=4),
    "map object": lambda ds: ds.map(Scale(3)).map(partial(max, 5)),
    "map globals": lambda ds: ds.map(lambda x: x * SETTINGS["scale"]),
    "map unpacking": lambda ds: ds.map(lambda x: (x, 1)).map(lambda x, y: x + y),
    "random_map": lambda ds: ds.random_map(lambda x, rng: x + rng.random(), 1, 2),
    "filter": lambda ds: ds.filter(parity),
    "flat_map": lambda ds: ds.flat_map(three),
    "flat_map lists": lambda ds: ds.flat_map(ragged),
    "flat_map generators": lambda ds: ds.flat_map(three_later),
    "flat_map method": lambda ds: ds.batch(5).flat_map(Dataset.from_tensor_slices),
    "flat_map shuffled": lambda ds: ds.flat_map(lambda x: three(x).shuffle(3, seed=2)),
    "interleave": lambda ds: ds.interleave(three, 3, 2),
    "interleave parallel": lambda ds: ds.interleave(three, 3, 1, 2),
    "batch": lambda ds: ds.batch(5),
    "batch collate": lambda ds: ds.batch(5, True, collate=list),
    "batch timeout": lambda ds: ds.batch(5, timeout=600),
    "padded_batch": lambda ds: ds.map(ragged).padded_batch(3, [5], -1),
    "unbatch": lambda ds: ds.batch(5).unbatch(),
    "rebatch": lambda ds: ds.batch(5).rebatch([1, 3]),
    "window": lambda ds: ds.window(3, 2, 2),
    "window shuffled": lambda ds: ds.window(2, 5).shuffle(3, seed=1).flat_map(lambda w: w),
    "group_by_window": lambda ds: ds.group_by_window(lambda x: x % 3, lambda _, w: w.batch(2), 3),
    "group_by_window sizes": lambda ds: ds.group_by_window(
        parity, lambda _, w: w.batch(9), window_size_func=lambda key: 2 + key
    ),
    "bucket_by_sequence_length": lambda ds: ds.map(ragged).bucket_by_sequence_length(
        len, [2, 4], [3, 2, 2], padding_values=-1
    ),
    "shuffle": lambda ds: ds.shuffle(7, seed=1),
    "shuffle repeat": lambda ds: ds.shuffle(7, seed=1).repeat(2),
    "shuffle once": lambda ds: ds.shuffle(7, 1, False).repeat(2),
    "repeat": lambda ds: ds.repeat(2),
    "take": lambda ds: ds.map(double).filter(bool).take(9),
    "skip": lambda ds: ds.map(double).filter(bool).skip(3),
    "take_while": lambda ds: ds.take_while(lambda x: x < 15),
    "enumerate": lambda ds: ds.enumerate(5),
    "scan": lambda ds: ds.scan(0, lambda total, x: (total + x, total + x)),
    "unique": lambda ds: ds.map(lambda x: x // 3).unique(),
    "rejection_resample": lambda ds: ds.rejection_resample(parity, [0.7, 0.3], seed=2),
    "split": lambda ds: ds.split([0.7, 0.3], seed=4)[0],
    "split by key": lambda ds: ds.split([0.7, 0.3], key=str)[0],
    "shard": lambda ds: ds.filter(bool).shard(2, 1),
    "prefetch": lambda ds: ds.map(double).prefetch(4),
    "cache": lambda ds: ds.map(double).cache().repeat(2),
    "ignore_errors": lambda ds: ds.map(not_four, 2).ignore_errors(KeyError, limit=5),
    "ignore_errors zip": lambda ds: Dataset.zip(ds.map(not_four), ds).ignore_errors(),
    "rate_limit": lambda ds: ds.rate_limit(1000, 0.001),
    "progress": lambda ds: ds.progress("rows"),
    "transform": lambda ds: ds.transform(negate),
    "with_options": lambda ds: ds.apply(lambda d: d.with_options(SETTINGS["options"])),
    "concatenate": lambda ds: ds.concatenate(hundreds()),
    "zip": lambda ds: Dataset.zip({"x": ds, "y": Dataset.counter(5)}),
    "choose_from_datasets": lambda ds: Dataset.choose_from_datasets(
        [ds, hundreds()], Dataset.range(2).repeat(), False
    ),
    "sample_from_datasets": lambda ds: Dataset.sample_from_datasets([ds, hundreds()], [2, 1], 3),
    "merge": Dataset.merge,
}

# Paths are relative to the folder that `write_inputs` has filled.
SOURCES = {
    "range": lambda: Dataset.range(2, 50, 3),
    "counter": lambda: Dataset.counter(1, 2).take(SIZE),
    "random": lambda: Dataset.random(4).take(SIZE),
    "from_tensors": lambda: Dataset.from_tensors({"a": np.eye(2)}).repeat(5),
    "from_tensor_slices": lambda: Dataset.from_tensor_slices((np.eye(6), list("abcdef"))),
    "from_sequence": lambda: Dataset.from_sequence(Squares()),
    "from_iterable": lambda: Dataset.from_iterable(list("abcdefgh")),
    "from_iterable object": lambda: Dataset.from_iterable(Countdown()),
    "from_iterable iterator": lambda: Dataset.from_iterable(iter(range(SIZE))),
    "from_generator": lambda: Dataset.from_generator(range, (SIZE,), replayable=True),
    "global_shuffle": lambda: Dataset.range(SIZE).map(double).global_shuffle(1).repeat(2),
    "list_files": lambda: Dataset.list_files("text*", True, 1),
    "load": lambda: Dataset.load("saved"),
    "read_lines": lambda: aiodata.read_lines("text*"),
    "read_lines parallel": lambda: aiodata.read_lines("text*", num_parallel_reads=2),
    "read_lines interleaved": lambda: Dataset.list_files("text*").interleave(aiodata.read_lines, 2),
    "read_lines gzip": lambda: aiodata.read_lines("packed*", encoding="latin-1"),
    "read_jsonl": lambda: aiodata.read_jsonl("json*"),
    "read_csv": lambda: aiodata.read_csv("csv*"),
    "read_csv typed": lambda: aiodata.read_csv("csv*", types={"id": Decimal}, null_values=["-"]),
    "read_parquet": lambda: aiodata.read_parquet("parquet*"),
    "read_parquet columns": lambda: aiodata.read_parquet("parquet*", ["id"]),
    "read_tfrecord": lambda: aiodata.read_tfrecord("examples*"),
    "read_tfrecord parsed": lambda: (
        aiodata.read_tfrecord("examples*")
        .batch(4, collate=list)
        .map(partial(aiodata.parse_example, features=FEATURES))
    ),
    "read_webdataset": lambda: aiodata.read_webdataset("tar*"),
    "read_fixed_length": lambda: aiodata.read_fixed_length("text*", 3, 3),
}

OF_FIRST = [*TRANSFORMS, *SOURCES]


class Sums(getattr(aiodata, "Operator", object)):
    total = 0

    def process(self, element):
        self.total += element
        yield self.total

    def get_state(self):
        return self.total

    def set_state(self, state):
        self.total = state


class Pages(getattr(aiodata, "Source", object)):
    page = 0

    async def read(self):
        self.page += 1
        return [10 * self.page + row for row in range(4)] if self.page < 7 else None

    def get_state(self):
        return self.page

    def set_state(self, state):
        self.page = state


def by_position(ds):
    return ds.with_options(aiodata.Options(checkpoint="positions"))


def by_block(ds):
    distribute = aiodata.DistributeOptions(auto_shard_policy="block")
    return ds.with_options(aiodata.Options(distribute=distribute))


def tokens(x):
    return np.arange(100 * x, 100 * x + 1 + 5 * x % 7)


def mixture(**settings):
    sources = {"rows": aiodata.read_lines("text*").map(int).shuffle(4, seed=2), "more": hundreds()}
    return Dataset.mix(sources, {"rows": 2, "more": 1}, **settings)


TRANSFORMS |= {
    "assert_cardinality": lambda ds: ds.take(5).filter(np.isfinite).assert_cardinality(5),
    "batch by key": lambda ds: ds.batch(3, key=lambda x: x % 3),
    "batch by cost": lambda ds: ds.batch(30, cost=lambda x: 1 + x),
    "batch arrow": lambda ds: ds.map(lambda x: {"x": x}).batch(5, collate="arrow"),
    "map keyed": lambda ds: ds.map(double_later, 3, key=parity, limits=[aiodata.RateLimit(10**6)]),
    "map resource": lambda ds: ds.map(pow, resource=partial(contextlib.nullcontext, 2)),
    "pack": lambda ds: ds.map(tokens).pack(8),
    "pack best_fit": lambda ds: ds.map(tokens).pack(8, "best_fit", bins=3),
    "positions": lambda ds: by_position(ds.shuffle(7, seed=1).map(double_later, 3).batch(2)),
    "positions nested": lambda ds: by_position(ds.interleave(three, 3).prefetch(4)),
    "positions packed": lambda ds: by_position(ds.map(tokens).pack(8).shuffle(3, seed=1)),
    "through": lambda ds: ds.through(Sums),
    "unique limit": lambda ds: ds.map(lambda x: x % 5 if x % 2 else x).unique(limit=3),
    "unique ttl": lambda ds: ds.map(lambda x: x // 3).unique(ttl=1e12),
}
SOURCES |= {
    "block_shuffle": lambda: aiodata.read_lines("text*").block_shuffle(3, blocks=2),
    "block_shuffle parquet": lambda: aiodata.read_parquet("parquet*").block_shuffle(3).repeat(2),
    "from_source": lambda: Dataset.from_source(Pages),
    "mix": mixture,
    "mix seeded": partial(mixture, seed=3),
    "mix by cost": partial(mixture, cost=lambda x: 1 + x % 3),
    "mix positions": lambda: by_position(mixture(seed=3)),
    "read_arrow": lambda: aiodata.read_arrow("rows.arrows"),
    "read_parquet by block": lambda: by_block(aiodata.read_parquet("parquet*")),
}
#: These make a worker's pipeline by themselves.
SHARDED = {
    "auto_shard even": lambda *worker: Dataset.range(SIZE + 1).auto_shard(*worker, even="pad"),
    "virtual shards": lambda *worker: (
        Dataset.range(2 * SIZE).shuffle(5, seed=1).auto_shard(*worker, virtual_shards=6)
    ),
    "virtual shards packed": lambda *worker: (
        mixture(seed=3).map(tokens).pack(8).auto_shard(*worker, virtual_shards=6)
    ),
}

NAMES = {FIRST: OF_FIRST, LATEST: [*TRANSFORMS, *SOURCES, *SHARDED]}
CANNOT_RESUME = ("transform", "from_iterable object", "from_iterable iterator")


def build(name, workers=None, index=None):
    """The named pipeline. A worker's shard comes right after the source."""
    if name in SHARDED:
        return SHARDED[name](workers or 1, index or 0)
    ds = SOURCES[name]() if name in SOURCES else Dataset.range(SIZE)
    ds = ds if workers is None else ds.auto_shard(workers, index)
    return TRANSFORMS[name](ds) if name in TRANSFORMS else ds


async def write_inputs():
    numbers = Dataset.range(10, 10 + SIZE)
    rows = numbers.map(lambda x: {"id": x, "word": f"w{x}"})
    examples = numbers.map(lambda x: {"id": x, "tags": ragged(x)})
    samples = numbers.map(lambda x: {"__key__": str(x), "txt": b"text"})
    await aiodata.write_lines(numbers.map(str), "text", num_shards=4)
    await aiodata.write_lines(numbers.map(str), "packed", num_shards=4, compression="gzip")
    await aiodata.write_jsonl(rows, "json", num_shards=4)
    await aiodata.write_csv(rows, "csv", num_shards=4)
    await aiodata.write_parquet(rows, "parquet", num_shards=4)
    await aiodata.write_tfrecord(examples, "examples", num_shards=4)
    await aiodata.write_webdataset(samples, "tar", num_shards=4)
    await rows.save("saved", num_shards=2, compression="gzip")
    table = pa.Table.from_pylist(await rows.to_list())
    with pa.ipc.new_stream("rows.arrows", table.schema) as stream:
        stream.write_table(table, 5)


ROLLED = {
    "lines": str,
    "jsonl": ragged,
    "csv": lambda x: {"id": str(x)},
    "parquet": lambda x: {"id": x},
    "tfrecord": lambda x: b"%d" % x,
    "webdataset": lambda x: {"cls": x},
}


async def roll(kind, folder, ds=None):
    """A rolling job, which fails half way while there is a file called "outage"."""

    async def call(x):
        if x == SIZE // 2 and await anyio.Path("outage").exists():
            raise ConnectionError
        return ROLLED[kind](x)

    rows = (Dataset.range(SIZE).shuffle(4, seed=1) if ds is None else ds).map(call, 2)
    write = getattr(aiodata, f"write_{kind}")
    paths = await write(rows, f"{folder}/{kind}", roll=aiodata.Roll(rows=5))
    return await rest(getattr(aiodata, f"read_{kind}")(paths))


def messages(*numbers):
    return Dataset.from_generator(iter, (numbers,), ack=len)


def torch_loader(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    from aiodata.integrations.torch import TorchDataset

    dataset = TorchDataset(Dataset.range(SIZE).shuffle(7, seed=1).map(double))
    dataset.set_epoch(2)
    return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)


def counting(calls):
    """A pipeline whose functions change what they hold."""

    def count(x):
        calls.append(x)
        return x

    return Dataset.range(SIZE).map(count).filter(Tally())


class Tally:
    def __init__(self):
        self.seen = 0

    def __call__(self, x):
        self.seen += 1
        return True


def own_values():
    """Instances of our own classes, which are stored by the name of their class."""
    with Dataset.range(3).map(double).open_sync() as iterator:
        list(iterator)
    return {
        "Retry": aiodata.Retry(3, on=(), backoff=0.5),
        "Stats": iterator.stats(),
        "AutoShardPolicy": aiodata.AutoShardPolicy.FILE,
        "window": next(iter(list(Dataset.range(4).window(2)))),
    }


def pickled_values():
    """Values that hold our own classes and functions, and need `allow_pickle`."""
    failures = []
    list(Dataset.range(5).map(not_four, name="m").ignore_errors(on_error=failures.append))
    return {
        "Failure": failures[0],
        "features": FEATURES,
        "settings": SETTINGS,
        "error": aiodata.CheckpointError("why"),
        "function": partial(aiodata.parse_example, features=FEATURES),
        "reader": aiodata.read_lines,
        "stateless": aiodata.stateless(double),
        "inside an object": partial(max, aiodata.Retry(3)),
        "dataset": three(1).shuffle(3, seed=1).batch(2),
        "dataset of items": Dataset.from_iterable([1, 2]),
        "dataset of files": aiodata.read_csv("csv*"),
    }


def plain(value):
    """The value as JSON data, with its types."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return {f"array of {value.dtype}": plain(value.tolist())}
    if isinstance(value, pa.RecordBatch):
        return {str(value.schema): value.to_pylist()}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Dataset):
        return {type(value).__name__: [plain(item) for item in value]}
    if isinstance(value, partial):
        return {"partial": plain([value.func, value.args, value.keywords])}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {type(value).__name__: {name: plain(getattr(value, name)) for name in names}}
    return value.__name__ if callable(value) else repr(value)


async def rest(ds, **settings):
    async with ds.open(**settings) as iterator:
        return [plain(element) async for element in iterator]
