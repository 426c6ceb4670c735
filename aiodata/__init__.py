"""tf.data's pipeline model for async Python."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from aiodata.arguments import AUTOTUNE
    from aiodata.contract import Operator, Source
    from aiodata.dataset import Dataset
    from aiodata.engine.failures import Failure
    from aiodata.engine.running.iterator import DatasetIterator, SyncDatasetIterator
    from aiodata.engine.stats.records import StageStats
    from aiodata.engine.stats.statistics import Stats
    from aiodata.errors import (
        AiodataError,
        AiodataWarning,
        CheckpointError,
        DataLossError,
        ShardingError,
        WorkerError,
    )
    from aiodata.formats.example.parsing import (
        FixedLenFeature,
        FixedLenSequenceFeature,
        VarLenFeature,
        parse_example,
        parse_sequence_example,
        parse_single_example,
    )
    from aiodata.inbox import Inbox, InboxClosedError, InboxFullError
    from aiodata.io.state_files import load_checkpoint, save_checkpoint
    from aiodata.io.writing.roll import Roll
    from aiodata.options import (
        AutoShardPolicy,
        AutotuneOptions,
        DistributeOptions,
        OptimizationOptions,
        Options,
    )
    from aiodata.plan.functions import stateless
    from aiodata.plan.node import INFINITE, UNKNOWN
    from aiodata.plan.nodes.shard import SHARD_HINT
    from aiodata.plan.rate_limit import RateLimit
    from aiodata.plan.retry import Retry
    from aiodata.readers import (
        read_arrow,
        read_csv,
        read_fixed_length,
        read_jsonl,
        read_lines,
        read_parquet,
        read_tfrecord,
        read_webdataset,
    )
    from aiodata.routing import route
    from aiodata.storage.shard_names import sharded_filename, sharded_filespec
    from aiodata.writers import (
        write_csv,
        write_jsonl,
        write_lines,
        write_parquet,
        write_tfrecord,
        write_webdataset,
    )
else:
    # Each name is imported on first use: a worker process needs none of them, and a pipeline
    # needs few of the file formats.
    _HOMES = {
        "arguments": ["AUTOTUNE"],
        "contract": ["Operator", "Source"],
        "dataset": ["Dataset"],
        "errors": [
            "AiodataError",
            "AiodataWarning",
            "CheckpointError",
            "DataLossError",
            "ShardingError",
            "WorkerError",
        ],
        "formats.example.parsing": [
            "FixedLenFeature",
            "FixedLenSequenceFeature",
            "VarLenFeature",
            "parse_example",
            "parse_sequence_example",
            "parse_single_example",
        ],
        "inbox": ["Inbox", "InboxClosedError", "InboxFullError"],
        "readers": [
            "read_arrow",
            "read_csv",
            "read_fixed_length",
            "read_jsonl",
            "read_lines",
            "read_parquet",
            "read_tfrecord",
            "read_webdataset",
        ],
        "routing": ["route"],
        "io.state_files": ["load_checkpoint", "save_checkpoint"],
        "writers": [
            "write_csv",
            "write_jsonl",
            "write_lines",
            "write_parquet",
            "write_tfrecord",
            "write_webdataset",
        ],
        "options": [
            "AutoShardPolicy",
            "AutotuneOptions",
            "DistributeOptions",
            "OptimizationOptions",
            "Options",
        ],
        "plan.functions": ["stateless"],
        "plan.node": ["INFINITE", "UNKNOWN"],
        "plan.rate_limit": ["RateLimit"],
        "plan.retry": ["Retry"],
        "io.writing.roll": ["Roll"],
        "engine.failures": ["Failure"],
        "engine.running.iterator": ["DatasetIterator", "SyncDatasetIterator"],
        "engine.stats.records": ["StageStats"],
        "engine.stats.statistics": ["Stats"],
        "storage.shard_names": ["sharded_filename", "sharded_filespec"],
        "plan.nodes.shard": ["SHARD_HINT"],
    }

    def __getattr__(name: str) -> object:
        from importlib import import_module

        home = next((home for home, names in _HOMES.items() if name in names), None)
        if home is None:
            raise AttributeError(f"module 'aiodata' has no attribute {name!r}")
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
    "FixedLenSequenceFeature",
    "Inbox",
    "InboxClosedError",
    "InboxFullError",
    "Operator",
    "OptimizationOptions",
    "Options",
    "RateLimit",
    "Retry",
    "Roll",
    "ShardingError",
    "Source",
    "StageStats",
    "Stats",
    "SyncDatasetIterator",
    "VarLenFeature",
    "WorkerError",
    "load_checkpoint",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "read_arrow",
    "read_csv",
    "read_fixed_length",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_tfrecord",
    "read_webdataset",
    "route",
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
