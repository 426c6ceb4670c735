"""Runs a map, or a whole pipeline, on a Ray cluster. Call `ray.init()` first."""

from aiodata.integrations.ray.distributing import distribute
from aiodata.integrations.ray.executor import RayExecutor

__all__ = ["RayExecutor", "distribute"]
