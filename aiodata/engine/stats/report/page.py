"""Statistics and plans as HTML that needs no script and no other file. All text is escaped."""

import os
from html import escape

from aiodata.engine.stats.records import CONSUMER, Figures
from aiodata.engine.stats.report import figures
from aiodata.engine.stats.report.figures import duration
from aiodata.engine.stats.report.style import PAGE_STYLE, STYLE
from aiodata.plan.node import Node
from aiodata.plan.text import ShownStage, printable, settings_text, steps_of

_MOST_SIDE_BY_SIDE = 3  # more branches wrap, in a frame
_LEGEND = {
    "working": "in its own work, divided by its parallel calls",
    "starved": "waiting for input",
    "blocked": "waiting for room in its buffer",
}


def stats_page(stats: Figures) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>Pipeline statistics</title><style>{PAGE_STYLE}</style></head>\n"
        f"<body><main><h1>Pipeline statistics</h1>\n{stats_fragment(stats)}</main></body></html>\n"
    )


def stats_fragment(stats: Figures) -> str:
    totals = {
        "elements": f"{figures.delivered(stats):,}",
        "elapsed": duration(stats.elapsed),
        "elements a second": figures.rate(stats),
        "of the time the consumer waited": f"{_share(stats.consumer_waited, stats):.0%}",
    }
    tiles = [
        _box("total", _text("value", value), _text("", name)) for name, value in totals.items()
    ]
    verdict = _text("value", f"Bottleneck: {stats.bottleneck}"), _text("", stats.advice)
    keys = [_box("", _box(f"key {name}"), escape(f"{name}: {it}")) for name, it in _LEGEND.items()]
    return _framed(
        _box("totals", *tiles),
        _box("verdict", *verdict),
        *(_text("warning", f"Warning: {warning}") for warning in stats.warnings),
        _box("drawing", _flow(_stage_flows(stats), _consumer_card(stats))),
        _box("legend", *keys),
    )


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


def _flow(inputs: list[str], card: str) -> str:
    return _box("flow", _joined(inputs, card))


def _heading(name: str, kind: str, arguments: str, origin: str, badge: str = "") -> str:
    shown = [each for each in arguments.split(", ") if f"{kind}({each[3:]})" != name]
    call = ", ".join(shown) if name.startswith(kind) else f"{kind}({', '.join(shown)})"
    line = escape(printable(os.path.basename(origin)))
    place = f'<div class="aio-origin" title="{escape(printable(origin))}">{line}</div>'
    return _box("heading", _text("name", name), badge, place) + _text("call", call)


def _tags(notes: tuple[str, ...], remarks: list[str]) -> str:
    tags = [_text("tag tuned", each) for each in remarks]
    tags += [_text("tag", note) for note in dict.fromkeys(notes)]
    return _box("tags", *tags) if tags else ""


def _step(step: ShownStage) -> str:
    parts = (_heading(p.label, p.title, settings_text(p), p.origin) for p in step.parts)
    return _joined(list(map(_step, step.inputs)), _box("card", *parts, _tags(step.notes, [])))


def _stage_flows(stats: Figures) -> list[str]:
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
        card = _box(
            "card bottleneck" if row.is_bottleneck else "card",
            _heading(row.name, row.kind, row.arguments, row.origin, _badge(row.is_bottleneck)),
            _times(times, numbers, stats),
            _tags(row.notes, figures.remarks(row)),
        )
        flows[index] = _joined(inputs, card)
    return list(flows.values())


def _consumer_card(stats: Figures) -> str:
    limits = figures.consumer_limits(stats)
    times = {"working": figures.consumer_working(stats), "starved": stats.consumer_waited}
    return _box(
        "card bottleneck" if limits else "card",
        _box("heading", _text("name", CONSUMER), _badge(limits), _text("origin", "your loop")),
        _times(times, {}, stats),
    )


def _badge(is_bottleneck: bool) -> str:
    return _text("badge", "bottleneck" if is_bottleneck else "")


def _share(seconds: float, stats: Figures) -> float:
    return min(seconds / stats.elapsed, 1.0) if stats.elapsed else 0.0


def _times(times: dict[str, float], numbers: dict[str, str], stats: Figures) -> str:
    """A bar whose length is the elapsed time. A parallel stage works while it waits: work wins."""
    segments, left = [], 1.0
    for name, seconds in times.items():
        left -= (share := min(_share(seconds, stats), left))
        segments.append(f'<div class="aio-{name}" style="width:{share:.1%}"></div>')
    shown = {name: duration(seconds) for name, seconds in times.items()}
    shown = {name: text for name, text in shown.items() if text != "0" or name == "working"}
    cells = [_box("", f"{name} <b>{text}</b>") for name, text in {**numbers, **shown}.items()]
    return _box("bar", *segments) + _box("figures", *cells)
