"""What a circuit explains: a logit, a choice between two actions, or the value."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from bimpala.eigen.directions import action_weights
from bimpala.envs.actions import action_groups
from bimpala.errors import InputError
from bimpala.nn.sites import Network, lacks
from bimpala.results import UNSAVED

Action = str | int
VALUE = "value"


class NoCircuit(InputError):
    """This network's output cannot be accounted for exactly."""


@dataclass(frozen=True)
class Decision:
    """One number that an agent gives: `weights` times the output of one of its heads.

    Attributes:
        action: An action's name or number, or "value".
        versus: An action whose logit is subtracted.
        centred: Whether the mean of all logits is subtracted.
        weights: On the head's rows. The decision of a loaded circuit has none.
    """

    action: str
    versus: str | None
    centred: bool
    weights: Float[Tensor, " row"] = field(default_factory=lambda: torch.empty(0), metadata=UNSAVED)

    @classmethod
    def of(cls, agent: Network, action: Action, versus: Action | None = None, centred: bool = False) -> "Decision":
        name = str(action).strip()
        for head in ("logits", VALUE) if name.lower() == VALUE else ("logits",):
            if lacks(agent, head):
                raise NoCircuit(f"this {type(agent).__name__} has no linear head for `{head}`, where a circuit ends")
        if name.lower() == VALUE:
            if versus is not None or centred:
                raise InputError("`versus` and `centred` compare actions, so they do not go with the value")
            return cls(VALUE, None, False, torch.ones(1, dtype=torch.float64))
        if versus is None:
            return cls(name, None, centred, action_weights(agent, name, centred=centred))
        weights = action_weights(agent, name) - action_weights(agent, versus)
        if not weights.any():
            raise InputError(f"`versus` must differ from the action, and both are {name}")
        return cls(name, str(versus).strip(), False, weights)  # a difference is the same, centred or not

    @property
    def head(self) -> str:
        return VALUE if self.action == VALUE else "logits"

    @property
    def label(self) -> str:
        if self.action == VALUE:
            return "the value"
        if self.versus is not None:
            return f"the logit of {self.action} minus that of {self.versus}"
        if self.centred:
            return f"the logit of {self.action} minus the mean logit"
        return f"the logit of {self.action}"


@dataclass(frozen=True)
class Policy:
    """The probability of each named action on each frame. Actions that do the same share a name, and add up."""

    names: list[str]
    probabilities: Float[Tensor, "frame name"]

    @classmethod
    def of(cls, agent: Network, logits: Float[Tensor, "frame actions"]) -> "Policy":
        groups = action_groups(logits.shape[1], agent.origin)
        each = logits.detach().softmax(dim=1)
        return cls(list(groups), torch.stack([each[:, rows].sum(dim=1) for rows in groups.values()], dim=1))

    @property
    def choices(self) -> Int[Tensor, " frame"]:
        """Each frame's likeliest action, as a place in `names`."""
        return self.probabilities.argmax(dim=1)

    @property
    def mean(self) -> dict[str, float]:
        return dict(zip(self.names, self.probabilities.mean(dim=0).tolist(), strict=True))

    @property
    def likeliest(self) -> str:
        """Over all the frames."""
        return self.names[int(self.probabilities.mean(dim=0).argmax())]
