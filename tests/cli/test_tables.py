import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aiodata.cli import commands

TABLE = pa.table(
    {
        "x": pa.array([0.1, None], pa.float32()),
        "m": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
        "at": pa.array([1, 2**63 - 1], pa.timestamp("ns")),
        "day": pa.array([2**31 - 1, 0], pa.date32()),
        "time": pa.array([1, 0], pa.time64("ns")),
    },
    metadata={"made by": "a test"},
)


@pytest.mark.parametrize("rows", [2, 0])
@pytest.mark.parametrize("on_a_terminal", [False, True])
def test_convert_keeps_the_schema_and_the_values(cli, monkeypatch, rows, on_a_terminal):
    monkeypatch.setattr(commands, "shows_progress", lambda args: on_a_terminal)
    pq.write_table(TABLE[:rows], "a.parquet")
    cli("convert", "a.parquet", "b.parquet", "--skip-damaged")
    assert pq.read_table("b.parquet").equals(pq.read_table("a.parquet"), check_metadata=True)


def test_times_that_python_cannot_hold_keep_every_digit_as_text(cli, tmp_path):
    pq.write_table(TABLE, "a.parquet")
    cli("convert", "a.parquet", "b.jsonl")
    with open("b.jsonl") as file:
        row = json.loads(file.readline())
    assert row["at"] == "1970-01-01T00:00:00.000000001"
    assert (row["day"], row["time"]) == ("5881580-07-11", "1 nanoseconds")


def test_a_folder_of_arrow_files_is_read_with_its_partitions(cli, tmp_path):
    (tmp_path / "saved/label=a").mkdir(parents=True)
    (tmp_path / "saved/state.json").write_text("{}")
    with pa.ipc.new_stream(tmp_path / "saved/label=a/data.arrow", TABLE.schema) as writer:
        writer.write_table(TABLE)
    cli("convert", tmp_path / "saved", "b.parquet", "--columns", "label,x")
    assert pq.read_table("b.parquet") == pa.table({"label": ["a", "a"], "x": TABLE["x"]})
