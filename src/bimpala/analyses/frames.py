"""The frames that `--level`, `--step` and `--image` name."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from bimpala.envs import Environment, play
from bimpala.errors import InputError, check_range, first_line
from bimpala.nn import Agent

_MAX_STEP = 100_000


def played_frames(
    agent: Agent, levels: Sequence[int], steps: Sequence[int], seed: int, env: Environment | None = None
) -> UInt8[np.ndarray, "frame 64 64 3"]:
    """What the agent sees after each of `steps` steps of play, for each level in turn."""
    for step in steps:
        check_range("step", step, 0, _MAX_STEP)
    last, frames = max(steps), []
    for episode in play(agent, levels, max_steps=last + 1, seed=seed, env=env):
        assert episode.frames is not None
        if last >= len(episode.frames):
            raise InputError(f"level {episode.level} has no step {last}: its last is {len(episode.frames) - 1}")
        frames.append(episode.frames[list(steps)])
    return np.concatenate(frames)


def read_image(path: Path) -> UInt8[np.ndarray, "64 64 3"]:
    try:
        with Image.open(path) as image:
            if image.size != (64, 64):
                raise InputError(f"{path} is {image.width} × {image.height}, but a frame is 64 × 64")
            return np.asarray(image.convert("RGB"))
    except (Image.DecompressionBombError, OSError) as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from error
