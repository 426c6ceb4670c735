"""cloudpickle, also for functions whose annotations or imports Python has put off."""

import io
import sys
from types import FunctionType
from typing import Any

import cloudpickle

if sys.version_info < (3, 14):
    dumps = cloudpickle.dumps
else:
    from annotationlib import Format, ForwardRef, get_annotations

    from aiodata.codec.lazy_imports import import_for

    def dumps(value: Any, **settings: Any) -> bytes:
        _Pickler(output := io.BytesIO(), **settings).dump(value)
        return output.getvalue()

    class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if type(value) is ForwardRef:  # A dataclass's field would bring all its globals along.
                return ForwardRef, (value.__forward_arg__,)
            if type(value) is not FunctionType:
                return super().reducer_override(value)
            try:
                if super().reducer_override(value) is NotImplemented:
                    return NotImplemented  # It goes by name.
            except Exception:  # An annotation names what only a type checker knows.
                value = _annotated_with_text(value)
            import_for(value.__code__, value.__globals__)
            return super().reducer_override(value)

    def _annotated_with_text(fn: FunctionType) -> FunctionType:
        copy = FunctionType(
            fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
        )
        for name in ("__kwdefaults__", "__qualname__", "__module__", "__doc__", "__dict__"):
            setattr(copy, name, getattr(fn, name))
        copy.__annotations__ = get_annotations(fn, format=Format.STRING)
        return copy
