"""A bilinear network for observations that are vectors. Each output is a quadratic function of the inputs."""

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from bimpala.envs import Environment
from bimpala.envs.gymnasium_env import as_environment
from bimpala.errors import InputError, check_range, integer
from bimpala.nn.agent import MAX_PARAMETERS, Outputs
from bimpala.nn.gates import GatedLinear
from bimpala.nn.sites import Network, as_tensor, noise

_MOST_NAMES = 16


class MLP(Network):
    """observation → fc → logits and value, where `fc` is a gate with biases. Its eigenvectors lie over the inputs.

    >>> MLP(["angle", "speed"], actions=3)(torch.zeros(5, 2))[0].shape
    torch.Size([5, 3])

    In a config, `inputs`, `actions` and `scale` may be null, and then come from the environment, as in `MLP.of`.

    Args:
        inputs: Their names, or how many there are. An observation of any shape is flattened.
        actions: Number of logits.
        hidden: Width of `fc`.
        gate: bilinear, relu, sigmoid, gelu or silu.
        scale: A factor on all inputs, or one for each, that brings them to about unit size.
    """

    def __init__(
        self,
        inputs: int | list[str] | None = None,
        *,
        actions: int | None = None,
        hidden: int = 64,
        gate: str = "bilinear",
        scale: float | list[float] | None = 1.0,
    ) -> None:
        super().__init__()
        if inputs is None or actions is None or scale is None:
            raise InputError("an MLP needs `inputs`, `actions` and `scale`; MLP.of(env) takes them from an environment")
        named = isinstance(inputs, list | tuple)
        count = integer("the number of inputs", len(inputs) if named else inputs, 1, 2**20)  # type: ignore[arg-type]
        hidden, actions = integer("hidden", hidden, 1, 65_536), integer("actions", actions, 1, 256)
        check_range("the number of weights in fc", 2 * count * hidden, 1, MAX_PARAMETERS)
        factors = [float(x) for x in scale] if isinstance(scale, list | tuple) else [float(scale)]
        if len(factors) not in (1, count) or not all(map(math.isfinite, factors)):
            raise InputError(f"scale must be one finite number, or one for each of the {count} inputs, not {scale}")
        self.input_names = [str(name) for name in inputs] if named else None  # type: ignore[union-attr]
        self.fc = GatedLinear(count, hidden, gate=gate, bias=True)
        self.logits, self.value = nn.Linear(hidden, actions), nn.Linear(hidden, 1)
        self.register_buffer("scale", torch.tensor(factors))
        self.options: dict[str, Any] = {"inputs": self.input_names or count, "actions": actions, "hidden": hidden}
        self.options |= {"gate": self.fc.kind, "scale": factors}
        nn.init.orthogonal_(self.logits.weight, gain=0.01)
        nn.init.zeros_(self.logits.bias)
        self.declare_sites(("fc", "logits", "value"))

    @classmethod
    def of(cls, env: Any, *, hidden: int = 64, gate: str = "bilinear") -> "MLP":
        """One whose inputs, actions and scale are those of an environment.

        Args:
            env: One of `bimpala.envs`, a `gymnasium.Env`, or the id of one.
            hidden: Width of `fc`.
            gate: bilinear, relu, sigmoid, gelu or silu.
        """
        return cls(**sizes_for(as_environment(env)), hidden=hidden, gate=gate)

    def usual_frames(self) -> Tensor:
        return noise(self.fc.left.weight.shape[1:]) / 255

    def forward(self, frames: Shaped[Any, "batch ..."]) -> Outputs:
        weight, x = self.logits.weight, as_tensor(frames)
        if x.ndim < 1 or x.shape[1:].numel() != self.fc.left.weight.shape[1]:
            raise InputError(f"this MLP has {self.fc.left.weight.shape[1]} inputs, but a batch is {list(x.shape)}")
        hidden: Tensor = self.fc(x.to(weight).reshape(len(x), -1) * self.get_buffer("scale"))
        with torch.autocast(weight.device.type, enabled=False):
            hidden = hidden.to(weight.dtype)
            return self.logits(hidden), self.value(hidden)[:, 0]


def sizes_for(env: Environment) -> dict[str, Any]:
    """An MLP's `inputs`, `actions` and `scale`. Three digits keep a config readable, and the same on every machine."""
    sizes = env.input_sizes().flatten()
    factors = [float(f"{factor:.3g}") for factor in 1 / np.where(sizes > 0, sizes, 1)]
    numbered = [f"input {i}" for i in range(len(sizes))] if len(sizes) <= _MOST_NAMES else len(sizes)
    return {
        "inputs": list(env.input_names) or numbered,
        "actions": env.actions,
        "scale": factors[0] if len(set(factors)) == 1 else factors,
    }
