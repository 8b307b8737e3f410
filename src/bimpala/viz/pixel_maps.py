"""A signed map of pixels, laid over its frame."""

import numpy as np
from jaxtyping import Float, UInt8

RED, BLUE = (200, 30, 10), (20, 70, 220)
_FULL = 4  # this many of the largest pixels set the scale, so that one does not hide all the others


def strengths(pixels: Float[np.ndarray, "h w"]) -> Float[np.ndarray, "h w"]:
    """How strongly to colour each pixel: from −1 for full blue to 1 for full red."""
    sizes = np.abs(pixels)
    full = np.sort(sizes, axis=None)[-_FULL:].mean() or 1
    return np.sign(pixels) * np.minimum(sizes / full, 1) ** 0.7


def lay_over(frame: UInt8[np.ndarray, "h w 3"], pixels: Float[np.ndarray, "h w"]) -> UInt8[np.ndarray, "h w 3"]:
    """The frame in pale grey, with red where the map is positive and blue where it is negative."""
    grey = frame.mean(axis=2, keepdims=True)
    low, high = np.quantile(grey, [0.02, 0.9])
    pale = 205 + 45 * np.clip((grey - low) / (high - low or 1), 0, 1)
    strength = strengths(pixels)[..., None]
    return (pale + np.abs(strength) * (np.where(strength > 0, RED, BLUE) - pale)).round().astype(np.uint8)
