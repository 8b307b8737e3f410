"""A few spectra that sum up a whole model, from its weights alone."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bimpala.eigen.directions import action_weights, as_direction
from bimpala.eigen.layers import bilinear_sites, factors, find_gate, last_gate
from bimpala.eigen.spectrum import eigenvalues
from bimpala.envs.actions import MOVES, action_names
from bimpala.nn.sites import Network, lacks

_MOST_ACTIONS = 8


def principal_direction(model: nn.Module, site: str) -> Float[Tensor, " out"]:
    """The unit direction whose form has the largest Σλ², with its largest entry positive."""
    layer = factors(find_gate(model, site)[1])
    left, right = layer.left, layer.right
    cross = left @ right.T
    inner = (left @ left.T) * (right @ right.T) + cross * cross.T  # twice ⟨Qₐ, Q_b⟩ for the products a and b
    direction = torch.linalg.eigh(layer.readout @ inner @ layer.readout.T).eigenvectors[:, -1]
    return direction * direction[direction.abs().argmax()].sign()


def moves_and_value(agent: nn.Module) -> dict[str, Float[Tensor, " out"]]:
    """The directions in `fc` of each move, centred, and of the value. Outside ProcGen: of the first actions."""
    names = action_names(len(action_weights(agent, 0)), getattr(agent, "origin", None))
    moves = [move for move in MOVES if move in names] or names[:_MOST_ACTIONS]
    asked = moves if lacks(agent, "value") else [*moves, "value"]
    return {name: as_direction(agent, "fc", action=name, centred=name != "value") for name in asked}


def survey(model: nn.Module) -> dict[str, Float[Tensor, " term"]]:
    """Eigenvalues by "<site>/<direction>": each layer's principal direction, and an agent's moves and value."""
    spectra: dict[str, Tensor] = {}
    for site in bilinear_sites(model):
        directions = {"principal": principal_direction(model, site)}
        if isinstance(model, Network) and site == last_gate(model):
            directions |= moves_and_value(model)
        values = eigenvalues(model, site, torch.stack(list(directions.values())))
        spectra |= {f"{site}/{name}": row for name, row in zip(directions, values, strict=True)}
    return spectra
