"""A history rebuilt from the tape.

Each segment is trained again from its snapshot, keeping every step's weights and gains, and is checked against the
next snapshot. Then its steps are visited last first, and their keys and errors recomputed from those weights.
Those of the layers that the run recorded are caught on the way forward instead, while they are small.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from bimpala.dual.gains import Ledger
from bimpala.dual.history import Settled
from bimpala.dual.layers import Weights, find
from bimpala.dual.passes import backpropagate
from bimpala.dual.questions import Question
from bimpala.dual.rerun import Learner, Snapshot, replay_device, tapped_layers
from bimpala.dual.store import Record
from bimpala.dual.sweep import Step
from bimpala.dual.tape import Experience
from bimpala.dual.updates import Update, Updates
from bimpala.errors import InputError
from bimpala.ppo.module import channels_last, network_loss
from bimpala.progress import duration

MAX_DRIFT = 0.05
_KEPT_BYTES = 2**30  # of a segment's records


class Replayed:
    """The segments that lead to the weights of some questions, or those of them that meet a range of steps."""

    drift: float | None = 0.0

    def __init__(
        self,
        experience: Experience,
        questions: Sequence[Question],
        steps: tuple[int, int] | None,
        device: str | torch.device | None = None,
    ) -> None:
        self.experience, self.final, self.device = experience, questions[0].state, replay_device(experience, device)
        self._end = experience.end(self.final)
        self.iterations = [*(i for i in experience.snapshots if i < self._end), self._end]
        if steps is not None:
            first, last = (step / experience.per_iteration for step in steps)
            if not 0 <= first < min(last, self._end):
                raise InputError(
                    f"steps must be a rising range that starts below {self._end * experience.per_iteration:,}"
                )
            low = max((i for i in self.iterations if i <= first), default=0)
            high = min((i for i in self.iterations if i >= last), default=self._end)
            self.iterations = [i for i in self.iterations if low <= i <= high]
        if len(self.iterations) < 2:
            raise InputError(f"the tape in {experience.history} has no snapshot before these steps")
        self._check_complete()
        self.total = experience.header(experience.piece(self._end - 1))["step"]
        self.edges = [
            self.total if i == self._end else experience.snapshot(i, 0, [])[1]["step"] for i in self.iterations
        ]
        model, self.updates = questions[0].model, Updates(experience, self.device)
        names = dict.fromkeys(layer.name for question in questions for layer in question.layers)
        # Catching another layer would change how the compiler fuses, and so how the run rounds.
        recorded = names.keys() <= tapped_layers(model, experience.settings)
        if experience.settings["compiled"]:
            torch.compiler.reset()  # it would reuse a graph that was compiled with hooks on fewer layers
        self.learner = Learner(model, self.device, names if recorded else ())
        self._frozen = copy.deepcopy(model).to(self.device).train()
        channels_last(self._frozen)
        self._sites = [find(self._frozen, name) for name in names]
        self._parameters = {k: v for name in names for k, v in find(self.learner.network, name).parameters.items()}

    def _check_complete(self) -> None:
        """Find a missing piece now, rather than hours into the replay."""
        Snapshot(self.experience, self.iterations[0])
        iteration = self.iterations[0]
        while iteration < self.iterations[-1]:
            iteration = self.experience.piece(iteration).last
        if self.experience.pieces[0].first < self.experience.snapshots[0]:
            raise InputError(f"the first snapshot of the tape in {self.experience.history} is missing")

    def cost(self) -> str:
        """How long it will take, in words."""
        first, last = self.iterations[0], self.iterations[-1]
        pieces = [piece for piece in self.experience.pieces if first <= piece.first < last]
        seconds = sum(self.experience.header(piece).get("seconds", math.nan) for piece in pieces)
        known = "" if math.isnan(seconds) else f" ({duration(seconds)})"
        return f"one to two times as long as training took{known}"

    def initial(self) -> Weights:
        return Snapshot(self.experience, self.experience.snapshots[0]).weights

    def weights(self, edge: int) -> Weights:
        iteration = self.iterations[edge]
        return self.final if iteration == self._end else Snapshot(self.experience, iteration).weights

    def momenta(self) -> Weights:
        self.learner.start_from(Snapshot(self.experience, self.iterations[0]))
        ledger = Ledger(self.learner.optimizer, self._parameters)
        return {name: ledger.state(name)[0] for name in self._parameters}

    def backward(self, segment: int) -> Iterator[Step | Settled]:
        learner, experience = self.learner, self.experience
        learner.start_from(Snapshot(experience, self.iterations[segment]))
        taped = self.updates.between(*self.iterations[segment : segment + 2])
        ledger, weights, taken, room = Ledger(learner.optimizer, self._parameters), [learner.weights()], [], _KEPT_BYTES
        with learner.rounding_as_trained(), closing(taped):
            for update in taped:
                records = learner.backward(update)
                room -= sum(record.keys.nbytes + record.errors.nbytes for record in records)
                complete = len({record.layer for record in records}) == len(self._sites)
                ledger.before_clipping()
                learner.step(update)
                rows, clips = ledger.after_step()
                gains = {name: c.gain(ledger.state(name)[1]) for name, c in zip(self._parameters, rows, strict=True)}
                taken.append((update, rows, clips, gains, records if complete and room >= 0 else []))
                weights.append(learner.weights())
            self._check_drift(weights[0], weights[-1], segment)

            while taken:
                (update, rows, clips, gains, records), after = taken.pop(), weights.pop()
                each = zip(self._parameters, rows, clips.tolist(), strict=True)
                coefficients = {name: row._replace(clip=clip) for name, row, clip in each}
                records = [record.float() for record in records] or self._records(update, weights[-1])
                number = self.edges[segment] + len(taken)
                yield Step(number, coefficients, gains, records, experience.ranks, weights[-1], after)
                if update.plan.first == 0:
                    yield Settled(update.plan.iteration * experience.per_iteration - 1)

    def _records(self, update: Update, weights: Weights) -> list[Record]:
        self._frozen.load_state_dict(weights)
        records = []
        for batch in update.batches():
            found = backpropagate(self._sites, partial(self._loss, batch, update.plan.accumulate))
            for site, calls in zip(self._sites, found, strict=True):
                records += [Record(site.layer.name, batch["id"], *call) for call in calls]
        return records

    def _loss(self, batch: dict[str, Tensor], accumulate: int) -> Tensor:
        return (
            network_loss(self._frozen, batch, self.learner.mixed, self.learner.settings["loss"])[0].mean() / accumulate
        )

    def _check_drift(self, start: Weights, replayed: Weights, segment: int) -> None:
        stored = self.weights(segment + 1)
        miss, length = (distance(stored, other) for other in (replayed, start))
        drift = miss / max(length, 1e-30)
        if not drift <= MAX_DRIFT:
            first, last = (i * self.experience.per_iteration for i in self.iterations[segment : segment + 2])
            trained = self.learner.settings
            raise InputError(
                f"replaying steps {first:,} to {last:,} drifted by {drift:.1%} of their weight change, past the limit "
                f"of {MAX_DRIFT:.0%}: replay as the run was trained ({trained['device']}, "
                f"{trained['threads']} threads, {trained['machine']})"
            )
        self.drift = max(self.drift or 0.0, drift)


def distance(a: Weights, b: Weights) -> float:
    return float(torch.stack([(a[name].cpu().double() - b[name].cpu()).square().sum() for name in a]).sum().sqrt())
