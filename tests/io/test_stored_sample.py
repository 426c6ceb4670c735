import shutil
from pathlib import Path

import pytest

from aiodata import Dataset


@pytest.mark.parametrize("sample", ["cache_v1", "cache_v2"])
async def test_a_stored_cache_is_read_and_not_filled_again(tmp_path, sample):
    folder = shutil.copytree(Path(__file__).parents[1] / "data" / sample, tmp_path / "cache")
    async with Dataset.range(5).batch(2).cache(folder / "numbers").open() as it:
        assert [batch.tolist() async for batch in it] == [[0, 1], [2, 3], [4]]
    assert not any(stage.elements for stage in it.stats().stages if stage.kind == "batch")
