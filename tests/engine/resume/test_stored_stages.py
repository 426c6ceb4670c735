"""Stored states of single stages, which every later release must resume. Never make them again."""

import json
from pathlib import Path

import numpy as np
import pytest

import aiodata
from aiodata import Dataset, Operator, Source
from support.random_pipelines import policy
from support.streams import rest

SAMPLES = Path(__file__).parents[2] / "data" / "stages-v2"
RECORDED = 12  # of the elements that follow each state


class Sums(Operator):
    total = 0

    def process(self, element):
        self.total += element
        yield self.total

    def get_state(self):
        return self.total

    def set_state(self, state):
        self.total = state


class Pages(Source):
    page = 0

    async def read(self):
        self.page += 1
        return [10 * self.page + row for row in range(4)] if self.page < 5 else None

    def get_state(self):
        return self.page

    def set_state(self, state):
        self.page = state


def documents():
    return Dataset.range(1, 16).map(lambda n: np.arange(300 * n, 300 * n + n * 5 % 7 + 1))


def repeats():
    return Dataset.range(200).map(lambda n: n // 5 if n % 2 else n % 6)


def blocks_of_lines():
    return aiodata.read_lines("long.txt").block_shuffle(3, blocks=2).map(int)


def numbers(rows):
    return rows.map(lambda row: row["number"])


#: A pipeline, and after how many elements it was saved.
STAGES = {
    "pack-concat": (lambda: documents().pack(8), 2),
    "pack-best-fit": (lambda: documents().pack(8, "best_fit", bins=3), 2),
    "block-shuffle-lines": (blocks_of_lines, 1000),
    "block-shuffle-files": (
        lambda: numbers(aiodata.read_jsonl(f"{SAMPLES}/../checkpoint-v1/rows@4").block_shuffle(3)),
        7,
    ),
    "block-shuffle-parquet": (
        lambda: numbers(aiodata.read_parquet(SAMPLES / "rows.parquet").block_shuffle(3)),
        7,
    ),
    "block-policy": (
        lambda: (
            numbers(aiodata.read_parquet(SAMPLES / "rows.parquet"))
            .auto_shard(2, 1)
            .with_options(policy("block"))
        ),
        7,
    ),
    "read-arrow": (lambda: numbers(aiodata.read_arrow(SAMPLES / "rows.arrows")), 23),
    "unique-limit": (lambda: repeats().unique(limit=4), 5),
    "unique-ttl": (lambda: repeats().unique(ttl=1e12), 3),
    "batch-by-key": (lambda: Dataset.range(20).batch(3, key=lambda n: n % 3), 1),
    "operator": (lambda: Dataset.range(10).through(Sums), 4),
    "source": (lambda: Dataset.from_source(Pages), 6),
}


def write_long_file():
    """Three ranges of bytes, which is too much to store."""
    Path("long.txt").write_bytes(b"".join(b"%999d\n" % n for n in range(2500)))


def plain(elements):
    return json.loads(json.dumps(elements, default=np.ndarray.tolist))


@pytest.mark.parametrize("name", STAGES)
async def test_a_stored_state_goes_on_with_the_recorded_elements(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_long_file()
    make, given = STAGES[name]

    found = plain(await rest(make(), (SAMPLES / f"{name}.state").read_bytes()))

    assert found[:RECORDED] == json.loads((SAMPLES / "expected.json").read_text())[name]
    assert found == plain(await make().to_list())[given:]
