"""A signed map of pixels, laid over its frame."""

import numpy as np
from jaxtyping import Float, UInt8

_RED, _BLUE = (200, 30, 10), (20, 70, 220)


def lay_over(frame: UInt8[np.ndarray, "h w 3"], pixels: Float[np.ndarray, "h w"]) -> UInt8[np.ndarray, "h w 3"]:
    """The frame in pale grey, with red where the map is positive and blue where negative. Its largest is full."""
    grey = frame.mean(axis=2, keepdims=True)
    pale = 185 + 70 * (grey - grey.min()) / (np.ptp(grey) or 1)
    strength = (np.abs(pixels) / (np.abs(pixels).max() or 1))[..., None] ** 0.7
    colour = np.where(pixels[..., None] > 0, _RED, _BLUE)
    return (pale + strength * (colour - pale)).round().astype(np.uint8)
