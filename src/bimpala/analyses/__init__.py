"""One function for each command. It takes the command's options, computes, saves, and returns an `Analysis`."""

from bimpala.analyses.commands import ANALYSES
from bimpala.lazy import exports

_HOMES = {name: entry.module for name, entry in ANALYSES.items()}
_HOMES |= {"Analysis": "analyses.results", "load": "analyses.results"}
__all__ = list(_HOMES)
__getattr__, __dir__ = exports(__name__, _HOMES)
