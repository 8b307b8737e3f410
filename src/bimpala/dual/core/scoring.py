"""The one primitive: going backward through the optimiser's steps, and scoring each sample.

With the symbols of `optimiser`, and Gₜ the question's gradient over step t,

    Sₜ = Gₜ ⊙ Dₜ + momentumₜ₊₁ · Sₜ₊₁        score of sample i = −intakeₜ · clipₜ · eₜᵢᵀ Sₜ xₜᵢ / ranks.

What no sample did goes to the base: weight decay, and the momentum that was carried into the first step.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from bimpala.dual.core.history import Record, Step
from bimpala.dual.core.layers import Weights
from bimpala.dual.core.questions import Question, Values

_TOLERANCE = 6e-3  # of the whole change, for questions that refine their gradients
_RUNNING = ("carry", "kept", "decay", "unattributed", "causes")
_MAP_SIDE = 16  # where a score fell is kept on a grid of at most this side


class RecordScores(NamedTuple):
    """What the samples of one record did for each query."""

    layer: int
    ids: Int[Tensor, " sample"]
    scores: Float[Tensor, "query sample"]
    attention: Float[Tensor, "query sample"] | None
    where: Float[Tensor, "query sample h w"] | None
    cosine: Float[Tensor, "query sample"] | None


class Scorer:
    """Takes the steps from `last` back to `first`, for one question. `maps` is as for `attribute`.

    Attributes:
        differentiable: Whether the scores keep the graph of the errors that they come from.
    """

    differentiable = False

    def __init__(
        self, question: Question, first: Weights, last: Weights, steps: int, device: torch.device, maps: bool = False
    ) -> None:
        self.question = question
        self.device = device
        self.first = {name: first[name] for name in question.weights}
        self._maps = maps
        is_of_fc = [layer.name for layer in question.layers] == ["fc"]
        self._cells = getattr(question.model, "fc_input_shape", None) if maps and is_of_fc else None
        question.move(device)
        self._steps = steps
        self._tolerance = _TOLERANCE * (question.value(last) - question.value(first)).abs()
        self._fixed: Weights | None = None
        self._rows: Tensor | slice = slice(None)  # of each parameter: the only ones that are followed
        self._outputs: Tensor | None = None  # the same, in the errors of a layer whose parts are stacked
        if question.fixed:
            self._fix_gradient(first, last)
        count = len(question.labels)
        self.carry = {k: torch.zeros(count, *w[self._rows].shape, device=device) for k, w in question.weights.items()}
        self.kept = dict.fromkeys(question.weights, 1.0)  # how much of this step's change the later decay leaves
        self.decay = torch.zeros(count, dtype=torch.float64)
        self.unattributed = torch.zeros_like(self.decay)
        self.causes: dict[str, list[int]] = {}  # by "<cause> <layer>": its first and last step, and how many it had
        self.keys = None if question.keys is None else question.keys.flatten(1).float().to(device)
        self._line: Weights = {}  # the gradient that the steps now taken share
        self._line_start = math.inf  # the first of those steps

    def _fix_gradient(self, first: Weights, last: Weights) -> None:
        """One gradient serves every step, and only the rows in which it is not zero are followed."""
        question = self.question
        if (rows := question.rows()) is not None:
            width = len(next(iter(question.weights.values())))
            self._rows = rows
            self._outputs = torch.cat([rows + i * width for i in range(len(question.layers[0].parts))]).to(self.device)
        gradients = self._mean_gradient(first, last, self._tolerance / 10)
        self._fixed = self._moved({name: gradient[:, self._rows] for name, gradient in gradients.items()})

    def take(self, step: Step) -> Iterator[RecordScores]:
        gradients = self._fixed or self._along_step(step)
        scaled = {}
        for name, carry in self.carry.items():
            c = step.coefficients[name]
            carry.addcmul_(gradients[name], step.gains[name][self._rows], value=self.kept[name])
            scaled[name] = carry * (-c.intake * c.clip / step.ranks)
            if name in step.pushes:
                self.unattributed -= _dot(carry, step.pushes[name][self._rows])
            if name in step.jumps:
                self.unattributed += self.kept[name] * _dot(gradients[name], step.jumps[name][self._rows])
            carry.mul_(c.momentum)
            if self._fixed:
                self.kept[name] *= c.shrink
            elif c.shrink != 1:
                self.decay += (c.shrink - 1) * _dot(gradients[name], step.path[step.place][name])
        for i, layer in enumerate(self.question.layers):
            for cause in step.causes.get(layer.name, ()):
                _, last, count = self.causes.get(f"{cause} {layer.name}", (0, step.number, 0))
                self.causes[f"{cause} {layer.name}"] = [step.number, last, count + 1]
            for record in (record for record in step.records if record.layer == layer.name):
                with torch.set_grad_enabled(self.differentiable):
                    scores = self._score(i, record, scaled)
                yield scores

    def _score(self, i: int, record: Record, gradients: Weights) -> RecordScores:
        layer = self.question.layers[i]
        _, ids, keys, errors = record
        if self._outputs is not None:
            errors = errors.index_select(layer.axis, self._outputs)
        attention = where = cosine = None
        if self.keys is not None and self.keys.shape[1] == math.prod(keys.shape[1:]):
            attention = self.keys @ keys.flatten(1).T
            if self._maps:
                cosine = attention / torch.outer(self.keys.norm(dim=1), keys.flatten(1).norm(dim=1)).clamp(min=1e-30)
        if layer.conv is not None and len(self.question.layers) == 1:
            where = _coarse(layer.scores_by_position(keys, errors, gradients))
        scores = layer.scores(keys, errors, gradients) if where is None else where.sum((2, 3))
        if self._cells is not None and self._cells[1:] != (1, 1):  # a bias's part of the score has no place
            where = (errors @ layer.stack(gradients, dim=1)[0] * keys).unflatten(2, self._cells).sum(dim=2)
        return RecordScores(i, ids, scores, attention, where, cosine)

    def base(self, momenta: Weights) -> Values:
        """The quantity without any sample's score. Call it after the first step, with the momenta from before it."""
        base = self.question.value(self.first) + self.decay
        for name, carry in self.carry.items():
            base -= _dot(carry, momenta[name][self._rows])
            if self._fixed:
                base += (self.kept[name] - 1) * _dot(self._fixed[name], self.first[name][self._rows])
        return base

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _RUNNING}

    def restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state, carry=self._moved(state["carry"]))

    def _along_step(self, step: Step) -> Weights:
        """The mean gradient over the line of steps that this one is on. Lines join, whatever the batches' sizes."""
        if step.number < self._line_start:
            stride = self.question.stride(max(1, len(step.records[0].ids) if step.records else 1))
            earlier = step.place % stride
            tolerance = self._tolerance * (stride / self._steps) ** 0.5  # misses add up like a random walk
            first = step.path[step.place - earlier]
            self._line = self._moved(self._mean_gradient(first, step.path[step.place + 1], tolerance))
            self._line_start = step.number - earlier
        return self._line

    def _mean_gradient(self, first: Weights, last: Weights, tolerance: Values) -> Weights:
        """A sample moves tied weights alike, so what counts is the mean of the question's gradient over them."""
        gradients = self.question.mean_gradient(first, last, tolerance)
        return {name: x for layer in self.question.layers for name, x in layer.tied(gradients, dim=1).items()}

    def _moved(self, tensors: Weights) -> Weights:
        return {name: tensor.to(self.device) for name, tensor in tensors.items()}


def _dot(gradients: Float[Tensor, "query ..."], weight: Tensor) -> Values:
    return (gradients.flatten(1).double() @ weight.to(gradients.device).flatten().double()).cpu()


def _coarse(scores: Float[Tensor, "query sample h w"]) -> Float[Tensor, "query sample h2 w2"]:
    window = [-(-side // _MAP_SIDE) for side in scores.shape[2:]]
    return F.avg_pool2d(scores, (window[0], window[1]), ceil_mode=True, divisor_override=1)
