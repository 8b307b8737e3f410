"""The command `diagnose`."""

from collections.abc import Sequence
from typing import Any

from bimpala.analyses.analysis import Analysis
from bimpala.analyses.behaviours import ask_behaviour
from bimpala.analyses.subject import Subject
from bimpala.diagnosis import Diagnosis, method
from bimpala.diagnosis.exam import Exam
from bimpala.diagnosis.named import Named, NamedAction, NamedBehaviour
from bimpala.diagnosis.trial import TrialPlan, run_trial
from bimpala.envs import Environment
from bimpala.envs.actions import find_actions
from bimpala.errors import InputError, instance, integer
from bimpala.ppo import PPO
from bimpala.run import Run
from bimpala.storage.paths import PathLike, as_path
from bimpala.training import stored

_SEEDS = (1, 2, 3)
_FEWEST_LEVELS = 20


def diagnose(
    run: PathLike,
    *,
    test_on: Environment | str | None = None,
    kind: str | None = None,
    action: str | int | None = None,
    behaviour: Any = None,
    trial: bool = False,
    levels: int = 1000,
    max_steps: int | None = None,
    seed: int = 0,
    seeds: Sequence[int] | None = None,
    trial_steps: int | None = None,
    jobs: int | None = None,
    allow_import: Sequence[str] = (),
    module: PPO | str | None = None,
    out: PathLike | None = None,
    **options: Any,
) -> Analysis[Diagnosis]:
    """Say what an agent does wrong, when it learnt that, from which experience, and what to try.

    Args:
        run: A run folder that has a history.
        test_on: Look for the failures in another task, named as for --env.
        kind: Look for them in levels that meet a condition, such as "cheese_in_corner == False".
        action: Explain the habit of taking this action, in place of the failures.
        behaviour: Explain this in place of the failures: in the maze, corner or shortest_path; or your own
            package.Class or package.function. More of it counts as worse, unless its class is `desirable`.
        trial: Test the advice: train with it beside a control, and give the difference.
        levels: How many held-out levels to play.
        max_steps: The steps that each is allowed. By default, as in `evaluate`.
        seed: For sampling the actions.
        seeds: Those of the trial, which trains twice with each. By default 1 2 3.
        trial_steps: The length of the trial's runs. By default, that of this run.
        jobs: How many of the trial's runs train at once, as for `sweep`.
        allow_import: Your own modules that the run's settings name, for the trial. That of --env is allowed already.
        module: For a subclass of PPO that adds to the loss: its `package.Class`, or in Python an instance.
        out: A folder for the result. By default, a new one under the run's analyses.
        options: How to load the agent: `env`, `into` and `device`, as for `Subject.open`.
    """
    if action is not None and behaviour is not None:
        raise InputError("give either --action or --behaviour")
    of_trial = {"seeds": seeds, "trial_steps": trial_steps, "jobs": jobs, "allow_import": allow_import or None}
    if not trial and (given := [name for name, value in of_trial.items() if value is not None]):
        raise InputError(f"--{given[0]} goes only with --trial")
    run = _with_a_history(run, trial)
    subject = Subject.open(run, **options)
    tested = subject if test_on is None else _tested_on(test_on, subject, options)
    env = subject.env
    chosen = tested.choose_levels(integer("levels", levels, _FEWEST_LEVELS, 100_000), kind=kind)
    exam = Exam(subject.agent, env if test_on is None else tested.env, chosen, tested.step_limit(max_steps), seed)
    named = _named(action, behaviour, tested, exam)

    seeds = tuple(seeds or _SEEDS) if trial else None
    settings = {
        "test_on": None if test_on is None else tested.task,
        "test_kind": kind,
        "habit": named and named.name,
        "levels": levels,
        "max_steps": exam.max_steps,
        "seed": seed,
        "trial_seeds": seeds,
        "trial_steps": trial_steps,
    }
    destination = subject.destination(["diagnose", named and named.name, trial and "trial"], settings, out)
    allowed = [*allow_import, *stored.imports({"given": [*subject.flags, *tested.flags]})]
    if trial:
        stored.settings_of(run, allowed)  # which refuses now what the sweep would refuse after the diagnosis

    found = method.diagnose(method.Case(run, env, exam, subject.given_env, instance(module)), named)
    if seeds and found.remedy:
        assert destination.folder is not None
        folder = destination.folder.with_name(f"{destination.folder.name}-runs")
        plan = TrialPlan(folder, seeds, trial_steps, jobs, allowed)
        found = found.after(run_trial(run, exam, found.remedy, named, plan)) if found.remedy.settings else found
    return destination.save(found)


def _with_a_history(folder: PathLike, trial: bool) -> Run:
    if not as_path(folder).is_dir():
        raise InputError(f"{folder} is not a run folder; only a run has a history (the bundled agents have none)")
    run = Run(folder)
    if not run.history.is_dir():
        raise InputError(f"{run} kept no history, so it cannot be diagnosed; `evaluate` shows what it fails")
    if trial and not run.config_file.exists():
        raise InputError(f"bimpala did not train {run}, so a trial is yours to run: leave out --trial")
    return run


def _tested_on(task: Environment | str, subject: Subject, options: dict[str, Any]) -> Subject:
    options = options | {"env": task}
    tested = Subject.open(subject.name, **options)
    own, other = subject.env, tested.env
    if (own.shape, own.actions) != (other.shape, other.actions):
        raise InputError(
            f"{other.title} has observations of shape {list(other.shape)} and {other.actions} actions, "
            f"but the agent trained on {list(own.shape)} and {own.actions}"
        )
    return tested


def _named(action: str | int | None, behaviour: Any, tested: Subject, exam: Exam) -> Named | None:
    if action is not None:
        return NamedAction(str(action), find_actions(action, exam.env.actions, exam.env))
    if behaviour is not None:
        return NamedBehaviour(*ask_behaviour(behaviour, tested, kind=exam.levels.kind, seed=exam.seed)[:2])
    return None
