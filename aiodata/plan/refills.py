"""Copies the outputs of a function of the user's that refills one buffer for all of them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from aiodata.elements.copies import own_copy
from aiodata.elements.structure import IMMUTABLE, children_of, is_tensor_type, kind_of
from aiodata.errors import AiodataError
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.batch import Batch

_COMPARED_OUTPUTS = 3  # enough to see two buffers that take turns
_HOLDS_SEVERAL = Trait.CONCURRENT | Trait.SHUFFLES | Trait.GROUPS_BY_KEY
_COPIED_OUTPUTS = 16  # a buffer that stays the same for so long is taken for a constant
_DEEPEST = 3
_MOST_FIELDS = 32
_SAMPLED_ITEMS = 256


class Refills:
    """Outputs are read one at a time for as long as it `is_watching`."""

    def __init__(self, keeper: Node | None) -> None:
        self.is_watching = True
        self.keeper = keeper  # a later stage that holds several outputs at once
        self._seen = 0
        self._refills = False
        self._earlier: list[Any] = []  # the buffers in the first outputs
        self._shared: list[tuple[Any, object]] = []  # those that came again, and what they held

    def passed(self, output: Any) -> Any:
        """What to pass on for the next output. A refill shows only once it has happened, so the
        first outputs are copied just in case."""
        self._seen += 1
        if self._shared:
            self._refills = any(_contents(buffer) != was for buffer, was in self._shared)
            if self._refills and self._seen > _COPIED_OUTPUTS and self.keeper:
                raise AiodataError(
                    f"it has changed an object that its earlier outputs share, while "
                    f"'{self.keeper.label}' may still hold those. Give a copy each time"
                )
            if self._refills:
                self._shared = []
        elif not self._refills:
            self._compare(list(_buffers(output, _DEEPEST)))
        copies = self._refills or (self.is_watching and self._seen <= _COPIED_OUTPUTS)
        return own_copy(output) if copies and self.keeper else output

    def _compare(self, buffers: list[Any]) -> None:
        places = set(map(_place, self._earlier))
        self._shared = [(new, _contents(new)) for new in buffers if _place(new) in places]
        self._earlier += buffers
        if self._shared or not buffers or self._seen == _COMPARED_OUTPUTS:
            self.is_watching, self._earlier = bool(self._shared), []


def keeper_of_inputs(node: Node, keeper_of_outputs: Node | None) -> Node | None:
    """The stage, this one or a later one, that holds several of this node's inputs at once."""
    if isinstance(node, Batch) or node.has(_HOLDS_SEVERAL):
        return node
    return keeper_of_outputs if node.has(Trait.SELECTS) else None


def _buffers(value: Any, depth: int) -> Iterator[Any]:
    """The parts of an output that can be changed in place."""
    cls: type = type(value)
    if cls in IMMUTABLE:
        return
    if isinstance(value, np.ndarray | set | bytearray | memoryview) or is_tensor_type(cls):
        yield value
    else:
        kind = kind_of(cls)
        if isinstance(value, list | dict) or kind == "dataclass":
            yield value
        if depth and (cls is list or kind != "leaf"):
            parts = value if cls is list else children_of(value, kind)
            for part in islice(parts, _MOST_FIELDS if cls is not list else 2):
                yield from _buffers(part, depth - 1)


def _place(buffer: Any) -> tuple[str, int]:
    """What two buffers have in common if they are one, or views from the start of one."""
    if isinstance(buffer, np.ndarray) and buffer.size:
        return "array", buffer.__array_interface__["data"][0]
    if isinstance(buffer, memoryview) and isinstance(base := _base(buffer), bytearray | np.ndarray):
        return "view", id(base)
    if is_tensor_type(type(buffer)) and _is_dense(buffer) and buffer.data_ptr():
        return "tensor", buffer.data_ptr()
    return "object", id(buffer)


def _base(view: memoryview) -> object:
    try:
        return view.obj
    except ValueError:  # it has been released
        return None


def _is_dense(tensor: Any) -> bool:
    return str(tensor.layout) == "torch.strided" and not tensor.is_nested


def _contents(buffer: Any) -> object:
    """A sample of what it holds, which can be compared without running any code of the user's."""
    if is_tensor_type(type(buffer)):
        return buffer._version if not buffer.is_inference() else None
    if isinstance(buffer, np.ndarray):
        return buffer.flat[:: buffer.size // _SAMPLED_ITEMS or 1].tobytes()
    if isinstance(buffer, memoryview) and _base(buffer) is None:
        return None
    if isinstance(buffer, bytearray | memoryview):
        return bytes(buffer[:_SAMPLED_ITEMS]) if buffer else b""
    is_flat = isinstance(buffer, list | set)
    parts = buffer if is_flat else children_of(buffer, kind_of(buffer.__class__))
    return [hash(x) if type(x) in IMMUTABLE else id(x) for x in islice(parts, _SAMPLED_ITEMS)]
