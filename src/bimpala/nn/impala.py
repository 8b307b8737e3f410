"""The full IMPALA network with ReLUs, the baseline of published ProcGen scores."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from bimpala.errors import InputError, check_range, integer
from bimpala.nn.agent import MAX_PARAMETERS, Frames, Outputs, checked_frames
from bimpala.nn.sites import Network

_STAGE_SITES = ("conv", "pool", "block0.conv0", "block0.conv1", "block0", "block1.conv0", "block1.conv1", "block1")
_SITES = (*(f"stage{i}.{name}" for i in range(3) for name in _STAGE_SITES), "fc", "logits", "value")


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv0, self.conv1 = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Float[Tensor, "batch channel h w"]) -> Float[Tensor, "batch channel h w"]:
        return x + self.conv1(self.conv0(x.relu()).relu())


class Impala(Network):
    """frames / 255 → 3 × (conv, max pool, block, block) → ReLU → fc → ReLU → logits and value.

    Args:
        channels: The width of each of the three stages.
        hidden: Width of `fc`.
        actions: Number of logits.
    """

    def __init__(self, *, channels: Sequence[int] = (16, 32, 32), hidden: int = 256, actions: int = 15) -> None:
        super().__init__()
        if np.shape(channels) != (3,):
            raise InputError(f"an Impala's channels are three widths, such as [16, 32, 32], not {channels}")
        widths = [integer("channels", width, 1, 1024) for width in channels]
        hidden, actions = integer("hidden", hidden, 1, 65_536), integer("actions", actions, 1, 256)
        check_range("the number of weights in fc", 64 * widths[2] * hidden, 1, MAX_PARAMETERS)
        self.options: dict[str, Any] = {"channels": widths, "hidden": hidden, "actions": actions}
        self.stage0, self.stage1, self.stage2 = map(_stage, [3, *widths[:2]], widths)
        self.fc = nn.Linear(64 * widths[2], hidden)
        self.logits, self.value = nn.Linear(hidden, actions), nn.Linear(hidden, 1)
        nn.init.orthogonal_(self.logits.weight, gain=0.01)
        nn.init.zeros_(self.logits.bias)
        self.declare_sites(_SITES)

    def forward(self, frames: Frames) -> Outputs:
        weight = self.fc.weight
        x = checked_frames(frames).to(weight.device).permute(0, 3, 1, 2).to(weight.dtype) / 255
        hidden = self.fc(self.stage2(self.stage1(self.stage0(x))).relu().flatten(1)).relu()
        with torch.autocast(weight.device.type, enabled=False):
            hidden = hidden.to(weight.dtype)
            return self.logits(hidden), self.value(hidden)[:, 0]


def _stage(inputs: int, outputs: int) -> nn.Sequential:
    conv, pool = nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)
    return nn.Sequential(OrderedDict(conv=conv, pool=pool, block0=Residual(outputs), block1=Residual(outputs)))
