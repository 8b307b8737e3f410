"""What PPO logs. Statistics add up on the device, and are read once an iteration."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from jaxtyping import Float
from lightning import Trainer
from torch import Tensor

from bimpala.ppo.collect import Rollout

_RECENT_EPISODES = 500
_FEWEST_RECENT = 20


class Statistics:
    """Those of the iteration under way, and the returns of the last few."""

    def __init__(self) -> None:
        self.recent: deque[tuple[float, float]] = deque()  # for each iteration, its episodes' total return and count
        self.rate = math.nan
        self.begin([], torch.device("cpu"))

    def begin(self, losses: Sequence[str], device: torch.device) -> None:
        self._names = list(losses)
        self._losses = torch.zeros(len(losses), device=device)
        self._norms = torch.zeros((), device=device)
        self._batches = 0
        self._steps = 0
        self._clock = time.perf_counter()

    def add_losses(self, losses: Float[Tensor, " statistic"]) -> None:
        self._losses += losses
        self._batches += 1

    def add_step(self, gradient_norm: Float[Tensor, ""], rate: float) -> None:
        self._norms += gradient_norm
        self._steps += 1
        self.rate = rate  # by the iteration's end, a scheduler has moved on

    def finite(self) -> Tensor:
        return self._losses.isfinite().all()

    @property
    def recent_return(self) -> float | None:
        episodes = sum(count for _, count in self.recent)
        return sum(total for total, _ in self.recent) / episodes if episodes else None

    def finish(self, trainer: Trainer, rollout: Rollout, iterations: int) -> dict[str, float]:
        """The iteration's metrics, over all ranks. `iterations` is the length of the run."""
        error = torch.from_numpy(rollout.columns["advantage"]).double()
        target = error + torch.from_numpy(rollout.columns["value"])
        own: dict[str, Any] = dict(zip(self._names, self._losses.tolist(), strict=True))
        own |= {"norms": self._norms, "batches": self._batches, "steps": self._steps, "samples": error.numel()}
        own |= {"returns": rollout.returns.sum(), "lengths": rollout.lengths.sum(), "episodes": len(rollout.returns)}
        own |= {"error": error.sum(), "error²": error.square().sum()}
        own |= {"target": target.sum(), "target²": target.square().sum()}
        # One reduction of a fixed shape, so that a rank that finished no episode cannot stall the others.
        sums = torch.tensor([float(value) for value in own.values()], dtype=torch.float64, device=self._losses.device)
        if trainer.world_size > 1:
            dist.all_reduce(sums)
        total = dict(zip(own, sums.cpu(), strict=True))

        def variance(name: str) -> float:
            return float(total[f"{name}²"] / total["samples"] - (total[name] / total["samples"]) ** 2)

        unexplained = variance("error") / variance("target") if variance("target") > 0 else math.nan
        metrics = {
            "charts/episodic_return": float(total["returns"] / total["episodes"]),
            "charts/episodic_length": float(total["lengths"] / total["episodes"]),
            "charts/learning_rate": float(self.rate),
            "charts/SPS": float(total["samples"]) / (time.perf_counter() - self._clock),
            **{f"losses/{name}": float(total[name] / total["batches"]) for name in self._names},
            "losses/gradient_norm": float(total["norms"] / total["steps"]),
            "losses/explained_variance": 1 - unexplained,
            "losses/unexplained_variance": unexplained,
        }
        self._remember(float(total["returns"]), float(total["episodes"]), iterations)
        self.begin(self._names, self._losses.device)
        return {name: value for name, value in metrics.items() if not math.isnan(value)}

    def _remember(self, returns: float, episodes: float, iterations: int) -> None:
        self.recent.append((returns, episodes))
        while True:
            later = sum(count for _, count in self.recent) - self.recent[0][1]
            too_long = len(self.recent) > iterations / 10
            if later < (_FEWEST_RECENT if too_long else _RECENT_EPISODES):
                return
            self.recent.popleft()
