"""Worked examples that the bundled configs train."""

from bimpala.examples.circles import Circles, Classifier, DrawAttention

__all__ = ["Circles", "Classifier", "DrawAttention"]
