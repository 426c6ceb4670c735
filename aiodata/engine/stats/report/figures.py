"""How the table and the page write their figures."""

from aiodata.engine.stats.records import CONSUMER, Figures, StageStats


def duration(seconds: float) -> str:
    if seconds < 0.00005:
        return "0"
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.00995 else 0}f} ms"
    return f"{seconds:,.{2 if seconds < 9.995 else 1}f} s"


def delivered(stats: Figures) -> int:
    """The last stage's outputs. A few may still wait in its buffer."""
    return stats.stages[-1].elements if stats.stages else 0


def rate(stats: Figures) -> str:
    per_second = delivered(stats) / stats.elapsed if stats.elapsed else 0.0
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def consumer_working(stats: Figures) -> float:
    return max(stats.elapsed - stats.consumer_waited, 0.0)


def consumer_limits(stats: Figures) -> bool:
    return stats.bottleneck == CONSUMER and not any(row.is_bottleneck for row in stats.stages)


def remarks(row: StageStats) -> list[str]:
    tuned = [f"{name}={value}" for name, value in row.settings.items()]
    return tuned + [f"{number:,} {event}" for event, number in row.counts.items()]
