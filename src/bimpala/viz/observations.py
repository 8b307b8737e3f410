"""A picture of any observation."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw

from bimpala.envs.pictures import is_image

_SIDE = 64
_MOST_NUMBERS = 16


def named_numbers(frame: np.ndarray, names: Sequence[str] = ()) -> list[tuple[str, float]]:
    """Each number of a short vector with its name. Any other observation gives none, and is shown as a picture."""
    if frame.ndim != 1 or len(frame) > _MOST_NUMBERS:
        return []
    numbered = [f"input {i}" for i in range(len(frame))]
    return list(zip(names if len(names) == len(frame) else numbered, frame.tolist(), strict=True))


def picture(frame: np.ndarray) -> UInt8[np.ndarray, "h w 3"]:
    """An image as it is, a grid as shades with its channels side by side, a vector as bars, and a state as its name."""
    if is_image(frame := np.asarray(frame)):
        return frame
    if frame.ndim == 0:
        image = Image.new("RGB", (_SIDE, _SIDE), (245, 245, 245))
        name = f"{frame:.4g}" if frame.dtype.kind == "f" else str(frame)
        ImageDraw.Draw(image).text((_SIDE / 2, _SIDE / 2), name, "black", anchor="mm", font_size=16)
        return np.asarray(image)
    frame = frame.astype(float)
    values = np.nan_to_num(frame / (np.abs(frame).max() or 1))
    if frame.ndim == 1:
        across = np.linspace(-1, 1, _SIDE)
        values = np.sign(values)[:, None] * (across * (values[:, None] - across) > 0)
    else:
        values = np.hstack(list(np.moveaxis(values.reshape(*values.shape[:2], -1), 2, 0)))
    rows, columns = (np.arange(_SIDE) * side // _SIDE for side in values.shape)
    values = values[rows[:, None], columns, None]
    return (245 + np.abs(values) * (np.where(values > 0, (194, 65, 12), (29, 78, 216)) - 245)).astype(np.uint8)
