"""Results in words: the tables that commands print, and the HTML page that explains an agent."""

from bimpala.lazy import exports

_HOMES = {"Report": "report.page", "write_report": "report.page", "summarise": "report.summaries"}
__all__ = list(_HOMES)
__getattr__, __dir__ = exports(__name__, _HOMES)
