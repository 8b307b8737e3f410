"""One function for each command. It takes the command's options, computes, saves, and returns an `Analysis`."""

from bimpala.lazy import exports

_HOMES = {
    "ablate": "analyses.ablation",
    "attribute": "analyses.attribution",
    "compare": "analyses.comparison",
    "decompose": "analyses.decomposition",
    "evaluate": "analyses.evaluation",
    "explain": "analyses.explanation",
    "probe": "analyses.probing",
    "Analysis": "analyses.results",
    "load": "analyses.results",
}
__all__ = list(_HOMES)
__getattr__ = exports(__name__, _HOMES)
