"""A callback that plays held-out levels during training, for TensorBoard."""

import io
import math
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
from einops import rearrange
from jaxtyping import UInt8
from lightning import LightningModule, Trainer
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import nn

from bimpala.callbacks.watcher import Watcher, due, writers
from bimpala.envs import Environment, Episode, Evaluation, evaluate, play, random_policy
from bimpala.envs.base import HELD_OUT
from bimpala.envs.play import level_range
from bimpala.envs.task import UnseenLevels
from bimpala.errors import InputError, integer
from bimpala.ppo import PPO
from bimpala.viz.observations import picture

_SHOWN = 4
_GIF_STEPS = 120
_SIDE = 128


class HeldOut(Watcher):
    """Logs play on levels outside the training range, beside that of random actions, and a GIF of it.

    Args:
        levels: How many levels to play, once each.
        times: How often in the run.
        start_level: The first level. If these levels meet the training range, they move to its end.
        max_steps: Steps allowed a level. By default, the game's own timeout; without one, the episode limit of
            training, or else 10,000.
    """

    config_key = "held_out"

    def __init__(
        self, *, levels: int = 64, times: int = 10, start_level: int = HELD_OUT, max_steps: int | None = None
    ) -> None:
        self.times, self.levels = integer("times", times, 1, 100_000), level_range(start_level, levels, 100_000)
        self.max_steps = None if max_steps is None else integer("max_steps", max_steps, 1, 10**9)
        self.options = {"levels": levels, "start_level": start_level}
        #: The latest evaluation of the agent, and that of random actions.
        self.result: Evaluation | None = None
        self.random: Evaluation | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, PPO):
            raise InputError("HeldOut needs a PPO model")
        self.random = None
        data = pl_module.rollouts
        self.limit = self.max_steps or (data.max_episode_steps if math.isinf(data.env.timeout) else None)
        self.unseen = UnseenLevels.of(pl_module.trained_task(), len(self.levels), self.options["start_level"])
        self.levels = self.unseen.levels

    def watch(self, trainer: Trainer, module: PPO) -> None:
        if due(module, self.times):
            self._play(trainer, module, module.acting_network)

    def _play(self, trainer: Trainer, module: PPO, network: nn.Module) -> None:
        env = module.rollouts.env
        # Every rank plays the same levels, so that each has the metric without waiting for another.
        played = partial(
            evaluate, levels=len(self.levels), start_level=self.levels.start, max_steps=self.limit, env=env
        )
        self.result, self.random = played(network), self.random or played(random_policy(env))
        for prefix, result in (("held_out", self.result), ("held_out_random", self.random)):
            module.report(
                {f"charts/{prefix}_return": result.mean_return.mean, f"charts/{prefix}_solved": result.solved.mean}
            )
        for writer in writers(trainer):
            frames = _side_by_side(env, play(network, self.levels[:_SHOWN], env=env, max_steps=_GIF_STEPS))
            image = Summary.Image(height=frames.shape[1], width=frames.shape[2], encoded_image_string=_gif(frames))
            summary = Summary(value=[Summary.Value(tag="play/held_out", image=image)])
            writer.file_writer.add_summary(summary, module.env_steps, time.time())


def _side_by_side(env: Environment, episodes: Sequence[Episode]) -> UInt8[np.ndarray, "step height width 3"]:
    """An episode that has ended stays on its last frame, dimmed."""
    clips = [np.stack([picture(frame) for frame in episode.shown(env, side=_SIDE)]) for episode in episodes]
    steps = max(len(clip) for clip in clips) + 1
    padded = np.stack([np.concatenate([clip, np.repeat(clip[-1:] // 2, steps - len(clip), 0)]) for clip in clips])
    zoom = max(1, _SIDE // max(padded.shape[2:4]))
    return rearrange(padded, "episode step h w c -> step h (episode w) c").repeat(zoom, 1).repeat(zoom, 2)


def _gif(frames: UInt8[np.ndarray, "step height width 3"]) -> bytes:
    first, *rest = (Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=120, loop=0)
    return buffer.getvalue()
