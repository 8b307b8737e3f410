"""Bilinear IMPALA agents on ProcGen: train them, read their weights, and trace their predictions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bimpala.errors import InputError, RunError

if TYPE_CHECKING:
    from bimpala.nn import Agent, load, save

__all__ = ["Agent", "InputError", "RunError", "load", "save"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Lazy, so that environment workers and `--help` do not pay for importing torch.
    if name in __all__:
        return getattr(import_module("bimpala.nn"), name)
    if name in ("nn", "envs", "ppo", "eigen", "probes", "dual", "compare", "viz"):
        return import_module(f"bimpala.{name}")
    raise AttributeError(f"module 'bimpala' has no attribute {name!r}")
