"""Proximal policy optimisation, as a LightningModule over a DataModule that collects rollouts."""

from bimpala.ppo.data import Rollouts
from bimpala.ppo.level_replay import LevelReplay
from bimpala.ppo.module import PPO

__all__ = ["PPO", "LevelReplay", "Rollouts"]
