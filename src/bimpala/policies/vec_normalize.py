"""Reading the statistics that Stable-Baselines3's `VecNormalize` saves. The file is a pickle, and none of it is run."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bimpala.errors import InputError


class _Inert(dict[Any, Any]):
    """Stands for every class and function that a pickle names, and only keeps what it is given."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (_Inert,), {})  # a class of its own, since a pickle may set attributes on it


def read_statistics(path: Path) -> dict[str, Tensor]:
    """The buffers of `ActorCritic.normalise`, or none if only rewards were normalised."""
    try:
        with path.open("rb") as file:
            saved = _Unpickler(file).load().state
        if not saved["norm_obs"]:
            return {}
        moments = saved["obs_rms"].state
        found = {
            "mean": _array(moments["mean"]),
            "variance": _array(moments["var"]),
            "epsilon": float(saved["epsilon"]),
            "clip": float(saved["clip_obs"]),
        }
    except Exception as error:  # unpickling other bytes can raise nearly anything
        raise InputError(f"{path} is not what VecNormalize.save writes for observations in a Box") from error
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in found.items()}


def _array(pickled: _Inert) -> np.ndarray:
    if pickled.state is None:  # from pickle's protocol 5 on
        data, dtype, shape, order = pickled.arguments
    else:
        _, shape, dtype, is_fortran, data = pickled.state
        order = "F" if is_fortran else "C"
    return np.frombuffer(data, dtype.arguments[0]).reshape(shape, order=order)
