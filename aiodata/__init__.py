"""tf.data's pipeline model for async Python."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from aiodata.arguments import AUTOTUNE
from aiodata.dataset import Dataset
from aiodata.errors import (
    AiodataError,
    AiodataWarning,
    CheckpointError,
    DataLossError,
    ShardingError,
    WorkerError,
)
from aiodata.inbox import Inbox, InboxClosedError, InboxFullError
from aiodata.options import (
    AutoShardPolicy,
    AutotuneOptions,
    DistributeOptions,
    OptimizationOptions,
    Options,
)
from aiodata.plan.functions import stateless
from aiodata.plan.node import INFINITE, UNKNOWN
from aiodata.runtime.executors.retry import Retry
from aiodata.runtime.failures import Failure
from aiodata.runtime.iterator import DatasetIterator, SyncDatasetIterator
from aiodata.runtime.statistics import StageStats, Stats
from aiodata.sharding.filenames import sharded_filename, sharded_filespec
from aiodata.stages.shard import SHARD_HINT

if _TYPE_CHECKING:
    from aiodata.formats.example import (
        FixedLenFeature,
        VarLenFeature,
        parse_example,
        parse_sequence_example,
        parse_single_example,
    )
    from aiodata.io.readers import (
        read_csv,
        read_fixed_length,
        read_jsonl,
        read_lines,
        read_parquet,
        read_tfrecord,
        read_webdataset,
    )
    from aiodata.io.state_files import load_checkpoint, save_checkpoint
    from aiodata.io.writers import (
        write_csv,
        write_jsonl,
        write_lines,
        write_parquet,
        write_tfrecord,
        write_webdataset,
    )
else:

    def __getattr__(name: str) -> object:
        # File formats are imported on first use, to keep `import aiodata` quick.
        from importlib import import_module

        if name not in __all__:
            raise AttributeError(f"module 'aiodata' has no attribute {name!r}")
        homes = {
            "read": "io.readers",
            "write": "io.writers",
            "load": "io.state_files",
            "save": "io.state_files",
        }
        home = homes.get(name.partition("_")[0], "formats.example")
        globals()[name] = value = getattr(import_module(f"aiodata.{home}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)


__all__ = [
    "AUTOTUNE",
    "INFINITE",
    "SHARD_HINT",
    "UNKNOWN",
    "AiodataError",
    "AiodataWarning",
    "AutoShardPolicy",
    "AutotuneOptions",
    "CheckpointError",
    "DataLossError",
    "Dataset",
    "DatasetIterator",
    "DistributeOptions",
    "Failure",
    "FixedLenFeature",
    "Inbox",
    "InboxClosedError",
    "InboxFullError",
    "OptimizationOptions",
    "Options",
    "Retry",
    "ShardingError",
    "StageStats",
    "Stats",
    "SyncDatasetIterator",
    "VarLenFeature",
    "WorkerError",
    "load_checkpoint",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "read_csv",
    "read_fixed_length",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_tfrecord",
    "read_webdataset",
    "save_checkpoint",
    "sharded_filename",
    "sharded_filespec",
    "stateless",
    "write_csv",
    "write_jsonl",
    "write_lines",
    "write_parquet",
    "write_tfrecord",
    "write_webdataset",
]
