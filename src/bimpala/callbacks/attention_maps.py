"""A callback that shows the dual form in TensorBoard while a run goes on."""

import numpy as np
from lightning import LightningModule, Trainer
from matplotlib.backends.backend_agg import FigureCanvasAgg

from bimpala.callbacks.watcher import Watcher, writers
from bimpala.dual import Recorder, Tape, attribute, decision
from bimpala.envs.levels import HELD_OUT, MAX_SEED
from bimpala.errors import integer
from bimpala.ppo import PPO
from bimpala.run.writer import callbacks_of
from bimpala.viz.attribution import plot_attention, plot_samples, plot_timeline


class AttentionMaps(Watcher):
    """For fixed test frames, logs each recorded layer's attention over the training samples, and the top frames.

    It does nothing in a run without a recorder and a tape. Each time costs one scan of the history.

    Args:
        levels: The test frames are the first frames of this many levels.
        times: How often in the run; the last is at its end.
        start_level: The first of those levels.
    """

    config_key = "attention_maps"

    def __init__(self, *, levels: int = 3, times: int = 2, start_level: int = HELD_OUT) -> None:
        self.times = integer("times", times, 1, 100_000)
        count = integer("levels", levels, 1, 64)
        first = integer("start_level", start_level, 0, MAX_SEED - count)
        self.levels = range(first, first + count)
        self.options = {"levels": levels, "start_level": start_level}

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        recorders, tapes = callbacks_of(trainer, Recorder), callbacks_of(trainer, Tape)
        if recorders and tapes and isinstance(pl_module, PPO) and pl_module.is_due(self.times):
            for history in (recorders[0], tapes[0]):  # a failure here is the history's own, and ends the run
                history.flush(trainer)
            super().on_train_epoch_end(trainer, pl_module)

    def watch(self, trainer: Trainer, module: PPO) -> None:
        env = module.rollouts.env
        for writer in writers(trainer):
            frames = np.stack([env.make_level(level).frame for level in self.levels])
            agent, layers = module.stamped(), callbacks_of(trainer, Recorder)[0].layers
            questions = [decision(agent, frames, site=layer) for layer in layers]
            answers = attribute(module.run, questions, replay=False, top=6, tables=False, maps=True, env=env)
            for i, (level, frame) in enumerate(zip(self.levels, frames, strict=True)):
                own = answers[i :: len(frames)]
                figures = {
                    "map": plot_attention(dict(zip(layers, own, strict=True))),
                    "frames": plot_samples(own[0], frame),
                    "over_training": plot_timeline(own[0]),
                }
                if placed := [answer for answer in own if any(s.where is not None for s in answer.supporting)]:
                    figures["where"] = plot_samples(placed[0], frame)
                for name, figure in figures.items():
                    canvas = FigureCanvasAgg(figure)
                    canvas.draw()
                    pixels = np.asarray(canvas.buffer_rgba())[..., :3]
                    writer.add_image(f"attention/level_{level}/{name}", pixels, module.env_steps, dataformats="HWC")
