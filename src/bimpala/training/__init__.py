"""Training from a config: `fit` for one run, and `sweep` for several."""

from bimpala.training.fitting import fit
from bimpala.training.sweeping import Sweep, sweep

__all__ = ["Sweep", "fit", "sweep"]
