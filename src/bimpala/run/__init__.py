"""The run folder. No other package knows what lies where in one."""

from bimpala.run.agents import load
from bimpala.run.curves import Curve
from bimpala.run.folder import Run

__all__ = ["Curve", "Run", "load"]
