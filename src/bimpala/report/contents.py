"""Gathering all that a report shows."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bimpala import eigen
from bimpala.analyses.subject import Device, Subject
from bimpala.compare import Comparison, compare_runs
from bimpala.dual import Attribution
from bimpala.eigen.layers import last_gate
from bimpala.eigen.survey import moves_and_value
from bimpala.envs.base import HELD_OUT
from bimpala.envs.maze import Maze
from bimpala.envs.play import outputs
from bimpala.envs.policy_map import PolicyMap, policy_map
from bimpala.envs.procgen import MAX_SEED
from bimpala.errors import InputError, check_range
from bimpala.nn.sites import Network
from bimpala.report.saved import Card, missing, read_cards
from bimpala.report.walkthrough import Walkthrough, training_frames, walk_through

LEVELS, MAX_STEPS = tuple(HELD_OUT + i for i in (1, 2, 3, 4)), 64  # the first is one of the largest easy mazes
MAX_LEVELS, MAX_FRAMES = 32, 2_048


@dataclass(frozen=True)
class Contents:
    """The parts of a report. One that is empty does not apply to this agent, or `skipped` says why it is left out.

    Attributes:
        source: The agent as it was named, which is how the page's commands name it.
        missing: The shell command for each kind of analysis that applies and was not saved.
    """

    source: str
    agent: Network
    task: str
    seed: int
    replay: bool
    walk: Walkthrough
    attributions: list[Attribution]
    curves: Comparison | None
    policies: dict[int, PolicyMap]
    spectra: dict[str, eigen.Spectrum]
    analyses: list[Card]
    missing: dict[str, str]
    skipped: dict[str, str]


def check_play(subject: Subject, levels: Sequence[int], max_steps: int, seed: int) -> None:
    """Refuse now whatever would stop the report later."""
    check_range("the number of levels", len(levels), 1, MAX_LEVELS)
    for level in levels:
        check_range("level", level, 0, MAX_SEED - 1)
    check_range("levels × max_steps", len(levels) * max_steps, 1, MAX_FRAMES)
    check_range("seed", seed, 0, 2**63)
    if outputs(subject.agent, subject.env.make_level(levels[0]).frame[None].copy())[0].shape[1] != subject.env.actions:
        raise InputError(f"{subject.name} does not have the {subject.env.actions} actions of its game")


def gather(
    subject: Subject, levels: Sequence[int], max_steps: int, seed: int, replay: bool, home: Path, device: Device
) -> Contents:
    agent, run, env = subject.agent, subject.run, subject.env
    if replay and not (run and run.history.is_dir()):
        raise InputError(f"{subject.name} has no history to replay: give the folder of a run that kept one")
    cards, skipped = read_cards(home, subject.weights)
    walk, attributions, curves = walk_through(agent, levels, max_steps, seed, env), [], None

    # A run without these, or with damaged ones, still has an agent to show.
    if run and run.config_file.exists():
        try:
            curves = compare_runs([run])
        except InputError as error:
            skipped["learning curves"] = str(error)
    if run and run.history.is_dir():
        try:
            attributions = training_frames(run, agent, walk, replay=replay, device=device, env=subject.given_env)
        except InputError as error:
            if replay:
                raise
            skipped["training frames"] = str(error)

    policies, spectra = {}, {}
    if getattr(env, "game", None) == "maze":
        policies = {level: policy_map(agent, Maze.of(env.make_level(level))) for level in levels}
    if last_gate(agent):
        for name, direction in moves_and_value(agent).items():
            spectra[f"{name}, centred" if name != "value" else name] = eigen.decompose(agent, "fc", direction)
    commands = {kind: _command(kind, subject.name, options) for kind, options in missing(subject, cards).items()}
    return Contents(
        subject.name,
        agent,
        env.title,
        seed,
        replay,
        walk,
        attributions,
        curves,
        policies,
        spectra,
        cards,
        commands,
        skipped,
    )


def _command(kind: str, source: str, options: dict[str, object]) -> str:
    words = [word for name, value in options.items() for word in [f"--{name}", *[str(value)] * (value is not True)]]
    return shlex.join(["bimpala", kind.split()[0], source, *words])
