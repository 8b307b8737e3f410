"""Recording PPO and A2C in Stable-Baselines3. Install that with `pip install bimpala[sb3]`."""

from importlib.util import find_spec

if find_spec("stable_baselines3") is None:
    raise ImportError("bimpala.dual.sb3 needs Stable-Baselines3: pip install stable-baselines3")

from bimpala.dual.sb3.agent import agent_of
from bimpala.dual.sb3.recorder import Recorder

__all__ = ["Recorder", "agent_of"]
