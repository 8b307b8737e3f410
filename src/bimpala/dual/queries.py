"""Making questions from what users name: a layer and a direction, an action, a behaviour, or an eigenvalue."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from bimpala.dual.core.behaviour import BehaviourMean, Term
from bimpala.dual.core.layers import find, sites
from bimpala.dual.core.passes import logits_and_value, pass_through, private_copy
from bimpala.dual.core.questions import MAX_QUERIES, Eigenvalue, LayerOutput, NetworkOutput, Question, read_outputs
from bimpala.eigen import action_weights, as_direction, decompose
from bimpala.eigen.directions import Direction, check_length
from bimpala.eigen.layers import find_gate
from bimpala.envs.actions import action_groups, find_actions
from bimpala.envs.behaviours import MAX_FRAMES, Measure, measured
from bimpala.errors import InputError, check_range, integer
from bimpala.nn import MLP
from bimpala.nn.agent import Frames
from bimpala.nn.sites import Wrapped, admit, lacks, part

Action = str | int


def layer_output(model: nn.Module, site: str, inputs: Any, direction: Any) -> Question:
    """Ask about a layer's output along a direction, in any model, for a batch of the model's inputs.

    Args:
        direction: An output's index; a vector with a number for each output; one such vector for each input; or a
            tensor shaped like the layer's output. A convolution's output is summed over positions.
    """
    inputs = torch.from_numpy(inputs.copy()) if isinstance(inputs, np.ndarray) else inputs
    check_range("the number of queries", len(inputs), 1, MAX_QUERIES)
    model = private_copy(model)
    found = find(model, site)
    output, name = pass_through(model, found, inputs)[1], found.layer.name
    alone = pass_through(model, found, inputs[:1])[1] if isinstance(inputs, Tensor) and len(inputs) > 1 else output[:1]
    if output.ndim < 2 or len(alone) != 1 or (isinstance(inputs, Tensor) and len(output) != len(inputs)):
        raise InputError(
            f"{name} gives {list(output.shape)} for {len(inputs)} inputs: the batch must be its first axis"
        )
    axis = found.layer.axis % output.ndim
    label = f"{name} along a direction"
    if isinstance(direction, Real) or getattr(direction, "ndim", None) == 0:
        direction = integer(f"an output of {name}", direction, 0, output.shape[axis] - 1)
        direction, label = torch.arange(output.shape[axis]) == direction, f"output {direction} of {name}"
    direction = torch.as_tensor(direction, dtype=torch.float64).detach().cpu()
    if direction.shape in (output.shape[axis : axis + 1], (len(output), output.shape[axis])):
        direction = direction.reshape(-1, *(n if i == axis else 1 for i, n in enumerate(output.shape) if i))
    elif direction.shape != output.shape:
        raise InputError(
            f"a direction of shape {list(direction.shape)} does not fit {name}, which gives {list(output.shape)}"
        )
    check_length("the direction", direction)
    return LayerOutput(model, name, inputs, direction.expand_as(output), [label] * len(output))


def decision(
    agent: nn.Module,
    frames: Frames,
    *,
    site: str = "logits",
    action: Action | None = None,
    versus: Action | None = None,
) -> Question:
    """Ask why an agent favours an action, or holds a value, on each frame.

    Args:
        site: A layer, or "network" for all of them at once. Below the heads, the layer's output is read along the
            gradient of what is asked, which for a logit at `fc` is exactly the head's row.
        action: A name, a number or "value". By default the value at the site `value`, and else the likeliest action.
        versus: Another action, whose logit is subtracted.
    """
    pixels = _pixels(frames, agent)
    check_range("the number of queries", len(pixels), 1, MAX_QUERIES)
    agent = admit(private_copy(agent), pixels[:4])
    site = site.lower() if site.lower() in ("network", "value") else site
    logits = logits_and_value(agent, pixels)[0]
    if action is None and site == "value":
        action = "value"
    # A distribution's logits are normalised. Only its head still has the numbers from before that.
    normalised = isinstance(agent, Wrapped) and versus is None and bool(logits.logsumexp(1).abs().max() < 1e-5)
    at_head = not lacks(agent, "logits") and part(agent, site) == part(agent, "logits")
    kind = "log-probability" if normalised and not at_head else "logit"
    readings, labels = [], []
    for row in logits:
        name = _likeliest(agent, row) if action is None else str(action).strip()
        if name.lower() == "value":
            if versus is not None:
                raise InputError("`versus` compares two actions, so it does not go with the value")
            readings.append(torch.cat([torch.zeros_like(row), torch.ones(1)]).double())
            labels.append("the value")
            continue
        weights = _rows(agent, name, len(row)) - (0 if versus is None else _rows(agent, versus, len(row)))
        if not weights.any():
            raise InputError(f"`versus` must differ from the action, and both are {name}")
        readings.append(torch.cat([weights, torch.zeros(1)]))
        labels.append(f"the {kind} of {name}" + ("" if versus is None else f" minus that of {versus}"))
    reading = torch.stack(readings)
    if site == "network":
        return NetworkOutput(agent, pixels, reading, [f"{label}, in the whole network" for label in labels])

    found, outputs = find(agent, part(agent, site)), []
    heads = [part(agent, "logits"), part(agent, "value")]

    def keep(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        outputs.append(output.requires_grad_())
        return output.clone()

    with found.module.register_forward_hook(keep), torch.enable_grad():
        (direction,) = torch.autograd.grad(read_outputs(agent, pixels, reading).sum(), outputs[0])
    name = found.layer.name
    if isinstance(agent, Wrapped) and name == heads[0] and not lacks(agent, "logits"):
        direction = reading[:, :-1].to(direction)  # the head's own logits, where a distribution would normalise them
    if name in heads and not direction.any():
        raise InputError(f"{labels[0]} does not pass through the site {name}")
    labels = labels if name in heads else [f"{name} along {label}" for label in labels]
    return LayerOutput(agent, name, pixels, direction, labels)


def behaviour(
    agent: nn.Module,
    frames: Frames,
    measure: Measure,
    *,
    versus: Frames | tuple[Frames, Measure] | None = None,
    site: str = "network",
    label: str = "the behaviour",
) -> Question:
    """Ask why an agent tends to do something: about the mean of a measure over many frames, as one query.

    Args:
        measure: From the logits and values of all the frames, one differentiable number for each.
        versus: Other frames, whose mean is subtracted; or a pair of those and a measure of their own.
        site: "network", which needs every layer recorded or a replay; or one layer, with the others held at their
            final weights.
    """
    sets = [
        (frames, measure),
        *([] if versus is None else [versus if isinstance(versus, tuple) else (versus, measure)]),
    ]
    signed = zip(sets, (1, -1), strict=False)
    terms = [Term(_pixels(each, agent), partial(measured, own), sign) for (each, own), sign in signed]
    for term in terms:
        check_range("the number of frames", len(term.frames), 1, MAX_FRAMES)
    whole = site.strip().lower() == "network"
    agent = admit(private_copy(agent), terms[0].frames[:4])
    names = list(sites(agent)) if whole else [find(agent, part(agent, site)).layer.name]
    question = BehaviourMean(agent, terms, names, whole, label if whole else f"{label}, through {names[0]}")
    if versus is not None and not isinstance(versus, tuple) and question.tied_to_frames():
        raise InputError("this measure holds something for each of its frames: give versus=(frames, their measure)")
    return question


def _rows(agent: nn.Module, action: Action, count: int) -> Float[Tensor, " actions"]:
    """The weights on the logits for which their sum is what an action stands for."""
    rows = find_actions(action, count, getattr(agent, "origin", None))
    return torch.zeros(count, dtype=torch.float64).index_fill_(0, torch.tensor(rows), 1 / len(rows))


def _pixels(frames: Frames, agent: nn.Module) -> Tensor:
    """A batch. One frame, or one vector, is a batch of one."""
    pixels = frames.cpu() if isinstance(frames, Tensor) else torch.from_numpy(np.array(frames))
    if isinstance(agent, MLP):
        return pixels[None] if pixels.numel() == agent.fc.left.weight.shape[1] and len(pixels) > 1 else pixels
    return pixels[None] if pixels.ndim == 1 or (pixels.ndim == 3 and pixels.dtype == torch.uint8) else pixels


def eigenvalue(
    agent: nn.Module,
    site: str,
    direction: Direction,
    *,
    index: int | Sequence[int] = 0,
    centred: bool = False,
    versus: Action | None = None,
) -> Question:
    """Ask how an eigenvalue of `decompose(agent, site, direction)` formed. Index 0 is the largest in size.

    Args:
        versus: Another action, whose direction is subtracted from that of the action given.
    """
    vector = as_direction(agent, site, direction, centred=centred)
    if versus is not None:
        if not isinstance(direction, str) or "value" in (direction.strip().lower(), str(versus).strip().lower()):
            raise InputError("`versus` compares two actions, so it goes with no other direction")
        vector = vector - as_direction(agent, site, str(versus), centred=centred)
        if not vector.any():
            raise InputError(f"`versus` must differ from the action, and both are {direction}")
    if vector.ndim != 1:
        raise InputError("an eigenvalue belongs to one direction, not to a batch")
    check_length("the direction", vector)
    spectrum = decompose(agent, site, vector)
    indices = [integer("the eigenvalue's index", i, 0, len(spectrum.values) - 1) for i in np.atleast_1d(index)]
    filters = torch.cat([spectrum.filters.flatten(1), spectrum.offsets[:, None]], dim=1)[indices]
    head, mix = None, vector
    if isinstance(direction, str):
        is_value = direction.strip().lower() == "value"
        head = "value" if is_value else "logits"
        mix = torch.ones(1).double() if is_value else action_weights(agent, direction, centred=centred)
    name = f"channel {direction}" if isinstance(direction, Integral) else direction if head else "a direction"
    if versus is not None:
        mix = mix - action_weights(agent, versus, centred=centred)
        name = f"{name} minus {versus}"
    site, head = find_gate(agent, site)[0], head and part(agent, head)
    return Eigenvalue(agent, site, head, mix, filters, [f"eigenvalue {i} of {name} at {site}" for i in indices])


def _likeliest(agent: nn.Module, logits: Float[Tensor, " actions"]) -> str:
    """In the maze several actions make one move, so their probabilities are added."""
    groups, probabilities = action_groups(len(logits), getattr(agent, "origin", None)), logits.softmax(0)
    return max(groups, key=lambda name: float(probabilities[groups[name]].sum()))
