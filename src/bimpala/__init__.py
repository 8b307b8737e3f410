"""Bilinear IMPALA agents on ProcGen: train them, read their weights, and trace their predictions."""

from typing import TYPE_CHECKING

from bimpala.errors import InputError, RunError
from bimpala.lazy import exports

if TYPE_CHECKING:
    from bimpala.nn import Agent, save, wrap
    from bimpala.run import Run, load
    from bimpala.training import fit

__all__ = ["Agent", "InputError", "Run", "RunError", "fit", "load", "save", "wrap"]
__version__ = "0.1.0"

_HOMES = {"Agent": "nn", "save": "nn", "wrap": "nn", "Run": "run", "load": "run", "fit": "training"}
_PACKAGES = ("analyses", "callbacks", "compare", "dual", "eigen", "envs", "nn", "ppo", "probes", "report", "viz")
__getattr__, __dir__ = exports(__name__, _HOMES | {name: name for name in _PACKAGES})
