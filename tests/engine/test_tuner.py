from itertools import count

import pytest

from aiodata.engine.calls.concurrency import CallTuner


def settle(monkeypatch, latency, *, wanted=True, rounds=200, **settings):
    """The calls chosen in each round, for a service whose latency depends on them."""
    clock = count()
    monkeypatch.setattr("aiodata.engine.calls.concurrency.perf_counter", lambda: next(clock))
    tuner, chosen = CallTuner(8, **settings), []
    for _ in range(rounds):
        for _ in range(max(tuner.calls, 16)):
            tuner.record(next(clock), latency(tuner.calls))
        tuner.adjust(most=256, wanted=wanted)
        chosen.append(tuner.calls)
    return chosen


def test_waiting_calls_double_every_round(monkeypatch):
    chosen = settle(monkeypatch, lambda _: 0.005)
    assert chosen[:5] == [16, 32, 64, 128, 256]
    assert chosen.count(256) > 180


@pytest.mark.parametrize("servers", [1, 2, 32])
def test_it_backs_off_when_more_calls_only_raise_latency(monkeypatch, servers):
    chosen = settle(monkeypatch, lambda calls: 0.005 * max(1, calls / servers))
    assert chosen[100:].count(servers) > 90


def test_it_does_not_grow_for_a_slow_consumer(monkeypatch):
    assert max(settle(monkeypatch, lambda _: 0.005, wanted=False)) == 8


def test_threads_that_share_the_gil_are_given_up_in_the_first_rounds(monkeypatch):
    chosen = settle(monkeypatch, lambda calls: 0.002 * calls * (1 + calls / 8), try_fewer=True)
    assert chosen[:3] == [4, 2, 1] and chosen.count(1) > 180
