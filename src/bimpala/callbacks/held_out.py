"""A callback that plays held-out levels during training, for TensorBoard."""

import io
import time

from lightning import LightningModule, Trainer
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

from bimpala.callbacks.watcher import Watcher, writers
from bimpala.display.words import counted
from bimpala.envs import Environment, Episode, Evaluation, play, random_policy
from bimpala.envs.evaluation import evaluate_on
from bimpala.envs.geometry import geometry_of
from bimpala.envs.testing import USUAL_IN_TRAINING, TestLevels, choose_levels, step_limit_in_training
from bimpala.errors import InputError, integer
from bimpala.ppo import PPO
from bimpala.viz.video import Clip, enlarged, write_video

_SHOWN = 4
_GIF_STEPS = 120


class HeldOut(Watcher):
    """Logs play on levels that training has not met, beside that of random actions, and a GIF of it.

    The levels are chosen anew each time, since training goes on meeting more. The tags begin `charts/held_out_`,
    or `charts/test_` if the levels are not all known to be held out.

    Args:
        levels: How many levels to play, once each.
        times: How often in the run.
        start_level: Play the levels from this one on, in place of held-out ones.
        max_steps: Steps allowed a level. By default, the game's own timeout; without one, the episode limit of
            training, or else 10,000.
    """

    config_key = "held_out"

    def __init__(
        self,
        *,
        levels: int = USUAL_IN_TRAINING,
        times: int = 10,
        start_level: int | None = None,
        max_steps: int | None = None,
    ) -> None:
        self.levels = integer("levels", levels, 1, 100_000)
        self.times = integer("times", times, 1, 100_000)
        self.start_level = start_level
        self.max_steps = max_steps
        #: The latest evaluation of the agent and of random actions, and the environment step at which it was made.
        self.result: Evaluation | None = None
        self.random: Evaluation | None = None
        self.step: int | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(pl_module, PPO):
            raise InputError("HeldOut needs a PPO model")
        data = pl_module.rollouts
        self.limit = step_limit_in_training(data.env, self.max_steps, data.max_episode_steps)
        choose_levels(None, data.env, self.levels, self.start_level)  # a bad start_level is refused before training
        self.result = self.random = self.step = None

    def watch(self, trainer: Trainer, module: PPO) -> None:
        if not module.is_due(self.times):
            return
        self.result = self.step = None  # if playing fails, an earlier result must not pass for this one
        # Every rank plays the same levels, so that each has the metric without waiting for another.
        env = module.rollouts.env
        agent = module.stamped()
        chosen = choose_levels(agent, env, self.levels, self.start_level)
        result = evaluate_on(agent, chosen.levels, env, self.limit, title=str(chosen))
        self.random = self._random_play(chosen, env)
        self.result = result
        self.step = module.env_steps

        name = "held_out" if chosen.held_out else "test"
        for prefix, played in ((name, result), (f"{name}_random", self.random)):
            module.report({f"charts/{prefix}_return": played.mean_return.mean})
            if played.solved is not None:
                module.report({f"charts/{prefix}_solved": played.solved.mean})
        for writer in writers(trainer):
            episodes = play(agent, chosen.levels[:_SHOWN], env=env, max_steps=min(self.limit, _GIF_STEPS))
            image = _gif([_clip(episode, env, agent) for episode in episodes])
            summary = Summary(value=[Summary.Value(tag=f"play/{name}", image=image)])
            writer.file_writer.add_summary(summary, module.env_steps, time.time())

    def _random_play(self, chosen: TestLevels, env: Environment) -> Evaluation:
        if self.random and tuple(episode.level for episode in self.random.episodes) == chosen.levels:
            return self.random
        return evaluate_on(random_policy(env), chosen.levels, env, self.limit)


def _clip(episode: Episode, env: Environment, agent: object) -> Clip:
    images = [enlarged(frame, geometry_of(agent)) for frame in episode.shown(env, side=192)]
    outcome = "solved in" if episode.solved else "ended after"
    return Clip(f"level {episode.level}", images, f"{outcome} {counted(len(episode.actions), 'step')}", episode.solved)


def _gif(clips: list[Clip]) -> Summary.Image:
    buffer = io.BytesIO()
    write_video(clips, buffer)  # type: ignore[arg-type]
    width, height = Image.open(buffer).size
    return Summary.Image(height=height, width=width, encoded_image_string=buffer.getvalue())
