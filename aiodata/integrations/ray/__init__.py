"""Runs a map, or a whole pipeline, on a Ray cluster. Call `ray.init()` first."""

from aiodata.engine.executors.ray.executor import RayExecutor
from aiodata.integrations.ray.distributing import distribute

__all__ = ["RayExecutor", "distribute"]
