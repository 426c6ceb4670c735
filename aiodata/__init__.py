"""tf.data's pipeline model for async Python."""

import typing as _typing

if _typing.TYPE_CHECKING:
    from aiodata.arguments import AUTOTUNE as AUTOTUNE
    from aiodata.contract import Operator as Operator
    from aiodata.contract import Sink as Sink
    from aiodata.contract import Source as Source
    from aiodata.dataset import Dataset as Dataset
    from aiodata.engine.failures import Failure as Failure
    from aiodata.engine.running.iterator import DatasetIterator as DatasetIterator
    from aiodata.engine.running.iterator import SyncDatasetIterator as SyncDatasetIterator
    from aiodata.engine.stats.report import StageStats as StageStats
    from aiodata.engine.stats.report import Stats as Stats
    from aiodata.errors import AiodataError as AiodataError
    from aiodata.errors import AiodataWarning as AiodataWarning
    from aiodata.errors import CheckpointError as CheckpointError
    from aiodata.errors import DataLossError as DataLossError
    from aiodata.errors import ShardingError as ShardingError
    from aiodata.errors import WorkerError as WorkerError
    from aiodata.formats.example.parsing import FixedLenFeature as FixedLenFeature
    from aiodata.formats.example.parsing import FixedLenSequenceFeature as FixedLenSequenceFeature
    from aiodata.formats.example.parsing import VarLenFeature as VarLenFeature
    from aiodata.formats.example.parsing import parse_example as parse_example
    from aiodata.formats.example.parsing import parse_sequence_example as parse_sequence_example
    from aiodata.formats.example.parsing import parse_single_example as parse_single_example
    from aiodata.inbox import Inbox as Inbox
    from aiodata.inbox import InboxClosedError as InboxClosedError
    from aiodata.inbox import InboxFullError as InboxFullError
    from aiodata.io.state_files import load_checkpoint as load_checkpoint
    from aiodata.io.state_files import save_checkpoint as save_checkpoint
    from aiodata.io.writing.consuming import Roll as Roll
    from aiodata.io.writing.consuming import write as write
    from aiodata.operators.event_time import Window as Window
    from aiodata.options import AutoShardPolicy as AutoShardPolicy
    from aiodata.options import AutotuneOptions as AutotuneOptions
    from aiodata.options import DistributeOptions as DistributeOptions
    from aiodata.options import OptimizationOptions as OptimizationOptions
    from aiodata.options import Options as Options
    from aiodata.plan.attempts import RateLimit as RateLimit
    from aiodata.plan.attempts import Retry as Retry
    from aiodata.plan.functions import stateless as stateless
    from aiodata.plan.node import INFINITE as INFINITE
    from aiodata.plan.node import UNKNOWN as UNKNOWN
    from aiodata.plan.nodes.shard import SHARD_HINT as SHARD_HINT
    from aiodata.readers import read_arrow as read_arrow
    from aiodata.readers import read_csv as read_csv
    from aiodata.readers import read_files as read_files
    from aiodata.readers import read_fixed_length as read_fixed_length
    from aiodata.readers import read_jsonl as read_jsonl
    from aiodata.readers import read_lines as read_lines
    from aiodata.readers import read_parquet as read_parquet
    from aiodata.readers import read_tfrecord as read_tfrecord
    from aiodata.readers import read_webdataset as read_webdataset
    from aiodata.routing import route as route
    from aiodata.storage.shard_names import sharded_filename as sharded_filename
    from aiodata.storage.shard_names import sharded_filespec as sharded_filespec
    from aiodata.writers import write_csv as write_csv
    from aiodata.writers import write_jsonl as write_jsonl
    from aiodata.writers import write_lines as write_lines
    from aiodata.writers import write_parquet as write_parquet
    from aiodata.writers import write_tfrecord as write_tfrecord
    from aiodata.writers import write_webdataset as write_webdataset
else:
    # Each name is imported on first use: a worker process needs none of them, and a pipeline
    # needs few of the file formats.
    _HOMES = {
        "arguments": ["AUTOTUNE"],
        "contract": ["Operator", "Sink", "Source"],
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
            "read_files",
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
        "plan.attempts": ["RateLimit", "Retry"],
        "operators.event_time": ["Window"],
        "io.writing.consuming": ["Roll", "write"],
        "engine.failures": ["Failure"],
        "engine.running.iterator": ["DatasetIterator", "SyncDatasetIterator"],
        "engine.stats.report": ["StageStats", "Stats"],
        "storage.shard_names": ["sharded_filename", "sharded_filespec"],
        "plan.nodes.shard": ["SHARD_HINT"],
    }
    __all__ = [name for names in _HOMES.values() for name in names]
    __all__.sort()

    def __getattr__(name: str) -> object:
        from importlib import import_module

        home = next((home for home, names in _HOMES.items() if name in names), None)
        if home is None:
            raise AttributeError(f"module 'aiodata' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"aiodata.{home}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
