"""Processes on this machine as workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiodata.engine.calls.pool.chunks import answer_calls
from aiodata.engine.calls.pool.sources import Link, WorkerSource
from aiodata.plan.launcher import local_ranks
from aiodata.workers.cores import threads_each
from aiodata.workers.processes import Worker
from aiodata.workers.shipment import Shipment, new_number


@dataclass(frozen=True)
class Processes(WorkerSource):
    def callee(self, steps: Shipment, workers: int) -> Link:
        """One of a pipeline's `workers`, which acts as `answer_calls` says. May block."""
        return self.server(answer_calls, steps, threads_each(workers, local_ranks()))

    def server(self, serve: Callable[..., Any], shipment: Shipment, threads: int) -> Link:
        """A worker that runs `serve(its end of the line, delivery, a number of its own)`."""
        return Worker(serve, shipment, new_number(), threads=threads)

    def __str__(self) -> str:
        return "process"
