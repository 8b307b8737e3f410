"""Figures that are built and saved, but not laid out or painted, which is most of their cost."""

from contextlib import contextmanager

import pytest
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend


class BlankFigures(pytest.MonkeyPatch):
    def begin(self):
        self.setattr(Figure, "draw", lambda *_: None)
        self.setattr(Axes, "get_tightbbox", lambda axes, *_, **__: axes.bbox)
        self.setattr(Legend, "get_window_extent", lambda legend, *_, **__: legend.figure.bbox)

    @contextmanager
    def painted(self):
        """For the part of a test that reads a picture, or that draws a kind of figure that no other test does."""
        self.undo()
        yield
        self.begin()
