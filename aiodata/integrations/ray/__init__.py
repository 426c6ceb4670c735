"""Runs a map, or a whole pipeline, on a Ray cluster. Call `ray.init()` first."""

from aiodata.engine.calls.pool.ray import RayExecutor
from aiodata.integrations.ray.distributing import distribute

__all__ = ["RayExecutor", "distribute"]
