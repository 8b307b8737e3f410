"""A run's optimiser steps with their samples, whose frames come from playing the taped actions again."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from bimpala.dual.replay.experience import Experience, PlannedStep
from bimpala.dual.replay.games import Columns, Games
from bimpala.envs.vector import default_workers
from bimpala.hardware.devices import background
from bimpala.ppo.collect import minibatch, on_device


class Rollout(NamedTuple):
    """One rank's part of an iteration: its samples on the device, their order, and its columns from `Games.play`."""

    samples: dict[str, Tensor]
    order: Int[Tensor, "minibatch sample"]
    columns: Columns


@dataclass(frozen=True)
class Update:
    """One optimiser step of the tape. Its frames stay in each rank's rollout until `batches` gathers them."""

    plan: PlannedStep
    rollouts: list[Rollout]
    per_iteration: int  # environment steps

    def batches(self) -> Iterator[dict[str, Tensor]]:
        for rollout in self.rollouts:
            for rows in rollout.order[self.plan.first : self.plan.last]:
                yield minibatch(rollout.samples, rows)


class Updates:
    """The optimiser steps of a tape.

    Attributes:
        notes_facts: Whether to note the facts of the steps on the way, so that a table need not play them again.
    """

    def __init__(self, experience: Experience, device: torch.device) -> None:
        self.experience = experience
        self.device = device
        self.notes_facts = False
        self._games = Games(experience, default_workers(device.type, experience.games))

    def between(self, first: int, last: int) -> Generator[Update, None, None]:
        """The steps of iterations `first` ≤ t < `last`, of which the first has a snapshot."""
        experience = self.experience
        played = (rollout for rank in range(experience.ranks) for rollout in self._play(rank, first, last))
        thread = background("replay", self.device)  # the games go on while the caller trains
        try:
            coming = [thread.submit(next, played) for _ in range(experience.ranks * (last - first))]
            for plan in experience.plan(first, last):
                # In order, so that the first failure is the one raised. The ranks are played one after another.
                played_so_far = [rollout.result() for rollout in coming[: len(coming) - (last - 1 - plan.iteration)]]
                rollouts = played_so_far[plan.iteration - first :: last - first]
                yield Update(plan, rollouts, experience.per_iteration)
        finally:
            thread.shutdown(cancel_futures=True)

    def _play(self, rank: int, first: int, last: int) -> Iterator[Rollout]:
        experience = self.experience
        env = self._games.env
        shape = (experience.steps, experience.games, *env.shape)
        frames = torch.empty(shape, dtype=getattr(torch, env.dtype), pin_memory=self.device.type == "cuda")
        played = self._games.play(rank, first, last, frames.numpy(), self.notes_facts)
        for iteration, columns in enumerate(played, first):
            first_id = int(experience.ids(rank, iteration, iteration + 1)[0])
            samples = on_device(frames.to(self.device, copy=True), columns, first_id)
            yield Rollout(samples, torch.from_numpy(columns["order"]).to(self.device).long(), columns)
