"""Statistics and plans as text and as HTML. Imported on first use."""

from aiodata.engine.stats.report.page import plan_fragment, stats_fragment, stats_page
from aiodata.engine.stats.report.table import stats_table

__all__ = ["plan_fragment", "stats_fragment", "stats_page", "stats_table"]
