"""Which history answers some questions: the run's records, or a replay of its tape."""

import sys
from collections.abc import Sequence

import torch

from bimpala.dual.core.behaviour import BehaviourMean
from bimpala.dual.core.questions import Question
from bimpala.dual.recording.history import Recorded, has_layers
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.history import Replayed
from bimpala.dual.replay.learner import replay_device
from bimpala.envs import Environment
from bimpala.errors import InputError, check_range
from bimpala.ppo import PPO
from bimpala.run import Run
from bimpala.storage.tensors import fingerprint

MAX_GRADIENT_VALUES = 500_000_000  # queries × weights asked about; a scorer holds a few float32 copies
Device = str | torch.device | None


def open_history(
    run: Run,
    questions: Sequence[Question],
    replay: bool | None,
    steps: tuple[int, int] | None,
    env: Environment | None,
    device: Device,
    module: PPO | None,
) -> tuple[Recorded | Replayed, Experience | None]:
    """The history and, for a PPO run, its tape. The arguments are those of `attribute`."""
    _check(run, questions)
    experience = Experience(run, env) if replay or run.tape().is_dir() else None
    behaviours = [each for each in questions if isinstance(each, BehaviourMean) and not each.fixed]
    if replay is None and experience is not None and behaviours:
        recorded_enough = steps is None and all(has_layers(run, each) for each in behaviours)
        if not recorded_enough or not _obstacle(experience, device, module):
            replay = True
    if replay and experience is not None:
        return Replayed(experience, questions, steps, device, module), experience
    if steps is not None:
        raise InputError("a range of steps needs --replay")

    recorded = Recorded(run, questions, device or "cpu")
    if experience is None:
        return recorded, None
    if not recorded.ends_outside_the_optimiser:  # the tape does not see such a change
        experience.end(questions[0].state)  # the tape that describes the samples must be of the same run
    if replay is False or recorded.edges[0] <= experience.settings.step:
        return recorded, experience
    return _replay_in_place_of_records(experience, questions, device, module), experience


def open_replay(
    run: Run, questions: Sequence[Question], env: Environment | None, device: Device, module: PPO | None
) -> Replayed:
    """The whole of a run's tape, or the reason why it cannot be replayed."""
    _check(run, questions)
    return Replayed(Experience(run, env), questions, None, device, module)


def _check(run: Run, questions: Sequence[Question]) -> None:
    if not run.history.is_dir():
        raise InputError(f"{run} has no history: attribution needs the folder of a run that kept one")
    if len({fingerprint(question.state) for question in questions}) != 1:
        raise InputError("give one or more questions, all about the same weights")
    size = sum(len(q.labels) * weight.numel() for q in questions for weight in q.weights.values())
    check_range("queries × the weights that they ask about", size, 1, MAX_GRADIENT_VALUES)


def _replay_in_place_of_records(
    experience: Experience, questions: Sequence[Question], device: Device, module: PPO | None
) -> Replayed:
    """An answer about the last steps alone is given only to those who ask for it."""
    partial = "For an answer about the last steps alone, pass --no_replay (replay=False)"
    if obstacle := _obstacle(experience, device, module):
        raise InputError(f"{experience.run} kept records of its last steps only, and {obstacle}. {partial}")
    history = Replayed(experience, questions, None, device, module)
    print(
        f"This run kept records of its last steps only, so it is replayed, which takes {history.cost()}. "
        f"Ctrl-C keeps the progress. {partial}.",
        file=sys.stderr,
    )
    return history


def _obstacle(experience: Experience, device: Device, module: PPO | None) -> str | None:
    """Why the run is not replayed here unasked, if there is a reason."""
    settings = experience.settings
    if settings.obstacle:
        return f"it cannot be replayed: {settings.obstacle}"
    if experience.env is None:
        return "a replay needs its environment as --env"
    if module is None and settings.own_loss:
        return f"a replay needs its {settings.module} as --module"
    if replay_device(experience, device).type != settings.device:
        return f"it was trained on {settings.device}, so a replay here may take days (--replay starts one)"
    return None
