"""From Gymnasium's observations to frames, which are arrays of bytes or of float32."""

from typing import Any

import numpy as np
from gymnasium import spaces

from bimpala.envs.base import Frame
from bimpala.errors import InputError, check_range, first_line

MAX_NUMBERS = 2**22  # in one observation


class Observations:
    """A `Box` stays as it is, MiniGrid's dictionary gives its `image`, and any other space is flattened.

    Flattening makes each `Discrete` part one-hot.

    Attributes:
        low, high: The bounds of each number of a frame.
    """

    def __init__(self, space: Any, title: str) -> None:
        self.title = title
        self.has_mission = isinstance(space, spaces.Dict) and _is_minigrids(space)
        self.space = space["image"] if self.has_mission else space
        self.flattened = not isinstance(self.space, spaces.Box)
        if not _has_one_size(self.space):
            raise InputError(
                f"{title} has observations of the kind {_one_line(space)}, which are no fixed count of numbers: "
                "add a wrapper to `wrappers` that makes them a Box"
            )
        check_range("the size of an observation", spaces.flatdim(self.space), 1, MAX_NUMBERS)
        box: Any = spaces.flatten_space(self.space) if self.flattened else self.space
        self.shape: tuple[int, ...] = tuple(box.shape) or (1,)
        self.dtype = "uint8" if box.dtype == np.uint8 else "float32"
        self.low = box.low.reshape(self.shape)
        self.high = box.high.reshape(self.shape)

    def frame(self, observation: Any) -> Frame:
        """One that would have to be changed to fit is refused."""
        if self.has_mission:
            observation = observation["image"]
        try:
            given = np.asarray(self._flat(observation) if self.flattened else observation)
            frame = np.array(given, self.dtype, order="C")
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise self.misfit(first_line(error)) from error
        if given.shape != self.shape and given.squeeze().shape != tuple(side for side in self.shape if side != 1):
            raise self.misfit(f"its shape is {given.shape}")
        if self.dtype == "float32":
            if not np.isfinite(frame).all():
                raise self.misfit("it holds numbers that are not finite")
        elif given.dtype != np.uint8 and (changed := given[frame != given]).size:
            raise self.misfit(f"it holds {changed[0]}, which uint8 cannot")
        return frame.reshape(self.shape)

    def misfit(self, cause: str) -> InputError:
        return InputError(
            f"an observation of {self.title} does not fit its observation_space, {_one_line(self.space)}: {cause}"
        )

    def _flat(self, observation: Any) -> Any:
        _check_states(self.space, observation)
        return spaces.flatten(self.space, observation)


def _check_states(space: Any, observation: Any) -> None:
    """One-hot encoding would take a state of −1 for the last one."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            _check_states(part, observation[key])
    elif isinstance(space, spaces.Tuple):
        for part, own in zip(space, observation, strict=True):
            _check_states(part, own)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        state = np.asarray(observation) - space.start
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if ((state < 0) | (state >= count) | (state % 1 != 0)).any():
            raise ValueError(f"it holds the state {observation}")


def _is_minigrids(space: Any) -> bool:
    return "image" in space.spaces and type(space.spaces.get("mission")).__module__.startswith("minigrid.")


def _has_one_size(space: Any) -> bool:
    if isinstance(space, spaces.Dict):
        return all(map(_has_one_size, space.values()))
    if isinstance(space, spaces.Tuple):
        return all(map(_has_one_size, space))
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def _one_line(space: Any) -> str:
    return " ".join(str(space).split())[:200]
