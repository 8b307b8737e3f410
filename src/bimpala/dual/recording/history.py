"""Reading a recorded history.

A shard has the weights from before its steps. Those in between, and gains that it does not store, are rebuilt from its
keys and errors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from bimpala.dual.core.history import Settled, Step
from bimpala.dual.core.layers import Layer, Weights
from bimpala.dual.core.questions import Question
from bimpala.dual.recording.shards import INDEX, Index, layer_fingerprint
from bimpala.errors import InputError
from bimpala.hardware.devices import find_device
from bimpala.run import Run


class Recorded:
    """The shards that lead to the weights of some questions."""

    drift: float | None = None

    def __init__(self, run: Run, questions: Sequence[Question], device: str | torch.device = "cpu") -> None:
        self.device = find_device(device)
        self._needs_path = not all(question.fixed for question in questions)
        if not run.records().is_dir():
            raise InputError(f"{run} recorded no layers; a PPO run can still be traced with --replay")
        first = Index.read(run.records())
        self.indexes = [first, *(Index.read(run.records(rank)) for rank in range(1, first.ranks))]
        self.layers = {layer.name: layer for question in questions for layer in question.layers}
        self.final = {name: weight for question in questions for name, weight in question.weights.items()}
        if missing := [name for name in self.layers if name not in first.layers]:
            way_out = "; a PPO run can --replay it" if run.tape().is_dir() else ": ask with one of those as the site"
            raise InputError(f"{missing[0]} was not recorded (only {', '.join(first.layers)}){way_out}")

        # A killed run's history may go on past its last saved weights, and ranks may have dropped unequally many.
        wanted = {name: layer_fingerprint(layer, self.final) for name, layer in self.layers.items()}
        ends = [entry.last for entry in first.entries if wanted.items() <= entry.after.items()]
        if not ends and (not first.entries or wanted.items() <= first.entries[0].before.items()):
            raise InputError(f"no optimiser step was saved in {run} before these weights, so there is nothing to trace")
        if not ends or any(first.layers[name] != layer for name, layer in self.layers.items()):
            hint = "; bimpala.load gives the agent of its last saved step" if run.agent_file.exists() else ""
            raise InputError(
                f"the history in {run} belongs to other weights, or the steps that led to them are missing{hint}"
            )
        self.total = ends[-1]
        start = max(index.first for index in self.indexes)
        self.shards = [
            [e for e in index.entries if start <= e.first and e.last <= self.total] for index in self.indexes
        ]
        self.edges = [start, *(entry.last for entry in self.shards[0])]
        for index, entries in zip(self.indexes, self.shards, strict=True):
            if not entries or [(entry.first, entry.last) for entry in entries] != list(pairwise(self.edges)):
                raise InputError(f"the history in {index.folder} lacks steps that another rank has")
        largest = [max(entry.largest_id for entry in entries) for entries in zip(*self.shards, strict=True)]
        self._largest_before = list(accumulate(largest, max, initial=-(2**63)))
        self._starts: tuple[int, dict[str, tuple[torch.Tensor, ...]]] = -1, {}  # of the segment last asked for

    @property
    def ends_outside_the_optimiser(self) -> bool:
        """Whether the last change of the weights was no optimiser's, as when they are averaged after training."""
        last_steps = (self.indexes[0].steps(self.shards[0][-1], layer)[-1] for layer in self.layers.values())
        return any(step.unattributed["weight"] for step in last_steps)

    def initial(self) -> Weights | None:
        return self.indexes[0].initial_weights()

    def weights(self, edge: int) -> Weights:
        return self.final if edge == len(self.edges) - 1 else self._start(edge, 0)

    def momenta(self) -> Weights:
        return self._start(0, 1)

    def _start(self, segment: int, moment: int) -> Weights:
        if self._starts[0] != segment:
            states = (self.indexes[0].start(self.shards[0][segment], layer) for layer in self.layers.values())
            self._starts = segment, {name: state for each in states for name, state in each.items()}
        return {name: state[moment].clone() for name, state in self._starts[1].items()}

    def backward(self, segment: int) -> Iterator[Step | Settled]:
        for index, shards in zip(self.indexes, self.shards, strict=True):
            index.read_ahead(shards[max(segment - 1, 0)])
        steps = [Step(number, {}, {}, [], len(self.indexes)) for number in range(*self.edges[segment : segment + 2])]
        for layer in self.layers.values():
            by_rank = [index.steps(s[segment], layer) for index, s in zip(self.indexes, self.shards, strict=True)]
            variances: list[Weights] = []
            for step, parts in zip(steps, zip(*by_rank, strict=True), strict=True):
                step.coefficients.update(parts[0].coefficients)
                step.gains.update(parts[0].gains)
                step.jumps.update(parts[0].unattributed["weight"])
                variances.append({})
                for part in parts:
                    step.records.extend(part.records)
                    step.causes.update(part.causes)
                    variances[-1] |= part.unattributed["variance"]
                    for name, push in part.unattributed["momentum"].items():
                        step.pushes[name] = step.pushes.get(name, 0) + push / len(parts)
            if not by_rank[0][0].gains:
                _rebuild_gains(layer, steps, self._start(segment, 2), variances)
        for name, momentum in self._start(segment, 1).items():
            if not momentum.any():  # a new optimiser, as in a second call of `fit`, carries nothing over
                steps[0].coefficients[name] = steps[0].coefficients[name]._replace(momentum=0.0)
        path = self._path(segment, steps) if self._needs_path else []
        for place, step in reversed(list(enumerate(steps))):
            gains = {name: gain.to(self.device) for name, gain in step.gains.items()}
            records = [record.float(self.device) for record in step.records]  # a step at a time, to stay in the cache
            yield replace(step, gains=gains, records=records, path=path, place=place)
        yield Settled(self._largest_before[segment])

    def _path(self, segment: int, steps: list[Step]) -> list[Weights]:
        """The weights before each step and after the last, by the equations in `optimiser`."""
        path = [self._start(segment, 0)]
        momenta = self._start(segment, 1)
        for step in steps:
            weights = {}
            for layer in self.layers.values():
                for name, gradient in _gradient(layer, step).items():
                    c = step.coefficients[name]
                    momenta[name] = c.momentum * momenta[name] + c.intake * c.clip * gradient + step.pushes.get(name, 0)
                    change = step.jumps.get(name, 0) - step.gains[name] * momenta[name]
                    weights[name] = c.shrink * path[-1][name] + change
            path.append(weights)
        return path


def has_layers(run: Run, question: Question) -> bool:
    """Whether the run recorded every layer that a question is about."""
    if not (run.records() / INDEX).is_file():
        return False
    return {layer.name for layer in question.layers} <= Index.without_entries(run.records()).layers.keys()


def _gradient(layer: Layer, step: Step) -> Weights:
    """What a step's records of a layer add up to, averaged over ranks."""
    records = (record.float() for record in step.records if record.layer == layer.name)
    parts = [layer.gradient(record.keys, record.errors) for record in records]
    return {name: sum((part[name] for part in parts), torch.zeros(())) / step.ranks for name in layer.parameters}


def _rebuild_gains(layer: Layer, steps: list[Step], variances: Weights, stored: list[Weights]) -> None:
    """Follow the optimiser's variance forward through the steps, with the gradients that their records add up to."""
    variances = {name: variances[name].float() for name in layer.parameters}
    for step, known in zip(steps, stored, strict=True):
        gradients = _gradient(layer, step)
        for name in layer.parameters:
            c = step.coefficients[name]
            if name in known:
                variances[name] = known[name].float()
            elif c.beta2 != 1:
                variances[name] = c.next_variance(variances[name], gradients[name])
            step.gains[name] = c.gain(variances[name])
