"""Making questions from what users name: a layer and a direction, an action, a behaviour, or an eigenvalue."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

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
from bimpala.nn.agent import Frames
from bimpala.nn.sites import Wrapped, admit, lacks, part
from bimpala.policies.contract import Reader

Action = str | int
_VERSUS = "`versus` compares two actions, so it goes with no other direction"


def layer_output(model: nn.Module, site: str, inputs: Any, direction: Any) -> Question:
    """Ask about a layer's output along a direction, in any model.

    Args:
        model: Any module that has a `forward`.
        site: One of its linear layers, convolutions or gates.
        inputs: A batch of the model's inputs. Each is one query.
        direction: The number of one of the layer's outputs (never an action: for those, use `decision`); a vector with
            a number for each output; one such vector for each input; or a tensor shaped like the layer's output. A
            convolution's output is summed over positions.
    """
    inputs = torch.from_numpy(inputs.copy()) if isinstance(inputs, np.ndarray) else inputs
    check_range("the number of queries", len(inputs), 1, MAX_QUERIES)
    model = private_copy(model)
    found = find(model, site)
    name = found.layer.name
    try:
        output = pass_through(model, found, inputs)[1]
    except NotImplementedError as error:
        raise InputError(f"{type(model).__name__} has no `forward`: give it one that calls {name}") from error
    alone = pass_through(model, found, inputs[:1])[1] if isinstance(inputs, Tensor) and len(inputs) > 1 else output[:1]
    if output.ndim < 2 or len(alone) != 1 or (isinstance(inputs, Tensor) and len(output) != len(inputs)):
        raise InputError(
            f"{name} gives {list(output.shape)} for {len(inputs)} inputs: the batch must be its first axis"
        )
    along, label = _along_output(direction, name, output, found.layer.axis % output.ndim)
    return LayerOutput(model, name, inputs, along, [label] * len(output))


def _along_output(direction: Any, name: str, output: Tensor, axis: int) -> tuple[Tensor, str]:
    """A direction in the shape of a layer's output, and a label for it."""
    label = f"{name} along a direction"
    if isinstance(direction, str):
        if not _is_number(direction):
            raise InputError(f"{direction!r} is no output of {name}: to ask about an action, use dual.decision")
        direction = int(direction)
    if isinstance(direction, Real) or getattr(direction, "ndim", None) == 0:
        number = integer(f"an output of {name}", direction, 0, output.shape[axis] - 1)
        direction = torch.arange(output.shape[axis]) == number
        label = f"output {number} of {name}"
    direction = torch.as_tensor(direction, dtype=torch.float64).detach().cpu()
    if direction.shape in (output.shape[axis : axis + 1], (len(output), output.shape[axis])):
        direction = direction.reshape(-1, *(n if i == axis else 1 for i, n in enumerate(output.shape) if i))
    elif direction.shape != output.shape:
        raise InputError(
            f"a direction of shape {list(direction.shape)} does not fit {name}, which gives {list(output.shape)}"
        )
    check_length("the direction", direction)
    return direction.expand_as(output), label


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
        agent: A network that gives logits, alone or beside a value.
        frames: One observation, or a batch of them. Each is one query.
        site: A layer, or "network" for all of them at once. Below the heads, the layer's output is read along the
            gradient of what is asked, which for a logit at `fc` is exactly the head's row.
        action: A name, a number or "value". By default the value at the site `value`, and else the likeliest action.
        versus: Another action, whose logit is subtracted.
    """
    agent = private_copy(agent)
    batch = _batch(frames, agent)
    check_range("the number of queries", len(batch), 1, MAX_QUERIES)
    agent = admit(agent, batch[:4])
    site = site.lower() if site.lower() in ("network", "value") else site
    if action is None and site == "value":
        action = "value"
    logits = logits_and_value(agent, batch)[0]
    # A distribution's logits are normalised. Only its head still has the numbers from before that.
    normalised = isinstance(agent, Wrapped) and bool(logits.logsumexp(1).abs().max() < 1e-5)
    before_normalising = normalised and not lacks(agent, "logits") and part(agent, site) == part(agent, "logits")
    word = "log-probability" if normalised and versus is None and not before_normalising else "logit"
    readings = [_reading(agent, row, action, versus, word) for row in logits]
    weights = torch.stack([each.weights for each in readings])
    labels = [each.label for each in readings]
    if site == "network":
        return NetworkOutput(agent, batch, weights, [f"{label}, in the whole network" for label in labels])
    if before_normalising and not weights[:, -1].any():
        return LayerOutput(agent, find(agent, part(agent, site)).layer.name, batch, weights[:, :-1], labels)
    return _along_gradient(agent, part(agent, site), batch, weights, labels)


class _Reading(NamedTuple):
    """Weights on the logits and then the value, and what their sum is called."""

    weights: Float[Tensor, " actions+1"]
    label: str


def _reading(
    agent: nn.Module, logits: Float[Tensor, " actions"], action: Action | None, versus: Action | None, word: str
) -> _Reading:
    name = _likeliest(agent, logits) if action is None else str(action).strip()
    if name.lower() == "value":
        if versus is not None:
            raise InputError("`versus` compares two actions, so it does not go with the value")
        return _Reading(torch.cat([torch.zeros_like(logits), torch.ones(1)]).double(), "the value")
    weights = _rows(agent, name, len(logits))
    label = f"the {word} of {name}"
    if versus is not None:
        weights = weights - _rows(agent, versus, len(logits))
        label += f" minus that of {versus}"
    if not weights.any():
        raise InputError(f"`versus` must differ from the action, and both are {name}")
    return _Reading(torch.cat([weights, torch.zeros(1)]), label)


def _along_gradient(
    agent: nn.Module, site: str, batch: Tensor, weights: Float[Tensor, "query output"], labels: list[str]
) -> Question:
    """A layer's output along the gradient of a reading. The label names the layer, unless the two are equal."""
    found = find(agent, site)
    name = found.layer.name
    outputs: list[Tensor] = []

    def keep(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        outputs.append(output.requires_grad_())
        return output.clone()

    with found.module.register_forward_hook(keep), torch.enable_grad():
        read = read_outputs(agent, batch, weights)
        reached = bool(outputs) and read.requires_grad
        direction = torch.autograd.grad(read.sum(), outputs[0], allow_unused=True)[0] if reached else None
    is_head = name in (part(agent, "logits"), part(agent, "value"))
    if direction is None or (is_head and not direction.any()):
        raise InputError(f"{labels[0]} does not pass through the site {name}")

    terms = (direction * outputs[0].detach()).flatten(1).double()
    rounding = 16 * torch.finfo(direction.dtype).eps * terms.abs().sum(1)
    if not is_head or ((terms.sum(1) - read.detach()).abs() > rounding).any():  # as for a dueling head
        labels = [f"{name} along {label}" for label in labels]
    return LayerOutput(agent, name, batch, direction, labels)


def behaviour(
    agent: nn.Module,
    frames: Frames,
    measure: Measure,
    *,
    versus: Frames | tuple[Frames, Measure] | None = None,
    site: str = "network",
    label: str = "the behaviour",
    every: int | None = None,
) -> Question:
    """Ask why an agent tends to do something: about the mean of a measure over many frames, as one query.

    Args:
        agent: A network that gives logits, alone or beside a value.
        frames: A batch of observations.
        measure: From the logits and values of all the frames, one differentiable number for each.
        versus: Other frames, whose mean is subtracted; or a pair of those and a measure of their own.
        site: "network", which needs every layer recorded or a replay; or one layer, with the others held at their
            final weights.
        label: What to call it in the answer.
        every: For the whole network, how many optimiser steps share one gradient of the behaviour. More is quicker,
            and the scores still add up, but each is less exact. By default, enough to make it cost as much as training.
    """
    agent = private_copy(agent)
    terms = [Term(_batch(frames, agent), partial(measured, measure), 1)]
    if versus is not None:
        others, their_measure = versus if isinstance(versus, tuple) else (versus, measure)
        terms.append(Term(_batch(others, agent), partial(measured, their_measure), -1))
    for term in terms:
        check_range("the number of frames", len(term.frames), 1, MAX_FRAMES)
    whole = site.strip().lower() == "network"
    agent = admit(agent, terms[0].frames[:4])
    names = list(sites(agent)) if whole else [find(agent, part(agent, site)).layer.name]
    question = BehaviourMean(agent, terms, names, whole, label if whole else f"{label}, through {names[0]}")
    if every is not None:
        if not whole:
            raise InputError("`every` is for the whole network: through one layer, one gradient serves all the steps")
        question.every = integer("every", every, 1, 10**9)
    if versus is not None and not isinstance(versus, tuple) and question.tied_to_frames():
        raise InputError("this measure holds something for each of its frames: give versus=(frames, their measure)")
    return question


def eigenvalue(
    agent: nn.Module,
    site: str,
    direction: Direction | None = None,
    *,
    action: Action | None = None,
    channel: int | None = None,
    index: int | Sequence[int] = 0,
    centred: bool = False,
    versus: Action | None = None,
) -> Question:
    """Ask how an eigenvalue of `eigen.decompose` formed. Give one of `direction`, `action` and `channel`.

    Args:
        agent: A network with bilinear layers.
        site: One of those layers.
        direction: An action's name, "value", a vector or a Path, as for `decompose`.
        action: An action's name or number, or "value".
        channel: The number of one of the layer's outputs.
        index: Which eigenvalues. Each is one query, and 0 is the largest in size.
        centred: For an action, subtract the mean of all actions' directions.
        versus: Another action, whose direction is subtracted from that of the action given.
    """
    vector = as_direction(agent, site, direction, action=action, channel=channel, centred=centred)
    if vector.ndim != 1:
        raise InputError("an eigenvalue belongs to one direction, not to a batch")
    if isinstance(direction, Integral | str):  # `as_direction` has refused a number that could be either
        if _is_number(str(direction)) and not centred:
            channel = int(direction)
        else:
            action = str(direction)

    if action is not None:
        name, head, mix = _of_head(agent, action, versus, centred)
        if versus is not None:
            vector = vector - as_direction(agent, site, action=versus, centred=centred)
    elif versus is None:
        name, head, mix = "a direction" if channel is None else f"channel {channel}", None, vector
    else:
        raise InputError(_VERSUS)

    check_length("the direction", vector)
    spectrum = decompose(agent, site, vector)
    indices = [integer("the eigenvalue's index", i, 0, len(spectrum.values) - 1) for i in np.atleast_1d(index)]
    filters = torch.cat([spectrum.filters.flatten(1), spectrum.offsets[:, None]], dim=1)[indices]
    site = find_gate(agent, site)[0]
    labels = [f"eigenvalue {i} of {name} at {site}" for i in indices]
    return Eigenvalue(agent, site, head and part(agent, head), mix, filters, labels)


def _of_head(agent: nn.Module, action: Action, versus: Action | None, centred: bool) -> tuple[str, str, Tensor]:
    """What an action's direction is called, the head that it is read from, and the weights on that head's rows."""
    name = f"action {action}" if _is_number(str(action)) else str(action)
    if "value" in (name.strip().lower(), str(versus).strip().lower()):
        if versus is not None:
            raise InputError(_VERSUS)
        return name, "value", torch.ones(1).double()
    mix = action_weights(agent, action, centred=centred)
    if versus is None:
        return name, "logits", mix
    mix = mix - action_weights(agent, versus, centred=centred)
    if not mix.any():
        raise InputError(f"`versus` must differ from the action, and both are {action}")
    return f"{name} minus {versus}", "logits", mix


def _is_number(text: str) -> bool:
    return text.strip().isdecimal()


def _rows(agent: nn.Module, action: Action, count: int) -> Float[Tensor, " actions"]:
    """The weights on the logits for which their sum is what an action stands for."""
    rows = find_actions(action, count, getattr(agent, "origin", None))
    return torch.zeros(count, dtype=torch.float64).index_fill_(0, torch.tensor(rows), 1 / len(rows))


def _likeliest(agent: nn.Module, logits: Float[Tensor, " actions"]) -> str:
    """In the maze several actions make one move, so their probabilities are added."""
    groups = action_groups(len(logits), getattr(agent, "origin", None))
    probabilities = logits.softmax(0)
    return max(groups, key=lambda name: float(probabilities[groups[name]].sum()))


def _batch(frames: Frames, agent: nn.Module) -> Tensor:
    """One observation is a batch of one. The network tells which it was given, since a state may be one number."""
    given = frames.cpu() if isinstance(frames, Tensor) else torch.from_numpy(np.array(frames))
    candidates = [given, given[None]]
    if given.ndim == 1 and given.count_nonzero() == 1 == given.sum():  # one-hot, and not the states 0 and 1
        candidates.reverse()
    return next((each for each in candidates if _is_batch(each, agent)), candidates[0] if given.ndim else given[None])


@torch.no_grad()
def _is_batch(frames: Tensor, agent: nn.Module) -> bool:
    """Whether two copies of its first entry give two rows of logits."""
    try:
        return Reader(agent).fits(agent(frames[[0, 0]]), 2)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
        return False
