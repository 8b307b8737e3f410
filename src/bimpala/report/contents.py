"""Gathering all that a report shows."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bimpala import eigen
from bimpala.analyses.subject import Device, Subject
from bimpala.compare import Comparison, compare_runs
from bimpala.dual import Attribution
from bimpala.eigen.layers import last_gate
from bimpala.eigen.survey import moves_and_value
from bimpala.envs.behaviours import Behaviour
from bimpala.envs.levels import MAX_SEED
from bimpala.envs.maze import STEPS
from bimpala.envs.play import first_frames, outputs, play
from bimpala.envs.policy_map import PolicyMap, policy_map
from bimpala.errors import InputError, check_range
from bimpala.nn.sites import Network
from bimpala.report.episodes import SHOWN, telling_episodes
from bimpala.report.examination import Examination, run_test
from bimpala.report.retraining import Group, Measure, measure_runs
from bimpala.report.saved import Card, missing, read_cards
from bimpala.report.walkthrough import Walkthrough, training_frames, walk_through

VIEWED_STEPS = 96
MAX_LEVELS = 32
MAX_FRAMES = 2_048
_NOT_IN_THE_CORNER = "cheese_in_corner == False"


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked for, as `write_report` describes it. `groups` begins with the agent's own."""

    levels: Sequence[int] | None
    max_steps: int | None
    seed: int
    replay: bool | None
    device: Device
    home: Path
    groups: Sequence[Group]
    behaviours: Mapping[str, Behaviour]

    def settings(self) -> dict[str, object]:
        """All that tells this page from another of the same agent."""
        chosen = {name: getattr(self, name) for name in ("levels", "max_steps", "seed", "replay")}
        retrained = [run.weights for group in self.groups for run in group.members]
        return chosen | {"home": str(self.home.resolve()), "retrained": retrained, "behaviours": list(self.behaviours)}

    @property
    def episodes(self) -> int:
        return SHOWN if self.levels is None else len(self.levels)

    @property
    def viewed_steps(self) -> int:
        """The most steps of one episode that the viewer has."""
        return self.max_steps or min(VIEWED_STEPS, MAX_FRAMES // self.episodes)

    def check(self, subject: Subject) -> None:
        """Refuse now whatever would stop the report later."""
        env = subject.env
        check_range("the number of levels", self.episodes, 1, MAX_LEVELS)
        for level in self.levels or ():
            check_range("level", level, 0, MAX_SEED - 1)
        check_range("levels × max_steps", self.episodes * self.viewed_steps, 1, MAX_FRAMES)
        check_range("seed", self.seed, 0, 2**63)
        if outputs(subject.agent, first_frames(env, [0]))[0].shape[1] != env.actions:
            raise InputError(f"{subject.name} does not have the {env.actions} actions of its game")
        if self.replay and not (subject.run and subject.run.history.is_dir()):
            raise InputError(f"{subject.name} has no history to replay: give the folder of a run that kept one")


@dataclass(frozen=True, kw_only=True)
class Contents:
    """The parts of a report. One that is empty does not apply to this agent, or `skipped` says why it is left out.

    Attributes:
        measures: Of the agent and the retrained runs, if there are any.
        attributions: For each decision of the `walk`, its training frames.
        missing: The shell command for each kind of analysis that applies and was not saved.
    """

    subject: Subject
    request: Request
    examination: Examination
    measures: list[Measure]
    walk: Walkthrough
    attributions: list[Attribution]
    curves: Comparison | None
    policies: dict[int, PolicyMap]
    spectra: dict[str, eigen.Spectrum]
    cards: list[Card]
    missing: dict[str, str]
    skipped: dict[str, str]

    def cards_of(self, command: str) -> list[Card]:
        return [card for card in self.cards if card.command == command]


def gather(subject: Subject, request: Request) -> Contents:
    agent = subject.agent
    run = subject.run
    env = subject.env
    cards, skipped = read_cards(request.home, subject)
    examination = _examine(subject, request, _asked_kind(cards, request.groups), skipped)
    if request.levels:
        episodes = play(
            agent, request.levels, max_steps=examination.limit, seed=request.seed, env=env, keep_frames=False
        )
    else:
        episodes = telling_episodes(examination)
    walk = walk_through(agent, episodes, request.viewed_steps, env)

    curves = None
    if run and run.config_file.exists():
        with _or_skipped("learning curves", skipped):
            curves = compare_runs([run], score="training")
    attributions = []
    if run and run.history.is_dir():
        with nullcontext() if request.replay else _or_skipped("training frames", skipped):
            attributions = training_frames(run, agent, walk, request.replay, request.device, subject.given_env)

    runs = [each for group in request.groups for each in group.members]
    is_maze = getattr(env, "game", None) == "maze"
    return Contents(
        subject=subject,
        request=request,
        examination=examination,
        measures=measure_runs(runs, examination, request.behaviours) if runs else [],
        walk=walk,
        attributions=attributions,
        curves=curves,
        policies={each.level: policy_map(agent, env.maze(each.level)) for each in episodes} if is_maze else {},
        spectra=_spectra(agent),
        cards=cards,
        missing={kind: _command(kind, subject, settings) for kind, settings in missing(subject, cards).items()},
        skipped=skipped,
    )


def early_and_late(curves: Comparison, metric: str) -> tuple[float, float] | None:
    """The means of a curve's first tenth and of its last, if it has any points."""
    (group,) = curves.groups
    band = group.curves[metric]
    # Until an episode can run out of time, the return is that of the short ones only.
    fair = band.steps - band.steps[0] >= (group.first_timeout if metric == "return" else 0)
    means = band.mean[fair & np.isfinite(band.mean)]
    if not len(means):
        return None
    tenth = -(-len(means) // 10)
    return float(means[:tenth].mean()), float(means[-tenth:].mean())


def right_moves(policies: Mapping[int, PolicyMap]) -> list[bool]:
    """For each cell of each maze, whether the likeliest move is along the shortest way to the cheese."""
    return [
        [*STEPS, "stay"][moves.argmax()] == policy.maze.with_mouse(cell).next_move()
        for policy in policies.values()
        for cell, moves in zip(policy.cells, policy.moves, strict=True)
    ]


@contextmanager
def _or_skipped(part: str, skipped: dict[str, str]) -> Iterator[None]:
    """A run with damaged curves, or without a history, still has an agent to show."""
    try:
        yield
    except InputError as error:
        skipped[part] = str(error)


def _examine(subject: Subject, request: Request, kind: str | None, skipped: dict[str, str]) -> Examination:
    limit = subject.step_limit(request.max_steps)
    others = [each.agent for group in request.groups for each in group.members][1:]
    examination = Examination(subject.env, limit, request.seed, run_test(subject, limit, request.seed, None, others))
    if kind is not None:
        with _or_skipped(f"play on levels where {kind}", skipped):
            return replace(examination, asked=run_test(subject, limit, request.seed, kind, others))
    return examination


def _asked_kind(cards: Sequence[Card], groups: Sequence[Group]) -> str | None:
    """The kind of level that an analysis was asked of or, without one, that a retraining had more of."""
    behaviours = [card for card in cards if card.command == "attribute"]
    asked = [card.settings.get("test_kind") for card in cards if card.command == "diagnose"]
    asked += [card.settings.get("kind") for card in behaviours]
    asked += [_NOT_IN_THE_CORNER for card in behaviours if card.result.behaviour.lower() == "corner"]
    # A config may name a file of levels there. The task has that file's levels, which are no kind.
    tasks = [group.first.agent.origin.task for group in groups[1:]]
    asked += [task.init_args.get("more_of") for task in tasks if task]
    return next((kind for kind in asked if isinstance(kind, str)), None)


def _spectra(agent: Network) -> dict[str, eigen.Spectrum]:
    directions = moves_and_value(agent) if last_gate(agent) else {}
    return {
        name if name == "value" else f"{name}, centred": eigen.decompose(agent, "fc", direction)
        for name, direction in directions.items()
    }


def _command(kind: str, subject: Subject, settings: dict[str, object]) -> str:
    words = ["bimpala", kind.split()[0], subject.name, *subject.flags]
    for name, value in settings.items():
        words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return shlex.join(words)
