"""Python 3.15's `lazy import` leaves a placeholder in the globals until code first uses it."""

import sys
import types
from contextlib import suppress
from typing import Any

from aiodata.codec.code_names import names_in

_PLACEHOLDER = getattr(types, "LazyImportType", None)


def import_for(code: types.CodeType, namespace: dict[str, Any]) -> None:
    """Does the lazy imports that running the code could do, so that its globals can be read."""
    if _PLACEHOLDER is None:
        return
    names = names_in(code)
    reached = [_resolved(namespace, name) for name in names.read]
    visited = set()
    while reached:
        module = reached.pop()
        if isinstance(module, types.ModuleType) and module not in visited:
            visited.add(module)
            for name in names.attributes:
                # After `lazy import a.b`, the module a has not even a placeholder for b.
                if _is_pending(f"{module.__name__}.{name}"):
                    with suppress(ImportError):
                        getattr(module, name, None)
                reached.append(_resolved(vars(module), name))


def _is_pending(module_name: str) -> bool:
    pending = list(getattr(sys, "lazy_modules", ()))
    return any(f"{name}.".startswith(f"{module_name}.") for name in pending)


def _resolved(namespace: dict[str, Any], name: str) -> Any:
    value: Any = namespace.get(name)
    if type(value) is _PLACEHOLDER:
        with suppress(ImportError):  # It may be optional, in a branch that never runs.
            value = namespace[name] = value.resolve()
    return value
