"""A cache gives the pipeline's elements, or follows `version`."""

from functools import partial
from types import SimpleNamespace

import pytest

from aiodata import Dataset, read_lines

may_refill = pytest.mark.filterwarnings("ignore:.*fills .* again")


@pytest.fixture(params=["cache", "snapshot"])
def stored(request, tmp_path):
    return lambda ds, **options: getattr(ds, request.param)(tmp_path / "it", **options).to_list()


def in_a_dict():
    config = {"scale": 2}
    return lambda x: config.setdefault("offset", 0) + x * config["scale"], config.update


def in_a_list():
    log = [2]
    return lambda x: log.append(x) or x * log[0], lambda scale: log.insert(0, scale)


def in_a_variable():
    factor = 2

    def multiply(x):
        nonlocal factor
        factor = int(factor)
        return x * factor

    def change(scale):
        nonlocal factor
        factor = scale

    return multiply, change


def in_an_attribute():
    class Multiply:
        def __call__(self, x):
            self.config.last = x
            return x * self.config.scale

    multiply = Multiply()
    multiply.config = SimpleNamespace(scale=2)
    return multiply, vars(multiply.config).update


@pytest.mark.parametrize("make", [in_a_dict, in_a_list, in_a_variable, in_an_attribute])
@may_refill
async def test_a_setting_counts_also_where_the_function_changes_what_holds_it(stored, make):
    multiply, change = make()
    assert await stored(Dataset.range(3).map(multiply)) == [0, 2, 4]
    change(scale=3)
    assert await stored(Dataset.range(3).map(multiply)) == [0, 3, 6]


async def test_what_a_function_notes_as_it_runs_is_no_change(stored):
    calls = []
    ds = Dataset.range(3).map(lambda x: calls.append(x) or x)
    await stored(ds)
    assert await stored(ds) == [0, 1, 2]
    assert calls == [0, 1, 2]


async def test_a_refill_is_logged_where_warnings_are_errors(tmp_path, caplog):
    for count in (2, 3):
        assert await Dataset.range(count).cache(tmp_path / "it").to_list() == list(range(count))
    assert "again, since stage 'range' has changed" in caplog.text


class Multiples:
    def __init__(self, factor):
        self.factor = factor

    def __len__(self):
        return 3

    def __getitem__(self, position):
        return position * self.factor

    __call__ = __getitem__


@pytest.mark.parametrize(
    "build",
    [
        lambda k: Dataset.range(3).map(lambda x: x * k),
        lambda k: Dataset.range(3).map(Multiples(k)),
        lambda k: Dataset.range(3).map(partial(int.__mul__, k)),
        lambda k: Dataset.range(3).random_map(lambda x, rng: x * k, seed=0),
        lambda k: Dataset.range(3).group_by_window(abs, lambda key, _: [key * k], 1),
        lambda k: Dataset.from_sequence(Multiples(k)),
        lambda k: Dataset.from_iterable(x * k for x in range(3)),
    ],
)
@may_refill
async def test_a_version_stands_for_the_users_code(stored, build):
    assert await stored(build(2), version="a") == [0, 2, 4]
    assert await stored(build(3), version="a") == [0, 2, 4]
    assert await stored(build(3), version="b") == [0, 3, 6]


@may_refill
async def test_arguments_data_and_files_still_count_under_a_version(stored, tmp_path):
    for k in (1, 2):
        assert await stored(Dataset.range(k), version=1) == list(range(k))
    for k in (1, 2):
        assert await stored(Dataset.from_iterable([k]), version=1) == [k]
    for k in (1, 2):
        (batch,) = await stored(Dataset.from_tensors([0]).padded_batch(1, [2], k), version=1)
        assert batch.tolist() == [[0, k]]
    for text in ("a", "b"):
        (tmp_path / "input").write_text(text)
        assert await stored(read_lines(tmp_path / "input"), version=1) == [text]


@may_refill
async def test_a_new_version_reaches_a_later_cache(stored, tmp_path):
    for text in ("a", "b"):
        (tmp_path / "unseen").write_text(text)
        read = Dataset.from_tensors(tmp_path / "unseen").map(lambda path: path.read_text())
        assert await stored(read.snapshot(tmp_path / "first", version=text)) == [text]


def test_a_version_is_text_or_an_integer(tmp_path):
    with pytest.raises(TypeError, match="version must be a string or an integer, got 1.5"):
        Dataset.range(3).snapshot(tmp_path, version=1.5)
