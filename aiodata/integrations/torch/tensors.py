"""to_torch: arrays become tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from aiodata.dataset import Dataset
from aiodata.elements.structure import map_instances
from aiodata.engine.calls.inline import SequentialStage
from aiodata.engine.core.stage import runs
from aiodata.integrations.torch.device import to_device
from aiodata.plan.calls.functions import Function
from aiodata.plan.node import Trait
from aiodata.plan.nodes.calls import Map

# By kind and size, since NumPy has several names for one type, and torch knows only some.
_SIZES = {"b": (1,), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8, 16)}
_DTYPES = {(kind, size): np.dtype(f"{kind}{size}") for kind in _SIZES for size in _SIZES[kind]}
_USUAL = "?bBhilefd"


class _ToTensors(Map):
    kind = "to_torch"
    stands_alone = has_key_or_resource = True  # it shares memory, so threads would only slow it

    def traits(self) -> Trait:
        return super().traits() | Trait.SELECTS  # whoever keeps a tensor keeps the array


@runs(_ToTensors)
class _ToTensorsStage(SequentialStage):
    gives_users_objects = False


def to_torch(
    device: torch.device | str | int | None = None, *, name: str | None = None
) -> Callable[[Dataset[Any]], Dataset[Any]]:
    """For `Dataset.apply`: NumPy values become tensors that share their memory.

    With a `device`, a thread moves them there, two elements or 2 MiB ahead of the reader;
    for CUDA from pinned memory, on a stream of its own. A large batch needs no copy on the host
    if it comes straight from `batch` or from a worker process.

    >>> list(Dataset.range(4).batch(2).apply(to_torch()))
    [tensor([0, 1]), tensor([2, 3])]
    """
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int | None):
        raise TypeError(
            f"device must be a torch.device, its name or None, got {device!r}; "
            "the call is ds.apply(to_torch())"
        )
    try:
        target = None if device is None else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must name a torch device, got {device!r}: {error}") from error

    def apply(ds: Dataset[Any]) -> Dataset[Any]:
        convert = Function(given=_as_tensors, call=_as_tensors, stateless=True)
        tensors = _ToTensors(inputs=(ds._node,), fn=convert, name=name)
        return Dataset(tensors if target is None else to_device(tensors, target))

    return apply


def _as_tensors(element: Any) -> Any:
    return map_instances((np.ndarray, np.generic), _as_tensor, element)


def _as_tensor(leaf: Any) -> Any:
    if (
        type(leaf) is np.ndarray
        and leaf.flags.carray
        and leaf.dtype.char in _USUAL
        and leaf.dtype.isnative
    ):
        return torch.from_numpy(leaf)
    if hasattr(leaf, "mask"):  # a tensor would lose a masked array's mask
        return leaf
    array = np.asarray(leaf)
    if array.dtype.type.__module__ == "ml_dtypes":
        return _from_ml_dtype(leaf)
    if (dtype := _DTYPES.get((array.dtype.kind, array.dtype.itemsize))) is None:
        return leaf
    shareable = (
        array.flags.writeable
        and array.flags.aligned
        and array.dtype.isnative
        and all(stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides)
    )
    return torch.from_numpy((array if shareable else array.astype(dtype, order="C")).view(dtype))


def _from_ml_dtype(leaf: Any) -> Any:
    """bfloat16 and the 8-bit floats, which have the same names and bits in torch."""
    name = leaf.dtype.name
    if not name.startswith(("bfloat16", "float8")) or (dtype := vars(torch).get(name)) is None:
        return leaf
    return _as_tensor(np.asarray(leaf).view(f"i{leaf.dtype.itemsize}")).view(dtype)
