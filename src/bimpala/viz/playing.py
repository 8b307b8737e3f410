"""A callback that plays held-out levels during training, for TensorBoard."""

import io
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
from einops import rearrange
from jaxtyping import UInt8
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

from bimpala.envs import Episode, Evaluation, ProcGen, evaluate, play, random_policy
from bimpala.envs.procgen import MAX_SEED
from bimpala.errors import InputError, check_range
from bimpala.ppo import PPO

_SHOWN, _GIF_STEPS, _ZOOM = 4, 120, 2


def due(module: PPO, times: int) -> bool:
    """Whether the iteration that just ended is one of `times` evenly spaced ones, or the last."""
    done = module.rollouts.iteration
    last = done == module.trainer.max_epochs or module.trainer.should_stop
    return last or done * times // module.iterations > (done - 1) * times // module.iterations


def writers(trainer: Trainer) -> list:
    """The TensorBoard writers that this process should write to."""
    boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
    return [board.experiment for board in boards if trainer.is_global_zero]


class HeldOut(Callback):
    """Logs play on levels outside the training range, beside that of random actions, and a GIF of it.

    Args:
        levels: How many levels to play, once each.
        times: How often in the run.
        start_level: The first level. If these levels meet the training range, they move to its end.
        max_steps: Steps allowed a level. By default, the game's own timeout.
    """

    def __init__(
        self, *, levels: int = 64, times: int = 10, start_level: int = 1_000_000, max_steps: int | None = None
    ) -> None:
        check_range("levels", levels, 1, 100_000)
        check_range("times", times, 1, 100_000)
        check_range("start_level", start_level, 0, MAX_SEED - levels)
        if max_steps is not None:
            check_range("max_steps", max_steps, 1, 10**9)
        self.times, self.levels, self.max_steps = times, range(start_level, start_level + levels), max_steps
        #: The latest evaluation of the agent, and that of random actions.
        self.result: Evaluation | None = None
        self.random: Evaluation | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, PPO):
            raise InputError("HeldOut needs a PPO model")
        env, count, self.random = pl_module.rollouts.env, len(self.levels), None
        if isinstance(env, ProcGen) and env.num_levels:
            end = env.start_level + env.num_levels
            if self.levels.start < end and env.start_level < self.levels.stop:
                if end + count > MAX_SEED:
                    raise InputError("the training range leaves no levels to hold out: pass --held_out null")
                self.levels = range(end, end + count)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert isinstance(pl_module, PPO)
        if not due(pl_module, self.times):
            return
        network, env = pl_module.network, pl_module.rollouts.env
        network.eval()
        # Every rank plays the same levels, so that each has the metric without waiting for another.
        played = partial(
            evaluate, levels=len(self.levels), start_level=self.levels.start, max_steps=self.max_steps, env=env
        )
        self.result, self.random = played(network), self.random or played(random_policy(env))
        for prefix, result in (("held_out", self.result), ("held_out_random", self.random)):
            pl_module.report(
                {f"charts/{prefix}_return": result.mean_return.mean, f"charts/{prefix}_solved": result.solved.mean}
            )
        for writer in writers(trainer):
            frames = _side_by_side(play(network, self.levels[:_SHOWN], env=env, max_steps=_GIF_STEPS))
            image = Summary.Image(height=frames.shape[1], width=frames.shape[2], encoded_image_string=_gif(frames))
            summary = Summary(value=[Summary.Value(tag="play/held_out", image=image)])
            writer.file_writer.add_summary(summary, pl_module.env_steps, time.time())
        network.train()


def _side_by_side(episodes: Sequence[Episode]) -> UInt8[np.ndarray, "step height width 3"]:
    """An episode that has ended stays on its last frame, dimmed."""
    clips = [episode.frames for episode in episodes if episode.frames is not None]
    steps = max(len(clip) for clip in clips) + 1
    padded = np.stack([np.concatenate([clip, np.repeat(clip[-1:] // 2, steps - len(clip), 0)]) for clip in clips])
    return rearrange(padded, "episode step h w c -> step h (episode w) c").repeat(_ZOOM, 1).repeat(_ZOOM, 2)


def _gif(frames: UInt8[np.ndarray, "step height width 3"]) -> bytes:
    first, *rest = (Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=120, loop=0)
    return buffer.getvalue()
