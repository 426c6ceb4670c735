"""Describes the public names, signatures and command-line flags of the aiodata that is imported."""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import sys

LIGHT_MODULES = [
    "aiodata",
    "aiodata.cli",
    "aiodata.testing",
    "aiodata.integrations.otel",
    "aiodata.integrations.redis",
]
HEAVY_MODULES = ["aiodata.integrations.torch", "aiodata.integrations.ray"]

_PROTOCOLS = re.compile(r"__(a?(iter|next|enter|exit)|len|call)__")
_MADE_BY_US = {"Dataset", "DatasetIterator", "SyncDatasetIterator", "Lockstep", "SyncLockstep"}
# What the engine calls on an executor. The release's manual names none of these.
_INTERNAL = {"dedicated", "lease", "most_workers", "parcel"}


def of_modules(names):
    """Maps each public dotted name to its parameters, its value, or None if it only must exist."""
    found = {}
    for module in map(importlib.import_module, names):
        for name in module.__all__:
            found |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    return found


def _describe(path, value):
    if inspect.isroutine(value):
        return {path: _parameters(value)}
    if not isinstance(value, type):
        return {path: repr(value) if isinstance(value, int) else None}
    made_by_users = value.__name__ not in _MADE_BY_US and inspect.isfunction(value.__init__)
    found = {path: _parameters(value) if made_by_users else None}
    for base in value.__mro__:
        if issubclass(base, BaseException):
            found[f"{path} is a {base.__name__}"] = None
        for name in vars(base) if base.__module__.startswith("aiodata") else ():
            if (name[0] != "_" and name not in _INTERNAL) or _PROTOCOLS.fullmatch(name):
                found |= _describe(f"{path}.{name}", getattr(value, name))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name[0] != "_"]
        found |= {f"{path}.{name}": None for name in names}
    if value.__name__.endswith("Options"):
        options = value()
        names = [name for name in dir(options) if name[0] != "_" and not hasattr(value, name)]
        found |= {f"{path}.{name}": repr(getattr(options, name)) for name in names}
    return found


def _parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def of_commands():
    """Maps each command's flags, their choices and its positional arguments to their form."""
    from aiodata.cli.parser import make_parser

    found = {}

    def visit(command, parser):
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for name, subparser in action.choices.items():
                    visit(f"{command} {name}", subparser)
                continue
            for flag in action.option_strings or [action.metavar]:
                found[f"{command} {flag}"] = f"nargs={action.nargs}, required={action.required}"
                found.update(
                    {f"{command} {flag} {choice}": None for choice in action.choices or ()}
                )

    visit("aiodata", make_parser())
    return found


def breaks(old, new):
    """Every way in which a program written against `old` could fail on `new`."""
    for path, before in old.items():
        if path not in new:
            yield f"{path} is gone"
        elif isinstance(before, list) and isinstance(new[path], list):
            yield from (f"{path}: {problem}" for problem in _call_breaks(before, new[path]))
        elif before is not None and before != new[path]:
            yield f"{path} was {before}, and is {new[path]}"


def _call_breaks(old, new):
    kinds = {kind for _, kind, _ in new}
    by_position = [p for p in new if p[1].startswith("POSITIONAL")]
    by_name = {p[0]: p for p in new if p[1] in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")}
    matched = []
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"*{name} is gone"
            continue
        at_position = next(iter(by_position[position:]), None)
        now = at_position if kind == "POSITIONAL_ONLY" else by_name.get(name)
        matched.append(now)
        if kind.startswith("POSITIONAL") and now is not at_position:
            yield f"{name} has moved"
        elif now is None and (kind != "KEYWORD_ONLY" or "VAR_KEYWORD" not in kinds):
            yield f"{name} is gone"
        elif now is not None and default not in (None, now[2]):
            yield f"the default of {name} was {default}, and is {now[2]}"
    for now in new:
        if now not in matched and now[2] is None and not now[1].startswith("VAR_"):
            yield f"{now[0]} is new, and has no default"


if __name__ == "__main__":
    print(json.dumps(of_modules(sys.argv[1:])))
