"""Questions. Each is a function of the weights, with a slope G such that a change ΔW moves it by ⟨G, ΔW⟩.

A question holds a batch of queries, and a private copy of the model whose weights it asks about.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from bimpala.dual.layers import Errors, Keys, Layer, Site, Weights, find, sites
from bimpala.eigen import action_weights, as_direction, decompose
from bimpala.eigen.directions import Direction
from bimpala.envs.procgen import ACTION_NAMES, MOVES
from bimpala.errors import InputError, check_range
from bimpala.nn import Gate
from bimpala.nn.agent import Frames, is_hooked
from bimpala.nn.gates import ACTIVATIONS

MAX_QUERIES = 256
Values = Float[Tensor, " query"]
Action = str | int


class Question(ABC):
    """What to attribute. Make one with `decision`, `layer_output` or `eigenvalue`."""

    #: The layer input of each query, where there is one to compare training inputs with.
    keys: Keys | None = None

    def __init__(self, model: nn.Module, names: Sequence[str], labels: list[str]) -> None:
        check_range("the number of queries", len(labels), 1, MAX_QUERIES)
        self.model, self.labels = private_copy(model), labels
        self.sites = [find(self.model, name) for name in names]
        self.layers: list[Layer] = [site.layer for site in self.sites]
        self.state = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.weights = {name: weight.clone() for site in self.sites for name, weight in site.parameters.items()}

    @abstractmethod
    def value(self, weights: Weights) -> Values:
        """The quantity asked about, in float64."""

    @abstractmethod
    def identity(self) -> list[Tensor]:
        """With the weights, these tell this question from any other."""

    def measure(self, state: Weights) -> Values:
        """The quantity in a network with this whole state, where nothing is held fixed but the query itself."""
        return self.value(state)


class LayerOutput(Question):
    """u · layer(x), with the input x held at its final value. One slope serves every step."""

    def __init__(self, model: nn.Module, site: str, inputs: Any, direction: Tensor, labels: list[str]) -> None:
        super().__init__(model, [site], labels)
        self.inputs, self.direction = inputs, direction.double()
        self.keys, _ = _pass_through(self.model, self.sites[0], inputs)
        module = self.sites[0].module
        self.activation = ACTIVATIONS[module.kind if isinstance(module, Gate) else "bilinear"]

    def value(self, weights: Weights) -> Values:
        left, right = self._halves(weights)
        return (self.direction * self.activation(left) * right).flatten(1).sum(1)

    def slope(self, first: Weights, last: Weights) -> Weights:
        """Exact between these two sets of weights: Δ(ab) = Δa·b̄ + ā·Δb, and σ is replaced by its secant."""
        assert self.keys is not None
        (left0, right0), (left1, right1) = self._halves(first), self._halves(last)
        run = torch.where((left1 - left0).abs() < 1e-8, 1e-8, left1 - left0)
        secant = (self.activation(left0 + run) - self.activation(left0)) / ((left0 + run) - left0)
        halves = [secant * (right0 + right1) / 2, (self.activation(left0) + self.activation(left1)) / 2]
        layer = self.layers[0]
        errors = torch.cat([self.direction * half for half in halves[: len(layer.parts)]], self._axis)
        return {name: slope.float() for name, slope in layer.sample_gradients(self.keys.double(), errors).items()}

    def measure(self, state: Weights) -> Values:
        with _holding(self.model, state, self.state):
            return (self.direction * _pass_through(self.model, self.sites[0], self.inputs)[1]).flatten(1).sum(1)

    def identity(self) -> list[Tensor]:
        assert self.keys is not None
        return [self.keys, self.direction]

    @property
    def _axis(self) -> int:
        return -1 if self.layers[0].conv is None else 1

    def _halves(self, weights: Weights) -> tuple[Tensor, Tensor | float]:
        assert self.keys is not None
        layer = self.layers[0]
        stacked = layer.stack({name: weights[name].cpu().double() for name in layer.parameters})
        left, *right = layer.apply(self.keys.double(), *stacked).chunk(len(layer.parts), self._axis)
        return left, right[0] if right else 1.0


class PathQuestion(Question):
    """A quantity whose slope changes as training goes, so that it needs each step's weights."""

    @abstractmethod
    def gradient(self, weights: Weights) -> Weights:
        """Each query's gradient, along a new first axis."""


class NetworkOutput(PathQuestion):
    """A linear reading of the logits and the value, as a function of every weight."""

    def __init__(
        self, agent: nn.Module, frames: Tensor, reading: Float[Tensor, "query output"], labels: list[str]
    ) -> None:
        super().__init__(agent, list(sites(agent)), labels)
        covered = {id(parameter) for site in self.sites for parameter in site.parameters.values()}
        if others := [name for name, parameter in self.model.named_parameters() if id(parameter) not in covered]:
            raise InputError(f"{others[0]} is not part of a linear layer, a convolution or a gate: ask about one layer")
        self.frames, self.reading = frames, reading

    def value(self, weights: Weights) -> Values:
        return self._read(weights).double()

    def gradient(self, weights: Weights) -> Weights:
        found = backpropagate(self.sites, lambda: self._read(weights).sum())
        gradients = [site.layer.sample_gradients(*calls[0]) for site, calls in zip(self.sites, found, strict=True)]
        if any(len(calls) > 1 for calls in found):
            raise InputError("a layer of this network is called twice: ask about one layer")
        return {name: gradient for each in gradients for name, gradient in each.items()}

    def identity(self) -> list[Tensor]:
        return [self.frames, self.reading]

    def _read(self, weights: Weights) -> Values:
        for site in self.sites:
            for name, parameter in site.parameters.items():
                parameter.copy_(weights[name])
        return _read(self.model, self.frames, self.reading)


class Eigenvalue(PathQuestion):
    """fᵀQf = Σₘ uₘ (Lf)ₘ (Rf)ₘ, with f held at its final value. For an action, u is a row of a head, and moves."""

    def __init__(
        self, model: nn.Module, site: str, head: str | None, mix: Tensor, filters: Tensor, labels: list[str]
    ) -> None:
        super().__init__(model, [site, *filter(None, [head])], labels)
        self.head, self.mix, self.filters = head, mix, filters  # a filter's last entry is its offset

    def value(self, weights: Weights) -> Values:
        direction, left, right = self._factors(weights)
        return (direction * left * right).sum(1)

    def gradient(self, weights: Weights) -> Weights:
        direction, left, right = (factor.float() for factor in self._factors(weights))
        gradients, filters = {}, self.filters.float()
        for part, other in zip(self.layers[0].parts, (right, left), strict=True):
            shape = (len(filters), *weights[f"{part}.weight"].shape)
            gradients[f"{part}.weight"] = ((direction * other)[:, :, None] * filters[:, None, :-1]).view(shape)
            gradients[f"{part}.bias"] = direction * other * filters[:, -1:]
        if self.head:
            gradients[f"{self.head}.weight"] = self.mix.float()[:, None] * (left * right)[:, None]
            gradients[f"{self.head}.bias"] = torch.zeros(len(filters), len(self.mix))
        return {name: gradients[name] for name in self.weights}

    def identity(self) -> list[Tensor]:
        return [self.mix, self.filters]

    def _factors(self, weights: Weights) -> tuple[Tensor, Tensor, Tensor]:
        weight, bias = self.layers[0].stack({name: weights[name].cpu() for name in self.layers[0].parameters})
        both = self.filters[:, :-1] @ weight.flatten(1).double().T
        left, right = (both if bias is None else both + self.filters[:, -1:] * bias).chunk(2, dim=1)
        return self.mix @ weights[f"{self.head}.weight"].cpu().double() if self.head else self.mix, left, right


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
    output, name = _pass_through(model, found, inputs)[1], found.layer.name
    axis = output.ndim - 1 if found.layer.conv is None else 1
    label = f"{name} along a direction"
    if isinstance(direction, int):
        check_range(f"an output of {name}", direction, 0, output.shape[axis] - 1)
        direction, label = torch.arange(output.shape[axis]) == direction, f"output {direction} of {name}"
    direction = torch.as_tensor(direction, dtype=torch.float64).detach().cpu()
    if direction.shape in (output.shape[axis : axis + 1], (len(output), output.shape[axis])):
        direction = direction.reshape(-1, *(n if i == axis else 1 for i, n in enumerate(output.shape) if i))
    elif direction.shape != output.shape:
        raise InputError(
            f"a direction of shape {list(direction.shape)} does not fit {name}, which gives {list(output.shape)}"
        )
    if not direction.isfinite().all():
        raise InputError("the direction has numbers that are not finite")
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
            gradient of what is asked, which at `fc` is exactly the head's row.
        action: A name, a number or "value". By default the value at the site `value`, and else the likeliest action.
        versus: Another action, whose logit is subtracted.
    """
    pixels = torch.from_numpy(frames.copy()) if isinstance(frames, np.ndarray) else frames.cpu()
    pixels = pixels[None] if pixels.ndim == 3 else pixels
    check_range("the number of queries", len(pixels), 1, MAX_QUERIES)
    agent, site = private_copy(agent), site.lower() if site.lower() in ("network", "value") else site
    logits = agent(pixels)[0]
    if action is None and site == "value":
        action = "value"
    readings, labels = [], []
    for row in logits:
        name = _likeliest(agent, row) if action is None else str(action).strip()
        if name.lower() == "value":
            if versus is not None:
                raise InputError("`versus` compares two actions, so it does not go with the value")
            readings.append(torch.cat([torch.zeros_like(row), torch.ones(1)]).double())
            labels.append("the value")
            continue
        weights = action_weights(agent, name) - (0 if versus is None else action_weights(agent, versus))
        if not weights.any():
            raise InputError(f"`versus` must differ from the action, and both are {name}")
        readings.append(torch.cat([weights, torch.zeros(1)]))
        labels.append(f"the logit of {name}" + ("" if versus is None else f" minus that of {versus}"))
    reading = torch.stack(readings)
    if site == "network":
        return NetworkOutput(agent, pixels, reading, [f"{label}, in the whole network" for label in labels])

    found, outputs = find(agent, site), []

    def keep(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        outputs.append(output.requires_grad_())
        return output.clone()

    with found.module.register_forward_hook(keep), torch.enable_grad():
        (direction,) = torch.autograd.grad(_read(agent, pixels, reading).sum(), outputs[0])
    name = found.layer.name
    if name in ("logits", "value") and not direction.any():
        raise InputError(f"{labels[0]} does not pass through the site {name}")
    labels = labels if name in ("logits", "value") else [f"{name} along {label}" for label in labels]
    return LayerOutput(agent, name, pixels, direction, labels)


def eigenvalue(
    agent: nn.Module, site: str, direction: Direction, *, index: int | Sequence[int] = 0, centred: bool = False
) -> Question:
    """Ask how an eigenvalue of `decompose(agent, site, direction)` formed. Index 0 is the largest in size."""
    vector = as_direction(agent, site, direction, centred=centred)
    if vector.ndim != 1:
        raise InputError("an eigenvalue belongs to one direction, not to a batch")
    spectrum, indices = decompose(agent, site, vector), [index] if isinstance(index, int) else list(index)
    for i in indices:
        check_range("the eigenvalue's index", i, 0, len(spectrum.values) - 1)
    filters = torch.cat([spectrum.filters.flatten(1), spectrum.offsets[:, None]], dim=1)[indices]
    head, mix = None, vector
    if isinstance(direction, str):
        is_value = direction.strip().lower() == "value"
        head = "value" if is_value else "logits"
        mix = torch.ones(1).double() if is_value else action_weights(agent, direction, centred=centred)
    name = f"channel {direction}" if isinstance(direction, int) else direction if head else "a direction"
    return Eigenvalue(agent, site, head, mix, filters, [f"eigenvalue {i} of {name} at {site}" for i in indices])


def private_copy(model: nn.Module) -> nn.Module:
    """A frozen copy on the CPU. A LightningModule's trainer is not copied with it."""
    if is_hooked(model):
        raise InputError("the agent has hooks on, and was not trained with them: ask outside the `with` block")
    return copy.deepcopy(model).cpu().eval().requires_grad_(False)


def backpropagate(chosen: Sequence[Site], loss: Callable[[], Tensor]) -> list[list[tuple[Keys, Errors]]]:
    """The keys and errors of each call of each site, in a frozen model. Only the backward work they need is done."""
    calls: list[tuple[int, Keys, Any]] = []

    def hook(i: int) -> Callable[..., Tensor]:
        def keep(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            output = output if output.requires_grad else output.requires_grad_().clone()
            calls.append((i, inputs[0].detach().to(output.dtype), get_gradient_edge(output)))
            return output

        return keep

    with ExitStack() as stack, torch.enable_grad():
        for i, site in enumerate(chosen):
            stack.enter_context(site.mapper.register_forward_hook(hook(i)))
        total = loss()
    errors = torch.autograd.grad(total, [edge for *_, edge in calls])
    found: list[list[tuple[Keys, Errors]]] = [[] for _ in chosen]
    for (i, keys, _), error in zip(calls, errors, strict=True):
        found[i].append((keys.float(), error.float()))
    return found


def _read(agent: nn.Module, frames: Tensor, reading: Float[Tensor, "query output"]) -> Values:
    logits, value = agent(frames)
    return (torch.cat([logits, value[:, None]], dim=1) * reading).sum(1)


def _likeliest(agent: nn.Module, logits: Float[Tensor, " actions"]) -> str:
    """In the maze several actions make one move, so their probabilities are added."""
    names = dict(enumerate(ACTION_NAMES if len(logits) == len(ACTION_NAMES) else map(str, range(len(logits)))))
    if getattr(getattr(agent, "origin", None), "game", None) == "maze":
        names |= {row: move for move, rows in MOVES.items() for row in rows}
    chances = dict.fromkeys(names.values(), 0.0)
    for row, chance in enumerate(logits.softmax(0).tolist()):
        chances[names[row]] += chance
    return max(chances, key=chances.__getitem__)


def _pass_through(model: nn.Module, site: Site, inputs: Any) -> tuple[Keys, Tensor]:
    """A layer's input and output."""
    seen: list[tuple[Keys, Tensor]] = []
    with site.module.register_forward_hook(lambda _, x, y: seen.append((x[0].clone(), y.clone()))), torch.no_grad():
        model(inputs)
    if len(seen) != 1:
        raise InputError(f"{site.layer.name} is called {len(seen)} times in a forward pass, so it has no one output")
    return seen[0]


@contextmanager
def _holding(model: nn.Module, state: Weights, own: Weights) -> Iterator[None]:
    model.load_state_dict(state)
    try:
        yield
    finally:
        model.load_state_dict(own)
