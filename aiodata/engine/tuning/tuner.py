"""Chooses the number of parallel calls from their measured latency."""

from time import perf_counter

_WORTH_DOUBLING = 1.15  # twice the calls must give this much more throughput
_SAFE_HALVING = 0.92  # half the calls must keep this much
_LONGEST_REST = 256  # rounds between probes


class CallTuner:
    """Probes by doubling and halving, and keeps a change only if it paid.

    With every call busy, throughput is calls / latency. So a round of measurements at each
    level tells waiting calls (latency stays) from a saturated resource (latency grows instead).
    """

    def __init__(self, calls: int) -> None:
        self.calls = calls
        self._before: tuple[int, float] | None = None  # calls and throughput before a probe
        self._rest = 0
        self._next_rest = 4
        self._try_fewer = False
        self._begin_round()

    @property
    def is_resting(self) -> bool:
        return self._rest > 0

    def _begin_round(self) -> None:
        self._since = perf_counter()
        self._count = 0
        self._seconds = 0.0
        self._wanted = False

    def record(self, started: float, seconds: float) -> None:
        if started >= self._since:
            self._count += 1
            self._seconds += seconds

    def adjust(self, *, most: int, wanted: bool) -> None:
        """`wanted`: the reader has had to wait while there was more work than calls."""
        self._wanted = self._wanted or wanted
        self.calls = min(self.calls, most)
        elapsed = perf_counter() - self._since
        if self._count < max(self.calls, 16 if elapsed < 0.1 else 2) or elapsed < 0.002:
            return
        throughput = self.calls * self._count / max(self._seconds, 1e-9)
        if self._before is not None:
            self._judge(*self._before, throughput)
        if self._rest:
            self._rest -= 1
        else:
            self._probe(throughput, most)
        self._begin_round()

    def _judge(self, calls: int, throughput_before: float, throughput: float) -> None:
        self._before = None
        grew = self.calls > calls
        if throughput >= throughput_before * (_WORTH_DOUBLING if grew else _SAFE_HALVING):
            self._try_fewer = not grew
            if grew:
                self._next_rest = 4
        else:
            self.calls = calls
            self._try_fewer = grew
            self._pause()

    def _probe(self, throughput: float, most: int) -> None:
        if self._try_fewer and self.calls > 1:
            self._before, self.calls = (self.calls, throughput), self.calls // 2
        elif self._wanted and self.calls < most and not self._try_fewer:
            self._before, self.calls = (self.calls, throughput), min(2 * self.calls, most)
        else:
            self._try_fewer = not self._try_fewer and self.calls >= most
            self._pause()

    def _pause(self) -> None:
        self._rest = self._next_rest * (8 if self._try_fewer else 1)
        self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
