"""Episodes side by side, as a GIF."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw, ImageFont

from bimpala.envs.base import Frame
from bimpala.envs.geometry import WHOLE_FRAME, Geometry
from bimpala.viz.observations import picture
from bimpala.viz.style import MAIN, NEUTRAL

MOST_CLIPS = 8
MOST_STEPS = 200
_COLUMNS = 4
_SIDE = 192  # pixels of a clip, about
_CAPTION = 36
_GAP = 6
_STEP_MS = 160
_END_MS = 1600


class Clip(NamedTuple):
    """One episode: an image for each step, the first from before any action, and words for how it ended."""

    title: str
    images: Sequence[UInt8[np.ndarray, "h w 3"]]
    ending: str
    solved: bool | None


def enlarged(frame: Frame, geometry: Geometry = WHOLE_FRAME) -> UInt8[np.ndarray, "h w 3"]:
    """The part of a frame that an agent sees, with sharp pixels."""
    image = picture(frame)
    if margin := geometry.margin:
        image = image[margin:-margin, margin:-margin]
    scale = max(1, round(_SIDE / image.shape[1]))
    return image.repeat(scale, axis=0).repeat(scale, axis=1)


def write_video(clips: Sequence[Clip], path: Path) -> None:
    """A clip that is over keeps its last image until the longest ends."""
    steps = max(len(clip.images) for clip in clips)
    font = ImageFont.load_default(13)
    pages = [_page(clips, step, font).quantize(method=Image.Quantize.FASTOCTREE) for step in range(steps)]
    durations = [_STEP_MS] * (steps - 1) + [_END_MS]
    pages[0].save(path, "GIF", save_all=True, append_images=pages[1:], duration=durations, loop=0)


def _page(clips: Sequence[Clip], step: int, font: ImageFont.ImageFont | ImageFont.FreeTypeFont) -> Image.Image:
    height, width = clips[0].images[0].shape[:2]
    across = width + _GAP
    down = height + _CAPTION + _GAP
    rows = math.ceil(len(clips) / _COLUMNS)
    columns = math.ceil(len(clips) / rows)
    page = Image.new("RGB", (columns * across + _GAP, rows * down + _GAP), "white")
    pen = ImageDraw.Draw(page)
    for place, clip in enumerate(clips):
        left = _GAP + place % columns * across
        top = _GAP + place // columns * down
        last = len(clip.images) - 1
        page.paste(Image.fromarray(clip.images[min(step, last)]), (left, top + _CAPTION))
        pen.text((left, top), clip.title, "black", font)
        if step < last:
            pen.text((left, top + _CAPTION // 2 - 1), f"step {step}", NEUTRAL, font)
        else:
            pen.text((left, top + _CAPTION // 2 - 1), clip.ending, MAIN if clip.solved else "black", font)
    return page
