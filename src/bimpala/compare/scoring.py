"""Each run's score over training, on held-out levels. A comparison's curve and its table both come from these."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace

import numpy as np
import torch
from jaxtyping import Float

from bimpala.compare.runs import Trial
from bimpala.display.progress import progress
from bimpala.display.words import listed
from bimpala.envs import random_policy
from bimpala.envs.evaluation import evaluate_on
from bimpala.envs.met import Met
from bimpala.envs.task import Task
from bimpala.envs.testing import USUAL_IN_TRAINING, TestLevels, choose_levels, step_limit_in_training
from bimpala.nn import Origin
from bimpala.results.intervals import UNLIMITED, Estimate, Limits

SAME_STEP = 0.02  # rollouts of different sizes never end on the same step, so steps within this share count as one
_POINTS = 10  # after the first


@dataclass(frozen=True)
class Scores:
    """One game's.

    Attributes:
        curves: For each run, a row of steps and one of mean returns. Its score is the last.
        random: The return of random actions.
        levels: In words.
        limits: The least and the most that a return can be.
    """

    curves: dict[Trial, Float[np.ndarray, "2 point"]]
    random: Estimate | None
    levels: str
    limits: Limits
    notes: list[str]


def shared_steps(steps: Sequence[np.ndarray], end: int) -> Float[np.ndarray, " point"]:
    """Those of the first run's steps, up to `end`, that all the others have too."""
    early = steps[0][steps[0] <= end * (1 + SAME_STEP)]
    return np.array([step for step in early if all((abs(own - step) <= SAME_STEP * step).any() for own in steps)])


def played(points: dict[Trial, np.ndarray], seed: int, device: torch.device) -> Scores:
    """Play each run's agents of about these steps, all on the same levels, as the first run would be tested."""
    control, *_ = runs = list(points)
    env = control.env
    settings = control.settings
    count = settings.get("held_out.levels", USUAL_IN_TRAINING)
    chosen = _held_out_from_all(runs, count, settings.get("held_out.start_level"))
    limit = step_limit_in_training(env, settings.get("held_out.max_steps"), settings.get("data.max_episode_steps"))

    curves = {}
    for run in progress(runs, f"scoring {control.game}", unit="run"):
        steps = [run.saved_steps[place] for place in _nearest(np.array(run.saved_steps), _spread(points[run]))]
        agents = (run.agent(step).to(device) for step in steps)
        returns = [evaluate_on(agent, chosen.levels, env, limit, seed).mean_return.mean for agent in agents]
        curves[run] = np.array([steps, returns], float)
    random = evaluate_on(random_policy(env), chosen.levels, env, limit, seed).mean_return

    notes = []
    if others := list(dict.fromkeys(str(run.arm) for run in runs if run.variant != control.variant)):
        notes.append(f"{listed(others)} trained in other mazes than {control.arm}, and all are scored in its mazes.")
    if chosen.trained_on != 0:
        notes.append(f"The levels of {control.game} are not all known to be held out from every run.")
    in_title = settings.get("held_out.max_steps")
    return Scores(
        curves, random, str(chosen) if in_title else f"{chosen}, for at most {limit:,} steps", env.return_limits, notes
    )


def logged(points: dict[Trial, np.ndarray]) -> Scores:
    """What the runs themselves found at about these steps."""
    control, *_ = runs = list(points)
    curves = {run: run.curves["held_out"][:, _nearest(run.curves["held_out"][0], points[run])] for run in runs}
    randoms = [run.curves["random"][1, -1] for run in runs if run.curves["random"].size]
    random = Estimate(float(np.mean(randoms)), np.nan, np.nan) if randoms else None

    notes = []
    if control.game == "maze" and not control.run.met_file.exists():
        notes.append("An earlier release held out these mazes by number, so some may be mazes that also trained.")
    if not all((task := run.run.task) and task.levels for run in runs):
        notes.append(f"{control.game} does not say which levels train, so those that were played may not be held out.")
    return Scores(curves, random, "the held-out levels that each run chose for itself", UNLIMITED, notes)


def _held_out_from_all(runs: Sequence[Trial], count: int, start_level: int | None) -> TestLevels:
    """As for one agent that had trained on the levels of them all."""
    tasks = [run.run.task or run.env.as_task() for run in runs]
    met = [run.run.met() for run in runs]
    known = [each for each in met if each is not None]
    union = reduce(Met.union, known) if len(known) == len(met) else None
    all_in_one = SimpleNamespace(origin=Origin(reduce(Task.after, tasks), met=lambda: union))
    return choose_levels(all_in_one, runs[0].env, count, start_level)


def _spread(steps: np.ndarray) -> np.ndarray:
    """A few of them, as evenly spaced as they allow, with the first and the last."""
    return steps[np.unique(_nearest(steps, np.linspace(0, steps[-1], _POINTS + 1)))]


def _nearest(steps: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The places of the steps that are nearest to the wanted ones."""
    return abs(steps - wanted[:, None]).argmin(axis=1)
