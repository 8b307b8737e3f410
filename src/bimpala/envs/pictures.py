"""Showing an episode as its environment renders it, where its frames are no pictures themselves."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from bimpala.envs.base import Environment, Frame, Picture

SIDE = 240  # the most pixels across a rendering


def is_image(frame: np.ndarray) -> bool:
    """Smaller arrays of bytes, such as MiniGrid's, hold codes and not colours."""
    return frame.dtype == np.uint8 and frame.ndim == 3 and frame.shape[2] == 3 and min(frame.shape[:2]) >= 16


def shown(
    env: Environment, level: int, actions: Sequence[int], frames: Mapping[int, Frame], side: int = SIDE
) -> list[Frame]:
    """What to draw for an episode's frames, which are given by their steps: renderings, or else the frames."""
    if is_image(next(iter(frames.values()))):
        return list(frames.values())
    rendered = env.rendered(level, actions, list(frames))
    return list(frames.values()) if rendered is None else [_shrunk(each, side) for each in rendered]


def _shrunk(picture: Picture, side: int) -> Picture:
    image = Image.fromarray(picture).convert("RGB")
    image.thumbnail((side, side), Image.Resampling.BOX, reducing_gap=1)
    return np.asarray(image)
