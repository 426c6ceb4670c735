"""Finds our own classes and functions by name alone: stored data names their module of the time."""

import dataclasses
import importlib
import io
import pickle
from typing import Any

_PACKAGE = "aiodata"
# Importing these needs an extra, so a search enters only the one that the name came from.
_OPTIONAL = ("cli", "integrations", "testing", "__main__")
# Public classes have taken the names of these nodes.
_RENAMED = {
    ("aiodata.stages.window", "Window"): "SlidingWindows",
    ("aiodata.operators.window", "Window"): "SlidingWindows",
    ("aiodata.stages.passing", "RateLimit"): "Throttle",
}


def is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] == _PACKAGE


def present_module(module: str, name: str) -> str:
    """The module that holds our top-level `name` now. Other names keep the module they have."""
    if not is_ours(module):
        return module
    try:
        if name in vars(importlib.import_module(module)):
            return module
    except ModuleNotFoundError as error:
        if not is_ours(error.name):
            raise
    package, parts = importlib.import_module(_PACKAGE), module.split(".")
    if parts[1:2] == ["integrations"]:
        integrations = importlib.import_module(f"{_PACKAGE}.integrations")
        homes = _homes(integrations, name, parts[2]) or _homes(package, name)
    elif name in package.__all__:
        return str(getattr(package, name).__module__)
    else:
        homes = _homes(package, name)
    # Of several with one name, it is the one whose path is most like the old one.
    likeness = [len(set(parts) & set(home.split("."))) for home in homes]
    if not homes or likeness.count(max(likeness)) > 1:
        raise ValueError(f"the data holds a {module}.{name}, which this aiodata no longer has")
    return homes[likeness.index(max(likeness))]


def _homes(package: Any, name: str, prefix: str = "") -> list[str]:
    import pkgutil

    homes = []
    for _, part, is_package in pkgutil.iter_modules(package.__path__):
        if part.startswith(prefix) and part not in _OPTIONAL:
            try:
                module = importlib.import_module(f"{package.__name__}.{part}")
            except ImportError:  # It needs an extra that is not installed.
                continue
            if getattr(vars(module).get(name), "__module__", None) == module.__name__:
                homes.append(module.__name__)
            homes += _homes(module, name) if is_package else ()
    return homes


def gained_fields(cls: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The defaults of the fields that a dataclass of ours has gained since it was stored."""
    gained = {}
    for field in dataclasses.fields(cls) if is_ours(cls.__module__) else ():
        if field.name in stored:
            continue
        if field.default_factory is not dataclasses.MISSING:
            gained[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            gained[field.name] = field.default
    return gained


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes | memoryview) -> None:
        super().__init__(io.BytesIO(data))
        self.moved_dataclasses: set[Any] = set()

    def find_class(self, module: str, name: str) -> Any:
        name = _RENAMED.get((module, name), name)
        home = present_module(module, name.partition(".")[0])
        found = super().find_class(home, name)
        if home != module and dataclasses.is_dataclass(found):
            self.moved_dataclasses.add(found)
        return found


def unpickle(data: bytes | memoryview) -> Any:
    """The data may hold our own classes and functions as an earlier release had them."""
    unpickler = _Unpickler(data)
    value = unpickler.load()
    # Pickle has no hook for an instance, but its memo holds them all. Going through that takes
    # longer than loading does, so it is done only for classes that show their age by having moved.
    moved = unpickler.moved_dataclasses
    for each in unpickler.memo.copy().values() if moved else ():
        if type(each) in moved and (state := getattr(each, "__dict__", None)):
            if type(each).__name__ == "Throttle" and "per" in state:
                limit = importlib.import_module(_PACKAGE).RateLimit
                state.update(limit=limit(state.pop("count"), state.pop("per")), shared=False)
            state.update(gained_fields(type(each), state))
    return value
