"""What `stats()` returns, and its forms as text and as HTML. A plan is drawn in the same way."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

from aiodata.plan.node import Node
from aiodata.plan.text import ShownStage, printable, settings_text, steps_of

CONSUMER = "consumer"


@dataclass(frozen=True)
class StageStats:
    """One stage's figures. Times are seconds; parallel work is divided by the calls allowed."""

    name: str  #: Its `name=`, or a label such as "map(decode)".
    kind: str  #: The transform, such as "map".
    origin: str  #: The line of your code that made it.
    arguments: str  #: As `explain()` shows them.
    notes: tuple[str, ...]  #: What sharding and the optimizer did here.
    inputs: tuple[int, ...]  #: Where the stages that feed this one stand in `Stats.stages`.
    inner: bool  #: Whether it is part of the datasets that a `flat_map` or `interleave` opens.
    elements: int  #: Its outputs so far.
    working: float  #: Time in its own work.
    starved: float  #: Time spent waiting for input.
    blocked: float  #: Time spent waiting for room in its buffer.
    queue_fill: float | None  #: How full its buffer was on average, from 0 to 1; None without one.
    settings: Mapping[str, Any]  #: What `AUTOTUNE` has chosen.
    counts: Mapping[str, int]  #: Events, such as "failed", "retried", "dropped" and "padded".
    is_bottleneck: bool = False  #: Tells the bottleneck from other stages of the same name.
    lag: int | None = None  #: Messages that wait at the broker, if the source knows.


_HEADINGS = ["  stage", "elements", "working", "starved", "blocked", "queue", ""]


@dataclass(frozen=True)
class Stats:
    """The figures of an open or finished pipeline. `str()` gives a table.

    >>> import aiodata
    >>> with aiodata.Dataset.range(10).filter(lambda x: x < 4).batch(2).open_sync() as it:
    ...     batches = list(it)
    >>> [(stage.name, stage.elements) for stage in it.stats().stages]
    [('range', 10), ('filter', 4), ('batch', 2), ('prefetch', 2)]
    """

    stages: tuple[StageStats, ...]  #: A `StageStats` for each stage, sources first.
    bottleneck: str  #: A stage's name, "consumer" or "input"; "unknown" if statistics are off.
    advice: str  #: What to try next.
    warnings: tuple[str, ...]  #: One for each function that has blocked the event loop.
    elapsed: float  #: Seconds that the pipeline has run.
    consumer_waited: float  #: Seconds that your loop has waited for elements.

    def __str__(self) -> str:
        rows = [_HEADINGS]
        for row, indent in zip(self.stages, _indents(self), strict=True):
            name = ("> " if row.is_bottleneck else "  ") + indent + printable(row.name)
            times = map(duration, (row.working, row.starved, row.blocked))
            fill = "" if row.queue_fill is None else f"{row.queue_fill:.0%}"
            rows.append([name, f"{row.elements:,}", *times, fill, ", ".join(remarks(row))])
        limits, seconds = _consumer(self)
        name = ("> " if limits else "  ") + CONSUMER
        rows.append([name, "", *map(duration, seconds.values()), "", "", ""])

        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), rest]).rstrip()
            for name, *numbers, rest in rows
        ]
        count, rate = _throughput(self)
        lines += ["", f"{count} elements in {self.elapsed:,.2f} s, {rate} a second."]
        lines.append(printable(f"Bottleneck: {self.bottleneck}. {self.advice}"))
        lines += [printable(f"Warning: {warning}") for warning in self.warnings]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        count, rate = _throughput(self)
        totals = {
            "elements": count,
            "elapsed": duration(self.elapsed),
            "elements a second": rate,
            "of the time the consumer waited": f"{_share(self.consumer_waited, self):.0%}",
        }
        tiles = [_box("total", _text("value", it), _text("", name)) for name, it in totals.items()]
        verdict = _text("value", f"Bottleneck: {self.bottleneck}"), _text("", self.advice)
        keys = [_box("", _box(f"key {name}"), f"{name}: {it}") for name, it in _LEGEND.items()]
        return _framed(
            _box("totals", *tiles),
            _box("verdict", *verdict),
            *(_text("warning", f"Warning: {warning}") for warning in self.warnings),
            _box("drawing", _box("flow", _joined(_stage_flows(self), _consumer_card(self)))),
            _box("legend", *keys),
        )

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page that draws the pipeline with its figures."""
        with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{_PAGE_START}{self._repr_html_()}</main></body></html>\n")


def duration(seconds: float) -> str:
    if seconds < 0.00005:
        return "0"
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.00995 else 0}f} ms"
    return f"{seconds:,.{2 if seconds < 9.995 else 1}f} s"


def _throughput(stats: Stats) -> tuple[str, str]:
    """The last stage's outputs, of which a few may still wait in its buffer, and their rate."""
    count = stats.stages[-1].elements if stats.stages else 0
    rate = count / stats.elapsed if stats.elapsed else 0.0
    return f"{count:,}", f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _consumer(stats: Stats) -> tuple[bool, dict[str, float]]:
    """Whether it is the bottleneck, and its times."""
    limits = stats.bottleneck == CONSUMER and not any(row.is_bottleneck for row in stats.stages)
    waited = stats.consumer_waited
    return limits, {"working": max(stats.elapsed - waited, 0.0), "starved": waited}


def remarks(row: StageStats) -> list[str]:
    tuned = [f"{name}={value}" for name, value in row.settings.items()]
    return tuned + [f"{number:,} {event}" for event, number in row.counts.items()]


def _indents(stats: Stats) -> list[str]:
    """Marks branches as `explain()` does. An interleave's own input stays on the main line."""
    indents = [""] * len(stats.stages)
    firsts: list[int] = []  # each row's branch reaches from this row to itself
    for index, row in enumerate(stats.stages):
        firsts.append(firsts[row.inputs[0]] if row.inputs else index)
        branches = row.inputs if len(row.inputs) > 1 else ()
        if branches and stats.stages[branches[0]].inner != stats.stages[branches[-1]].inner:
            branches = branches[1:]
        for last in branches:
            for at in range(firsts[last], last + 1):
                indents[at] = ("+ " if at == firsts[last] else "| ") + indents[at]
    return indents


_PAGE_START = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Pipeline statistics</title><style>
body { margin: 0; background: #f6f7f9; }
main { max-width: 1080px; margin: 0 auto; padding: 16px 8px; }
h1 { margin: 0 12px; font: 600 20px system-ui, sans-serif; color: #1c2430; }
</style></head>
<body><main><h1>Pipeline statistics</h1>
"""

STYLE = """
.aiodata { padding: 12px; border-radius: 8px; background: #f6f7f9; color: #1c2430;
  font: 13px/1.4 system-ui, sans-serif; text-align: left; overflow-wrap: anywhere; }
.aiodata div { box-sizing: border-box; }
.aio-totals { display: flex; flex-wrap: wrap; gap: 4px 36px; margin-bottom: 12px; color: #566070; }
.aio-value { font-size: 17px; font-weight: 600; color: #1c2430; }
.aio-verdict, .aio-warning { margin-bottom: 8px; padding: 8px 14px; border-radius: 4px;
  border-left: 4px solid #c2410c; background: #fff; }
.aio-warning { border-color: #ca8a04; background: #fefce8; }

.aio-drawing { display: flex; overflow-x: auto; padding: 10px 2px; }
.aio-flow { display: flex; flex: 1 1 0; flex-direction: column; align-items: center; }
.aio-branches { display: flex; justify-content: center; align-self: stretch; }
.aio-branches > .aio-flow { position: relative; justify-content: flex-end; padding: 0 8px; }
.aio-branches > .aio-flow::after { content: ""; position: absolute; left: 0; right: 0; bottom: 0;
  border-bottom: 2px solid #98a2b3; }
.aio-branches > .aio-flow:first-child::after { left: calc(50% - 1px); }
.aio-branches > .aio-flow:last-child::after { right: calc(50% - 1px); }
.aio-line, .aio-arrow { position: relative; flex: none; width: 2px; height: 16px;
  background: #98a2b3; }
.aio-arrow::after { content: ""; position: absolute; left: -4px; bottom: -6px;
  border: 5px solid transparent; border-top: 7px solid #98a2b3; }
.aio-inner { flex: none; width: 100%; padding: 4px 8px 8px; border: 1px dashed #98a2b3;
  border-radius: 8px; }
.aio-group { display: flex; flex-wrap: wrap; align-items: flex-end; align-self: stretch; gap: 8px;
  padding: 4px 8px 8px; border: 2px solid #98a2b3; border-radius: 8px; }
.aio-group > .aio-flow { flex-basis: 230px; }
.aio-group > .aio-caption { width: 100%; margin: 0; text-align: center; }
.aio-caption { margin-bottom: 4px; font-size: 12px; color: #566070; }

.aio-card { position: relative; width: 100%; min-width: 230px; max-width: 520px; padding: 7px 12px;
  border: 1px solid #d0d5dd; border-radius: 6px; background: #fff; }
.aio-plan .aio-card { max-width: 420px; }
.aio-bottleneck { border-color: #c2410c; box-shadow: 0 0 0 1px #c2410c; background: #fff7ed; }
.aio-heading { display: flex; flex-wrap: wrap; align-items: baseline; gap: 0 8px; }
.aio-name { font-size: 14px; font-weight: 600; }
.aio-badge { padding: 0 7px; border-radius: 9px; background: #c2410c; color: #fff;
  font-size: 11px; font-weight: 600; }
.aio-origin { margin-left: auto; font-size: 11px; color: #566070; }
.aio-call { font: 11px/1.5 ui-monospace, monospace; color: #566070; }
.aio-bar { display: flex; height: 8px; margin: 5px 0 4px; overflow: hidden; border-radius: 4px;
  background: #eef0f3; }
.aio-working { background: #1d4ed8; }
.aio-starved { background: #b6c0cf; }
.aio-blocked { background: #f0b429; }
.aio-figures, .aio-legend { display: flex; flex-wrap: wrap; gap: 0 14px; font-size: 12px;
  color: #566070; }
.aio-figures b { color: #1c2430; font-weight: 600; }
.aio-tags { display: flex; flex-wrap: wrap; gap: 4px; margin-top: 4px; }
.aio-tag { padding: 0 6px; border-radius: 4px; background: #eef0f3; font-size: 11px; }
.aio-tuned { background: #dbeafe; }
.aio-legend { justify-content: center; margin-top: 4px; }
.aio-key { display: inline-block; width: 10px; height: 10px; margin-right: 5px;
  border-radius: 2px; }
"""
_MOST_SIDE_BY_SIDE = 3  # more branches wrap, in a frame
_LEGEND = {
    "working": "in its own work, divided by its parallel calls",
    "starved": "waiting for input",
    "blocked": "waiting for room in its buffer",
}


def plan_fragment(plan: Node) -> str:
    return _framed(_box("drawing plan", *(_box("flow", _step(s)) for s in steps_of(plan)[0])))


# The drawing: a flow is a column of cards, and the flows that join stand side by side above it.


def _framed(*parts: str) -> str:
    return f'<div class="aiodata"><style>{STYLE}</style>\n{"".join(parts)}</div>'


def _box(classes: str, *html: str) -> str:
    names = " ".join(f"aio-{name}" for name in classes.split())  # a notebook has styles of its own
    return f'<div class="{names}">{"".join(html)}</div>' if names else f"<div>{''.join(html)}</div>"


def _text(classes: str, text: str) -> str:
    return _box(classes, escape(printable(text))) if text else ""


def _joined(inputs: list[str], card: str) -> str:
    """The content of the flow that ends in `card`."""
    if len(inputs) > _MOST_SIDE_BY_SIDE:
        caption = _text("caption", f"{len(inputs)} inputs")
        inputs = [_box("group", caption, *(_box("flow", each) for each in inputs))]
    elif len(inputs) > 1:
        inputs = [_box("branches", *(_box("flow", each, _box("line")) for each in inputs))]
    return "".join([*inputs, _box("arrow") if inputs else "", card, "\n"])


def _heading(name: str, kind: str, arguments: str, origin: str, limits: bool = False) -> str:
    shown = [each for each in arguments.split(", ") if f"{kind}({each[3:]})" != name]
    call = ", ".join(shown) if name.startswith(kind) else f"{kind}({', '.join(shown)})"
    line = escape(printable(os.path.basename(origin)))
    place = f'<div class="aio-origin" title="{escape(printable(origin))}">{line}</div>'
    return _box("heading", _text("name", name), _badge(limits), place) + _text("call", call)


def _tags(notes: tuple[str, ...], remarks: list[str]) -> str:
    tags = [_text("tag tuned", each) for each in remarks]
    tags += [_text("tag", note) for note in dict.fromkeys(notes)]
    return _box("tags", *tags) if tags else ""


def _step(step: ShownStage) -> str:
    parts = (_heading(p.label, p.title, settings_text(p), p.origin) for p in step.parts)
    return _joined(list(map(_step, step.inputs)), _box("card", *parts, _tags(step.notes, [])))


def _stage_flows(stats: Stats) -> list[str]:
    flows: dict[int, str] = {}
    for index, row in enumerate(stats.stages):
        inputs = [flows.pop(at) for at in row.inputs]
        for place, at in enumerate(row.inputs):
            if stats.stages[at].inner and not row.inner:
                caption = _text("caption", "each inner dataset")
                inputs[place] = _box("flow inner", caption, inputs[place])
        numbers = {"elements": f"{row.elements:,}"}
        if row.queue_fill is not None:
            numbers["queue"] = f"{row.queue_fill:.0%}"
        times = {"working": row.working, "starved": row.starved, "blocked": row.blocked}
        heading = _heading(row.name, row.kind, row.arguments, row.origin, row.is_bottleneck)
        parts = heading, _times(times, numbers, stats), _tags(row.notes, remarks(row))
        flows[index] = _joined(inputs, _card(row.is_bottleneck, *parts))
    return list(flows.values())


def _consumer_card(stats: Stats) -> str:
    limits, times = _consumer(stats)
    heading = _box("heading", _text("name", CONSUMER), _badge(limits), _text("origin", "your loop"))
    return _card(limits, heading, _times(times, {}, stats))


def _card(is_bottleneck: bool, *html: str) -> str:
    return _box("card bottleneck" if is_bottleneck else "card", *html)


def _badge(is_bottleneck: bool) -> str:
    return _text("badge", "bottleneck" if is_bottleneck else "")


def _share(seconds: float, stats: Stats) -> float:
    return min(seconds / stats.elapsed, 1.0) if stats.elapsed else 0.0


def _times(times: dict[str, float], numbers: dict[str, str], stats: Stats) -> str:
    """A bar whose length is the elapsed time. A parallel stage works while it waits: work wins."""
    segments, left = [], 1.0
    for name, seconds in times.items():
        left -= (share := min(_share(seconds, stats), left))
        segments.append(f'<div class="aio-{name}" style="width:{share:.1%}"></div>')
    shown = {name: duration(seconds) for name, seconds in times.items()}
    shown = {name: text for name, text in shown.items() if text != "0" or name == "working"}
    cells = [_box("", f"{name} <b>{text}</b>") for name, text in {**numbers, **shown}.items()]
    return _box("bar", *segments) + _box("figures", *cells)
