"""Keeps the digests of our own code as the first release made them, wherever that code lives now.

`released.json` is frozen. tests/compat shows when a change needs an edit there, such as the new
name of a closure.

- `digests`: the digest of each class and function that a pipeline can hold, by qualified name.
- `closures`: the released `module:name` of each closure, by its present qualified name.
- `fields`: the fields that every digest includes, by the kind of a node or the name of a dataclass.
"""

import dataclasses
import json
from importlib.resources import files
from typing import Any

_TABLE = json.loads(files(__package__).joinpath("released.json").read_bytes())
DIGESTS = {name: bytes.fromhex(digest) for name, digest in _TABLE["digests"].items()}


def closure_name(qualified_name: str) -> tuple[str, str]:
    """The module and the name that stand for a closure of ours."""
    module, name = _TABLE["closures"].get(qualified_name, f"aiodata:{qualified_name}").split(":")
    return module, name


def deciding_fields(owner: str, instance: Any) -> dict[str, Any]:
    """The fields of a dataclass that affect results. A newer one counts once it is set."""
    fields = {
        field.name: field
        for field in dataclasses.fields(instance)
        if field.metadata.get("affects_results", True)
    }
    released = [name for name in _TABLE["fields"].get(owner, "").split() if name in fields]
    found = {name: getattr(instance, name) for name in released}
    for name in sorted(fields.keys() - found.keys()):
        value, make_default = getattr(instance, name), fields[name].default_factory
        default = fields[name].default if make_default is dataclasses.MISSING else make_default()
        if type(value) is not type(default) or value != default:
            found[name] = (name, value)  # A class with slots is digested without the keys.
    return found
