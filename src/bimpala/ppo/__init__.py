"""Proximal policy optimisation. Read `collect.py`, which plays, and then `learn.py`, which updates the weights."""

from bimpala.ppo.collect import Rollouts
from bimpala.ppo.learn import PPO
from bimpala.ppo.level_replay import LevelReplay

__all__ = ["PPO", "LevelReplay", "Rollouts"]
