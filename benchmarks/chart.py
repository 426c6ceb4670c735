"""A run's rates as an SVG: a panel of bars for each workload that has a baseline or a peer."""

from html import escape

from benchmarks.report import format_figure

COLOURS = {"ours": "#0b6bcb", "baseline": "#6b7280", "peer": "#c3c9d4"}
LEGEND = {"ours": "aiodata", "baseline": "baseline", "peer": "peer"}
MARGIN, LINE, LABEL_WIDTH, BAR_WIDTH, PANEL_WIDTH = 16, 20, 140, 210, 430


def text(x, y, content, attributes=""):
    return f'<text x="{x:.0f}" y="{y + 14}" {attributes}>{escape(content)}</text>'


def bar(x, y, width, role):
    return f'<rect x="{x}" y="{y + 3}" width="{width:.1f}" height="14" fill="{COLOURS[role]}"/>'


def bars_of(row: dict) -> list[tuple[float, str, str]]:
    bars = [
        (result["median"]["rate"], name, result["role"])
        for name, result in row["entrants"].items()
        if row["metric"] == "rate" and not result["error"]
    ]
    return sorted(bars, reverse=True) if any(role != "ours" for *_, role in bars) else []


def svg(rows: list[dict]) -> str:
    shapes = [text(MARGIN, MARGIN, "Elements a second. Each panel has its own scale.")]
    for position, (role, label) in enumerate(LEGEND.items()):
        x = MARGIN + PANEL_WIDTH + LABEL_WIDTH + 90 * position
        shapes += [bar(x, MARGIN, 14, role), text(x + 20, MARGIN, label)]

    bottoms = [MARGIN + 2 * LINE] * 2
    for row in rows:
        if not (bars := bars_of(row)):
            continue
        column = bottoms.index(min(bottoms))
        x, y = MARGIN + column * PANEL_WIDTH + LABEL_WIDTH, bottoms[column]
        shapes.append(text(x, y, row["name"], 'font-weight="bold"'))
        for rate, name, role in bars:
            y += LINE
            width = max(1, BAR_WIDTH * rate / bars[0][0])
            shapes += [
                text(x - 8, y, name, 'text-anchor="end"'),
                bar(x, y, width, role),
                text(x + width + 6, y, format_figure("rate", rate)),
            ]
        bottoms[column] = y + 2 * LINE

    size = f'width="{2 * (MARGIN + PANEL_WIDTH)}" height="{max(bottoms)}"'
    style = 'font-family="sans-serif" font-size="12" fill="#1f2937"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>", ""])
