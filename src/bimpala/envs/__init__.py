"""ProcGen and other environments, and playing episodes in them. Importing this loads neither torch nor ProcGen."""

from bimpala.envs.actions import MOVES
from bimpala.envs.base import Environment, Game
from bimpala.envs.evaluation import Evaluation, evaluate
from bimpala.envs.gymnasium_env import Gymnasium
from bimpala.envs.levels import TrainingLevels
from bimpala.envs.play import Episode, play, random_policy
from bimpala.envs.procgen import GAMES, ProcGen

__all__ = [
    "GAMES",
    "MOVES",
    "Environment",
    "Episode",
    "Evaluation",
    "Game",
    "Gymnasium",
    "ProcGen",
    "TrainingLevels",
    "evaluate",
    "play",
    "random_policy",
]
