"""Figures, TensorBoard callbacks and the HTML report. A figure function takes a result and returns a figure."""

from bimpala.viz.attention_maps import AttentionMaps
from bimpala.viz.attribution import plot_samples, plot_timeline
from bimpala.viz.playing import HeldOut
from bimpala.viz.spectra_logger import SpectraLogger

__all__ = ["AttentionMaps", "HeldOut", "SpectraLogger", "plot_samples", "plot_timeline"]
