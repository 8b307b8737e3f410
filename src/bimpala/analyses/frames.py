"""The frames that `--level`, `--step` and `--image` name."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps

from bimpala.envs import Environment, Episode, play
from bimpala.envs.base import Frame
from bimpala.errors import InputError, check_range, first_line
from bimpala.nn.sites import Network

_MAX_STEP, _MAX_SIDE = 100_000, 4096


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
    """A saved frame, which may have been enlarged."""
    try:
        with Image.open(path) as file:
            if file.width != file.height or not 64 <= file.width <= _MAX_SIDE:
                raise InputError(f"{path} is {file.width} × {file.height}, but a frame is 64 × 64, or a larger square")
            image = _colours(file, path)
    except (Image.DecompressionBombError, OSError, SyntaxError) as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from error
    frame = image.resize((64, 64), Image.Resampling.NEAREST)
    if frame.resize(image.size, Image.Resampling.NEAREST).tobytes() != image.tobytes():
        warnings.warn(f"{path} was smoothed as it was enlarged, so the frame is only near the original", stacklevel=1)
        frame = image.resize((64, 64), Image.Resampling.BOX)
    return np.asarray(frame)


def _colours(file: Image.Image, path: Path) -> Image.Image:
    """Pillow's own conversion clips deep images, and drops transparency, without a word."""
    if getattr(file, "n_frames", 1) > 1:
        raise InputError(f"{path} holds several pictures: save the one that you mean")
    image, deep = ImageOps.exif_transpose(file), file.mode.startswith("I") and file.format == "PNG"
    if deep:
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode not in ("1", "L", "LA", "P", "PA", "RGB", "RGBA"):
        raise InputError(
            f"{path} has pixels of the kind {image.mode}, whose colours are ambiguous: save it as 8-bit RGB"
        )
    if np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        raise InputError(f"{path} has transparent pixels, whose colours are ambiguous: save it as 8-bit RGB")
    return image.convert("RGB")
