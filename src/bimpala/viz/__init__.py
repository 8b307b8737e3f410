"""Figures, TensorBoard callbacks and the HTML report. A figure function takes a result and returns a figure."""

from importlib import import_module
from typing import Any

_HOMES = {
    "AttentionMaps": "attention_maps",
    "HeldOut": "playing",
    "SpectraLogger": "spectra_logger",
    "plot_ablation": "ablation",
    "plot_activations": "eigenfilters",
    "plot_connections": "connections",
    "plot_curves": "comparison",
    "plot_filters": "eigenfilters",
    "plot_matches": "comparison",
    "plot_policy": "mazes",
    "plot_samples": "attribution",
    "plot_scores": "comparison",
    "plot_spectra": "eigenfilters",
    "plot_timeline": "attribution",
    "plot_top_frames": "eigenfilters",
    "write_report": "report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # Lazy, so that drawing a spectrum does not wait seconds for Lightning to import.
    if name not in _HOMES:
        raise AttributeError(f"module 'bimpala.viz' has no attribute {name!r}")
    return getattr(import_module(f"bimpala.viz.{_HOMES[name]}"), name)
