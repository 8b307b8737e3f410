"""Figures, TensorBoard callbacks and the HTML report. A figure function takes a result and returns a figure."""

from bimpala.viz.playing import HeldOut

__all__ = ["HeldOut"]
