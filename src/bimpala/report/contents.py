"""Gathering all that a report shows."""

import copy
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from bimpala import eigen
from bimpala.analyses.behaviours import find_behaviour
from bimpala.analyses.subject import Device, Subject
from bimpala.compare import Comparison, compare_runs
from bimpala.dual import Attribution
from bimpala.eigen.layers import last_gate
from bimpala.eigen.survey import moves_and_value
from bimpala.envs import Evaluation, evaluate, random_policy
from bimpala.envs.base import HELD_OUT
from bimpala.envs.levels import MAX_SEED
from bimpala.envs.play import outputs
from bimpala.envs.policy_map import PolicyMap, policy_map
from bimpala.envs.task import UnseenLevels
from bimpala.errors import InputError, check_range
from bimpala.nn.sites import Network, wrap
from bimpala.paths import PathLike
from bimpala.report import findings
from bimpala.report.saved import Card, missing, read_cards
from bimpala.report.walkthrough import Walkthrough, training_frames, walk_through
from bimpala.run import Run

LEVELS, MAX_STEPS = tuple(HELD_OUT + i for i in (1, 2, 3, 4)), 64  # the first is one of the largest easy mazes
MAX_LEVELS, MAX_FRAMES, RESULT_LEVELS = 32, 2_048, 100


@dataclass(frozen=True)
class Contents:
    """The parts of a report. One that is empty does not apply to this agent, or `skipped` says why it is left out.

    Attributes:
        source: The agent as it was named, which with `flags` is how the page's commands name it.
        result: The agent's play, that of random actions, and the episode limit and the levels of both.
        retraining: A sentence on each run that was trained anew.
        missing: The shell command for each kind of analysis that applies and was not saved.
    """

    source: str
    flags: tuple[str, ...]
    agent: Network
    task: str
    seed: int
    max_steps: int
    replay: bool
    taped: bool
    result: tuple[Evaluation, Evaluation, int | None, UnseenLevels]
    retraining: list[str]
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
    subject: Subject,
    levels: Sequence[int],
    max_steps: int,
    seed: int,
    replay: bool,
    home: Path,
    device: Device,
    retrained: Sequence[findings.Retrained],
) -> Contents:
    agent, run, env = subject.agent, subject.run, subject.env
    if replay and not (run and run.history.is_dir()):
        raise InputError(f"{subject.name} has no history to replay: give the folder of a run that kept one")
    cards, skipped = read_cards(home, subject)
    walk, attributions, curves = walk_through(agent, levels, max_steps, seed, env), [], None
    limit: int | None = subject.step_limit(max_steps)

    # A run without these, or with damaged ones, still has an agent to show.
    if run and run.config_file.exists():
        try:
            limit = run.settings.get("held_out.max_steps", limit)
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

    unseen = UnseenLevels.of(subject.training, RESULT_LEVELS)
    played, random = (
        evaluate(each, levels=RESULT_LEVELS, start_level=unseen.levels.start, max_steps=limit, seed=seed, env=env)
        for each in (agent, random_policy(env))
    )
    policies, spectra = {}, {}
    if getattr(env, "game", None) == "maze":
        policies = {level: policy_map(agent, env.maze(level)) for level in levels}
    if last_gate(agent):
        for name, direction in moves_and_value(agent).items():
            spectra[f"{name}, centred" if name != "value" else name] = eigen.decompose(agent, "fc", direction)
    commands = {kind: _command(kind, subject, options) for kind, options in missing(subject, cards).items()}
    return Contents(
        subject.name,
        subject.flags,
        agent,
        env.title,
        seed,
        max_steps,
        replay,
        bool(run and run.tape().is_dir()),
        (played, random, limit, unseen),
        [findings.retraining(each, [card.analysis for card in cards]) for each in retrained],
        walk,
        attributions,
        curves,
        policies,
        spectra,
        cards,
        commands,
        skipped,
    )


def compare_retrained(
    subject: Subject, behaviour: Any, runs: Sequence[PathLike], into: nn.Module | None
) -> Iterator[findings.Retrained]:
    check_range("the number of retrained runs", len(runs), 0, MAX_LEVELS)
    for run in map(Run, runs):
        if not (left_out := getattr(run.env, "without_levels", None)):
            raise InputError(f"{run} was not trained with --data.env.without_levels, so it is no retraining")
        (name, found), other = find_behaviour(behaviour, subject.env), wrap(run.agent(into=copy.deepcopy(into)))
        yield findings.Retrained(str(run), name, set(left_out), found.of(subject.agent), found.of(other))


def _command(kind: str, subject: Subject, options: dict[str, object]) -> str:
    words = [word for name, value in options.items() for word in [f"--{name}", *[str(value)] * (value is not True)]]
    return shlex.join(["bimpala", kind.split()[0], subject.name, *subject.flags, *words])
