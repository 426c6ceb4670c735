"""The limits within which AUTOTUNE works."""

from functools import cached_property

from aiodata.engine.stats.meter import Meter
from aiodata.options import AutotuneOptions
from aiodata.plan.launcher import local_ranks
from aiodata.workers.cores import machine_memory, usable_cores

_OF_MEMORY = 4  # by default, the buffers of all ranks take at most this part
_FIRST_CAPACITY = 2
MOST_ELEMENTS = 256  # more saves few hand-offs, and keeps the garbage collector busy


class Budget:
    """Shares `ram_budget` and `cpu_budget` equally among the stages that leave sizes open."""

    def __init__(self, options: AutotuneOptions) -> None:
        self.tuning = options.enabled
        self.buffers: set[object] = set()
        self.core_users: set[object] = set()
        self.has_own_loop = False  # nobody minds if a call blocks it, as in a worker
        self._options = options

    @cached_property
    def _ranks(self) -> int:
        """They share this machine."""
        return local_ranks()

    @cached_property
    def bytes(self) -> int:
        if self._options._chosen("ram_budget") is not None:
            return self._options.ram_budget
        return min(self._options.ram_budget, machine_memory() // (_OF_MEMORY * self._ranks))

    def cores(self) -> int:
        """How many threads or processes one tuned stage may use."""
        cores = self._options.cpu_budget or usable_cores(self._ranks)
        return cores // (len(self.core_users) or 1) or 1

    def elements(self, element_bytes: int) -> int:
        """How many elements of this size one buffer may hold: one, while the size is unknown."""
        if not element_bytes:
            return 1
        return self.bytes // (element_bytes * (len(self.buffers) or 1)) or 1


class TunedCapacity:
    """A buffer size that doubles when it held the writer back and the reader then found nothing."""

    def __init__(self, budget: Budget, meter: Meter) -> None:
        self._budget = budget
        self._meter = meter
        self._size: int = meter.settings.get("buffer_size", _FIRST_CAPACITY)  # from an earlier pass
        budget.buffers.add(self)

    def __call__(self) -> int:
        return min(self._size, self._budget.elements(self._meter.element_bytes))

    def grow(self) -> None:
        if self._budget.tuning and self() == self._size:
            self._size = min(2 * self._size, MOST_ELEMENTS)
        self._meter.settings["buffer_size"] = self._size

    def release(self) -> None:
        self._budget.buffers.discard(self)
