"""The agent: frames → stem → stages → readout → fc → logits and value.

A stage is a pool followed by blocks, and block(x) = x + gate(x). The paper's agent has three stages of two blocks.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor, nn

from bimpala.envs.geometry import Geometry
from bimpala.errors import InputError, choice, integer
from bimpala.nn.gates import ACTIVATIONS, Gate, GatedConv2d, GatedLinear
from bimpala.nn.sites import Network, as_tensor
from bimpala.nn.symmetry import TiedConv2d, TiedLinear, tie_weights
from bimpala.nn.whitening import Whitening

Frames = UInt8[Tensor, "batch 64 64 3"] | UInt8[np.ndarray, "batch 64 64 3"]
Outputs = tuple[Float[Tensor, "batch actions"], Float[Tensor, " batch"]]

_STAGE_SITES = (".pool", ".block0.gate", ".block0", ".block1.gate", ".block1", "")
#: Those of the paper's agent. Any agent has its own as `sites`.
SITES = ("stem", *(f"stage{i}{part}" for i in range(3) for part in _STAGE_SITES), "fc", "logits", "value")
READOUTS = ("flatten", "mean", "max")
MAX_STAGES = 6  # so many pools leave one place of a frame
MAX_PARAMETERS = 500_000_000


class Block(nn.Module):
    def __init__(self, gate: GatedConv2d) -> None:
        super().__init__()
        self.gate = gate

    def forward(self, x: Float[Tensor, "batch channel h w"]) -> Float[Tensor, "batch channel h w"]:
        return x + self.gate(x)


class Normalise(nn.Module):
    """Divides each sample by its own root mean square. It has no weights, and keeps nothing between calls."""

    def scale(self, x: Float[Tensor, "batch ..."]) -> Float[Tensor, "batch ..."]:
        return (x.square().mean(dim=tuple(range(1, x.ndim)), keepdim=True) + 1e-6).rsqrt()

    def forward(self, x: Float[Tensor, "batch ..."]) -> Float[Tensor, "batch ..."]:
        return x * self.scale(x)


class OverPlaces(nn.Module):
    """Each channel's mean or maximum over all places, in a map of any size."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, x: Float[Tensor, "batch channel h w"]) -> Float[Tensor, "batch channel"]:
        if self.kind == "mean":
            return x.mean(dim=(2, 3))
        return F.max_pool2d(x, x.shape[2:]).flatten(1)

    def extra_repr(self) -> str:
        return self.kind


class Agent(Network):
    """A small IMPALA network whose only nonlinearities are its gates and pools, unless it normalises.

    >>> logits, value = Agent(channels=4)(torch.zeros(2, 64, 64, 3, dtype=torch.uint8))
    >>> logits.shape, value.shape
    (torch.Size([2, 15]), torch.Size([2]))
    >>> Agent(blocks=[1], readout="mean").sites
    ('stem', 'stage0.pool', 'stage0.block0.gate', 'stage0.block0', 'stage0', 'fc', 'logits', 'value')

    Its parts run in this order: `whitening` (or None), `stem`, the `stages` (`stage0`, `stage1` and so on), `readout`,
    `fc`, and the heads `logits` and `value`.

    Args:
        gate: bilinear, relu (the baseline), or a GLU: sigmoid, gelu or silu.
        blocks: The number of blocks in each stage. Each stage begins with a pool that halves the map.
        readout: What `fc` reads of the last map: all of it (flatten), or each channel's mean or max over places.
            With those two, the same weights fit any crop.
        channels: Width of every convolution.
        kernel: Side of every convolution's kernel; odd.
        pool: max or average.
        pool_size: Side of the pooling window; odd.
        hidden: Width of `fc`.
        bias: Whether the gates and `fc` have biases. The stem and the heads do, but for symmetric logits.
        actions: Number of logits.
        crop: Read only the central square of this side, in pixels.
        stride: Above 1, the stem reads patches of this side that do not overlap, and stands in for the first pool.
        grid: For a game of so many cells a side, such as the easy maze's 15, read one patch at the middle of each cell.
        symmetric: Tie the weights under turning and mirroring, so that what it learns of one move holds for all four.
            It needs the actions of `four_moves`, a mean or max readout, and widths that are multiples of 4.
        whiten: Whiten the colours before the stem. Training fits the whitening to its game as it starts.
        normalise: Divide each stage's output, after any pool, by its root mean square, so that nothing can spike.
            Within a longer stage, that is also done after every second block.
        centre: Without whitening, subtract 0.5 from frames / 255.
    """

    def __init__(
        self,
        *,
        gate: str = "bilinear",
        blocks: Sequence[int] = (2, 2, 2),
        readout: str = "flatten",
        channels: int = 32,
        kernel: int = 3,
        pool: str = "max",
        pool_size: int = 3,
        hidden: int = 256,
        bias: bool = False,
        actions: int = 15,
        crop: int = 64,
        stride: int = 1,
        grid: int | None = None,
        symmetric: bool = False,
        whiten: bool = False,
        normalise: bool = False,
        centre: bool = True,
    ) -> None:
        super().__init__()
        gate = choice("gate", gate, ACTIVATIONS)
        readout = choice("readout", readout, READOUTS)
        pool = choice("pool", pool, ("max", "average"))
        channels = integer("channels", channels, 1, 1024)
        hidden = integer("hidden", hidden, 1, 65_536)
        kernel = integer("kernel", kernel, 1, 15)
        pool_size = integer("pool_size", pool_size, 1, 15)
        crop = integer("crop", crop, 8, 64)
        stride = integer("stride", stride, 1, 16)
        actions = integer("actions", actions, 1, 256)
        blocks = _checked_blocks(blocks)
        grid = None if grid is None else integer("grid", grid, 8, 32)
        self.geometry = Geometry(crop, stride, len(blocks), grid)
        self.options: dict[str, Any] = {
            "gate": gate,
            "blocks": blocks,
            "readout": readout,
            "channels": channels,
            "kernel": kernel,
            "pool": pool,
            "pool_size": pool_size,
            "hidden": hidden,
            "bias": bias,
            "actions": actions,
            "crop": crop,
            "stride": stride,
            "grid": grid,
            "symmetric": symmetric,
            "whiten": whiten,
            "normalise": normalise,
            "centre": centre,
        }
        self._check_sizes()
        self._seen = _runs(self.geometry.lines)
        self._add_layers(self.options)
        if symmetric:
            self._tie_layers()
        self.declare_sites(("stem", *self._stage_sites(), "fc", "logits", "value"))

    def _add_layers(self, options: dict[str, Any]) -> None:
        channels, kernel, stride = options["channels"], options["kernel"], options["stride"]
        conv, linear = (TiedConv2d, TiedLinear) if options["symmetric"] else (nn.Conv2d, nn.Linear)
        self.whitening = Whitening() if options["whiten"] else None
        if stride == 1:
            self.stem = conv(3, channels, kernel, padding=kernel // 2)
        else:
            self.stem = conv(3, channels, stride, stride)
        for number in range(len(options["blocks"])):
            self.add_module(f"stage{number}", _stage(number, options))
        self.readout = nn.Sequential(
            nn.Flatten() if options["readout"] == "flatten" else OverPlaces(options["readout"])
        )
        if options["normalise"]:
            self.readout.append(Normalise())
        self.fc = GatedLinear(
            math.prod(self.fc_input_shape), options["hidden"], gate=options["gate"], bias=options["bias"]
        )
        # A tied bias would add the same to every logit.
        self.logits = linear(options["hidden"], options["actions"], bias=not options["symmetric"])
        self.value = linear(options["hidden"], 1)
        nn.init.orthogonal_(self.logits.weight, gain=0.01)  # so that the first policy is near uniform
        if self.logits.bias is not None:
            nn.init.zeros_(self.logits.bias)

    def _tie_layers(self) -> None:
        options = self.options
        if options["actions"] != 4:
            raise InputError(f"a symmetric agent has the 4 actions of four_moves, not {options['actions']}")
        if options["readout"] == "flatten":
            raise InputError("a symmetric agent needs the readout mean or max")
        for width in ("channels", "hidden"):
            if options[width] % 4:
                raise InputError(f"in a symmetric agent, {width} must be a multiple of 4, not {options[width]}")
        tie_weights(self.stem, "outputs")
        for layer in self.modules():
            if isinstance(layer, Gate) or layer is self.logits:
                tie_weights(layer, "both")
        tie_weights(self.value, "inputs")

    def forward(self, frames: Frames) -> Outputs:
        weight = self.stem.weight
        pixels = self._cropped(checked_frames(frames)).to(weight.device)
        # A permuted view is already channels-last, the layout in which convolutions and pools run fastest.
        if self.whitening is None:
            x = pixels.permute(0, 3, 1, 2).to(weight.dtype).div_(255).sub_(0.5 if self.options["centre"] else 0)
        else:
            x = self.whitening(pixels).permute(0, 3, 1, 2)
        x = self.stem(x)
        for stage in self.stages:
            x = stage(x)
        hidden = self.fc(self.readout(x))
        with torch.autocast(weight.device.type, enabled=False):  # bfloat16 is too coarse for probability ratios
            hidden = hidden.to(weight.dtype)
            return self.logits(hidden), self.value(hidden)[:, 0]

    @property
    def stages(self) -> list[nn.Module]:
        """In the order in which they run."""
        return [getattr(self, f"stage{number}") for number in range(len(self.options["blocks"]))]

    @property
    def fc_input_shape(self) -> tuple[int, int, int]:
        """The [channel, h, w] that is flattened into `fc`. A mean or a maximum leaves one place."""
        side = self.geometry.sides[-1] if self.options["readout"] == "flatten" else 1
        return self.options["channels"], side, side

    def receptive_field(self, site: str) -> int:
        """The side, in pixels, of the square that one cell of a gate sees. Normalising adds only a common factor."""
        kernel, pool, jump = self.options["kernel"], self.options["pool_size"], self.geometry.pitch
        side = kernel if jump == 1 else self.geometry.stride
        for stage, blocks in enumerate(self.options["blocks"]):
            if stage or self.geometry.stride == 1:
                side, jump = side + (pool - 1) * jump, 2 * jump
            for block in range(blocks):
                side += (kernel - 1) * jump
                if site == f"stage{stage}.block{block}.gate":
                    return round(side)
        return 2 * self.geometry.crop

    def fit_whitening(self, frames: Frames) -> None:
        """Whiten the colours that the agent sees in these frames."""
        if self.whitening is None:
            raise InputError("this agent does not whiten its colours: make it with whiten=True")
        self.whitening.fit(self._cropped(torch.as_tensor(frames)))

    def _cropped(self, frames: UInt8[Tensor, "batch 64 64 3"]) -> UInt8[Tensor, "batch h w 3"]:
        if len(self._seen) == 1:
            return frames[:, self._seen[0], self._seen[0]]
        rows = torch.cat([frames[:, run] for run in self._seen], dim=1)  # ten times as fast as indexing
        return torch.cat([rows[:, :, run] for run in self._seen], dim=2)

    def untrained(self) -> "Agent":
        if not self._is_as_built():
            return super().untrained()
        fresh = Agent(**self.options).to(self.stem.weight.device)
        fresh.whitening = self.whitening  # it is not learnt
        return fresh

    def _stage_sites(self) -> Iterator[str]:
        for number, stage in enumerate(self.stages):
            for name, layer in stage.named_children():
                if isinstance(layer, Block):
                    yield f"stage{number}.{name}.gate"
                yield f"stage{number}.{name}"
            yield f"stage{number}"

    def _check_sizes(self) -> None:
        options = self.options
        for name in ("kernel", "pool_size"):
            if options[name] % 2 == 0:
                raise InputError(f"{name} must be odd and between 1 and 15, not {options[name]}")
        in_blocks = 2 * sum(options["blocks"]) * (options["channels"] * options["kernel"]) ** 2
        parameters = in_blocks + 2 * math.prod(self.fc_input_shape) * options["hidden"]
        if parameters > MAX_PARAMETERS:
            raise InputError(
                f"this network would have about {parameters:,} parameters; the limit is {MAX_PARAMETERS:,}"
            )


def _stage(number: int, options: dict[str, Any]) -> nn.Sequential:
    kind = nn.MaxPool2d if options["pool"] == "max" else nn.AvgPool2d
    pool: nn.Module = kind(options["pool_size"], stride=2, padding=options["pool_size"] // 2)
    if number == 0 and options["stride"] > 1:
        pool = nn.Identity()
    elif number > 0 and options["normalise"]:
        pool = nn.Sequential(pool, Normalise())
    layers = OrderedDict(pool=pool)
    channels = options["channels"]
    for block in range(options["blocks"][number]):
        if options["normalise"] and block > 0 and block % 2 == 0:
            layers[f"normalise{block}"] = Normalise()
        gate = GatedConv2d(channels, channels, options["kernel"], gate=options["gate"], bias=options["bias"])
        layers[f"block{block}"] = Block(gate)
    return nn.Sequential(layers)


def _runs(lines: list[int]) -> list[slice]:
    """Rising numbers, as slices of those that follow each other."""
    firsts = [line for line in lines if line - 1 not in lines]
    lasts = [line for line in lines if line + 1 not in lines]
    return [slice(first, last + 1) for first, last in zip(firsts, lasts, strict=True)]


def checked_frames(frames: Frames) -> UInt8[Tensor, "batch 64 64 3"]:
    pixels = as_tensor(frames)
    if pixels.dtype != torch.uint8 or pixels.shape[1:] != (64, 64, 3):
        raise InputError(f"frames must be uint8 [batch, 64, 64, 3], not {pixels.dtype} {list(pixels.shape)}")
    return pixels


def _checked_blocks(blocks: Sequence[int]) -> list[int]:
    if not isinstance(blocks, list | tuple) or not 1 <= len(blocks) <= MAX_STAGES:
        raise InputError(
            f"blocks must list the blocks in each of 1 to {MAX_STAGES} stages, such as [3, 1], not {blocks}"
        )
    return [integer("the number of blocks in a stage", count, 1, 64) for count in blocks]
