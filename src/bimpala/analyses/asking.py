"""From the options of `attribute` to the question that they ask."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from bimpala import dual
from bimpala.analyses.behaviours import Testing, ask_behaviour
from bimpala.analyses.frames import played_frames, read_image, shown_frames
from bimpala.analyses.subject import Subject
from bimpala.dual.core.layers import find
from bimpala.dual.core.questions import MAX_QUERIES
from bimpala.eigen.directions import read_direction
from bimpala.envs.base import Frame
from bimpala.envs.behaviours import Behaviour
from bimpala.envs.pictures import is_image
from bimpala.errors import InputError, check_range
from bimpala.nn.sites import part
from bimpala.storage.paths import PathLike, as_path


@dataclass(frozen=True)
class Reading:
    """The options that say which output of a layer is read."""

    action: str | int | None
    versus: str | int | None
    channel: int | None
    direction: PathLike | None

    def chosen(self) -> str | None:
        """Which of action, channel and direction was given."""
        given = [name for name in ("action", "channel", "direction") if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError(f"give either --{given[0]} or --{given[1]}")
        if self.versus is not None and given not in ([], ["action"]):
            raise InputError("--versus goes only with an action's logit")
        return given[0] if given else None


@dataclass(frozen=True)
class Asked:
    """A question, and what the command tells of it.

    Attributes:
        places: For each query, where its frame is from, in words.
        shown: For each query, what to draw for its frame.
        tested: For a behaviour, the levels on which it is asked, in words.
    """

    question: dual.Question
    site: str
    places: Sequence[str]
    shown: Sequence[Frame | None]
    behaviour: Behaviour | None = None
    behaviour_name: str | None = None
    tested: str | None = None


def about_behaviour(subject: Subject, site: str | None, given: Any, testing: Testing) -> Asked:
    site = site or "network"
    name, behaviour, tested = ask_behaviour(given, subject, **asdict(testing))
    label = f"the behaviour {name}"
    question = dual.behaviour(subject.agent, behaviour.frames, behaviour.measure, site=site, label=label)
    return Asked(question, site, [""], [None], behaviour, given if isinstance(given, str) else name, tested)


def about_eigenvalues(subject: Subject, site: str | None, reading: Reading, indices: list[int], centred: bool) -> Asked:
    site = site or "fc"
    if reading.chosen() is None:
        raise InputError("--eigenvalue needs one of --action, --value, --channel and --direction")
    direction = None if reading.direction is None else as_path(reading.direction)
    named: dict[str, Any] = {"action": reading.action, "channel": reading.channel, "versus": reading.versus}
    question = dual.eigenvalue(subject.agent, site, direction, index=indices, centred=centred, **named)
    return Asked(question, site, [""] * len(indices), [None] * len(indices))


def about_images(subject: Subject, site: str | None, reading: Reading, files: list[PathLike]) -> Asked:
    check_range("the number of images", len(files), 1, MAX_QUERIES)
    paths = [as_path(file) for file in files]
    frames = np.stack([read_image(path) for path in paths])
    site, question = _about_frames(subject.agent, site, reading, frames)
    return Asked(question, site, [f"in {path.name}" for path in paths], list(frames))


def about_play(
    subject: Subject, site: str | None, reading: Reading, levels: list[int] | None, steps: list[int] | None, seed: int
) -> Asked:
    levels = list(subject.choose_levels(1)) if levels is None else levels
    steps = [0] if steps is None else steps
    check_range("levels × steps", len(levels) * len(steps), 1, MAX_QUERIES)
    frames = played_frames(subject.agent, levels, steps, seed, subject.env)
    shown = list(frames) if is_image(frames[0]) else shown_frames(subject.agent, levels, steps, seed, subject.env)
    site, question = _about_frames(subject.agent, site, reading, frames)
    return Asked(question, site, [f"at level {level}, step {step}" for level in levels for step in steps], shown)


def _about_frames(agent: Any, site: str | None, reading: Reading, frames: np.ndarray) -> tuple[str, dual.Question]:
    """The site, and the question."""
    site = site or ("value" if str(reading.action).strip().lower() == "value" else "logits")
    if reading.chosen() in (None, "action"):
        return site, dual.decision(agent, frames, site=site, action=reading.action, versus=reading.versus)
    along = reading.channel if reading.direction is None else read_direction(as_path(reading.direction))
    return site, dual.layer_output(agent, find(agent, part(agent, site)).layer.name, frames, along)
