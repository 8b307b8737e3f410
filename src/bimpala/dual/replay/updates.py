"""A run's optimiser steps with their samples, whose frames come from playing the taped actions again."""

import weakref
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from bimpala.dual.replay.experience import Experience, PlannedStep
from bimpala.envs.vector import VectorEnv, default_workers
from bimpala.errors import InputError
from bimpala.hardware.devices import background
from bimpala.ppo.collect import minibatch, on_device

Rollout = tuple[dict[str, Tensor], Int[Tensor, "minibatch sample"]]  # the samples, and their order


@dataclass(frozen=True)
class Update:
    """One optimiser step of the tape. Its frames stay in each rank's rollout until `batches` gathers them."""

    plan: PlannedStep
    rollouts: list[Rollout]
    per_iteration: int  # environment steps

    def batches(self) -> Iterator[dict[str, Tensor]]:
        for samples, order in self.rollouts:
            for rows in order[self.plan.first : self.plan.last]:
                yield minibatch(samples, rows)


class Updates:
    """Keeps its games from one segment to the next, since starting workers takes seconds."""

    def __init__(self, experience: Experience, device: torch.device) -> None:
        if experience.env is None:
            raise InputError("this run has an environment of its own: in Python, pass it as `env` to replay it")
        self.experience, self.env, self.device = experience, experience.env, device
        self._workers = default_workers(device.type, experience.games)
        self._envs: VectorEnv | None = None

    def between(self, first: int, last: int) -> Generator[Update, None, None]:
        """The steps of iterations `first` ≤ t < `last`, of which the first has a snapshot."""
        experience = self.experience
        pieces = dict.fromkeys(experience.piece(iteration) for iteration in range(first, last))
        rows = [row for piece in pieces for row in experience.read(piece, 0)["plan"].tolist()]
        plans = [PlannedStep(int(i), int(a), int(b), int(n), lr, momentum) for i, a, b, n, lr, momentum in rows]
        played = (rollout for rank in range(experience.ranks) for rollout in self._play(rank, first, last))
        thread = background("replay", self.device)  # the games go on while the caller trains
        try:
            coming = [thread.submit(next, played) for _ in range(experience.ranks * (last - first))]
            for plan in (plan for plan in plans if first <= plan.iteration < last):
                # In order, so that the first failure is the one raised. The ranks are played one after another.
                played_so_far = [rollout.result() for rollout in coming[: len(coming) - (last - 1 - plan.iteration)]]
                rollouts = played_so_far[plan.iteration - first :: last - first]
                yield Update(plan, rollouts, experience.per_iteration)
        finally:
            thread.shutdown(cancel_futures=True)

    def _play(self, rank: int, first: int, last: int) -> Iterator[Rollout]:
        experience, games = self.experience, self.experience.games
        if self._envs is None:
            self._envs = VectorEnv(self.env, [0] * games, experience.settings.max_episode_steps, self._workers)
            weakref.finalize(self, self._envs.close)
        envs, pinned = self._envs, self.device.type == "cuda"
        state = experience.snapshot(first, rank, ["episode_steps", *(f"games/{i}" for i in range(games))])[0]
        steps = state["episode_steps"].tolist()
        envs.set_state([(zlib.decompress(state[f"games/{i}"].numpy().tobytes()), steps[i]) for i in range(games)])
        for iteration in range(first, last):
            piece = experience.piece(iteration)
            table = experience.read(piece, rank)
            columns = {name: column[iteration - piece.first].copy() for name, column in table.items() if name != "plan"}
            kind = getattr(torch, self.env.dtype)
            frames = torch.empty(experience.steps, *envs.frames.shape, dtype=kind, pin_memory=pinned)
            for t, actions in enumerate(columns["action"]):
                if experience.settings.given_levels:
                    envs.begin(columns["level"][t])
                experience.check_frames(envs.table["checksum"], columns["checksum"][t])
                frames.numpy()[t] = envs.frames
                envs.step(actions)
            first_id = iteration * experience.per_iteration + rank * experience.steps * games
            samples = on_device(frames.to(self.device), columns, first_id)
            yield samples, torch.from_numpy(columns["order"]).to(self.device).long()
