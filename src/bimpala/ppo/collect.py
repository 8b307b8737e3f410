"""The first half of PPO: play the games, work out the advantages, and deal the steps into minibatches.

One Lightning epoch is one iteration of PPO. `Rollouts.minibatches` is that iteration:

1. The actor, a frozen copy of the network, takes on the newest weights.
2. It plays `rollout_steps` steps in each of `num_envs` games (`Collector.collect`). That is a rollout.
3. Each step gets an advantage: how much better things went than the critic expected (`advantages`).
4. The steps are shuffled and cut into minibatches, `passes` times over. Lightning hands each to `learn.py`.

Every random number comes from (seed, rank, iteration), so there is no generator to save or to share between threads.
"""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from jaxtyping import Bool, Float, Int, Shaped
from lightning import LightningDataModule
from torch import Tensor

from bimpala.envs import Environment, ProcGen
from bimpala.envs.gymnasium_env import as_environment
from bimpala.envs.vector import VectorEnv, default_workers
from bimpala.errors import InputError, check_range, integer
from bimpala.hardware.cores import usable_cores, usable_memory
from bimpala.hardware.devices import background
from bimpala.ppo.actor import Actor
from bimpala.ppo.level_replay import LevelReplay, LevelScores
from bimpala.run.progress import Progress, progress_of

if TYPE_CHECKING:
    from bimpala.envs.step_kind import StepKind

REWARD_CLIP = 10
MAX_ROLLOUT = 2**20  # 13 GB of frames
_LEVELS, _ACTIONS, _ORDER, _LEVEL_REPLAY = range(4)  # what random numbers are drawn for


@dataclass(frozen=True)
class Rollout:
    """One iteration's experience.

    Attributes:
        frames: What the actor saw, on the training device.
        columns: Arrays [step, game]. Learning reads `action`, its `log_prob`, the critic's `value` and the
            `advantage`. A tape also keeps `reward`, `level`, `episode_step` and the frame's `checksum`, and under
            `without_rewards` whether the reward was `counted`.
        returns: Of the episodes that ended, in the game's own reward.
        lengths: Of the same episodes.
    """

    frames: Shaped[Tensor, "step game ..."]
    columns: dict[str, np.ndarray]
    returns: Float[np.ndarray, " episode"]
    lengths: Int[np.ndarray, " episode"]


def advantages(
    rewards: Float[np.ndarray, "step game"],
    values: Float[np.ndarray, "step+1 game"],
    ended: Bool[np.ndarray, "step game"],
    gamma: float,
    gae_lambda: float,
) -> Float[np.ndarray, "step game"]:
    """Generalised advantage estimation: Aₜ = δₜ + γλ Aₜ₊₁ with δₜ = rₜ + γ Vₜ₊₁ − Vₜ, within an episode.

    `ended[t]` says that action t ended its episode, so that `values[t + 1]` belongs to the next.
    """
    result = np.zeros_like(values[:-1])
    later = np.zeros(values.shape[1])
    for t in reversed(range(len(rewards))):
        later = rewards[t] + gamma * ~ended[t] * (values[t + 1] + gae_lambda * later) - values[t]
        result[t] = later
    return result


@dataclass
class RewardScale:
    """Divides rewards by the running deviation of discounted returns, and clips them to ±10."""

    gamma: float
    returns: Float[np.ndarray, " game"]
    mean: float = 0.0
    variance: float = 1.0
    count: float = 1e-4

    def __call__(
        self, rewards: Float[np.ndarray, " game"], ended: Bool[np.ndarray, " game"]
    ) -> Float[np.ndarray, " game"]:
        returns = self.gamma * self.returns + rewards
        self.returns = np.where(ended, 0, returns)
        self.count += len(returns)
        weight = len(returns) / self.count
        shift = float(returns.mean()) - self.mean
        self.mean += weight * shift
        self.variance = (1 - weight) * (self.variance + weight * shift**2) + weight * float(returns.var())
        return np.clip(rewards / self.deviation, -REWARD_CLIP, REWARD_CLIP)

    @property
    def deviation(self) -> float:
        return np.sqrt(self.variance + 1e-8)


class Collector:
    """Plays the games. They go on from one rollout to the next, so an episode may span several."""

    def __init__(
        self,
        envs: VectorEnv,
        gamma: float,
        gae_lambda: float,
        scale_rewards: bool,
        level_scores: LevelScores | None,
        unrewarded: "StepKind | None" = None,
    ) -> None:
        self.envs = envs
        self.gamma = gamma
        self.gae_lambda = gae_lambda
        self.scale_rewards = scale_rewards
        self.level_scores = level_scores
        self.unrewarded = unrewarded
        self.scale = RewardScale(gamma, np.zeros(len(envs.table)))
        self.earned = np.zeros(len(envs.table))  # by each game's episode so far

    def collect(
        self,
        actor: Actor,
        gumbel: Float[np.ndarray, "step game actions"],
        frames: Shaped[Tensor, "step game ..."],
        random: np.random.Generator,
    ) -> Rollout:
        """Play as many steps as there are rows of noise, writing what the actor sees into `frames`.

        The actor takes the action with the largest log-probability plus Gumbel noise, which samples from its policy.
        """
        steps, games = gumbel.shape[:2]
        log_probs = np.empty((steps, games), np.float32)
        values = np.empty((steps + 1, games), np.float32)
        still_to_come = np.zeros((steps, games), np.float32)  # the last frame's value, where time ran out
        before = np.empty((steps, games), self.envs.table.dtype)  # each game's level, reward and so on
        after = np.empty_like(before)
        replayed = self.level_scores.draw(random, (steps, games)) if self.level_scores else None
        with actor.on_stream():
            noise = torch.from_numpy(gumbel).to(actor.device)
            for t in range(steps):
                if replayed is not None:
                    self.envs.begin(np.where(replayed[t] < 0, self.envs.table["level"], replayed[t]))
                before[t] = self.envs.table
                actions, log_probs[t], values[t] = actor(self.envs.frames, noise[t])
                frames[t].copy_(actor.frames)
                if self.unrewarded is None:
                    self.envs.step(actions)
                else:
                    self.unrewarded.step(self.envs, actions)  # the same, but it notes each step's facts
                after[t] = self.envs.table
                if (cut := after[t]["cut"]).any():
                    _, _, last_values = actor(self.envs.last_frames, noise[t])
                    still_to_come[t, cut] = last_values[cut]
            _, _, values[steps] = actor(self.envs.frames, noise[0])

        ended = after["ended"]
        counted = True if self.unrewarded is None else ~self.unrewarded.among(before, after)
        rewards = self._scaled(after["reward"] * counted, ended) + self.gamma * still_to_come
        columns: dict[str, np.ndarray] = {
            "action": after["action"].astype(np.uint8),
            "log_prob": log_probs,
            "value": values[:-1],
            "advantage": advantages(rewards, values, ended, self.gamma, self.gae_lambda),
            "reward": after["reward"].copy(),
            "level": before["level"].copy(),
            "episode_step": before["episode_step"].copy(),
            "checksum": before["checksum"].astype(np.int32),
        }
        if isinstance(counted, np.ndarray):
            columns["counted"] = counted
        if self.level_scores is not None:
            self.level_scores.update(columns["level"], columns["episode_step"], columns["advantage"], ended)
        return Rollout(frames, columns, self._returns(after["reward"], ended), before["episode_step"][ended] + 1)

    def _scaled(
        self, rewards: Float[np.ndarray, "step game"], ended: Bool[np.ndarray, "step game"]
    ) -> Float[np.ndarray, "step game"]:
        if not self.scale_rewards:
            return rewards
        return np.array([self.scale(*step) for step in zip(rewards, ended, strict=True)], np.float32)

    def _returns(
        self, rewards: Float[np.ndarray, "step game"], ended: Bool[np.ndarray, "step game"]
    ) -> Float[np.ndarray, " episode"]:
        """Of the episodes that ended. They are only logged."""
        returns = []
        for reward, over in zip(rewards, ended, strict=True):
            self.earned += reward
            returns.append(self.earned[over])
            self.earned[over] = 0
        return np.concatenate(returns)

    def state_dict(self) -> dict[str, Any]:
        return {
            "games": [(torch.tensor(np.frombuffer(state, np.uint8)), step) for state, step in self.envs.get_state()],
            "earned": self.earned.tolist(),
            "scale": vars(self.scale) | {"returns": self.scale.returns.tolist()},
            "levels": self.level_scores and self.level_scores.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.envs.set_state([(game.cpu().numpy().tobytes(), step) for game, step in state["games"]])
        self.earned = np.array(state["earned"])
        self.scale = RewardScale(**state["scale"] | {"returns": np.array(state["scale"]["returns"])})
        if self.level_scores is not None and state.get("levels"):
            self.level_scores.load_state_dict(state["levels"])


def on_device(
    frames: Shaped[Tensor, "step game ..."], columns: Mapping[str, np.ndarray], first_id: int
) -> dict[str, Tensor]:
    """A rollout's samples, flat and on the frames' device, so that an update copies nothing from the host.

    A sample's `id` is its environment step: ((iteration · ranks + rank) · rollout_steps + step) · num_envs + game.
    """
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
        minibatch_size: Samples in one training step. It must divide num_envs × rollout_steps.
        passes: Passes over each rollout.
        gamma: The discount.
        gae_lambda: The λ of generalised advantage estimation.
        max_episode_steps: The episode limit: after this many steps, a game begins its next episode.
        bootstrap_at_limit: Count the value of the last frame as still to come when an episode reaches that limit.
            If false, reaching it is a failure like any other end.
        scale_rewards: Divide rewards by the running deviation of returns, and clip them to ±10.
        workers: Processes that step the games, at most one a core. By default none on a CPU, and on a GPU all but two.
        overlap: Collect the next rollout during the update, with the weights from before that update.
        level_replay: The settings of prioritised level replay. In a config, `true` gives the default ones.
        without_rewards: A kind of step, such as "variant == 3 and action == 4", whose rewards count as zero in
            training. It may name `level`, `episode_step`, `action`, `reward` and the facts in a table by sample.
            Evaluation and the logged returns keep the game's own rewards.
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
        bootstrap_at_limit: bool = True,
        scale_rewards: bool = True,
        workers: int | None = None,
        overlap: bool = False,
        level_replay: LevelReplay | None = None,
        without_rewards: str | None = None,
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
        check_range("gamma", gamma, 0, 1)
        check_range("gae_lambda", gae_lambda, 0, 1)
        if max_episode_steps is not None:
            max_episode_steps = integer("max_episode_steps", max_episode_steps, 1, 10**9)
        if workers is not None:
            workers = integer("workers", workers, 0, min(num_envs, 256))
        self.env = ProcGen() if env is None else as_environment(env)
        self.minibatch_size = int(minibatch_size)
        self.passes = integer("passes", passes, 1, 100)
        self.gamma = float(gamma)
        self.gae_lambda = float(gae_lambda)
        self.max_episode_steps = max_episode_steps
        self.bootstrap_at_limit = bootstrap_at_limit
        self.scale_rewards = scale_rewards
        self.workers = workers
        self.overlap = overlap
        self.level_replay = level_replay
        self.without_rewards = without_rewards
        self._unrewarded = self._read_kind()
        #: The newest rollout, which `order` cuts into minibatches.
        self.rollout: Rollout
        self.order: Int[np.ndarray, "minibatch sample"]
        self._playing = False
        self._ahead: Future[tuple[dict[str, Any], Rollout]] | None = None

    def train_dataloader(self) -> "_Epochs":
        return _Epochs(self)

    def minibatches(self) -> Iterator[dict[str, Tensor]]:
        """One iteration: collect a rollout, and yield its minibatches."""
        network = self._trainer.lightning_module.network
        progress = self.progress
        self._start_games()
        if self._ahead is None:
            # An overlapped run that is resumed acts once more with the weights from before its last update.
            self._actor.load(network, (progress.games or {}).get("actor"))
            self.rollout = self._collect(progress.iteration)
            progress.games = None
        else:
            _, self.rollout = self._ahead.result()

        random = self._random(_ORDER, progress.iteration)
        shuffled = np.stack([random.permutation(self.size) for _ in range(self.passes)])
        self.order = shuffled.reshape(-1, self.minibatch_size)
        order = torch.from_numpy(self.order).to(self._actor.device)
        first_id = progress.env_steps + self._trainer.global_rank * self.size
        samples = on_device(self.rollout.frames, self.rollout.columns, first_id)

        progress.iteration += 1
        if self.overlap:
            self._actor.load(network)
            self._ahead = self._thread.submit(self._collect_ahead, progress.iteration)
        for rows in order:
            yield minibatch(samples, rows)

    def _collect(self, iteration: int) -> Rollout:
        gumbel = self._random(_ACTIONS, iteration).gumbel(size=(self.rollout_steps, self.num_envs, self.env.actions))
        frames = self._frames[iteration % len(self._frames)]
        random = self._random(_LEVEL_REPLAY, iteration)
        return self._collector.collect(self._actor, gumbel.astype(np.float32), frames, random)

    def _collect_ahead(self, iteration: int) -> tuple[dict[str, Any], Rollout]:
        # A checkpoint holds the state from before this rollout, which is far smaller than the rollout.
        return self._collector.state_dict(), self._collect(iteration)

    def _random(self, purpose: int, iteration: int) -> np.random.Generator:
        return np.random.default_rng([self.progress.seed, self._trainer.global_rank, purpose, iteration])

    # The algorithm ends here. What follows starts the games, saves them and stops them.

    @property
    def progress(self) -> Progress:
        """That of the run which it serves now."""
        return progress_of(self._trainer)

    @property
    def _trainer(self) -> Any:
        if self.trainer is None:
            raise InputError("Rollouts needs a trainer: use trainer.fit(PPO(...), datamodule=rollouts)")
        return self.trainer

    def _read_kind(self) -> "StepKind | None":
        if self.without_rewards is None:
            return None
        from bimpala.envs.step_kind import StepKind  # it loads pandas

        return StepKind(self.without_rewards, self.env, self.max_episode_steps)

    def setup(self, stage: str) -> None:
        frame = math.prod(self.env.shape) * np.dtype(self.env.dtype).itemsize
        needed = self._rollouts_held * self.size * frame
        device = self._trainer.strategy.root_device
        room = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else usable_memory()
        if needed > 0.8 * room:
            raise InputError(
                f"the frames of num_envs × rollout_steps = {self.size:,} steps take {needed / 1e9:.1f} GB, "
                f"and there are {room / 1e9:.1f} GB of memory for everything: lower either"
            )

    @property
    def _rollouts_held(self) -> int:
        return 2 if self.overlap else 1

    def _start_games(self) -> None:
        if self._playing:
            return
        module = self._trainer.lightning_module
        device = self._trainer.strategy.root_device
        # Lightning's autocast covers training_step only, and acting must round as training does.
        autocast = self._trainer.precision_plugin.forward_context
        self._actor = Actor(module.network, self.num_envs, self.env, autocast, module.compiled)
        usual = default_workers(device.type, self.num_envs, self._trainer.num_devices)
        workers = usual if self.workers is None else min(self.workers, usable_cores())
        seeds = self._random(_LEVELS, 0).integers(2**31, size=self.num_envs).tolist()
        envs = VectorEnv(self.env, seeds, self.max_episode_steps, workers, cut_at_limit=self.bootstrap_at_limit)
        scores = LevelScores(self.level_replay, self.num_envs) if self.level_replay else None
        self._collector = Collector(envs, self.gamma, self.gae_lambda, self.scale_rewards, scores, self._unrewarded)
        self._thread = background("collector", device)
        self._playing = True
        if self.progress.games:
            self._collector.load_state_dict(self.progress.games["collector"])
        shape = (self._rollouts_held, self.rollout_steps, self.num_envs, *self.env.shape)
        self._frames = torch.empty(shape, dtype=self._actor.frames.dtype, device=device)

    def own_state(self) -> dict[str, Any]:
        """This rank's state at the start of the next iteration's rollout."""
        self._start_games()
        if self._ahead is None:
            return self.progress.games or {"collector": self._collector.state_dict()}
        weights = {name: weight.cpu().clone() for name, weight in self._actor.network.state_dict().items()}
        collector, _ = self._ahead.result()
        return {"collector": collector, "actor": weights}

    def state_dict(self) -> dict[str, Any]:
        mine = self.own_state()
        ranks = [mine] * self._trainer.world_size
        if len(ranks) > 1:
            dist.all_gather_object(ranks, mine)
        return {"seed": self.progress.seed, "iteration": self.progress.iteration, "ranks": ranks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["ranks"]) != self._trainer.world_size:
            raise InputError(
                f"the run had {len(state['ranks'])} processes, and cannot resume on {self._trainer.world_size}"
            )
        self.progress.seed = state["seed"]
        self.progress.iteration = state["iteration"]
        self.progress.games = state["ranks"][self._trainer.global_rank]

    def teardown(self, stage: str) -> None:
        if self._playing:
            self.progress.games = self.own_state()  # for a second call of `fit`
            self._stop_games()

    def on_exception(self, exception: BaseException) -> None:
        if self._playing:
            self._stop_games()

    def _stop_games(self) -> None:
        self._thread.shutdown()
        self._collector.envs.close()
        self._playing = False
        self._ahead = None
        del self._actor, self._collector


class _Epochs:
    """Sized, so that Lightning does not prefetch; lazy, because it makes iterators that it never starts."""

    def __init__(self, data: Rollouts) -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.passes * self.data.size // self.data.minibatch_size

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return self.data.minibatches()
