"""A history rebuilt from the tape.

Each segment is trained again from its snapshot, keeping every step's weights and gains, and is checked against the
next snapshot. Then its steps are visited last first, and their keys and errors recomputed from those weights.
Those of the layers that the run recorded are caught on the way forward instead, while they are small.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bimpala.display.progress import duration
from bimpala.dual.core.history import Record, Settled, Step
from bimpala.dual.core.layers import Weights, find
from bimpala.dual.core.optimiser import Coefficients, OptimiserSteps
from bimpala.dual.core.passes import backpropagate
from bimpala.dual.core.questions import Question
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.learner import Learner, Snapshot, replay_device, tapped_layers
from bimpala.dual.replay.settings import Settings, arithmetic, processor
from bimpala.dual.replay.slopes import LossSlopes
from bimpala.dual.replay.updates import Update, Updates
from bimpala.errors import InputError
from bimpala.ppo import PPO

MAX_DRIFT = 0.05
_ROUNDING_DRIFT = 1e-4
_KEPT_BYTES = 2**30  # of a segment's records


@dataclass(frozen=True, kw_only=True)
class ReplayedStep(Step):
    """A step with its update from the tape and, if the history `splits_loss`, the slopes of each minibatch's loss."""

    update: Update
    losses: Sequence[LossSlopes]


class _Trained(NamedTuple):
    """What is kept of a step on the way forward.

    Attributes:
        gradients: After clipping. They are kept only if a subclass's loss may have a part that is no sample's.
        records: Empty if they must be computed again.
    """

    update: Update
    coefficients: list[Coefficients]
    clips: Tensor
    gains: Weights
    gradients: Weights
    records: list[Record]


class Replayed:
    """The segments that lead to the weights of some questions, or those of them that meet a range of steps.

    Attributes:
        iterations: Those at which the segments begin and end.
        splits_loss: Whether the errors are differentiable by the gradient at the network's outputs.
    """

    drift: float | None = 0.0
    splits_loss = False

    def __init__(
        self,
        experience: Experience,
        questions: Sequence[Question],
        steps: tuple[int, int] | None,
        device: str | torch.device | None = None,
        module: PPO | None = None,
    ) -> None:
        if module is None and experience.settings.own_loss:
            name = experience.settings.module
            raise InputError(f"{name} added to this run's loss: pass module={name}(), or --module your_file.{name}")
        self.module = module
        self.experience = experience
        self.final = questions[0].state
        self.device = replay_device(experience, device)
        self._end = experience.end(self.final)
        self.iterations = self._iterations_around(steps)
        self._check_complete()
        self.total = experience.header(experience.piece(self._end - 1))["step"]
        self.edges = [self.total if i == self._end else experience.snapshot(i, 0, [])[1].step for i in self.iterations]
        self.updates = Updates(experience, self.device)

        model = questions[0].model
        names = dict.fromkeys(layer.name for question in questions for layer in question.layers)
        # Catching another layer would change how the compiler fuses, and so how the run rounds.
        recorded = names.keys() <= tapped_layers(model, experience.settings)
        if experience.settings.compiled:
            torch.compiler.reset()  # it would reuse a graph that was compiled with hooks on fewer layers
        self.learner = Learner(model, self.device, names if recorded else (), module)
        self._frozen = Learner(model, self.device, module=module)
        self._frozen.module.requires_grad_(False)
        self._sites = [find(self._frozen.network, name) for name in names]
        self._parameters = {k: v for name in names for k, v in find(self.learner.network, name).parameters.items()}

    def _iterations_around(self, steps: tuple[int, int] | None) -> list[int]:
        experience = self.experience
        iterations = [*(i for i in experience.snapshots if i < self._end), self._end]
        if steps is not None:
            first, last = (step / experience.per_iteration for step in steps)
            if not 0 <= first < min(last, self._end):
                total = self._end * experience.per_iteration
                raise InputError(f"steps must be a rising range that starts below {total:,}")
            low = max((i for i in iterations if i <= first), default=0)
            high = min((i for i in iterations if i >= last), default=self._end)
            iterations = [i for i in iterations if low <= i <= high]
        if len(iterations) < 2:
            raise InputError(f"the tape in {experience.run} has no snapshot before these steps")
        return iterations

    def _check_complete(self) -> None:
        """Find a missing piece now, rather than hours into the replay."""
        Snapshot(self.experience, self.iterations[0])
        iteration = self.iterations[0]
        while iteration < self.iterations[-1]:
            iteration = self.experience.piece(iteration).last
        if self.experience.pieces[0].first < self.experience.snapshots[0]:
            raise InputError(f"the first snapshot of the tape in {self.experience.run} is missing")

    def cost(self) -> str:
        """How long it will take, in words."""
        first, last = self.iterations[0], self.iterations[-1]
        pieces = [piece for piece in self.experience.pieces if first <= piece.first < last]
        seconds = sum(self.experience.header(piece).get("seconds", math.nan) for piece in pieces)
        known = "" if math.isnan(seconds) else f" ({duration(seconds)})"
        return f"one to three times as long as training took{known}"

    def initial(self) -> Weights | None:
        return None if self.experience.snapshots[0] else Snapshot(self.experience, 0).weights

    def weights(self, edge: int) -> Weights:
        iteration = self.iterations[edge]
        return self.final if iteration == self._end else Snapshot(self.experience, iteration).weights

    def momenta(self) -> Weights:
        self.learner.start_from(Snapshot(self.experience, self.iterations[0]))
        steps = OptimiserSteps(self.learner.optimizer, self._parameters)
        return {name: steps.state(name)[0] for name in self._parameters}

    def backward(self, segment: int) -> Iterator[Step | Settled]:
        self.learner.start_from(Snapshot(self.experience, self.iterations[segment]))
        self._frozen.adopt(replace(self.learner.settings, compiled=False))
        with self.learner.rounding_as_trained():
            trained, path = self._train(segment)
            self._check_drift(path[0], path[-1], segment)
            while trained:
                step = self._step(trained.pop(), self.edges[segment], path, place=len(trained))
                yield step
                if step.update.plan.first == 0:
                    yield Settled(step.update.plan.iteration * self.experience.per_iteration - 1)

    def _train(self, segment: int) -> tuple[list[_Trained], list[Weights]]:
        """A segment's steps, and the weights before each and after the last."""
        learner = self.learner
        optimiser = OptimiserSteps(learner.optimizer, self._parameters)
        trained = []
        path = [learner.weights()]
        room = 0 if self.splits_loss else _KEPT_BYTES
        with closing(self.updates.between(*self.iterations[segment : segment + 2])) as updates:
            for update in updates:
                records = learner.backward(update)
                room -= sum(record.keys.nbytes + record.errors.nbytes for record in records)
                if room < 0 or len({record.layer for record in records}) < len(self._sites):
                    records = []
                optimiser.before_clipping()
                learner.step(update)
                rows, clips = optimiser.after_step()
                gains = {k: row.gain(optimiser.state(k)[1]) for k, row in zip(self._parameters, rows, strict=True)}
                used = {k: p.grad.clone() for k, p in self._parameters.items() if self.module and p.grad is not None}
                trained.append(_Trained(update, rows, clips, gains, used, records))
                path.append(learner.weights())
        return trained, path

    def _step(self, trained: _Trained, first: int, path: list[Weights], place: int) -> ReplayedStep:
        each = zip(self._parameters, trained.coefficients, trained.clips.tolist(), strict=True)
        coefficients = {name: row._replace(clip=clip) for name, row, clip in each}
        records = [record.float() for record in trained.records]
        losses: list[LossSlopes] = []
        if not records:
            records, losses = self._records(trained.update, path[place])
        ranks = self.experience.ranks
        step = ReplayedStep(
            first + place,
            coefficients,
            trained.gains,
            records,
            ranks,
            path,
            place,
            update=trained.update,
            losses=losses,
        )
        if trained.gradients:
            self._find_penalties(step, trained.gradients)
        return step

    def _find_penalties(self, step: Step, used: Weights) -> None:
        """A subclass's loss term may read a weight directly, and that part of the gradient is no sample's."""
        for layer in (site.layer for site in self._sites):
            parts = [layer.gradient(r.keys, r.errors) for r in step.records if r.layer == layer.name]
            for name in used.keys() & layer.parameters:
                c = step.coefficients[name]
                rest = used[name] - c.clip / step.ranks * sum(part[name] for part in parts)
                if rest.norm() > (2**-5 if self.learner.mixed else 1e-3) * used[name].norm() + 1e-7:
                    step.pushes[name] = c.intake * rest
                    step.causes[layer.name] = ["gradient"]

    def _records(self, update: Update, weights: Weights) -> tuple[list[Record], list[LossSlopes]]:
        self._frozen.load(weights)
        records = []
        losses = []
        for batch in update.batches():
            with ExitStack() as stack:
                if self.splits_loss:
                    losses.append(LossSlopes(self._frozen.module, batch, update.plan.accumulate))
                    stack.enter_context(losses[-1].watching())
                found = backpropagate(self._sites, partial(self._loss, batch, update), self.splits_loss)
            for site, calls in zip(self._sites, found, strict=True):
                records += [Record(site.layer.name, batch["id"], *call) for call in calls]
        return records, losses

    def _loss(self, batch: dict[str, Tensor], update: Update) -> Tensor:
        return self._frozen.losses(batch, update).mean() / update.plan.accumulate

    def _check_drift(self, start: Weights, replayed: Weights, segment: int) -> None:
        stored = self.weights(segment + 1)
        miss, length = (distance(stored, other) for other in (replayed, start))
        drift = miss / max(length, 1e-30)
        trained = self.learner.settings
        alike = _rounds_alike(trained, self.device)
        limit = _drift_limit(trained) if alike else MAX_DRIFT
        if not drift <= limit:
            first, last = (i * self.experience.per_iteration for i in self.iterations[segment : segment + 2])
            raise InputError(
                f"replaying steps {first:,} to {last:,} drifted by {100 * drift:.3g}% of their weight change, past the "
                f"limit of {100 * limit:g}%; {_cause_of_drift(trained, alike)}"
            )
        self.drift = max(self.drift or 0.0, drift)


def _rounds_alike(trained: Settings, device: torch.device) -> bool:
    """Whether the arithmetic is the run's. Past two ranks, the order in which their gradients were added is lost."""
    here = arithmetic(device, torch.get_num_threads())
    same_machine = trained.arithmetic == here and trained.processor in (None, processor(device))
    return same_machine and trained.ranks <= 2 and (trained.deterministic or device.type == "cpu")


def _drift_limit(trained: Settings) -> float:
    """Where the arithmetic is the run's, a replay must give its very weights."""
    if trained.processor is None:  # an older tape names its CPU less surely
        return MAX_DRIFT if trained.module == "PPO" else _ROUNDING_DRIFT
    return _ROUNDING_DRIFT if trained.compiled or trained.ranks > 1 else 0.0


def _cause_of_drift(trained: Settings, alike: bool) -> str:
    """The tape cannot tell these apart, so all that are possible are named."""
    causes = ["the code of PPO's loss or of the network has changed since the run (replay with the code that trained)"]
    if trained.own_loss:
        causes.append(f"`module` differs from the run's {trained.module}")
    if trained.module != "PPO":
        causes.append(f"a method of {trained.module} other than `extra_loss` changed training")
    causes.append("a callback changed the weights, as by averaging them")
    causes.append("the network draws random numbers as it trains")
    if not alike:
        machine = f"{trained.device}, {trained.threads} threads, {trained.machine}"
        causes.insert(0, f"sums round differently here (replay where the run was trained: {machine})")
    return f"one of these is the cause: {'; '.join(causes)}"


def distance(a: Weights, b: Weights) -> float:
    return float(torch.stack([(a[name].cpu().double() - b[name].cpu()).square().sum() for name in a]).sum().sqrt())
