"""Says what to write, where Python's own complaint would not, or where it would not complain."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from aiodata.elements.structure import fields_of

_DATASET_NAMES = {
    "as_numpy_iterator": "iterate the dataset itself: its elements are Python and NumPy values",
    "element_spec": "elements may be any Python value; look at one with next(iter(ds))",
    "make_one_shot_iterator": "write `async for x in ds`, or `for x in ds`",
    "ragged_batch": "use padded_batch, or batch(n, collate=list)",
    "sparse_batch": "use padded_batch, or batch(n, collate=list)",
    "checkpoint": "open the dataset, and call checkpoint() on the iterator",
    "stats": "open the dataset, and call stats() on the iterator",
    "drain": "open the dataset, and call drain() on the iterator",
} | {
    f"{verb}_{kind}": f"writers are functions: await aiodata.write_{kind}(ds, basename)"
    for verb in ("write", "to")
    for kind in ("csv", "jsonl", "lines", "parquet", "tfrecord", "webdataset")
}


def no_such_attribute(dataset: object, name: str) -> NoReturn:
    hint = f"; {_DATASET_NAMES[name]}" if name in _DATASET_NAMES else ""
    message = f"{type(dataset).__name__!r} object has no attribute {name!r}{hint}"
    raise AttributeError(message, name=name, obj=dataset)


def guard_combiners(cls: type) -> None:
    """`a.zip(b)` looks like `a.concatenate(b)`, but Python would drop `a` without a word."""
    for name in ("zip", "merge", "choose_from_datasets", "sample_from_datasets", "mix"):
        setattr(cls, name, _Combiner(getattr(cls, name)))


class _Combiner(staticmethod):  # type: ignore[type-arg]
    def __get__(self, dataset: object, owner: type | None = None) -> Callable[..., Any]:
        combine = self.__func__
        if dataset is None:
            return combine

        @functools.wraps(combine)
        def checked(*args: Any, **kwargs: Any) -> Any:
            name = combine.__name__
            given = [x if type(x) is list else [x] for _, x in fields_of((args, kwargs))]
            if any(each is dataset for group in given for each in group):
                return combine(*args, **kwargs)
            if name in ("zip", "merge") and all(isinstance(each, type(dataset)) for each in args):
                return combine(dataset, *args, **kwargs)
            raise TypeError(
                f"ds.{name}(...) would leave out ds; give all the datasets to Dataset.{name}(...)"
            )

        return checked
