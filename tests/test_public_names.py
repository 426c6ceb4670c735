"""Every released name must keep working, so the list may grow but never shrink."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import aiodata

RELEASED = """
    AUTOTUNE AiodataError AiodataWarning AutoShardPolicy AutotuneOptions CheckpointError
    DataLossError Dataset DatasetIterator DistributeOptions Failure FixedLenFeature INFINITE Inbox
    InboxClosedError InboxFullError OptimizationOptions Options Retry SHARD_HINT ShardingError
    StageStats Stats SyncDatasetIterator UNKNOWN VarLenFeature WorkerError load_checkpoint
    parse_example parse_sequence_example parse_single_example read_csv read_fixed_length read_jsonl
    read_lines read_parquet read_tfrecord read_webdataset save_checkpoint sharded_filename
    sharded_filespec stateless write_csv write_jsonl write_lines write_parquet write_tfrecord
    write_webdataset
    FixedLenSequenceFeature RateLimit Roll Operator Source route read_arrow
"""


def test_exactly_the_released_names_are_exported():
    assert sorted(aiodata.__all__) == sorted(RELEASED.split())
    assert all(getattr(aiodata, name) is not None for name in aiodata.__all__)
    with pytest.raises(AttributeError, match="read_xml"):
        aiodata.read_xml  # noqa: B018


def test_a_plain_pipeline_imports_no_heavy_library():
    source = """
        import sys
        from aiodata import Dataset
        list(Dataset.range(4).map(str).batch(2))
        heavy = "google.protobuf msgspec loky tqdm fsspec pyarrow torch ray redis trio".split()
        print([name for name in heavy if name in sys.modules])
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


def test_type_checkers_see_the_names_that_are_exported():
    source = Path(aiodata.__file__).read_text()

    declared = re.findall(r"\b(\w+) as \1\b", source)

    assert sorted(declared) == sorted(aiodata.__all__)
