"""Attribution: one pass backward through a history, and an answer for each query of any number of questions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from pandas import DataFrame

from bimpala.dual.answering import Source, answers_of, with_frames
from bimpala.dual.core.behaviour import BehaviourMean
from bimpala.dual.core.history import History
from bimpala.dual.core.questions import Question
from bimpala.dual.core.scoring import Scorer
from bimpala.dual.credit import Credit
from bimpala.dual.histories import Device, open_history
from bimpala.dual.recording.history import Recorded
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.history import Replayed
from bimpala.dual.replay.rewards import Rewards
from bimpala.dual.replay.slopes import NoCredit
from bimpala.dual.results import Attribution
from bimpala.dual.samples import RecordedSamples, Samples, TapedSamples
from bimpala.dual.scan import Progress, Tally, scan
from bimpala.dual.totals import Totals
from bimpala.envs import Environment
from bimpala.envs.steps import has_step_facts
from bimpala.errors import InputError, integer
from bimpala.ppo import PPO
from bimpala.run import Run
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.tensors import fingerprint

MAX_TOP = 1_000_000
MAX_SAMPLE_SCORES = 2**28  # queries × samples; they take 3 to 11 GB of disk
MOST_STEPS_DESCRIBED = 2**22  # past this, the facts of steps are gathered only for those who ask
_PROGRESS_FORMAT = 5


@torch.no_grad()
def attribute(
    run: PathLike,
    questions: Question | Sequence[Question],
    *,
    replay: bool | None = None,
    steps: tuple[int, int] | None = None,
    top: int = 10,
    frames: bool = True,
    tables: bool = True,
    maps: bool = False,
    credit: bool | None = None,
    played: DataFrame | None = None,
    env: Environment | None = None,
    module: PPO | None = None,
    device: Device = None,
    progress_in: PathLike | None = None,
) -> list[Attribution]:
    """Score every training sample for each query of each question, and return an answer for each query.

    Scores that do not add up to the change that they explain are an error.

    Args:
        run: A run, or the folder that holds `history/`.
        questions: One or several, from `decision`, `behaviour`, `layer_output` or `eigenvalue`. They share one pass.
        replay: Rebuild the history from a PPO run's tape, instead of reading what was recorded. By default, only
            if the records do not reach back to the run's start, or for a behaviour of the whole network.
            An interrupted replay continues where it stopped when it is asked again.
        steps: Under replay, only these environment steps, widened to the nearest snapshots.
        top: How many samples, episodes and levels to keep of those with the highest scores, and of the lowest.
        frames: Regenerate the frames of the samples kept, or read the observations that were recorded with them.
        tables: Keep all the scores in a temporary file, for each answer's `table`.
        maps: Also sum the scores by action and time, as `attention_map`. For an agent's `fc`, also split each kept
            sample's score among the places of its frame, as `where`.
        credit: Split each answer among the rewards, the critic and the other terms of the loss, as `sources`. That
            needs a replay of PPO with its usual policy loss. By default, it is done for each replayed behaviour.
        played: The table from `training_steps`, if you have it already. It saves the time of making it again.
        env: The run's environment, if it cannot be made again from the run's files.
        module: To replay a subclass of PPO that adds to the loss, an instance of it.
        device: Where to work. By default, records are read on the CPU, and a run is replayed as it was trained.
        progress_in: Where a replay keeps its progress. By default, with the run's analyses.
    """
    questions = [questions] if isinstance(questions, Question) else list(questions)
    run = Run(run, check=False)
    top = integer("top", top, 1, MAX_TOP)
    if credit and replay is False:
        raise InputError("credit for rewards needs a replay, so it does not go with replay=False")
    history, experience = open_history(run, questions, True if credit else replay, steps, env, device, module)
    source = Source(run, history, experience, _samples_of(history, experience, played))

    tallies = _tallies(source, questions, top, tables, maps, credit)
    kept = None
    if isinstance(history, Replayed):
        _prepare_replay(history, tallies)
        home = run.analyses if progress_in is None else as_path(progress_in)
        kept = Progress(
            _progress_folder(home, questions, [top, tables, maps, history.splits_loss, bool(credit), *history.edges])
        )
    scan(history, tallies, kept)

    answers = [answer for tally in tallies for answer in answers_of(source, tally)]
    if credit and (refusals := [answer.no_credit for answer in answers if answer.no_credit]):
        raise InputError(f"there is no credit for rewards: {refusals[0]}")
    if not tables:
        answers = [replace(answer, _scores=None) for answer in answers]
    return with_frames(answers, source.samples) if frames else answers


def _samples_of(history: Recorded | Replayed, experience: Experience | None, played: DataFrame | None) -> Samples:
    if experience is not None:
        samples = TapedSamples(experience)
        if played is not None:
            samples.adopt(played)
        return samples
    assert isinstance(history, Recorded)
    return RecordedSamples(history.indexes[0], begins_late=history.edges[0] > 0)


def _tallies(
    source: Source, questions: Sequence[Question], top: int, tables: bool, maps: bool, credit: bool | None
) -> list[Tally]:
    history = source.history
    steps = range(history.edges[0], history.edges[-1])
    first = history.weights(0)
    last = history.weights(len(history.edges) - 1)
    ids = range(*source.experience.collected(steps.start, steps.stop)) if source.experience else None
    queries = sum(len(question.labels) for question in questions)
    if isinstance(source.samples, RecordedSamples):
        by_sample = tables or not source.samples.columns.empty  # the totals by the user's columns need the rows
    else:
        by_sample = tables and len(ids or ()) * queries <= MAX_SAMPLE_SCORES
    mapped = ids if maps else None
    rewards = _rewards(history)
    if credit and isinstance(rewards, str):
        raise InputError(f"there is no credit for rewards: {rewards}")

    def rewards_for(question: Question) -> Rewards | str:
        is_wanted = isinstance(question, BehaviourMean) if credit is None else credit
        return rewards if is_wanted or isinstance(rewards, str) else "it was not asked for (credit=True)"

    return [
        Tally(
            Scorer(question, first, last, len(steps), history.device, maps),
            Totals(len(question.labels), len(question.layers), steps, top, source.experience, by_sample, mapped),
            Credit(rewards_for(question), len(question.labels), by_sample),
        )
        for question in questions
    ]


def _rewards(history: History) -> Rewards | str:
    """Those of the run, or the reason why they can be given no credit."""
    if not isinstance(history, Replayed):
        return "that needs the replay of a run of our own PPO"
    if history.learner.module.overrides("loss"):
        return f"{history.experience.settings.module} has a `loss` of its own"
    try:
        return Rewards(history.experience)
    except NoCredit as refusal:
        return str(refusal)


def _prepare_replay(history: Replayed, tallies: Sequence[Tally]) -> None:
    """Have it do what the tallies need besides the scores."""
    experience = history.experience
    history.splits_loss = any(tally.credit.refusal is None for tally in tallies)
    samples = (history.iterations[-1] - history.iterations[0]) * experience.per_iteration
    if history.splits_loss and tallies[0].totals.by_sample and samples <= MOST_STEPS_DESCRIBED:
        history.updates.notes_facts = experience.env is not None and has_step_facts(experience.env)


def _progress_folder(home: Path, questions: Sequence[Question], options: list[int]) -> Path:
    """It is named after all that decides its contents."""
    tensors = [x for question in questions for x in (*question.identity(), *question.weights.values())]
    tensors.append(torch.tensor([_PROGRESS_FORMAT, *options]))
    return home / f".replay-{fingerprint({str(i): x for i, x in enumerate(tensors)})}"
