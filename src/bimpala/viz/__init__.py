"""Figures, TensorBoard callbacks and the HTML report. A figure function takes a result and returns a figure."""
