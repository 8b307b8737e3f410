"""The network of Stable-Baselines3's `MlpPolicy` and `CnnPolicy`, for discrete actions."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from bimpala.errors import InputError, choice
from bimpala.nn.agent import Outputs
from bimpala.nn.sites import Network, as_tensor, noise

ACTIVATIONS: dict[str, type[nn.Module]] = {
    kind.__name__: kind
    for kind in (nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid, nn.Identity)
}
_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel and stride, from Mnih et al. (2015)


class Standardise(nn.Module):
    """What `VecNormalize` does to observations, with its statistics held still, and in float64 as there."""

    mean: Tensor
    variance: Tensor
    epsilon: Tensor
    clip: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(*shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(*shape, dtype=torch.float64))
        self.register_buffer("epsilon", torch.zeros((), dtype=torch.float64))
        self.register_buffer("clip", torch.ones((), dtype=torch.float64))

    def fill(self, mean: Any, variance: Any, epsilon: float, clip: float) -> None:
        """Take copies of these statistics."""
        device = "cpu" if self.mean.is_meta else self.mean.device
        for name, given in {"mean": mean, "variance": variance, "epsilon": epsilon, "clip": clip}.items():
            setattr(self, name, torch.tensor(given, dtype=torch.float64, device=device))

    def forward(self, x: Shaped[Tensor, "batch ..."]) -> Float[Tensor, "batch ..."]:
        x = x.to(self.mean.device)
        return ((x - self.mean) / (self.variance + self.epsilon).sqrt()).clamp(-self.clip, self.clip)


class ActorCritic(Network):
    """observation → features → `actor` → `logits`, and features → `critic` → `value`.

    >>> ActorCritic([4], actions=2, actor=[8], critic=[8]).sites
    ('actor.0', 'logits', 'critic.0', 'value')

    Args:
        shape: Of one observation. An image's has the channels first, and one that has them last is transposed.
        encoding: "numbers"; "pixels", which are divided by 255; or "one_hot", for one of `shape[0]` states.
        normalise: Whether observations first pass through `normalise`, which holds `VecNormalize`'s statistics.
        features: The width of the convolutional features. With None, an observation is only flattened.
        shared: Whether the critic reads the actor's features, rather than `critic_features`.
        trunk: The widths of hidden layers that both read, as in models of Stable-Baselines3 before 1.8.
        actor, critic: The widths of their hidden layers.
    """

    def __init__(
        self,
        shape: Sequence[int],
        *,
        actions: int,
        encoding: str = "numbers",
        normalise: bool = False,
        features: int | None = None,
        shared: bool = True,
        trunk: Sequence[int] = (),
        actor: Sequence[int] = (),
        critic: Sequence[int] = (),
        activation: str = "Tanh",
    ) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.encoding = choice("encoding", encoding, ("numbers", "pixels", "one_hot"))
        activation = choice("activation", activation, ACTIVATIONS)
        widths = [features or math.prod(shape), *trunk]
        width = widths[-1]
        self.normalise = Standardise(shape) if normalise else None
        self.features = _features(shape, features)
        self.trunk = _hidden(widths, activation)
        self.actor = _hidden([width, *actor], activation)
        self.logits = nn.Linear([width, *actor][-1], actions)
        self.critic_features = None if shared or features is None else _features(shape, features)
        self.critic = _hidden([width, *critic], activation)
        self.value = nn.Linear([width, *critic][-1], 1)
        self.options: dict[str, Any] = {
            "shape": list(shape),
            "actions": actions,
            "encoding": self.encoding,
            "normalise": normalise,
            "features": features,
            "shared": shared,
            "trunk": list(trunk),
            "actor": list(actor),
            "critic": list(critic),
            "activation": activation,
        }

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(name for name, layer in self.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d))

    def usual_frames(self) -> Tensor:
        if self.encoding == "one_hot":
            return torch.tensor([0, self.shape[0] - 1])
        return noise(self.shape)

    def forward(self, frames: Shaped[Any, "batch ..."]) -> Outputs:
        x = self._encode(as_tensor(frames).to(self.logits.weight.device))
        features = self.trunk(self.features(x))
        logits = self.logits(self.actor(features))
        if self.critic_features is not None:
            features = self.critic_features(x)
        return logits, self.value(self.critic(features))[:, 0]

    def _encode(self, x: Tensor) -> Tensor:
        if self.encoding == "one_hot" and x.numel() == len(x):
            if x.min() < 0 or x.max() >= self.shape[0]:
                raise InputError(f"this network knows the states 0 to {self.shape[0] - 1}, and was given others")
            x = F.one_hot(x.flatten().long(), self.shape[0])
        if x.ndim == 4 and x.shape[1:] != self.shape and x.movedim(3, 1).shape[1:] == self.shape:
            x = x.movedim(3, 1)
        if x.shape[1:] != self.shape:
            raise InputError(f"this network takes observations of shape {list(self.shape)}, not {list(x.shape[1:])}")
        if self.normalise is not None:
            x = self.normalise(x)
        x = x.to(self.logits.weight)
        return x / 255 if self.encoding == "pixels" else x


def _features(shape: Sequence[int], width: int | None) -> nn.Module:
    if width is None:
        return nn.Flatten()
    channels, *sides = shape
    layers: list[nn.Module] = []
    for outputs, kernel, stride in _CONVOLUTIONS:
        layers += [nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU()]
        channels = outputs
        sides = [(side - kernel) // stride + 1 for side in sides]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * math.prod(sides), width), nn.ReLU())


def _hidden(widths: list[int], activation: str) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers)
