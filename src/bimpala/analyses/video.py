"""The episodes that `evaluate --video` shows."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from bimpala.analyses.outputs import Outputs
from bimpala.envs import Environment, Episode
from bimpala.envs.visits import last_frame, steps_of
from bimpala.errors import InputError
from bimpala.geometry import Geometry
from bimpala.paths import PathLike, as_path


class Video:
    """A GIF that is yet to be written. Making it refuses, before any play, a file that may not be replaced."""

    def __init__(self, file: PathLike) -> None:
        self.path: Path = as_path(file)
        if self.path.suffix.lower() != ".gif":
            raise InputError(f"a video is a file that ends in .gif, not {file}")
        self._outputs = Outputs(self.path.parent, "evaluate --video", "--video")
        self._outputs.check([self.path.name])

    def write(self, episodes: Sequence[Episode], env: Environment, geometry: Geometry) -> None:
        """Show the first of these episodes, which are played again from their actions."""
        from bimpala.viz.video import MOST_CLIPS, MOST_STEPS, Clip, enlarged, write_video  # Matplotlib is slow

        clips = []
        for episode in episodes[:MOST_CLIPS]:
            steps = len(episode.actions)
            frames = [game.frame.copy() for game in islice(steps_of(env.fastest(), episode), MOST_STEPS)]
            if steps <= MOST_STEPS and (last := last_frame(env, episode)) is not None:
                frames.append(last)
            ending = f"{'solved in' if episode.solved else 'not solved in'} {steps:,} step{'s' * (steps != 1)}"
            images = [enlarged(frame, geometry) for frame in frames]
            clips.append(Clip(f"level {episode.level}", images, ending, episode.solved))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._outputs.write(self.path.name, partial(write_video, clips))
