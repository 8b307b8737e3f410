"""The episodes that `evaluate --video` shows."""

import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from bimpala.display.words import counted
from bimpala.eigen.circuits.finding import pixel_maps
from bimpala.envs import Environment, Episode
from bimpala.envs.base import Frame
from bimpala.envs.geometry import geometry_of
from bimpala.envs.pictures import is_image, shown
from bimpala.envs.visits import last_frame, steps_of
from bimpala.errors import InputError
from bimpala.nn.sites import Network
from bimpala.storage.files import atomic, check_new
from bimpala.storage.paths import PathLike, as_path
from bimpala.viz.pixel_maps import lay_over


class Video:
    """A GIF that is yet to be written. Making it refuses, before any play, a file that may not be replaced."""

    def __init__(self, file: PathLike, env: Environment, pixel_map: bool) -> None:
        self.path: Path = as_path(file)
        if self.path.suffix.lower() != ".gif":
            raise InputError(f"a video is a file that ends in .gif, not {file}")
        if pixel_map and not is_image(env.make_level(0).frame):
            raise InputError(f"the frames of {env.title} are not pictures, so they have no pixel map: try `circuit`")
        self._pixel_map = pixel_map
        check_new(self.path, "--video")

    def write(self, episodes: Sequence[Episode], env: Environment, agent: Network) -> None:
        """Show the first of these episodes, which are played again from their actions."""
        from bimpala.viz.video import MOST_CLIPS, MOST_STEPS, Clip, enlarged, write_video  # Matplotlib is slow

        clips = []
        for episode in episodes[:MOST_CLIPS]:
            steps = len(episode.actions)
            actions = episode.actions.tolist()[:MOST_STEPS]
            frames = [game.frame.copy() for game in islice(steps_of(env, episode), MOST_STEPS)]
            if self._pixel_map:
                pictures = _with_maps(agent, frames, actions)
            else:
                pictures = shown(env, episode.level, actions, dict(enumerate(frames)))
            if steps <= MOST_STEPS and (last := last_frame(env, episode)) is not None:
                pictures.append(last)
            outcome = {True: "solved in", False: "not solved in", None: "ended after"}[episode.solved]
            ending = f"{outcome} {counted(steps, 'step')}"
            images = [enlarged(picture, geometry_of(agent)) for picture in pictures]
            clips.append(Clip(f"level {episode.level}", images, ending, episode.solved))
        check_new(self.path, "--video")
        with atomic(self.path) as scratch:
            write_video(clips, scratch)
        print(f"Wrote {self.path}", file=sys.stderr)


def _with_maps(agent: Network, frames: Sequence[Frame], actions: Sequence[int]) -> list[Frame]:
    """Each frame under what its pixels give to the centred logit of the action that was taken."""
    maps = pixel_maps(agent, np.stack(frames), actions, centred=True)
    return [lay_over(frame, pixels) for frame, pixels in zip(frames, maps.numpy(), strict=True)]
