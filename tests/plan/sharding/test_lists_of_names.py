"""File names in a plain list, as tf.data programs often give them."""

from pathlib import Path

import numpy as np
import pytest

import aiodata
from aiodata import AiodataWarning, Dataset, Options
from aiodata.testing import assert_partition


@pytest.fixture
def names(tmp_path):
    paths = [tmp_path / f"{letter}.txt" for letter in "abcd"]
    for path in paths:
        path.write_text(f"{path.stem}1\n{path.stem}2\n")
    return list(map(str, paths))


def by_file(ds):
    options = Options()
    options.distribute.auto_shard_policy = "file"
    return ds.with_options(options)


@pytest.mark.parametrize("container", [list, np.array])
async def test_the_file_policy_deals_out_the_names(names, container):
    lines = Dataset.from_tensor_slices(container(names)).interleave(aiodata.read_lines, 2)
    assert await by_file(lines.auto_shard(2, 1)).to_list() == ["b1", "d1", "b2", "d2"]
    await assert_partition(by_file(lines), num_workers=3)


async def test_only_the_first_expanding_stage_opens_names(names):
    lines = Dataset.from_sequence(names).flat_map(lambda name: aiodata.read_lines([name]))
    assert "".join(await by_file(lines.flat_map(list).auto_shard(4, 2)).to_list()) == "c1c2"


@pytest.mark.parametrize("kind", [str, Path])
async def test_auto_warns_that_every_worker_reads_all_files(names, kind):
    lines = Dataset.from_tensor_slices(list(map(kind, names))).flat_map(aiodata.read_lines)
    with pytest.warns(AiodataWarning, match="every worker reads all .*list_files"):
        assert await lines.auto_shard(2, 1).to_list() == ["a2", "b2", "c2", "d2"]


async def test_auto_is_quiet_about_text_that_names_no_files(caplog):
    words = Dataset.from_sequence(["Two words.", "One."]).flat_map(str.split)
    assert await words.auto_shard(2, 1).to_list() == ["words."]
    assert not caplog.records


async def test_tf_datas_names_for_arguments_work(names):
    assert await Dataset.list_files(file_pattern=names).to_list() == names
    assert await Dataset.from_generator(generator=range, args=(2,)).to_list() == [0, 1]
    with pytest.raises(TypeError, match="pass only one"):
        Dataset.list_files(names, file_pattern=names)
