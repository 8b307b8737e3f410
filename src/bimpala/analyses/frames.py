"""The frames that `--level`, `--step` and `--image` name."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from bimpala.envs import Environment, Episode, play
from bimpala.envs.base import Frame
from bimpala.errors import InputError, check_range, first_line
from bimpala.nn.sites import Network

_MAX_STEP = 100_000
_SIDE = 64


def played_frames(
    agent: Network, levels: Sequence[int], steps: Sequence[int], seed: int, env: Environment | None = None
) -> UInt8[np.ndarray, "frame 64 64 3"]:
    """What the agent sees after each of `steps` steps of play, for each level in turn."""
    for step in steps:
        check_range("step", step, 0, _MAX_STEP)
    episodes = played_to(agent, levels, max(steps), seed, env)
    return np.concatenate([episode.frames[list(steps)] for episode in episodes if episode.frames is not None])


def shown_frames(
    agent: Network, levels: Sequence[int], steps: Sequence[int], seed: int, env: Environment
) -> list[Frame]:
    """What to draw for each of `played_frames`."""
    episodes = played_to(agent, levels, max(steps), seed, env)
    return [episode.shown(env, [step])[0] for episode in episodes for step in steps]


def played_to(agent: Network, levels: Sequence[int], step: int, seed: int, env: Environment | None) -> list[Episode]:
    """Each level, played up to and including this step."""
    check_range("step", step, 0, _MAX_STEP)
    episodes = play(agent, levels, max_steps=step + 1, seed=seed, env=env)
    for episode in episodes:
        if step >= len(episode.actions):
            raise InputError(f"level {episode.level} has no step {step}: its last is {len(episode.actions) - 1}")
    return episodes


def read_image(path: Path) -> UInt8[np.ndarray, "64 64 3"]:
    """A saved frame. Anything that is not exactly one is refused, since the answer would be about another."""
    try:
        with Image.open(path) as image:
            if image.size != (_SIDE, _SIDE):
                raise InputError(
                    f"{path} is {image.width} × {image.height}, but a frame is 64 × 64: save the frame itself, as "
                    'Image.fromarray(frame).save("frame.png") does'
                )
            is_one_picture = getattr(image, "n_frames", 1) == 1
            if image.format not in ("PNG", "BMP") or image.mode not in ("RGB", "RGBA", "P", "L") or not is_one_picture:
                raise InputError(f"{path} may not hold a frame's exact colours: save the frame as one 8-bit RGB PNG")
            pixels = np.array(image.convert("RGBA"))
    except (Image.DecompressionBombError, OSError, SyntaxError) as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from error
    if pixels[..., 3].min() < 255:
        raise InputError(f"{path} has transparent pixels, and a frame has none: save the frame as one 8-bit RGB PNG")
    return pixels[..., :3].copy()
