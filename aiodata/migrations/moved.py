"""Finds our own classes and functions by name alone: stored data names their module of the time."""

import importlib
import io
import pickle
from typing import Any

_PACKAGE = "aiodata"
# Importing these needs an extra, and their public names have not moved.
_OPTIONAL = ("cli", "integrations", "testing", "__main__")


def is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] == _PACKAGE


def present_module(module: str, name: str) -> str:
    """The module that holds our top-level `name` now. Other names keep the module they have."""
    if not is_ours(module):
        return module
    package = importlib.import_module(_PACKAGE)
    if name in package.__all__ and not module.startswith(f"{_PACKAGE}.integrations"):
        return str(getattr(package, name).__module__)
    try:
        if name in vars(importlib.import_module(module)):
            return module
    except ModuleNotFoundError as error:
        if not is_ours(error.name):
            raise
    homes = _homes(package, name)
    if len(homes) > 1:  # Of several with one name, it is the one whose file has the old name.
        homes = [home for home in homes if home.split(".")[-1] == module.split(".")[-1]]
    if len(homes) != 1:
        raise ValueError(f"the data holds a {module}.{name}, which this aiodata no longer has")
    return homes[0]


def _homes(package: Any, name: str) -> list[str]:
    import pkgutil

    homes = []
    for _, part, is_package in pkgutil.iter_modules(package.__path__):
        if part not in _OPTIONAL:
            try:
                module = importlib.import_module(f"{package.__name__}.{part}")
            except ImportError:  # It needs an extra that is not installed.
                continue
            if getattr(vars(module).get(name), "__module__", None) == module.__name__:
                homes.append(module.__name__)
            homes += _homes(module, name) if is_package else ()
    return homes


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(present_module(module, name.partition(".")[0]), name)


def unpickle(data: bytes | memoryview) -> Any:
    """The data may name our own classes and functions by an earlier module."""
    return _Unpickler(io.BytesIO(data)).load()
