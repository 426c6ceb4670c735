from collections import Counter, UserDict

import numpy as np
import pytest

import aiodata
from aiodata import Dataset
from aiodata.testing import assert_contract

METHODS = ["concat", "best_fit"]


def documents(lengths):
    """No two tokens are equal, and none is 0."""
    return np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1])


def packed(inputs, *args, **settings):
    rows = Dataset.from_sequence(inputs).pack(*args, **settings)
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in rows]


def tokens_in(rows):
    return Counter(t for row in rows for t in row["tokens"][row["segment_ids"] > 0].tolist())


def test_concat_cuts_the_joined_stream_and_pads_only_the_last_row():
    assert packed([[1, 2], [], [3, 4, 5, 6, 7, 8, 9], [10]], 4, padding_values=-1) == [
        {"tokens": [1, 2, 3, 4], "segment_ids": [1, 1, 2, 2], "positions": [0, 1, 0, 1]},
        {"tokens": [5, 6, 7, 8], "segment_ids": [1, 1, 1, 1], "positions": [0, 1, 2, 3]},
        {"tokens": [9, 10, -1, -1], "segment_ids": [1, 2, 0, 0], "positions": [0, 0, 0, 0]},
    ]


@pytest.mark.parametrize("eos", [None, 0])
@pytest.mark.parametrize("length", [1, 7, 64, 5000])
async def test_many_arrays_at_once_give_the_rows_and_counts_of_one_at_a_time(length, eos):
    arrays = documents(np.random.default_rng(length).integers(0, 30, 300).tolist())
    arrays[200] = arrays[200][::-1]
    results = []
    for form in (np.asarray, np.ndarray.tolist):
        inputs = [{"a": form(array), "b": form(-array)} for array in arrays]
        inputs = inputs if eos is None else [each["a"] for each in inputs]
        async with Dataset.from_sequence(inputs).pack(length, eos=eos).batch(200).open() as it:
            batches = [{k: (v.dtype, v.tolist()) for k, v in batch.items()} async for batch in it]
            results.append((batches, [stage.counts for stage in it.stats().stages]))
    assert results[0] == results[1]


def test_best_fit_puts_each_document_into_the_tightest_row():
    rows = packed([[1, 1, 1], [2, 2, 2, 2], [3], [4, 4]], 5, "best_fit")
    assert [row["tokens"] for row in rows] == [[2, 2, 2, 2, 3], [1, 1, 1, 4, 4]]


@pytest.mark.parametrize("method", METHODS)
def test_the_fields_of_any_mapping_stay_aligned(method):
    inputs = [UserDict(ids=[1, 2], labels=[5, 6]), {"labels": (7,), "ids": np.array([3])}]
    (row,) = packed(inputs, 4, method, padding_values={"labels": -100})
    assert (row["ids"], row["labels"]) == ([1, 2, 3, 0], [5, 6, 7, -100])


@pytest.mark.parametrize("dtype", [np.int64, np.uint16])
@pytest.mark.parametrize(
    ("padding", "expected"),
    [(0, -100), (9, -100), ({"ids": 9}, -100), (-1, -1), ({"labels": 0}, 0)],
)
def test_padded_labels_count_in_no_loss_unless_they_are_named(padding, expected, dtype):
    inputs = [{"ids": [1], "labels": np.array([40_000], dtype)}]
    if (padding, dtype) == (-1, np.uint16):
        with pytest.raises(ValueError, match="-1 does not fit 'labels'"):
            packed(inputs, 2, padding_values=padding)
    else:
        assert packed(inputs, 2, padding_values=padding)[0]["labels"] == [40_000, expected]


@pytest.mark.parametrize("method", METHODS)
def test_eos_ends_each_document_and_its_labels_and_masks_follow(method):
    inputs = [
        {"input_ids": [1, 2], "labels": [-100, 2], "loss_mask": [0, 1]},
        {"input_ids": [3], "labels": [-100], "loss_mask": [0]},
        {"input_ids": [], "labels": [], "loss_mask": []},
    ]
    (row,) = packed(inputs, 7, method, eos=9)
    assert row["input_ids"] == [1, 2, 9, 3, 9, 9, 0]
    assert row["labels"] == [-100, 2, 9, -100, -100, -100, -100]
    assert row["loss_mask"] == [0, 1, 1, 0, 0, 0, 0]
    assert row["segment_ids"] == [1, 1, 1, 2, 2, 3, 0]


@pytest.mark.parametrize(("eos", "dtype"), [(0, np.uint8), (256, np.uint16)])
def test_eos_widens_a_dtype_only_if_it_must(eos, dtype):
    (row,) = Dataset.from_sequence([b"a", b"b"]).pack(4, eos=eos)
    assert (row["tokens"].tolist(), row["tokens"].dtype) == ([97, eos, 98, eos], dtype)


def with_ids(lengths):
    return Dataset.from_sequence(
        [{"id": n, "tokens": [n] * size, "url": f"u{n}"} for n, size in enumerate(lengths)]
    )


@pytest.mark.parametrize("method", METHODS)
async def test_a_value_for_a_document_becomes_a_list_with_one_for_each_segment(method):
    def make():
        return with_ids([3, 20, 0, 1, 5, 6, 2, 1, 1, 4]).pack(6, method, bins=3, overlong="split")

    rows = await make().to_list()
    for row in rows:
        firsts = row["tokens"][(row["positions"] == 0) & (row["segment_ids"] > 0)].tolist()
        assert (row["id"], row["url"]) == (firsts, [f"u{n}" for n in firsts])
    (batch,) = await make().batch(99).to_list()
    assert batch["id"] == [row["id"] for row in rows]
    await assert_contract(lambda: make().batch(2))


def test_a_field_is_either_one_value_or_a_sequence():
    with pytest.raises(TypeError, match="'b' was one value"):
        packed([{"a": [1], "b": None}, {"a": [1], "b": [1]}], 4)
    with pytest.raises(TypeError, match=r"'text' is a str\. Tokenize it"):
        packed([{"text": "hi"}], 4)


@pytest.mark.parametrize("method", METHODS)
def test_a_huge_document_among_others_is_cut_and_resumed_like_any(method):
    inputs = documents([5, 2**20 + 7, 3])
    ds = Dataset.from_sequence([inputs[0], "bad", *inputs[1:]]).pack(
        2**16, method, overlong="split"
    )
    with ds.ignore_errors(TypeError).open_sync() as it:
        rows = [next(it) for _ in range(3)]
        rows += ds.ignore_errors(TypeError).open_sync(resume=it.checkpoint())
    found = np.concatenate([row["tokens"][row["segment_ids"] > 0] for row in rows])
    assert np.array_equal(np.sort(found), np.concatenate(inputs)) and len(rows) == 17


def test_a_dtype_is_kept_until_a_wider_one_comes():
    inputs = [np.ones(2, np.uint16), [70_000], np.ones(3, np.uint16)]
    rows = list(Dataset.from_sequence(inputs).pack(2))
    assert [row["tokens"].dtype for row in rows] == [np.uint16, np.int64, np.int64]
    assert rows[1]["tokens"].tolist() == [70_000, 1]
    assert rows[0]["segment_ids"].dtype == rows[0]["positions"].dtype == np.int32


@pytest.mark.parametrize("method", METHODS)
def test_a_source_may_refill_one_buffer(method):
    buffer = np.zeros(1, int)
    ds = Dataset.range(1, 7).map(lambda x: buffer.fill(x) or buffer).pack(3, method)
    assert [row["tokens"].tolist() for row in ds] == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("overlong", "tokens", "counts"),
    [
        ("split", [[1, 2, 3], [4, 5, 6]], {"split": 1}),
        ("truncate", [[1, 2, 3], [6, 0, 0]], {"truncated": 1, "cut tokens": 2, "padding": 2}),
        ("drop", [[6, 0, 0]], {"dropped": 1, "cut tokens": 5, "padding": 2}),
    ],
)
async def test_statistics_count_what_is_cut(overlong, tokens, counts):
    ds = Dataset.from_sequence(documents([5, 1])).pack(3, "best_fit", overlong=overlong)
    async with ds.open() as it:
        assert [row["tokens"].tolist() async for row in it] == tokens
        assert next(s.counts for s in it.stats().stages if s.kind == "pack") == counts


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"a": [1] * 5, "b": [1] * 5}, "5 does not fit a row of 4"),
        ({"a": [1], "b": [1, 2]}, "equal length"),
        ({"a": [1]}, "same fields"),
        ({"a": [1], "b": "text"}, "'b' is a str"),
        ({"a": [1], "b": [[1]]}, r"'b' is of shape \(1, 1\)"),
        ({"a": [1], "b": [None]}, "'b' holds values of dtype object"),
        ({"a": [1], "b": np.ones(1, np.uint64)}, "both int64 and uint64"),
    ],
)
def test_a_bad_document_is_named_and_can_be_ignored_without_loss(bad, message):
    ds = Dataset.from_sequence([{"a": [1], "b": [2]}, bad, {"a": [3], "b": [4]}])
    with pytest.raises((TypeError, ValueError), match=message):
        list(ds.pack(4, "best_fit"))
    (row,) = ds.pack(4, "best_fit").ignore_errors()
    assert row["b"].tolist() == [2, 4, 0, 0]


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        ([{"positions": [1]}], {}, "adds the field 'positions'"),
        ([np.ones(1, np.uint16)], {"padding_values": -100}, "-100 does not fit 'tokens'"),
        ([[1]], {"padding_values": {"label": 1}}, "names 'label'"),
        ([{"a": [1], "b": [2]}], {"eos": 0}, "which of .'a', 'b'. has the tokens"),
        ([[1]], {"eos": -1}, "eos must be"),
        ([[1]], {"method": "first_fit"}, "method must be"),
        ([[1]], {"overlong": "cut"}, "overlong must be"),
    ],
)
def test_settings_that_cannot_work_are_refused(inputs, settings, message):
    with pytest.raises(ValueError, match=message):
        packed(inputs, 4, **settings)


@pytest.mark.parametrize("method", METHODS)
async def test_keeps_the_contract(method):
    source = Dataset.from_sequence(documents([3, 20, 1, 5, 6, 2, 7, 4, 4, 1]))
    await assert_contract(lambda: source.pack(6, method, bins=3, overlong="split"))


@pytest.mark.parametrize("method", METHODS)
async def test_a_document_is_acknowledged_only_after_all_its_rows(method):
    inputs, acknowledged, seen = documents([3, 9, 1, 2, 3, 3]), [], set()

    def ack(finished):
        assert all(seen >= set(document.tolist()) for document in finished)
        acknowledged.extend(finished)

    source = Dataset.from_generator(lambda: iter(inputs), ack=ack)
    async with source.pack(4, method, bins=2, overlong="split").open() as it:
        async for row in it:
            seen.update(row["tokens"].tolist())
    assert len(acknowledged) == len(inputs)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("workers", [1, 4])
async def test_another_number_of_workers_gives_each_token_once(method, workers):
    lengths = np.random.default_rng(0).integers(1, 40, 60).tolist()

    def share(count, index):
        source = Dataset.from_sequence(documents(lengths)).auto_shard(count, index)
        return source.pack(8, method, bins=3, overlong="split")

    rows, states = [], []
    for index in range(3):
        async with share(3, index).open() as it:
            rows += [await anext(it) for _ in range(2 + 5 * index)]
            states.append(await it.checkpoint())
    for index in range(workers):
        rows += [row async for row in share(workers, index).open(resume=states)]
    assert tokens_in(rows) == Counter(range(1, sum(lengths) + 1))


async def test_the_rest_of_a_long_document_takes_at_most_two_bytes_a_token_in_a_state():
    tokens = np.random.default_rng(0).integers(50_000, size=20_000)
    ds = Dataset.from_sequence([tokens]).pack(100).prefetch(0)
    async with ds.open() as it:
        await anext(it)
        state = await it.checkpoint()
    assert len(state) < 43_000
    rest = np.concatenate([row["tokens"] async for row in ds.open(resume=state)])
    assert rest.dtype == tokens.dtype
    assert rest.tolist() == tokens[100:].tolist()


def test_packing_leaves_each_worker_its_own_files(tmp_path):
    for number in range(2):
        (tmp_path / f"{number}.jsonl").write_text(f"[{number}, 7]\n[8]\n")
    ds = aiodata.read_jsonl(tmp_path / "*.jsonl").pack(3).auto_shard(2, 1)
    assert [row["tokens"].tolist() for row in ds] == [[1, 7, 8]]
    assert "AUTO chose FILE" in str(ds.explain())


@pytest.mark.parametrize(("median", "sigma"), [(400, 1.0), (150, 0.8), (600, 1.3)])
def test_best_fit_fills_99_percent_on_log_normal_lengths(median, sigma):
    lengths = np.random.default_rng(0).lognormal(np.log(median), sigma, 10_000).astype(int) + 1
    ds = Dataset.from_sequence(lengths.tolist()).map(lambda n: np.ones(n, np.uint8))
    rows = sum(1 for _ in ds.pack(2048, "best_fit", overlong="split"))
    assert lengths.sum() / (rows * 2048) >= 0.99
