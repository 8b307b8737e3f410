"""Gathering all that a report shows."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bimpala import eigen
from bimpala.analyses.answers import Attributed
from bimpala.analyses.behaviours import ask_behaviour
from bimpala.analyses.subject import Device, Subject
from bimpala.compare import Comparison, compare_runs
from bimpala.dual import Attribution
from bimpala.eigen.layers import last_gate
from bimpala.eigen.survey import moves_and_value
from bimpala.envs import Environment
from bimpala.envs.behaviours import Behaviour, Return
from bimpala.envs.levels import MAX_SEED
from bimpala.envs.play import outputs
from bimpala.envs.policy_map import PolicyMap, policy_map
from bimpala.errors import InputError, check_range
from bimpala.nn.sites import Network
from bimpala.report.episodes import SHOWN, telling_levels
from bimpala.report.examination import Examination, examine
from bimpala.report.retraining.choice import Choice
from bimpala.report.retraining.runs import Group
from bimpala.report.retraining.study import Study, study
from bimpala.report.saved import Card, missing, read_cards
from bimpala.report.walkthrough import Walkthrough, training_frames, walk_through

MAX_STEPS = 64
MAX_LEVELS = 32
MAX_FRAMES = 2_048
_NOT_IN_THE_CORNER = "cheese_in_corner == False"
_MAZES_COMPARED = 2


@dataclass(frozen=True)
class Request:
    """What the user asked for. Without `levels`, the page chooses its own."""

    levels: Sequence[int] | None
    max_steps: int
    seed: int
    replay: bool
    device: Device
    home: Path
    groups: Sequence[Group]
    behaviours: Mapping[str, Behaviour]


@dataclass(frozen=True, kw_only=True)
class Contents:
    """The parts of a report. One that is empty does not apply to this agent, or `skipped` says why it is left out.

    Attributes:
        source: The agent as it was named, which with `flags` is how the page's commands name it.
        answers: The saved attributions of behaviours, which are among the `analyses` too.
        repaired: For some mazes that the agent fails, its policy and that of the first retrained run.
        missing: The shell command for each kind of analysis that applies and was not saved.
    """

    source: str
    flags: tuple[str, ...]
    agent: Network
    env: Environment
    request: Request
    taped: bool
    examination: Examination
    study: Study | None
    walk: Walkthrough
    attributions: list[Attribution]
    curves: Comparison | None
    policies: dict[int, PolicyMap]
    repaired: dict[int, tuple[PolicyMap, PolicyMap]]
    spectra: dict[str, eigen.Spectrum]
    analyses: list[Card]
    answers: list[Attributed]
    missing: dict[str, str]
    skipped: dict[str, str]


def check_play(subject: Subject, levels: Sequence[int] | None, max_steps: int, seed: int) -> None:
    """Refuse now whatever would stop the report later."""
    count = SHOWN if levels is None else len(levels)
    check_range("the number of levels", count, 1, MAX_LEVELS)
    for level in levels or ():
        check_range("level", level, 0, MAX_SEED - 1)
    check_range("levels × max_steps", count * max_steps, 1, MAX_FRAMES)
    check_range("seed", seed, 0, 2**63)
    if outputs(subject.agent, subject.env.make_level(0).frame[None].copy())[0].shape[1] != subject.env.actions:
        raise InputError(f"{subject.name} does not have the {subject.env.actions} actions of its game")


def compared_behaviours(subject: Subject, given: Any) -> dict[str, Behaviour]:
    """The behaviour on which retrained runs are compared, unless the play of every page measures it already."""
    if given == "corner" and not _is_maze(subject.env):
        return {}
    name, behaviour, _ = ask_behaviour(given, subject)
    return {} if isinstance(behaviour, Return) else {name: behaviour}


def gather(subject: Subject, request: Request) -> Contents:
    agent = subject.agent
    run = subject.run
    env = subject.env
    if request.replay and not (run and run.history.is_dir()):
        raise InputError(f"{subject.name} has no history to replay: give the folder of a run that kept one")
    cards, skipped = read_cards(request.home, subject)
    answers = [card.analysis.numbers for card in cards if isinstance(card.analysis.numbers, Attributed)]

    # A run without curves or a history, or with damaged ones, still has an agent to show.
    limit: int | None = subject.old_step_limit(request.max_steps)
    curves = None
    if run and run.config_file.exists():
        try:
            limit = run.settings.get("held_out.max_steps", limit)
            curves = compare_runs([run])
        except InputError as error:
            skipped["learning curves"] = str(error)

    others = [each for group in request.groups for each in group.members][1:]
    kind = _asked_kind(answers, request.groups)
    examination, untested = examine(subject, limit, request.seed, kind, [each.task for each in others])
    levels = request.levels or telling_levels(agent, examination, request.max_steps)
    walk = walk_through(agent, levels, request.max_steps, request.seed, env)

    attributions = []
    if run and run.history.is_dir():
        try:
            options = {"replay": request.replay, "device": request.device, "env": subject.given_env}
            attributions = training_frames(run, agent, walk, **options)
        except InputError as error:
            if request.replay:
                raise
            skipped["training frames"] = str(error)

    policies = {level: policy_map(agent, env.maze(level)) for level in levels} if _is_maze(env) else {}
    studied = study(request.groups, examination, env, request.behaviours) if others else None
    return Contents(
        source=subject.name,
        flags=subject.flags,
        agent=agent,
        env=env,
        request=request,
        taped=bool(run and run.tape().is_dir()),
        examination=examination,
        study=studied,
        walk=walk,
        attributions=attributions,
        curves=curves,
        policies=policies,
        repaired=_repaired(studied, walk, policies),
        spectra=_spectra(agent),
        analyses=cards,
        answers=answers,
        missing={kind: _command(kind, subject, options) for kind, options in missing(subject, cards).items()},
        skipped=skipped | untested,
    )


def _is_maze(env: Environment) -> bool:
    return getattr(env, "game", None) == "maze"


def _asked_kind(answers: Sequence[Attributed], groups: Sequence[Group]) -> str | None:
    """The kind of level that a behaviour was asked of or, without such a question, that a retraining had more of."""
    asked = [answer.settings.kind for answer in answers]
    asked += [_NOT_IN_THE_CORNER for answer in answers if str(answer.settings.behaviour).lower() == "corner"]
    asked += [Choice(group.first).kind for group in groups[1:]]
    return next(filter(None, asked), None)


def _repaired(
    studied: Study | None, walk: Walkthrough, policies: Mapping[int, PolicyMap]
) -> dict[int, tuple[PolicyMap, PolicyMap]]:
    if not (studied and studied.retrainings and policies):
        return {}
    retrained = studied.retrainings[0].group.first.agent
    failed = [episode.level for episode in walk.episodes if not episode.solved][:_MAZES_COMPARED]
    return {level: (policies[level], policy_map(retrained, policies[level].maze)) for level in failed}


def _spectra(agent: Network) -> dict[str, eigen.Spectrum]:
    directions = moves_and_value(agent) if last_gate(agent) else {}
    return {
        name if name == "value" else f"{name}, centred": eigen.decompose(agent, "fc", direction)
        for name, direction in directions.items()
    }


def _command(kind: str, subject: Subject, options: dict[str, object]) -> str:
    words = [word for name, value in options.items() for word in [f"--{name}", *[str(value)] * (value is not True)]]
    return shlex.join(["bimpala", kind.split()[0], subject.name, *subject.flags, *words])
