"""Reading CSV with and without pyarrow gives the same values, types, errors and positions."""

import os
import random
import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import aiodata
from aiodata.formats.csv import rows
from aiodata.formats.csv.reader import Csv
from support.files import flatten, read_blocks

SEEDS = int(os.environ.get("AIODATA_CSV_SEEDS", "300"))

USUAL = {
    str: ["a", "é b", "", "NA", "x,y", 'say "hi"', "two\nlines", "c\r\nd", " e ", "日本", "0x1"],
    int: ["0", "17", "-3", "007", "", "9223372036854775807"],
    float: ["1.5", "-0.0", "1e-3", "2", "", "nan", ".5", "0.1234567890123456789", "5e-324"],
    bool: ["true", "False", "1", "N", ""],
}
ODD = [
    *["0x10", "-0X1f", "+1", " 1", "1\t", "1_0", "1 000", "1,234", "1.234", "1,5", "3.0", "1e3"],
    *["9223372036854775808", "１", "inf", "-Infinity", "1e999", "1e-999", "nan(1)", "NaN", "-"],
    *["tRUE", " yes", "2", " ", "\u00a0", "\u3000", "\x1c", "\0", "\ufeff", "\r", "\\", "NA", "."],
    *["1d5", "1e", "--1", "5.", "+.5e+1", "1\0", "null", "\n\n", "\n,\n", "y" * 300],
]
RAW = ['"', '5" nail', '"a"b', ' "a"', '"a" ', '""', '"\\""', "\r", "\n", "\udcff", "\udced\udca0"]


@contextmanager
def arrow(used):
    fewest = 1 if used else sys.maxsize
    with mock.patch.multiple(rows, _FEWEST_ARROW_BYTES=fewest, _FEWEST_IMPORTING_BYTES=fewest):
        yield


def random_file(draw):
    kinds = draw.choices(list(USUAL), k=draw.choice([1, 2, 3, 5]))
    delimiter, end = draw.choice(",,,;\t| "), draw.choice(["\n", "\n", "\r\n"])
    decimal, oddness = draw.choice([None, None, ".", ","]), draw.choice([0, 0.02, 0.1])
    mark, quoting = decimal or draw.choice("...,"), draw.random() < 0.9

    def cell(kind):
        if draw.random() < oddness / 3:
            return draw.choice(RAW)
        text = draw.choice(ODD if draw.random() < oddness else USUAL[kind])
        text = text.replace(".", mark) if kind is float else text
        if quoting and (set(text) & set(f'"\r\n{delimiter}') or draw.random() < 0.1):
            return '"' + text.replace('"', '""') + '"'
        return text

    def line():
        if draw.random() < oddness:
            return delimiter.join(draw.choices(["", "", " ", "\u2003"], k=draw.randrange(7)))
        return delimiter.join(map(cell, kinds))

    names = [f"c{i}" for i in range(len(kinds))]
    # The layout is judged by the first 100 lines, which are all read at once.
    top = [delimiter.join(names), *[delimiter.join("1" * len(kinds))] * 99]
    text = end.join([*top, *(line() for _ in range(30))]) + draw.choice([end, end, ""])
    encoding = draw.choice(["utf-8"] * 5 + ["cp1252", "shift_jis", "utf-16"])
    file_format = Csv(
        types=tuple(zip(names, kinds, strict=True)),
        delimiter=delimiter,
        decimal=decimal,
        null_values=draw.choice([(), (), ("NA",), ("", "0")]),
        allow_ragged=draw.random() < 0.2,
        quoting=quoting,
        encoding=encoding,
        max_record_bytes=draw.choice([1 << 20] * 4 + [200]),
        keep_empty_rows=draw.choice([None, True, False]),
        escapechar=draw.choice([None] * 4 + ["\\"]),
        comment=draw.choice([None] * 4 + ["a", "17"]),
    )
    errors = "surrogateescape" if encoding == "utf-8" else "replace"
    return text.encode(encoding, errors), file_format


def described(blocks):
    """Values with their types, and errors with their places."""
    return [(repr(item), getattr(item, "offset", None)) for item in flatten(blocks)]


def blocks_and_warnings(path, file_format, *, with_arrow, **settings):
    with arrow(with_arrow), warnings.catch_warnings(record=True, action="always") as caught:
        blocks = []
        try:
            blocks.extend(read_blocks(str(path), file_format, **settings))
        except ValueError as refusal:
            warnings.warn(str(refusal), stacklevel=1)
    return blocks, [str(warning.message) for warning in caught]


def test_the_two_paths_agree_on_random_files(tmp_path):
    path, rows_in_columns = tmp_path / "a.csv", 0
    for seed in range(SEEDS):
        draw = random.Random(seed)
        data, file_format = random_file(draw)
        path.write_bytes(data)
        size = draw.choice([20, 70, 300, 1 << 20])
        plain, plain_warnings = blocks_and_warnings(path, file_format, with_arrow=False)
        fast, fast_warnings = blocks_and_warnings(
            path, file_format, with_arrow=True, block_bytes=size
        )
        assert described(fast) == described(plain), seed
        assert fast_warnings == plain_warnings, seed
        in_columns = [not isinstance(b.records, list) for b in fast for _ in b.records]
        rows_in_columns += sum(in_columns[99:])
        if any("only sets other rows apart" in message for message in plain_warnings):
            continue
        for blocks, with_arrow in (fast, False), (plain, True):
            done = draw.randrange(len(blocks)) + 1
            start = blocks[done - 1].end
            rest, _ = blocks_and_warnings(path, file_format, with_arrow=with_arrow, start=start)
            assert described(rest) == described(blocks[done:]), seed
    assert rows_in_columns > 3 * SEEDS  # Else the test would only compare Python with itself.


@pytest.fixture
def table(tmp_path):
    lines = (f'{i},{i / 4},"say ""{i}""\nagain",{i % 2 == 0}\n' for i in range(12_000))
    (tmp_path / "a.csv").write_text("n,x,text,even\n" + "".join(lines))
    return aiodata.read_csv(tmp_path / "a.csv", types={"n": int, "x": float, "even": bool})


@pytest.mark.parametrize("saved_with_arrow", [True, False])
@pytest.mark.parametrize("taken", [3, 11])
async def test_a_checkpoint_of_one_path_resumes_on_the_other(table, saved_with_arrow, taken):
    batches = table.batch(1000)
    with arrow(saved_with_arrow):
        async with batches.open() as it:
            seen = [await anext(it) for _ in range(taken)]
            state = await it.checkpoint()
    with arrow(not saved_with_arrow):
        async with batches.open(resume=state) as it:
            seen += [batch async for batch in it]
    assert np.concatenate([batch["n"] for batch in seen]).tolist() == list(range(12_000))
    for batch in seen:
        assert [batch[name].dtype for name in ("n", "x", "even")] == [np.int64, np.float64, bool]
        assert batch["text"] == [f'say "{n}"\nagain' for n in batch["n"]]


async def test_a_large_file_is_read_without_pyarrow(table, monkeypatch):
    expected = await table.to_list()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "aiodata.formats.csv.columns")
    assert await table.to_list() == expected


def test_one_bad_row_leaves_most_of_a_large_file_in_columns(tmp_path):
    lines = [f"{i},{'x' * 200}\n" for i in range(15_000)]
    lines[9_000] = "oops,x\n"
    (tmp_path / "a.csv").write_text("n,text\n" + "".join(lines))
    blocks = list(read_blocks(str(tmp_path / "a.csv"), Csv(types=(("n", int),))))
    items = flatten(blocks)
    assert "line 9002: column 'n'" in str(items.pop(9_000))
    assert [row["n"] for row in items] == [*range(9_000), *range(9_001, 15_000)]
    assert sum(len(b.records) for b in blocks if isinstance(b.records, list)) < 2_600
