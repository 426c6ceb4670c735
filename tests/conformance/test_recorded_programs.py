"""Programs whose results were recorded from TensorFlow 2.22."""

import json
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import aiodata
from aiodata import Dataset, OptimizationOptions, Options

pytestmark = pytest.mark.filterwarnings("ignore::aiodata.AiodataWarning")

CASES = list(
    map(json.loads, (Path(__file__).parents[1] / "data/cases.jsonl").read_text().splitlines())
)
RULES = [name for name in OptimizationOptions.__annotations__ if not name.startswith("apply")]
OPTIONS = {
    "default": OptimizationOptions(),
    "all on": OptimizationOptions(**dict.fromkeys(RULES, True)),
    "all off": OptimizationOptions(apply_default_optimizations=False),
}
FUNCTIONS = {
    "identity": lambda x: x,
    "add1": lambda x: x + 1,
    "double": lambda x: x * 2,
    "square": lambda x: x * x,
    "mod3": lambda x: x % 3,
    "to_int": int,
    "is_even": lambda x: x % 2 == 0,
    "lt_7": lambda x: x < 7,
    "vec_of_x": lambda x: np.full(x, x),
    "length": len,
    "sum_pair": lambda a, b: a + b,
    "range_of_x": Dataset.range,
    "repeat_x_times": lambda x: Dataset.from_tensors(x).repeat(x),
    "read_lines": aiodata.read_lines,
    "running_sum": lambda state, x: (state + x, state + x),
}


def decoded(value):
    if isinstance(value, dict):
        ((kind, inside),) = value.items()
        if kind == "tuple":
            return tuple(map(decoded, inside))
        return {key: decoded(item) for key, item in inside.items()}
    return value if np.array(value).dtype.kind == "U" else np.array(value, np.int64)


async def encoded(value):
    if isinstance(value, Dataset):
        return await encoded(await value.to_list())
    if isinstance(value, tuple):
        return {"tuple": await encoded(list(value))}
    if isinstance(value, dict):
        return {"dict": {key: await encoded(item) for key, item in value.items()}}
    if isinstance(value, list):
        return [await encoded(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


class Builder:
    def __init__(self, folder, mark):
        self.folders = (folder / str(number) for number in count())
        self.mark = mark

    def argument(self, name, value):
        if name == "predicate" or name.endswith("_func"):
            return self.mark(FUNCTIONS[value])
        if name == "other":
            return self.build(value)
        if name == "datasets":
            return [self.build(program) for program in value]
        return aiodata.SHARD_HINT if value == "SHARD_HINT" else value

    def source(self, op, kwargs):
        if op == "range":
            return Dataset.range(*kwargs["args"])
        if op == "from_tensor_slices":
            return Dataset.from_tensor_slices(decoded(kwargs["tensors"]))
        folder = next(self.folders)
        folder.mkdir()
        paths = [folder / f"f{number:02}.txt" for number in range(len(kwargs["files"]))]
        for path, lines in zip(paths, kwargs["files"], strict=True):
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return (
            aiodata.read_lines(paths)
            if op == "text_lines"
            else Dataset.list_files(folder / "f*.txt")
        )

    def build(self, program):
        dataset = self.source(*program[0])
        for op, given in program[1:]:
            kwargs = {name: self.argument(name, value) for name, value in given.items()}
            if op == "zip":
                dataset = Dataset.zip((dataset, kwargs["other"]))
            elif op == "concatenate":
                dataset = dataset.concatenate(kwargs["other"])
            elif op == "choose_from_datasets":
                dataset = Dataset.choose_from_datasets(choice_dataset=dataset, **kwargs)
            elif op == "group_by_window":
                reduce = lambda _, window, size=kwargs["window_size"]: window.batch(size)
                dataset = dataset.group_by_window(reduce_func=reduce, **kwargs)
            elif op == "auto_shard":
                options = Options()
                options.distribute.auto_shard_policy = kwargs.pop("policy")
                dataset = dataset.auto_shard(**kwargs).with_options(options)
            else:
                dataset = getattr(dataset, op)(**kwargs)
        return dataset


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
async def test_gives_what_tensorflow_gave(case, tmp_path):
    for setting, optimization in OPTIONS.items():
        (folder := tmp_path / setting).mkdir()
        builder = Builder(folder, aiodata.stateless if setting == "all on" else lambda fn: fn)
        elements, error = [], None
        try:
            dataset = builder.build(case["program"]).with_options(
                Options(optimization=optimization)
            )
            async for element in dataset:
                elements.append(await encoded(element))
        except (ValueError, FileNotFoundError, aiodata.AiodataError) as raised:
            error = raised
        assert (elements, error is not None) == (case["expect"], "error" in case), (setting, error)
        if error is None:
            unknown = case["cardinality"] == aiodata.UNKNOWN
            assert dataset.cardinality() in (len(elements), *[aiodata.UNKNOWN] * unknown)
