"""Figures. Each function takes a result and returns a Matplotlib figure."""

from bimpala.lazy import exports

_HOMES = {
    "plot_ablation": "viz.ablation",
    **dict.fromkeys(["plot_attention", "plot_samples", "plot_timeline"], "viz.attribution"),
    **dict.fromkeys(["plot_circuit", "plot_circuit_filters"], "viz.circuits"),
    **dict.fromkeys(["plot_curves", "plot_matches", "plot_scores"], "viz.comparison"),
    "plot_connections": "viz.connections",
    **dict.fromkeys(["plot_activations", "plot_filters", "plot_spectra", "plot_top_frames"], "viz.eigenfilters"),
    "plot_evaluation": "viz.evaluation",
    "plot_image": "viz.png",
    "plot_kinds": "viz.kinds",
    "plot_levels": "viz.levels",
    "plot_policy": "viz.mazes",
    **dict.fromkeys(["plot_interventions", "plot_probes"], "viz.probes"),
    # Programs and stored configs also name these here.
    **dict.fromkeys(["AttentionMaps", "HeldOut", "SpectraLogger"], "callbacks"),
    "write_report": "report",
}
__all__ = list(_HOMES)
__getattr__, __dir__ = exports(__name__, _HOMES)
