"""Colour whitening: pixel ↦ mix · (pixel − mean), after which a game's colours are uncorrelated and equally spread.

The mouse and the cheese are a few pixels of rare colours, and whitening makes them large. The map is fixed before
training and is linear, so it adds nothing to the polynomial that the agent computes.
"""

import numpy as np
import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn

SPREAD = 0.3  # each channel's deviation afterwards: that of evenly spread pixels in [0, 1]
_FLOOR = 1e-5  # added to each variance, so that a colour that never varies is not magnified without bound


class Whitening(nn.Module):
    """Until `fit` is called, it only subtracts mid-grey."""

    mix: Float[Tensor, "3 3"]
    mean: Float[Tensor, " 3"]

    def __init__(self) -> None:
        super().__init__()
        # Not torch.eye, which on the meta device, where agents are built for loading, imports the whole compiler.
        self.register_buffer("mix", torch.tensor(np.eye(3), dtype=torch.get_default_dtype()))
        self.register_buffer("mean", torch.full((3,), 0.5))

    @property
    def fitted(self) -> bool:
        return not self.mix.cpu().equal(torch.eye(3).to(self.mix.dtype))

    def fit(self, pixels: UInt8[Tensor, "... 3"]) -> None:
        """Of all whitening maps, take the symmetric one, which keeps the channels nearest to red, green and blue."""
        colours = pixels.reshape(-1, 3).double() / 255
        variances, axes = torch.linalg.eigh(colours.T.cov())
        self.mix.copy_(SPREAD * axes / (variances + _FLOOR).sqrt() @ axes.T)
        self.mean.copy_(colours.mean(dim=0))

    def forward(self, pixels: UInt8[Tensor, "batch h w 3"]) -> Float[Tensor, "batch h w 3"]:
        # Whole rows and groups of four pixels: over an axis of only three, each operation is several times slower.
        with torch.autocast(pixels.device.type, enabled=False):
            centred = pixels.flatten(2).to(self.mix.dtype).sub_(255 * self.mean.repeat(pixels.shape[2]))
            return (centred.reshape(-1, 12) @ torch.block_diag(*4 * [self.mix / 255])).view(pixels.shape)
