"""A cache that was filled past failures, or out of order, serves only passes that allow that."""

import asyncio
import io

import pytest
from PIL import Image

import aiodata
from aiodata import Dataset
from support.streams import pooled, rest, saved_after


@pytest.fixture(params=["memory", "file", "snapshot"])
def cached(request, tmp_path):
    return {
        "memory": Dataset.cache,
        "file": lambda ds: ds.cache(tmp_path / "cache"),
        "snapshot": lambda ds: ds.snapshot(tmp_path / "snapshot"),
    }[request.param]


def parsed(texts="01x34"):
    return Dataset.from_sequence(list(texts)).map(int)


async def test_a_zip_stays_aligned_while_a_cache_is_filled_read_and_resumed(cached):
    left = cached(parsed())
    pairs = Dataset.zip(left, Dataset.range(5)).ignore_errors()
    expected = [(0, 0), (1, 1), (3, 3), (4, 4)]
    for _ in range(2):
        assert await left.ignore_errors().to_list() == [0, 1, 3, 4]
        for _ in range(2):
            first, state = await saved_after(pairs.prefetch(0), 1)
            assert first + await rest(pairs, state) == expected
            assert await pairs.to_list() == expected


async def test_a_failure_on_one_worker_loses_only_its_own_element():
    def share(index):
        def fetch(x):
            if (index, x) == (0, 2):
                raise ConnectionError
            return x

        return Dataset.range(10).map(fetch).cache().auto_shard(2, index).ignore_errors()

    assert pooled([await share(index).to_list() for index in range(2)]) == [0, 1, *range(3, 10)]


async def test_a_cache_hides_no_failure_that_this_pass_would_raise(cached):
    ds = cached(parsed())
    assert await ds.ignore_errors(ValueError).to_list() == [0, 1, 3, 4]
    for stricter in (ds.ignore_errors(KeyError), ds.ignore_errors(limit=0), ds):
        with pytest.raises(ValueError, match="'x'"):
            await stricter.to_list()


@pytest.mark.parametrize(("texts", "then"), [("012", KeyError), ("01x", ValueError)])
async def test_a_cache_is_kept_where_the_failures_make_no_difference(cached, texts, then):
    ds = cached(parsed(texts))
    first = await ds.ignore_errors(ValueError).to_list()
    async with ds.ignore_errors(then).open() as it:
        assert [x async for x in it] == first
    assert not any(stage.elements for stage in it.stats().stages if stage.kind == "map")


async def test_passes_that_treat_failures_differently_keep_their_checkpoints(cached):
    ds = cached(parsed())
    await ds.ignore_errors().to_list()
    first, state = await saved_after(ds.ignore_errors().prefetch(0), 1)
    assert await ds.enumerate().ignore_errors().to_list() == [(0, 0), (1, 1), (3, 3), (4, 4)]
    assert first + await rest(ds.ignore_errors(), state) == [0, 1, 3, 4]


async def test_a_cache_filled_from_another_knows_of_its_failures(cached, tmp_path):
    inner = cached(parsed())
    await inner.enumerate().ignore_errors().to_list()
    for outer in (inner.cache(), inner.cache(tmp_path / "outer")):
        assert len(await outer.enumerate().ignore_errors().to_list()) == 4
        assert await outer.ignore_errors().to_list() == [0, 1, 3, 4]


def ignoring_after(ds, cached):
    return cached(ds).ignore_errors()


def ignoring_before(ds, cached):
    return cached(ds.ignore_errors())


@pytest.mark.parametrize("ignoring", [ignoring_after, ignoring_before])
@pytest.mark.parametrize(
    ("error", "options"),
    [(ConnectionError, {}), (OSError, {}), (RuntimeError, {}), (KeyError, {"timeout": 60})],
)
async def test_a_passing_failure_is_not_kept(cached, ignoring, error, options, caplog):
    outages = [1]

    def fetch(x):
        if x in outages:
            outages.remove(x)
            raise error("busy")
        return x

    ds = ignoring(Dataset.range(3).map(fetch, **options), cached)
    assert await ds.to_list() == [0, 2]
    assert f"does not keep this pass, as the {error.__name__}" in caplog.text
    assert await ds.to_list() == [0, 1, 2]


@pytest.mark.parametrize("ignoring", [ignoring_after, ignoring_before])
async def test_a_pass_that_skipped_damaged_images_is_kept(cached, ignoring):
    Image.effect_noise((64, 64), 50).save(whole := io.BytesIO(), "png")
    files = [whole.getvalue(), whole.getvalue()[:-200], b"no image"]
    sizes = Dataset.from_sequence(files).map(lambda f: len(Image.open(io.BytesIO(f)).tobytes()))
    ds = ignoring(sizes, cached)
    await ds.to_list()
    async with ds.open() as it:
        assert [x async for x in it] == [64 * 64]
    assert not any(stage.elements for stage in it.stats().stages if stage.kind == "map")


async def last_first(x):
    await asyncio.sleep((4 - x) * 0.01)
    return x


async def test_an_unordered_snapshot_is_not_shown_to_an_ordered_pipeline(tmp_path):
    def pipeline(deterministic):
        return Dataset.range(4).map(last_first, 4, deterministic).snapshot(tmp_path)

    assert sorted(await pipeline(False).to_list()) == [0, 1, 2, 3]
    assert await pipeline(True).to_list() == [0, 1, 2, 3]


async def test_a_place_that_cannot_be_kept_open_for_a_zip_is_an_error(tmp_path):
    (path := tmp_path / "x.jsonl").write_text("0\n{bad\n2\n")
    kept = Dataset.zip(aiodata.read_jsonl(path), Dataset.range(3)).ignore_errors()
    assert await kept.to_list() == [(0, 0), (2, 2)]
    nested = Dataset.from_sequence([path]).flat_map(aiodata.read_jsonl)
    with pytest.raises(aiodata.AiodataError, match="would shift the pairs of stage 'zip'"):
        await Dataset.zip(nested, Dataset.range(3)).ignore_errors().to_list()
