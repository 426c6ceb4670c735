"""distribute on processes: order, errors, limits, statistics and what is left."""

import os
import random
import signal
import time
from itertools import chain, islice, pairwise

import anyio
import numpy as np
import pytest

import aiodata
from aiodata import CheckpointError, Dataset, Options, RateLimit, WorkerError
from support.loops import assert_nothing_left, on_every_loop, running
from support.resources import Journal


def fails_on(bad):
    def check(x):
        if x in bad:
            raise KeyError(x)
        return x

    return check


def dies_once_at(folder, places):
    def visit(x):
        if x in places and not (folder / str(x)).exists():
            (folder / str(x)).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    return visit


@on_every_loop
async def test_the_work_is_done_elsewhere_in_the_pipelines_own_order_and_nothing_is_left():
    before = running()
    ds = Dataset.range(50).map(lambda x: (x, os.getpid())).batch(4).distribute(2)
    batches = [batch async for batch in ds]
    assert [x for batch in batches for x in batch[0]] == list(range(50))
    assert len({pid for batch in batches for pid in batch[1]} - {os.getpid()}) == 2
    async for _ in ds:
        break
    await assert_nothing_left(before)


def test_each_opening_is_the_next_epoch_and_unseeded_copies_agree_on_their_shares():
    ds = Dataset.range(60).global_shuffle().distribute(2, shards=3)
    first, second = list(ds), list(ds)
    assert first != second and sorted(first) == sorted(second) == list(range(60))
    assert list(ds.open_sync(epoch=0)) == first


ROWS = {
    "numbers": lambda x: {"i": x, "f": x / 2, "b": x % 2 == 0, "s": str(x), "n": np.float32(x)},
    "arrays": lambda x: (np.full(3, x, np.int16), {"deep": [x, x]}),
    "mixed": lambda x: {"x": x if x % 50 else x + 0.5},
    "huge": lambda x: x if x != 150 else 2**63 - 1,
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
@pytest.mark.parametrize(
    "then", [lambda ds: ds, lambda ds: ds.batch(64), lambda ds: ds.skip(3).batch(7)]
)
def test_rows_that_travel_in_columns_arrive_as_they_were(row, then):
    ds = Dataset.range(700).map(row)
    assert repr(list(then(ds.distribute(2, shards=3)))) == repr(list(then(ds)))


def test_a_batch_that_is_kept_is_never_overwritten():
    ds = Dataset.range(400).map(lambda x: np.full(5000, x)).batch(4).distribute(2)
    kept = [batch for number, batch in enumerate(ds) if number % 3 == 0]
    assert [set(batch[0]) for batch in kept] == [{x} for x in range(0, 400, 12)]


def test_a_function_that_refills_one_buffer_gives_each_value():
    buffer = np.zeros(2, int)

    def fill(x):
        buffer[:] = x
        return buffer

    assert [x[0] for x in Dataset.range(300).map(fill).distribute(1, shards=2)] == list(range(300))


def test_an_error_arrives_as_itself_after_the_earlier_elements():
    found = []
    with pytest.raises(KeyError, match="70") as raised:
        found.extend(Dataset.range(99).map(fails_on({70}), name="faulty").distribute(2))
    assert found == list(range(70)) and "'faulty'" in str(raised.value.__notes__)


def test_a_later_ignore_errors_hears_of_failures_here_and_keeps_its_types_and_limit():
    ds, heard = Dataset.range(99).map(fails_on({7, 70, 71})).distribute(2), []
    found = list(ds.ignore_errors(on_error=heard.append))
    assert sorted(found) == [x for x in range(99) if x not in (7, 70, 71)]
    assert sorted(failure.element for failure in heard) == [7, 70, 71]
    with pytest.raises(KeyError):
        list(ds.ignore_errors(limit=2))
    found.clear()
    with pytest.raises(KeyError, match="7"):
        found.extend(ds.ignore_errors(OSError))
    assert found == list(range(7))


def test_an_element_that_cannot_be_sent_is_an_error_in_its_place():
    found = []
    with pytest.raises(WorkerError, match="cannot be sent"):
        found.extend(Dataset.range(9).map(lambda x: x if x < 5 else (y for y in ())).distribute(2))
    assert found == list(range(5))


async def test_a_slow_copy_holds_up_nobody_if_order_is_given_up():
    async def stalls_on_zero(x):
        await anyio.sleep(60 * (x == 0))
        return x

    ds = Dataset.range(40).map(stalls_on_zero).distribute(1, shards=2, deterministic=False)
    async with ds.open() as it:
        assert [await anext(it) for _ in range(20)] == list(range(1, 40, 2))


@pytest.mark.parametrize("stage", ["map", "rate_limit"])
def test_a_rate_limit_holds_for_all_workers_together(stage):
    ds, limit = Dataset.range(12), RateLimit(3, per=0.1)
    ds = ds.map(abs, limits=[limit]) if stage == "map" else ds.rate_limit(limit)
    started = time.monotonic()
    assert list(ds.map(abs).distribute(2, shards=4)) == list(range(12))
    assert time.monotonic() - started >= 0.3


def test_ranks_on_one_machine_share_its_cores(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")
    assert len(set(Dataset.range(64).map(lambda _: os.getpid()).distribute())) == 1


def test_a_break_leaves_each_resource(tmp_path):
    journal = Journal(tmp_path / "journal")
    ds = Dataset.counter().map(journal.use, resource=journal.plain).distribute(2)
    with ds.open_sync() as it:
        assert len(list(islice(it, 4))) == 4
    assert len(journal.assert_all_left()) == 2


def test_statistics_show_the_stages_inside_the_workers():
    def slow(x):
        time.sleep(0.005)
        return x

    ds = Dataset.range(40).filter(lambda x: x % 2).map(slow)
    with ds.distribute(2, shards=3).open_sync() as it:
        list(it)
    stats = it.stats()
    elements = {stage.name: stage.elements for stage in stats.stages}
    assert (elements["filter"], elements["map(slow)"], elements["distribute"]) == (20, 20, 20)
    assert stats.bottleneck == "map(slow)" and "distribute()" not in stats.advice
    with ds.open_sync() as it:
        list(it)
    assert "distribute()" in it.stats().advice


async def test_a_drain_ends_an_endless_stream_without_a_repeat():
    async with Dataset.counter().distribute(2).open() as it:
        found = [await anext(it) for _ in range(5)]
        it.drain()
        found += [x async for x in it]
    assert found[:5] == list(range(5)) and len(set(found)) == len(found)


# Checkpoints and lost workers.


def noisy(x):
    return {"id": x, "noise": random.random(), "image": np.zeros(20_000, np.uint8)}


@pytest.mark.parametrize("buffer", [1, 400])
@pytest.mark.parametrize("wait", [True, False])
def test_a_checkpoint_is_exact_although_functions_draw_their_own_numbers(buffer, wait):
    rows = Dataset.range(1500).map(noisy).filter(bool).shuffle(buffer)
    ds, found, state = rows.map(lambda row: row["id"]).distribute(2), [], None
    for count in (1, 333, 500, None):
        with ds.open_sync(resume=state) as it:
            found += islice(it, count)
            state = it.checkpoint(wait=wait)
    assert sorted(found) == list(range(1500))


def test_a_checkpoint_holds_no_batch_that_was_only_read_ahead():
    def decode(x):
        return np.zeros(100_000, np.uint8)

    ds = Dataset.range(4000).map(decode).ignore_errors().batch(8).distribute(2)
    with ds.open_sync() as it:
        assert len(list(islice(it, 5))) == 5
        assert len(it.checkpoint()) < 8000


def test_a_pass_keeps_its_shards_on_another_number_of_workers():
    def on(workers):
        return Dataset.range(200).shuffle(20, seed=0).distribute(workers)

    with on(3).open_sync() as it:
        first, state = list(islice(it, 50)), it.checkpoint()
    assert first + list(on(2).open_sync(resume=state)) == list(on(3))


def test_a_state_of_objects_is_pickled_only_on_request():
    class Boxed:
        def __init__(self, x):
            self.x = x

    ds = (
        Dataset.range(50)
        .map(Boxed)
        .shuffle(5, seed=0)
        .map(lambda b: b.x)
        .filter(np.isreal)
        .distribute(2)
    )
    with ds.open_sync() as it:
        first = list(islice(it, 9))
        with pytest.raises(CheckpointError, match="allow_pickle"):
            it.checkpoint()
        state = it.checkpoint(allow_pickle=True)
    assert sorted(first + list(ds.open_sync(resume=state, allow_pickle=True))) == list(range(50))


def test_a_resume_notices_a_changed_file(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("1\n2\n3\n")
    with aiodata.read_lines(tmp_path).distribute(2).open_sync() as it:
        next(it)
        state = it.checkpoint()
    (tmp_path / "b.txt").write_text("4\n5\n6\n")
    with pytest.raises(CheckpointError, match="b.txt has changed"):
        list(aiodata.read_lines(tmp_path).distribute(2).open_sync(resume=state))


@pytest.mark.parametrize(
    "then",
    [
        lambda ds: ds.shuffle(50),
        lambda ds: ds.filter(lambda x: x % 7),
        lambda ds: ds.map(abs, 4, deterministic=False),
        lambda ds: ds.map(fails_on({5, 600})).ignore_errors(),
    ],
)
def test_a_lost_worker_loses_and_repeats_nothing(tmp_path, then):
    ds = then(Dataset.range(3000).map(dies_once_at(tmp_path, {0, 701, 2500})))
    with ds.distribute(2, shards=3).open_sync() as it:
        assert sorted(it) == sorted(then(Dataset.range(3000)))
    assert it.stats().stages[-1].counts["restarted"] == 3


def test_an_element_that_kills_every_worker_is_an_error():
    ds = Dataset.range(9).map(lambda x: os._exit(3) if x == 4 else x).distribute(1)
    with pytest.raises(WorkerError, match="3 workers .* lost.* status 3"):
        list(ds)


def test_a_pipeline_without_checkpoints_runs_but_does_not_guess_after_a_loss(tmp_path):
    rows = Dataset.from_generator(lambda: range(900))
    assert list(rows.distribute()) == list(range(900))
    with pytest.raises(WorkerError, match="was lost, and .* cannot be resumed"):
        list(rows.map(dies_once_at(tmp_path, {800})).distribute())


def on_ranks(build, ranks, states, count):
    """Each rank's next elements, and the states after them."""
    found, after = [], []
    for rank in range(ranks):
        with build(ranks, rank).open_sync(resume=states) as it:
            found.append(list(islice(it, count)))
            after.append(it.checkpoint())
    return found, after


@pytest.mark.parametrize("source", ["range", "files", "blocks"])
@pytest.mark.parametrize("even", [None, "drop"])
def test_the_number_of_ranks_can_change(tmp_path, source, even):
    for number in range(12):
        (tmp_path / f"{number:02}.txt").write_text(
            "".join(f"{number * 50 + n}\n" for n in range(50))
        )

    def build(ranks, rank):
        ds = Dataset.range(600) if source == "range" else aiodata.read_lines(tmp_path)
        ds = ds.block_shuffle(seed=0) if source == "blocks" else ds
        return (
            ds.auto_shard(ranks, rank, even=even)
            .map(int)
            .shuffle(5, seed=1)
            .distribute(1, shards=2)
        )

    found, states = [], None
    for ranks, count in ((1, 31), (3, 20), (2, 0), (2, None)):
        each, states = on_ranks(build, ranks, states, count)
        found += chain(*each)
        assert not even or len(set(map(len, each))) == 1
    assert len(set(found)) == len(found) and len(found) >= (590 if even else 600)


def test_with_virtual_shards_every_step_is_the_same_on_other_ranks_and_without_workers():
    def rows(ranks, rank):
        documents = (
            Dataset.range(90).global_shuffle(seed=0).repeat().map(lambda x: [x] * (x % 7 + 1))
        )
        return documents.pack(8).auto_shard(ranks, rank, virtual_shards=6)

    def build(ranks, rank):
        return (
            rows(ranks, rank)
            .distribute(ranks)
            .batch(12 // ranks)
            .map(lambda b: b["tokens"].tolist())
        )

    steps, states = [], None
    for ranks in (2, 3, 1):
        each, states = on_ranks(build, ranks, states, 4)
        steps += [sorted(chain(*step)) for step in zip(*each, strict=True)]
        assert max(map(len, states)) < 20_000
    plain = rows(1, 0).batch(12).map(lambda batch: sorted(batch["tokens"].tolist()))
    assert steps == list(plain.take(12))


def test_a_replay_that_differs_is_an_error_and_no_loss():
    rows = Dataset.range(10**5).filter(lambda _: random.random() < 0.5)
    ds = rows.distribute(1).with_options(Options(checkpoint="positions"))
    outcomes = set()
    for count in (1000, 1501, 2002):
        with ds.open_sync() as it:
            first, state = list(islice(it, count)), it.checkpoint()
        try:
            found = first + list(islice(ds.open_sync(resume=state), 9))
        except CheckpointError as error:
            outcomes.add("random_map" in str(error))
        else:
            assert all(a < b for a, b in pairwise(found[count + 1 :]))
    assert outcomes == {True}


@pytest.mark.parametrize("is_chosen", [bool, None])
def test_what_later_buffers_hold_is_left_out_of_a_checkpoint_and_made_again(is_chosen):
    def decode(x):
        return np.full(50_000, x)

    rows = Dataset.range(1, 40) if is_chosen is None else Dataset.range(40).filter(is_chosen)
    ds = rows.map(decode).distribute(2).map(aiodata.stateless(lambda x: -x)).prefetch(3)
    found, state = [], None
    for count in (5, 8, None):
        with ds.open_sync(resume=state) as it:
            found += [-x[0] for x in islice(it, count)]
            state = it.checkpoint()
        assert len(state) < 8000
    assert sorted(found) == list(range(1, 40))


def test_a_resume_may_change_the_weights_and_the_datasets_of_a_mix(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text("".join(f"{name}{n}\n" for n in range(300)))

    def build(weights, then):
        sources = {name: aiodata.read_lines(tmp_path / name).block_shuffle(0) for name in weights}
        mixed = Dataset.mix(sources, weights, seed=0).auto_shard(1, 0, virtual_shards=2)
        return then(mixed).batch(10)

    found = []
    for then in (lambda ds: ds, lambda ds: ds.distribute()):
        with build({"a": 1, "b": 1}, then).open_sync() as it:
            first, state = list(islice(it, 7)), it.checkpoint()
        found.append(first + list(build({"a": 5, "b": 1, "c": 2}, then).open_sync(resume=state)))
    assert found[0] == found[1] and len(set(chain(*found[1]))) == 900


def test_what_the_workers_skip_is_logged_here(caplog):
    inverses = Dataset.range(-3, 4).map(lambda x: 1 / x).ignore_errors().distribute(2)
    assert len(list(inverses)) == 6
    (message,) = caplog.messages
    assert "skipped an element after ZeroDivisionError" in message


def test_a_map_before_the_shard_that_leaves_one_core_is_pointed_out():
    ds = Dataset.range(64).map(lambda x: -x).auto_shard(1, 0).distribute()
    with pytest.warns(aiodata.AiodataWarning, match="uses one core.*Put auto_shard"):
        assert list(ds) == [-x for x in range(64)]
