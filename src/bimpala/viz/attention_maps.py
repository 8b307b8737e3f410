"""A callback that shows the dual form in TensorBoard while a run goes on."""

import numpy as np
from lightning import Callback, LightningModule, Trainer
from matplotlib.backends.backend_agg import FigureCanvasAgg

from bimpala.dual import Recorder, Tape, attribute, decision
from bimpala.envs.procgen import MAX_SEED
from bimpala.errors import InputError, check_range
from bimpala.ppo import PPO
from bimpala.viz.attribution import plot_samples, plot_timeline
from bimpala.viz.playing import due, writers


class AttentionMaps(Callback):
    """Logs the training frames behind the decisions on fixed test frames, and attention over training time.

    It asks about the recorder's first layer, and does nothing in a run without a recorder and a tape. Each time
    costs one scan of the history.

    Args:
        levels: The test frames are the first frames of this many levels.
        times: How often in the run; the last is at its end.
        start_level: The first of those levels.
    """

    def __init__(self, *, levels: int = 3, times: int = 2, start_level: int = 1_000_000) -> None:
        check_range("levels", levels, 1, 64)
        check_range("times", times, 1, 100_000)
        check_range("start_level", start_level, 0, MAX_SEED - levels)
        self.times, self.levels = times, range(start_level, start_level + levels)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        recorder = next((callback for callback in callbacks if isinstance(callback, Recorder)), None)
        tape = next((callback for callback in callbacks if isinstance(callback, Tape)), None)
        if recorder is None or tape is None or not isinstance(pl_module, PPO) or not due(pl_module, self.times):
            return
        if callbacks.index(self) < callbacks.index(tape):
            raise InputError("AttentionMaps must come after the Tape among the callbacks")
        recorder.flush(trainer)
        tape.flush(trainer)
        env = pl_module.rollouts.env
        for writer in writers(trainer):
            agent, frames = pl_module.stamped(), np.stack([env.make_level(level).frame for level in self.levels])
            question = decision(agent, frames, site=recorder.layers[0])
            answers = attribute(trainer.default_root_dir, question, replay=False, top=6, env=env)
            for level, frame, answer in zip(self.levels, frames, answers, strict=True):
                samples = plot_samples(answer, frame, game=getattr(env, "game", None))
                for name, figure in (("frames", samples), ("over_training", plot_timeline(answer))):
                    canvas = FigureCanvasAgg(figure)
                    canvas.draw()
                    pixels = np.asarray(canvas.buffer_rgba())[..., :3]
                    writer.add_image(f"attention/level_{level}/{name}", pixels, pl_module.env_steps, dataformats="HWC")
