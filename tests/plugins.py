"""Classes that tests name in configs, as a user would."""

import errno
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from lightning import Callback

from bimpala.envs import Environment, Game
from bimpala.nn import GatedLinear
from bimpala.ppo import PPO


class Colours(Environment):
    """One step an episode: the action that names the frame's colour earns 1."""

    actions = 3

    def make(self, seed):
        return ColourGame(seed % 1000, 1)

    def make_level(self, level):
        return ColourGame(level, 0)


class ColourGame(Game):
    def __init__(self, level, stride):
        self.level, self.stride = level, stride

    @property
    def frame(self):
        return np.tile(255 * np.eye(3, dtype=np.uint8)[self.level % 3], (64, 64, 1))

    def step(self, action):
        right = action == self.level % 3
        self.reset()
        return float(right), True, right

    def reset(self):
        self.level += self.stride

    def get_state(self):
        return self.level.to_bytes(4, "little")

    def set_state(self, state):
        self.level = int.from_bytes(state, "little")


class Corridor(Colours):
    """Every episode has three steps, and a reward of 2 for the last."""

    def make(self, seed):
        return CorridorGame(0, 1)


class CorridorGame(ColourGame):
    def step(self, action):
        self.level += 1
        return 2.0 * (self.level % 3 == 0), self.level % 3 == 0, False


class Confident(PPO):
    """A loss term with a head of its own, and a weight that changes as training goes."""

    def __init__(self, *args, weight: float = 0.5, **kwargs):
        super().__init__(*args, **kwargs)
        self.weight, self.head = weight, torch.nn.Linear(3, 1)

    def extra_loss(self, batch, logits, value):
        return self.weight * self.env_steps / 64 * (self.head(logits)[:, 0] - value).square()


class MeanColour(torch.nn.Module):
    def __init__(self, dropout: float = 0.0):
        super().__init__()
        self.dropout, self.logits, self.value = torch.nn.Dropout(dropout), torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)

    def forward(self, frames):
        colour = self.dropout(frames[:, 0, 0] / 255)
        return self.logits(colour), self.value(colour)[:, 0]


class GatedColour(torch.nn.Module):
    """Like an agent, it has float32 heads behind a gate."""

    def __init__(self):
        super().__init__()
        self.fc, self.logits, self.value = GatedLinear(3, 8), torch.nn.Linear(8, 3), torch.nn.Linear(8, 1)

    def forward(self, frames):
        hidden = self.fc(frames[:, 0, 0] / 255)
        with torch.autocast("cpu", enabled=False):
            return self.logits(hidden.float()), self.value(hidden.float())[:, 0]


class Accident(Callback):
    """Does harm once, in the middle of an iteration, if there is a file FUSE beside the run folder."""

    def __init__(self, kind: str, step: int):
        self.kind, self.step = kind, step

    def on_train_batch_end(self, trainer, module, *_):
        fuse = Path(trainer.default_root_dir).parent / "FUSE"
        if trainer.global_step != self.step or not fuse.exists():
            return
        trainer.strategy.barrier()
        fuse.unlink(missing_ok=True)
        if self.kind == "nan":
            module.network.fc.left.weight.data[0, 0] = torch.nan
        elif self.kind == "stall":
            time.sleep(600)
        elif self.kind == "full":
            os.fsync = full_disk
        elif self.kind == "SIGINT":  # a terminal sends it to the whole group
            os.killpg(0, signal.SIGINT)
        else:
            os.kill(os.getpid(), signal.Signals[self.kind])


def full_disk(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
