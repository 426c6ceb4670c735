"""Finds out whether a function of the user's refills one buffer for all its outputs."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from aiodata.elements.structure import IMMUTABLE, children_of, is_tensor_type, kind_of
from aiodata.plan.node import Node, Trait
from aiodata.plan.nodes.batch import Batch

_COMPARED_OUTPUTS = 3  # enough to see two buffers that take turns
_HOLDS_SEVERAL = Trait.CONCURRENT | Trait.SHUFFLES | Trait.GROUPS_BY_KEY
_WATCHED_OUTPUTS = 16
_DEEPEST = 3
_MOST_FIELDS = 32
_SAMPLED_ITEMS = 256


class ReuseCheck:
    """Outputs are read one at a time for as long as `is_possible`, so a map can copy each."""

    def __init__(self) -> None:
        self.is_possible = True
        self._seen = 0
        self._earlier: list[Any] = []  # the buffers in the first outputs
        self._shared: list[tuple[Any, object]] = []  # those that came again, and what they held

    def shows_a_refill(self, output: Any) -> bool:
        """Looks at the next output. True, once, if a buffer of an earlier one has changed."""
        self._seen += 1
        if self._seen > _WATCHED_OUTPUTS:
            return False
        if self._shared:
            refilled = any(_contents(buffer) != was for buffer, was in self._shared)
            if refilled or self._seen == _WATCHED_OUTPUTS:
                self._seen, self._shared = _WATCHED_OUTPUTS, []
            return refilled
        buffers = list(_buffers(output, _DEEPEST))
        places = set(map(_place, self._earlier))
        shared = [new for new in buffers if _place(new) in places]
        self._shared = [(buffer, _contents(buffer)) for buffer in shared]
        self._earlier += buffers
        if shared or not buffers or self._seen == _COMPARED_OUTPUTS:
            self.is_possible, self._earlier = bool(shared), []
        return False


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
