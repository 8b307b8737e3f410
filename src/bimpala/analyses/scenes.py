"""The frames on which `circuit` and `decompose` look at an agent."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Shaped

from bimpala.analyses.behaviours import find_behaviour
from bimpala.analyses.frames import played_to, read_image
from bimpala.analyses.subject import Subject
from bimpala.display.words import counted
from bimpala.eigen.circuits.decision import VALUE, Policy
from bimpala.envs import Environment, Episode, play
from bimpala.envs.actions import action_groups, find_actions
from bimpala.envs.base import Frame
from bimpala.envs.maze import Maze
from bimpala.envs.play import outputs
from bimpala.envs.testing import TestLevels
from bimpala.errors import InputError, RunError
from bimpala.storage.paths import PathLike, as_path

_EARLY_STEPS = 16
_STEPS_AT_ONCE = 20_000  # whose frames are in memory together


@dataclass(frozen=True)
class Scene:
    """The frames that a question is about.

    Attributes:
        where: In words.
        settings: What chose them.
        flags: The options by which `attribute` finds the same frame.
        maze: What a single frame shows, if it is of the maze.
        action: The action for which they were chosen, if they were.
    """

    frames: Shaped[np.ndarray, "frame ..."]
    where: str
    settings: dict[str, Any] = field(default_factory=dict)
    flags: Sequence[str] = ()
    maze: Maze | None = None
    action: str | None = None

    @classmethod
    def at(cls, subject: Subject, level: int, step: int, seed: int) -> "Scene":
        """What the agent sees after playing a level for some steps."""
        (episode,) = played_to(subject.agent, [level], step, seed, subject.env)
        assert episode.frames is not None
        maze = None
        if getattr(subject.env, "game", None) == "maze":
            game = subject.env.make_level(level)
            for action in episode.actions[:step].tolist():
                game.step(action)
            maze = Maze.of(game)
        flags = ["--level", str(level), "--step", str(step), "--seed", str(seed)]
        settings = {"level": level, "step": step}
        return cls(episode.frames[step, None], f"at level {level}, step {step}", settings, flags, maze)

    @classmethod
    def in_image(cls, image: PathLike) -> "Scene":
        path = as_path(image)
        return cls(read_image(path)[None], f"in {path.name}", {"image": path.name}, ["--image", str(image)])

    @classmethod
    def of_behaviour(cls, subject: Subject, given: Any, start_level: int | None, most: int, seed: int) -> "Scene":
        """At most `most` of a behaviour's frames."""
        first = subject.choose_levels(1, start_level).levels[0]
        name, behaviour = find_behaviour(given, subject.env, start_level=first, frames=most)
        drawn = np.sort(np.random.default_rng(seed).permutation(len(behaviour.frames))[:most])
        where = f"over {len(drawn):,} frames of the behaviour {name}"
        return cls(behaviour.frames[drawn], where, {"behaviour": name, "start_level": first})

    @classmethod
    def of_action(
        cls, subject: Subject, action: str | int | None, levels: TestLevels, max_steps: int, most: int, seed: int
    ) -> "Scene":
        """At most `most` frames of play on which an action, by default the commonest, is the likeliest.

        For the value, they are any frames. Each gets a random ticket, and only those with the lowest are held.
        """
        random = np.random.default_rng(seed)
        counts = Counter[str]()
        held: dict[str, dict[float, Frame]] = defaultdict(dict)
        for frame, likeliest in _distinct_frames(subject, levels, max_steps, seed):
            counts[likeliest] += 1
            held[likeliest][random.random()] = frame.copy()
            if len(held[likeliest]) > most:
                del held[likeliest][max(held[likeliest])]

        name = counts.most_common(1)[0][0] if action is None else str(action).strip()
        where = f"of {counted(len(levels), 'level')} from number {levels.levels[0]:,}"
        if name.lower() == VALUE:
            tickets = {ticket: frame for own in held.values() for ticket, frame in own.items()}
        else:
            group = _group_of(subject, name)
            tickets = held[group]
            if not tickets:
                raise InputError(f"{group} is the likeliest action on no frame {where}: give more --levels")
            where += f" on which {group} is likeliest"
        frames = np.stack([tickets[ticket] for ticket in sorted(tickets)[:most]])
        settings = levels.settings() | {"max_steps": max_steps}
        return cls(frames, f"over {counted(len(frames), 'frame')} {where}", settings, action=name)


@dataclass(frozen=True)
class EarlyFrames:
    """One frame from the first steps of each of some levels; or noise, if there is no game to play.

    Attributes:
        steps: Which step of its episode each frame is.
        no_game: Why they are noise, if they are.
    """

    frames: Shaped[np.ndarray, "level ..."]
    episodes: Sequence[Episode] = ()
    steps: Sequence[int] = ()
    no_game: str = ""

    @classmethod
    def of(cls, subject: Subject, count: int, start_level: int | None, seed: int) -> "EarlyFrames":
        random = np.random.default_rng(seed)
        no_game = "this agent has no ProcGen game"
        if subject.has_env:
            try:
                levels = subject.choose_levels(count, start_level).levels
                episodes = play(subject.agent, levels, max_steps=_EARLY_STEPS, seed=seed, env=subject.env)
            except RunError as error:  # its game is not installed, and the weights can still be read
                no_game = str(error)
            else:
                steps = [int(random.choice(len(episode.actions))) for episode in episodes]
                frames = [_frames_of(episode)[step] for episode, step in zip(episodes, steps, strict=True)]
                return cls(np.stack(frames), episodes, steps)
        if start_level is not None:
            raise InputError(f"--start_level needs a game to play, and {no_game}")
        return cls(random.integers(256, size=(count, 64, 64, 3), dtype=np.uint8), no_game=no_game)

    def settings(self) -> dict[str, Any]:
        return {"levels": len(self.frames), "start_level": self.episodes[0].level if self.episodes else None}

    def picture(self, index: int, env: Environment) -> Frame:
        """What to draw for one of the frames, which may be no picture itself."""
        return self.episodes[index].shown(env, [self.steps[index]])[0]


def _frames_of(episode: Episode) -> Shaped[np.ndarray, "step ..."]:
    assert episode.frames is not None
    return episode.frames


def _distinct_frames(subject: Subject, levels: TestLevels, max_steps: int, seed: int) -> Iterator[tuple[Frame, str]]:
    """Each frame of play once, with the name of its likeliest action."""
    seen: set[bytes] = set()
    at_once = max(_STEPS_AT_ONCE // max_steps, 1)
    for start in range(0, len(levels), at_once):
        some = levels.levels[start : start + at_once]
        episodes = play(subject.agent, some, max_steps=max_steps, seed=seed, env=subject.env)
        met = {hashlib.sha256(frame.tobytes()).digest(): frame for each in episodes for frame in _frames_of(each)}
        new = [frame for digest, frame in met.items() if digest not in seen]
        seen.update(met)
        if new:
            policy = Policy.of(subject.agent, outputs(subject.agent, np.stack(new))[0])
            yield from zip(new, [policy.names[choice] for choice in policy.choices.tolist()], strict=True)


def _group_of(subject: Subject, action: str) -> str:
    """The name that an action shares with those that do the same."""
    row = find_actions(action, subject.env.actions, subject.agent.origin)[0]
    groups = action_groups(subject.env.actions, subject.agent.origin)
    return next(group for group, rows in groups.items() if row in rows)
