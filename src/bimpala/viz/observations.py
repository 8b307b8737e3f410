"""A picture of any observation."""

import numpy as np
from jaxtyping import UInt8

from bimpala.envs.pictures import is_image

_SIDE = 64


def picture(frame: np.ndarray) -> UInt8[np.ndarray, "h w 3"]:
    """An image as it is. A grid as shades, with its channels side by side; a vector as bars, down from the first."""
    if is_image(frame := np.asarray(frame)):
        return frame
    values = np.nan_to_num(frame / (np.abs(frame).max() or 1))
    if frame.ndim == 1:
        across = np.linspace(-1, 1, _SIDE)
        values = np.sign(values)[:, None] * (across * (values[:, None] - across) > 0)
    else:
        values = np.hstack(list(np.moveaxis(values.reshape(*values.shape[:2], -1), 2, 0)))
    rows, columns = (np.arange(_SIDE) * side // _SIDE for side in values.shape)
    values = values[rows[:, None], columns, None]
    return (245 + np.abs(values) * (np.where(values > 0, (194, 65, 12), (29, 78, 216)) - 245)).astype(np.uint8)
