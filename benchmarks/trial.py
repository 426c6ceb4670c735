"""One run of one entrant, in a process of its own.

To profile an entrant: python -m benchmarks.trial GROUP ROW ENTRANT SIZE /dev/stdout
"""

import inspect
import json
import resource
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.row import rows_of


class Trial:
    def __init__(self, size: int):
        self.size = size
        self.figures: dict[str, float] = {}

    @contextmanager
    def timed(self):
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.record(seconds=seconds, rate=self.size / seconds)

    def record(self, **figures: float):
        self.figures.update(figures)


def peak_mib() -> float:
    if sys.platform == "linux":  # There getrusage starts from the parent's peak.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main(group, row, entrant, size, result_path):
    trial = Trial(int(size))
    answer = rows_of(group)[row].entrants[entrant].run(trial)
    if inspect.iscoroutine(answer):
        import anyio
        import uvloop

        # anyio imports its back end on first use, and imports are left out of every timing.
        anyio.run(anyio.sleep, 0)
        answer = uvloop.run(answer)
    trial.record(peak_mib=peak_mib())
    Path(result_path).write_text(json.dumps({"answer": answer, "figures": trial.figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
