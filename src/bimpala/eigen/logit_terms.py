"""A policy's logits as sums of terms, and the terms that carry a behaviour.

An action's logit, less the mean logit, is exactly  bias + Σᵢ λᵢ (fᵢ·x + oᵢ)²,  over the eigenvectors of `fc`.
"""

from collections.abc import Iterable

import torch

from bimpala.eigen.activations import layer_input
from bimpala.eigen.spectrum import decompose
from bimpala.envs.actions import action_groups
from bimpala.envs.behaviours import Behaviour
from bimpala.envs.play import outputs
from bimpala.nn.sites import Network

Term = tuple[str, int]  # an action, and a place in its spectrum
TOP = 8
_BATCH = 32


class LogitTerms:
    """The terms of each action's `TOP` largest eigenvectors, on a behaviour's frames."""

    def __init__(self, agent: Network, behaviour: Behaviour) -> None:
        self._measure = behaviour.measure
        self._logits, self._values = outputs(agent, behaviour.frames)
        self._rows = action_groups(self._logits.shape[1], agent.origin)
        x = torch.cat([layer_input(agent, "fc", part) for part in torch.from_numpy(behaviour.frames).split(_BATCH)])
        self._terms = {
            action: decompose(agent, "fc", action=action, centred=True).top(TOP).contributions(x)
            for action in self._rows
        }

    def without(self, terms: Iterable[Term]) -> float:
        """The behaviour, with each of these terms taken out of its action's logit."""
        logits = self._logits.clone()
        for action, index in terms:
            logits[:, self._rows[action]] -= self._terms[action][:, index, None]
        return float(self._measure(logits, self._values).mean())

    def ranked(self) -> list[Term]:
        """All the terms, from the one without which the behaviour is lowest."""
        terms = [(action, index) for action, own in self._terms.items() for index in range(own.shape[1])]
        return sorted(terms, key=lambda term: self.without([term]))
