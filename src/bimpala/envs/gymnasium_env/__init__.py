"""Any Gymnasium environment with discrete actions, as one of ours. A level is the seed given to `reset`."""

from bimpala.envs.gymnasium_env.environment import Gymnasium, MissionHidden, as_environment

__all__ = ["Gymnasium", "MissionHidden", "as_environment"]
