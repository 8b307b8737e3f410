"""The paper's authors' first network: the full IMPALA, with a gate in place of each ReLU."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from bimpala.nn.agent import Frames, Outputs, checked_frames
from bimpala.nn.gates import GatedConv2d, GatedLinear
from bimpala.nn.sites import Network

_STAGE_SITES = ("conv", "pool", "block0.gate", "block0.conv", "block0", "block1.gate", "block1.conv", "block1")
_SITES = (*(f"stage{i}.{name}" for i in range(3) for name in _STAGE_SITES), "fc", "logits", "value")


class Residual(nn.Module):
    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()
        self.gate = GatedConv2d(channels, channels, kernel, bias=True)
        self.conv = nn.Conv2d(channels, channels, kernel, padding=kernel // 2)

    def forward(self, x: Float[Tensor, "batch channel h w"]) -> Float[Tensor, "batch channel h w"]:
        return x + self.conv(self.gate(x))


class BilinearImpala(Network):
    """frames / 255 → 3 × (conv, max pool, block, block) → fc → logits and value, with block(x) = x + conv(gate(x))."""

    def __init__(self, *, channels: Sequence[int], kernel: int, hidden: int, actions: int) -> None:
        super().__init__()
        self.options: dict[str, Any] = {
            "channels": list(channels),
            "kernel": kernel,
            "hidden": hidden,
            "actions": actions,
        }
        first, second, third = channels
        self.stage0 = _stage(3, first, kernel)
        self.stage1 = _stage(first, second, kernel)
        self.stage2 = _stage(second, third, kernel)
        self.fc = GatedLinear(64 * third, hidden, bias=True)
        self.logits = nn.Linear(hidden, actions)
        self.value = nn.Linear(hidden, 1)
        self.declare_sites(_SITES)

    def forward(self, frames: Frames) -> Outputs:
        weight = self.logits.weight
        x = checked_frames(frames).to(weight.device).permute(0, 3, 1, 2).to(weight.dtype) / 255
        hidden = self.fc(self.stage2(self.stage1(self.stage0(x))).flatten(1))
        return self.logits(hidden), self.value(hidden)[:, 0]


def _stage(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(
            conv=nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2),
            pool=nn.MaxPool2d(kernel, stride=2, padding=kernel // 2),
            block0=Residual(outputs, kernel),
            block1=Residual(outputs, kernel),
        )
    )
