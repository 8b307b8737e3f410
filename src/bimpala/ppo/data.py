"""The DataModule. One epoch is one PPO iteration: it collects a rollout and yields its minibatches.

A sample's id is its environment step: ((iteration · ranks + rank) · rollout_steps + step) · num_envs + game.
Every random number comes from (seed, rank, iteration), so there is no generator to save or to share between threads.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from jaxtyping import Int, Shaped
from lightning import LightningDataModule
from torch import Tensor

from bimpala.envs import Environment, ProcGen
from bimpala.envs.gymnasium_env import as_environment
from bimpala.envs.vector import VectorEnv, default_workers
from bimpala.errors import InputError, check_range, integer
from bimpala.hardware.cores import usable_cores, usable_memory
from bimpala.hardware.devices import background
from bimpala.ppo.actor import Actor
from bimpala.ppo.collector import Collector, Rollout
from bimpala.ppo.level_replay import LevelReplay, LevelScores
from bimpala.run.progress import Progress, progress_of

MAX_ROLLOUT = 2**20  # 13 GB of frames
_LEVELS, _ACTIONS, _ORDER, _LEVEL_REPLAY = range(4)


def on_device(
    frames: Shaped[Tensor, "step game ..."], columns: Mapping[str, np.ndarray], first_id: int
) -> dict[str, Tensor]:
    """A rollout's samples, flat and on the frames' device, so that an update copies nothing from the host."""
    samples = {name: torch.from_numpy(columns[name]).flatten() for name in ("action", "log_prob", "value", "advantage")}
    samples["id"] = first_id + torch.arange(len(samples["action"]))
    return {"frames": frames.flatten(0, 1)} | {name: values.to(frames.device) for name, values in samples.items()}


def minibatch(samples: Mapping[str, Tensor], rows: Int[Tensor, " sample"]) -> dict[str, Tensor]:
    return {name: values.index_select(0, rows) for name, values in samples.items()}


class Rollouts(LightningDataModule):
    """Experience collected by the network being trained. Sizes are for each rank. It can serve several runs.

    Args:
        env: The environment, which in Python may be a `gymnasium.Env` or its id. By default, the easy ProcGen maze.
        num_envs: Games played side by side.
        rollout_steps: Steps of each game in one iteration.
        minibatch_size: Must divide num_envs × rollout_steps.
        passes: Passes over each rollout.
        gamma: The discount.
        gae_lambda: The λ of generalised advantage estimation.
        max_episode_steps: The episode limit. An episode that reaches it ends like any other.
        scale_rewards: Divide rewards by the running deviation of returns, and clip them to ±10.
        workers: Processes that step the games, at most one a core. By default none on a CPU, and on a GPU all but two.
        overlap: Collect the next rollout during the update, with the weights from before that update.
        level_replay: Prioritised level replay. `{}` gives its default settings.
    """

    def __init__(
        self,
        env: Environment | None = None,
        *,
        num_envs: int = 64,
        rollout_steps: int = 256,
        minibatch_size: int = 2048,
        passes: int = 3,
        gamma: float = 0.999,
        gae_lambda: float = 0.95,
        max_episode_steps: int | None = None,
        scale_rewards: bool = True,
        workers: int | None = None,
        overlap: bool = False,
        level_replay: LevelReplay | None = None,
    ) -> None:
        super().__init__()
        self.num_envs = integer("num_envs", num_envs, 1, 4096)
        self.rollout_steps = integer("rollout_steps", rollout_steps, 1, MAX_ROLLOUT)
        self.size = self.num_envs * self.rollout_steps
        check_range("num_envs × rollout_steps", self.size, 2, MAX_ROLLOUT)
        if minibatch_size < 2 or self.size % minibatch_size:
            raise InputError(
                f"minibatch_size must be at least 2 and divide num_envs × rollout_steps = {self.size:,}, "
                f"but it is {minibatch_size:,}"
            )
        self.minibatch_size, self.passes = int(minibatch_size), integer("passes", passes, 1, 100)
        check_range("gamma", gamma, 0, 1)
        check_range("gae_lambda", gae_lambda, 0, 1)
        if max_episode_steps is not None:
            max_episode_steps = integer("max_episode_steps", max_episode_steps, 1, 10**9)
        if workers is not None:
            workers = integer("workers", workers, 0, min(num_envs, 256))
        self.env = ProcGen() if env is None else as_environment(env)
        self.gamma = float(gamma)
        self.gae_lambda = float(gae_lambda)
        self.scale_rewards = scale_rewards
        self.max_episode_steps = max_episode_steps
        self.workers = workers
        self.overlap = overlap
        self.level_replay = level_replay
        #: The newest rollout, which `order` cuts into minibatches.
        self.rollout: Rollout
        self.order: Int[np.ndarray, "minibatch sample"]
        self._next_seed: int | None = torch.initial_seed()
        self._seed_chosen = False
        self._collector: Collector | None = None
        self._actor: Actor | None = None
        self._ahead: Future[tuple[dict[str, Any], Rollout]] | None = None

    @property
    def _trainer(self) -> Any:
        if self.trainer is None:
            raise InputError("Rollouts needs a trainer: use trainer.fit(PPO(...), datamodule=rollouts)")
        return self.trainer

    @property
    def run_progress(self) -> Progress:
        """That of the run which it serves now."""
        return progress_of(self._trainer)

    @property
    def seed(self) -> int:
        """Its first run has the seed that was set when it was made. A later run has the seed of its own start."""
        return self.run_progress.seed if self._next_seed is None else self._next_seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._next_seed = seed
        self._seed_chosen = True

    @property
    def iteration(self) -> int:
        """Rollouts handed to the trainer so far."""
        return self.run_progress.iteration

    @property
    def env_steps(self) -> int:
        """Environment steps handed to the trainer so far, over all ranks."""
        return self.iteration * self.size * self._trainer.world_size

    def setup(self, stage: str) -> None:
        self._hand_over_seed()
        frame = math.prod(self.env.shape) * np.dtype(self.env.dtype).itemsize
        needed, device = (1 + self.overlap) * self.size * frame, self._trainer.strategy.root_device
        room = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else usable_memory()
        if needed > 0.8 * room:
            raise InputError(
                f"the frames of num_envs × rollout_steps = {self.size:,} steps take {needed / 1e9:.1f} GB, "
                f"and there are {room / 1e9:.1f} GB of memory for everything: lower either"
            )

    def _hand_over_seed(self) -> None:
        progress = self.run_progress
        if self._next_seed is not None and not (progress.iteration or self._trainer.ckpt_path):
            if self._next_seed != progress.seed and not self._seed_chosen:
                words = f"this run has the seed {self._next_seed}, which was set when its Rollouts were made"
                warnings.warn(
                    f"{words}, and not {progress.seed}: call seed_everything before making them", stacklevel=1
                )
            progress.seed = self._next_seed
        self._next_seed = None

    def train_dataloader(self) -> "_Epochs":
        return _Epochs(self)

    def _epoch(self) -> Iterator[dict[str, Tensor]]:
        policy = self._trainer.lightning_module.acting_network
        progress = self.run_progress
        if self._actor is None:
            self._start()
        assert self._actor is not None
        if self._ahead is None:
            self._actor.load(policy, (progress.games or {}).get("actor"))
            self.rollout = self._collect(self.iteration)
            progress.games = None
        else:
            self.rollout = self._ahead.result()[1]
        first_id = self.env_steps + self._trainer.global_rank * self.size
        random = self._random(_ORDER, self.iteration)
        order = np.stack([random.permutation(self.size) for _ in range(self.passes)])
        self.order = order.reshape(-1, self.minibatch_size)
        samples = on_device(self.rollout.frames, self.rollout.columns, first_id)
        order_there = torch.from_numpy(self.order).to(self._actor.device)
        progress.iteration += 1
        if self.overlap:
            self._actor.load(policy)
            self._ahead = self._thread.submit(self._collect_ahead, self.iteration)
        for rows in order_there:
            yield minibatch(samples, rows)

    def _start(self) -> None:
        module, device = self._trainer.lightning_module, self._trainer.strategy.root_device
        # Lightning's autocast covers training_step only, and acting must round as training does.
        autocast = self._trainer.precision_plugin.forward_context
        actor = Actor(module.acting_network, self.num_envs, self.env, autocast, module.compiled)
        usual = default_workers(device.type, self.num_envs, self._trainer.num_devices)
        workers = usual if self.workers is None else min(self.workers, usable_cores())
        seeds = self._random(_LEVELS, 0).integers(2**31, size=self.num_envs).tolist()
        envs = VectorEnv(self.env, seeds, self.max_episode_steps, workers)
        self._thread = background("collector", device)
        scores = LevelScores(self.level_replay, self.num_envs) if self.level_replay else None
        self._actor = actor
        self._collector = Collector(envs, self.gamma, self.gae_lambda, self.scale_rewards, scores)
        if self.run_progress.games:
            self._collector.load_state_dict(self.run_progress.games["collector"])
        shape = (1 + self.overlap, self.rollout_steps, self.num_envs, *self.env.shape)
        self._frames = torch.empty(shape, dtype=actor.frames.dtype, device=device)

    def _random(self, purpose: int, iteration: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, self._trainer.global_rank, purpose, iteration])

    def _collect(self, iteration: int) -> Rollout:
        assert self._collector is not None and self._actor is not None
        gumbel = self._random(_ACTIONS, iteration).gumbel(size=(self.rollout_steps, self.num_envs, self.env.actions))
        frames = self._frames[iteration % len(self._frames)]
        random = self._random(_LEVEL_REPLAY, iteration)
        return self._collector.collect(self._actor, gumbel.astype(np.float32), frames, random)

    def _collect_ahead(self, iteration: int) -> tuple[dict[str, Any], Rollout]:
        # A checkpoint holds the state from before this rollout, which is far smaller than the rollout.
        assert self._collector is not None
        return self._collector.state_dict(), self._collect(iteration)

    def own_state(self) -> dict[str, Any]:
        """This rank's state at the start of the next iteration's rollout."""
        if self._actor is None:
            self._start()
        assert self._actor is not None and self._collector is not None
        if self._ahead is None:
            return self.run_progress.games or {"collector": self._collector.state_dict()}
        weights = {name: weight.cpu().clone() for name, weight in self._actor.network.state_dict().items()}
        return {"collector": self._ahead.result()[0], "actor": weights}

    def state_dict(self) -> dict[str, Any]:
        mine = self.own_state()
        ranks = [mine] * self._trainer.world_size
        if len(ranks) > 1:
            dist.all_gather_object(ranks, mine)
        return {"seed": self.seed, "iteration": self.iteration, "ranks": ranks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["ranks"]) != self._trainer.world_size:
            raise InputError(
                f"the run had {len(state['ranks'])} processes, and cannot resume on {self._trainer.world_size}"
            )
        self.run_progress.seed = state["seed"]
        self.run_progress.iteration = state["iteration"]
        self.run_progress.games = state["ranks"][self._trainer.global_rank]

    def teardown(self, stage: str) -> None:
        if self._collector is not None:
            self.run_progress.games = self.own_state()  # for a second call of `fit`
            self._close()

    def on_exception(self, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._collector is not None:
            self._thread.shutdown()
            self._collector.envs.close()
        self._collector = self._actor = self._ahead = None


class _Epochs:
    """Sized, so that Lightning does not prefetch; lazy, because it makes iterators that it never starts."""

    def __init__(self, data: Rollouts) -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.passes * self.data.size // self.data.minibatch_size

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return self.data._epoch()
