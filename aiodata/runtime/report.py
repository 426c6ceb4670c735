"""Statistics and plans as text and as HTML."""

from html import escape
from typing import TYPE_CHECKING

from aiodata.plan.node import Node
from aiodata.plan.text import plan_text

if TYPE_CHECKING:
    from aiodata.runtime.statistics import Stats


def stats_table(stats: "Stats") -> str:
    return "\n".join(map(str, stats.stages))


def stats_fragment(stats: "Stats") -> str:
    return f"<pre>{escape(stats_table(stats))}</pre>"


def stats_page(stats: "Stats") -> str:
    return stats_fragment(stats)


def plan_fragment(plan: Node) -> str:
    return f"<pre>{escape(plan_text(plan))}</pre>"
