"""Random pipelines, file layouts and worker counts: every record once, or a refusal."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiodata import ShardingError
from aiodata.testing import assert_optimizer_safe
from support import random_pipelines as pipelines
from support.random_pipelines import Recipe, advice_ignored, examples, tunings
from support.streams import pooled

workers = st.integers(1, 9)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


async def parts(recipe, root, count, tuning):
    """Each worker has another tuning, which must not matter."""
    return [await recipe.build(root, (count, i), tuning + i).to_list() for i in range(count)]


def is_well_defined(recipe):
    """Whether even one worker gets the same records each time."""
    varied = recipe.source in pipelines.UNSEEDED_SOURCES
    for name, _ in recipe.before:
        if varied and name in pipelines.BEFORE_THE_SHARD.keys() - {"concatenate", "sample"}:
            return False
        varied |= name in pipelines.VARYING
    return True


@examples(50)
@given(pipelines.anything_for_auto.filter(is_well_defined), workers, tunings)
async def test_auto_gives_every_record_once_or_refuses_with_stage_and_fix(
    root, recipe, count, tuning
):
    with advice_ignored():
        expected = await recipe.build(root).to_list()
        try:
            found = await parts(recipe, root, count, tuning)
        except ShardingError as error:
            fix = "give it a seed|let it keep the order|batch after the shard"
            refusal = re.search(rf"stage '.+' \(created at .+\) .+; ({fix})", str(error))
            found = None
    if found is None:
        assert refusal and recipe.varies and count > 1
    else:
        assert pooled(found) == sorted(expected)


@examples(12)
@given(pipelines.sharded, st.integers(1, 8), tunings)
async def test_every_policy_partitions(root, recipe, count, tuning):
    with advice_ignored():
        expected = await recipe.build(root, (1, 0)).to_list()
        assert pooled(await parts(recipe, root, count, tuning)) == sorted(expected)


@examples(15)
@given(pipelines.evened, workers, tunings)
async def test_even_drops_or_pads_the_last_round(root, recipe, count, tuning):
    with advice_ignored():
        whole = await recipe.build(root).to_list()
        found = await parts(recipe, root, count, tuning)
        sizes = {recipe.build(root, (count, i), tuning + i).cardinality() for i in range(count)}
    if recipe.even == "drop":
        whole = whole[: len(whole) // count * count]
    else:
        whole += whole[:1] * (-len(whole) % count)
    assert found == [whole[index::count] for index in range(count)]
    assert {size for size in sizes if size >= 0} <= {len(found[0])}


@examples(4)
@given(pipelines.by_data.filter(lambda recipe: not recipe.varies), st.integers(1, 4))
async def test_no_rule_changes_a_workers_share(root, recipe, count):
    with advice_ignored():
        await assert_optimizer_safe(lambda: recipe.build(root, (count, count // 2), 3), limit=200)


WORKER = """
import json, pathlib, sys, warnings
from support.random_pipelines import Recipe
warnings.simplefilter("ignore")
root, recipes = pathlib.Path(sys.argv[1]), json.load(sys.stdin)
print(json.dumps([list(Recipe(*each).build(root, (None, None), 5)) for each in recipes]))
"""


def test_separate_processes_that_read_the_launcher_partition_the_records(root):
    recipes = []

    @examples(15)
    @given(pipelines.anything_for_auto.filter(lambda recipe: not recipe.varies))
    def collect(recipe):
        recipes.append(recipe)

    collect()
    recipes.append(Recipe("unseeded_names", (3, 4, 5, 6), (("unseeded_shuffle", 2),)))
    with advice_ignored():
        expected = [Counter(recipe.build(root)) for recipe in recipes]
    given_recipes = json.dumps([(each.source, each.lengths, each.before) for each in recipes])
    tests = Path(__file__).parents[2]
    found = [Counter() for _ in recipes]
    for rank in "012":
        launcher = {"WORLD_SIZE": "3", "RANK": rank, "PYTHONHASHSEED": rank}
        output = subprocess.check_output(
            [sys.executable, "-c", WORKER, root],
            input=given_recipes.encode(),
            env={**launcher, "PYTHONPATH": f"{tests}:{tests.parent}"},
        )
        for total, share in zip(found, json.loads(output), strict=True):
            total.update(share)
    assert found == expected
