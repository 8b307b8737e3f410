"""Training from a config: `fit`, which the command of that name calls too."""

from bimpala.training.fitting import fit

__all__ = ["fit"]
