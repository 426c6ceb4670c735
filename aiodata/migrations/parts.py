"""The manifest of a rolling writer."""

from collections.abc import Callable
from typing import Any


def from_version_1(manifest: dict[str, Any], encode_state: Callable[..., bytes]) -> dict[str, Any]:
    """That version has the fields of the sink's state among its own."""
    state = {name: manifest.pop(name) for name in ("live", "checkpoint", "finished")}
    return {**manifest, "state": encode_state(**state)}
