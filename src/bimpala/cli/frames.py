"""The frames that `--level` and `--step` name."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8

from bimpala.envs import play
from bimpala.errors import InputError, check_range
from bimpala.nn import Agent

_MAX_STEP = 100_000


def played_frames(
    agent: Agent, levels: Sequence[int], steps: Sequence[int], seed: int
) -> UInt8[np.ndarray, "frame 64 64 3"]:
    """What the agent sees after each of `steps` steps of play, for each level in turn."""
    for step in steps:
        check_range("step", step, 0, _MAX_STEP)
    last, frames = max(steps), []
    for episode in play(agent, levels, max_steps=last + 1, seed=seed):
        assert episode.frames is not None
        if last >= len(episode.frames):
            raise InputError(f"level {episode.level} has no step {last}: its last is {len(episode.frames) - 1}")
        frames.append(episode.frames[list(steps)])
    return np.concatenate(frames)
