"""Ten times the input may take eleven times as long, and 1.1 times the peak memory."""

from benchmarks import file_rows, loop_rows, table_rows
from benchmarks.row import Row


def growth(row, size, description):
    grown = Row(f"growth-{row.name}", description, size, row.expected, row.prepare, "peak_mib")
    for name, factor in (("1x input", 1), ("10x input", 10)):
        grown.entrant(name, size=size * factor)(row.entrants["aiodata"].run)
    grown.target("10x input", "1x input", at_most=11, metric="seconds")
    grown.target("10x input", "1x input", at_most=1.1)
    return grown


tiny = growth(loop_rows.tiny, 1_000_000, "tiny on one and ten million elements")
io = growth(loop_rows.io, 10_000, "io on 10,000 and 100,000 calls")
tfrecord = growth(file_rows.tfrecord, 100_000, "tfrecord on 100,000 and a million Examples")
jsonl = growth(file_rows.jsonl, 1_000_000, "jsonl on files of 200 MB and 2 GB")
parquet = growth(table_rows.parquet, 400_000, "parquet on 400,000 and four million rows")
