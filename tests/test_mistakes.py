"""Common mistakes get a message that says what to write.

Warnings are errors in these tests, so advice goes to the log.
"""

import asyncio
import copy
import inspect
import pickle
import threading

import pytest

import aiodata
from aiodata import Dataset


def numbers():
    return Dataset.range(3)


def test_code_that_enters_whatever_it_can_is_not_misled():
    assert not hasattr(numbers(), "__enter__") and not hasattr(numbers(), "__aenter__")
    assert not hasattr(aiodata.DatasetIterator, "__enter__")
    assert not hasattr(aiodata.SyncDatasetIterator, "__aenter__")


def test_a_missing_name_from_tf_data_has_a_hint_and_others_stay_missing():
    with pytest.raises(AttributeError, match="'as_numpy_iterator'; iterate the dataset"):
        numbers().as_numpy_iterator()
    assert not hasattr(numbers(), "anything")
    assert (
        list(copy.deepcopy(numbers())) == list(pickle.loads(pickle.dumps(numbers()))) == [0, 1, 2]
    )


@pytest.mark.parametrize("name", ["write_parquet", "to_parquet"])
def test_a_writer_that_is_called_as_a_method_is_pointed_to(name):
    with pytest.raises(AttributeError, match=r"await aiodata\.write_parquet\(ds, basename\)"):
        getattr(numbers(), name)


@pytest.mark.parametrize(
    "combine",
    [
        lambda on, a, b: on.zip(a, b),
        lambda on, a, b: on.zip({"a": a, "rest": (b,)}),
        lambda on, a, b: on.merge(a, b),
        lambda on, a, b: on.sample_from_datasets(datasets=[a, b]),
        lambda on, a, b: on.choose_from_datasets([b, b, b], a),
    ],
)
def test_combining_on_a_dataset_that_is_among_the_arguments_counts_it_once(combine):
    a, b = numbers(), numbers()
    assert combine(a, a, b).cardinality() == combine(Dataset, a, b).cardinality()
    assert isinstance(inspect.getattr_static(Dataset, "zip"), staticmethod)


def test_combining_on_a_dataset_does_not_leave_it_out():
    a, b = Dataset.range(2), Dataset.range(10, 12)
    assert list(a.zip(b)) == [(0, 10), (1, 11)]
    assert sorted(a.merge(b)) == [0, 1, 10, 11]
    with pytest.raises(TypeError, match=r"give all the datasets to Dataset\.sample"):
        a.sample_from_datasets([b])


def test_a_dict_is_not_taken_for_an_iterable():
    with pytest.raises(TypeError, match="returned a dict, whose keys"):
        list(numbers().flat_map(lambda x: {"id": x}).ignore_errors())
    with pytest.raises(TypeError, match="returned a dict, whose parts"):
        list(Dataset.from_generator(lambda: {"id": 1}))


async def count_later():
    yield 1


@pytest.mark.parametrize("make", [lambda: (x for x in [1]), count_later])
def test_a_generator_that_is_returned_again_is_refused(make):
    assert list(Dataset.from_generator(make).repeat(2)) == [1, 1]
    spent = make()
    with pytest.raises(aiodata.AiodataError, match="has already ended"):
        list(Dataset.from_generator(lambda: spent).repeat(2))


def test_a_new_generator_over_a_used_iterator_is_refused():
    spent = iter([1])
    with pytest.raises(aiodata.AiodataError, match="has already ended"):
        list(Dataset.from_generator(lambda: (x for x in spent)).repeat(2))


def test_an_iterator_that_is_first_read_after_closing_is_an_error():
    with numbers().open_sync() as it:
        it.checkpoint()  # by now the first elements are waiting
        next(it)
    assert list(it) == []
    with numbers().open_sync() as it:
        pass
    with pytest.raises(aiodata.AiodataError, match="closed before its first read"):
        list(it)


def test_a_lock_from_an_earlier_pass_explains_the_new_loop():
    limit = asyncio.Semaphore(1)

    async def limited(x):
        async with limit:
            await asyncio.sleep(0)

    ds = Dataset.range(8).map(limited, 4)
    list(ds)
    with pytest.raises(RuntimeError, match="each pass has a new event loop"):
        list(ds)


def test_swapped_and_unknown_arguments_are_named():
    with pytest.raises(TypeError, match="map_func must be callable, got 4"):
        numbers().map(4, abs)
    with pytest.raises(ValueError, match="cardinality that is INFINITE or UNKNOWN"):
        numbers().shuffle(numbers().filter(bool).cardinality())


def test_a_result_that_cannot_cross_suggests_threads():
    with pytest.raises(TypeError, match='use executor="thread"'):
        list(numbers().map(lambda _: threading.Lock(), executor="process"))


async def test_a_missing_file_names_the_set_that_was_written(tmp_path):
    await aiodata.write_jsonl(numbers(), tmp_path / "a.jsonl")
    await aiodata.write_jsonl(numbers(), tmp_path / "b", 2, suffix=".jsonl")
    for asked, there in [
        ("a.jsonl", "a.jsonl@1"),
        ("b.jsonl", "b@2"),
        ("b", "b@2"),
        ("b@3", "b@2"),
    ]:
        with pytest.raises(FileNotFoundError, match=f"'{tmp_path / there}'"):
            aiodata.read_jsonl(tmp_path / asked)
        assert sorted(await aiodata.read_jsonl(tmp_path / there).to_list()) == [0, 1, 2]
