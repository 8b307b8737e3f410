"""Attribution: one pass backward through a history, and an answer for each query of any number of questions."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bimpala.dual.core.behaviour import BehaviourMean
from bimpala.dual.core.history import CAUSES, History
from bimpala.dual.core.layers import Weights
from bimpala.dual.core.questions import Question
from bimpala.dual.core.scoring import Scorer
from bimpala.dual.credit import Credit
from bimpala.dual.histories import Device, open_history
from bimpala.dual.recording.history import Recorded
from bimpala.dual.replay.experience import Experience
from bimpala.dual.replay.history import MAX_DRIFT, Replayed
from bimpala.dual.replay.rewards import Rewards
from bimpala.dual.replay.slopes import NoCredit
from bimpala.dual.results import RESIDUAL_FLOOR, Attribution, Coverage, Sample, Timeline
from bimpala.dual.samples import RecordedSamples, Samples, TapedSamples, View
from bimpala.dual.scan import Progress, Tally, scan
from bimpala.dual.tables import Scores
from bimpala.dual.totals import Totals
from bimpala.envs import Environment
from bimpala.envs.actions import action_names
from bimpala.envs.geometry import geometry_of
from bimpala.envs.names import input_names
from bimpala.envs.steps import has_step_facts
from bimpala.errors import InputError, integer
from bimpala.nn.file import FORMAT as AGENT_FORMAT
from bimpala.ppo import PPO
from bimpala.run import Run
from bimpala.storage.paths import PathLike, as_path
from bimpala.storage.tensors import fingerprint, read_tensors

MAX_TOP = 1_000_000
MAX_SAMPLE_SCORES = 2**28  # queries × samples; they take 3 to 11 GB of disk
MOST_STEPS_DESCRIBED = 2**22  # past this, the facts of steps are gathered only for those who ask
_PROGRESS_FORMAT = 5
_RANKINGS = ("supporting", "opposing", "attended")
_DETAILS = {"level": "level", "episode_step": "step", "action": "action", "advantage": "advantage"}  # of a Sample
_NOTABLE = 1e-2  # of the change, in a part that is no sample's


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
        top: How many samples, episodes and levels to keep at each end.
        frames: Regenerate the frames of the samples kept, or read the observations that were recorded with them.
        tables: Keep all the scores in a temporary file, for each answer's `table`.
        maps: Also fill each answer's `attention_map` and, for an agent's `fc`, each sample's `where`.
        credit: Split each answer among the rewards and the other `sources`, which needs a replay of a PPO run.
            By default, for each behaviour that is answered by a replay, if the run allows it.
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
    source = _Source(run, history, experience, _samples_of(history, experience))

    tallies = _tallies(source, questions, top, tables, maps, credit)
    kept = None
    if isinstance(history, Replayed):
        _prepare_replay(history, tallies)
        home = run.analyses if progress_in is None else as_path(progress_in)
        kept = Progress(
            _progress_folder(home, questions, [top, tables, maps, history.splits_loss, bool(credit), *history.edges])
        )
    scan(history, tallies, kept)

    answers = [answer for tally in tallies for answer in _with_statistics(source, tally, _answers(source, tally))]
    if credit and answers[0].no_credit:
        raise InputError(f"there is no credit for rewards: {answers[0].no_credit}")
    _warn_of_unattributed(answers)
    if not tables:
        answers = [replace(answer, _scores=None) for answer in answers]
    return _with_frames(answers, source.samples) if frames else answers


def fingerprint_of(question: Question) -> str:
    return fingerprint({str(i): x for i, x in enumerate([*question.identity(), *question.weights.values()])})


def allowed_miss(answer: Attribution, root_sum_of_squares: float, exact: bool) -> float:
    """How far honest scores can be from the change that they explain.

    Errors that share a direction grow with the distance that the quantity travelled between stored weights. Errors
    of single scores add up like a random walk, and each is at most bfloat16's rounding. A replay's drift adds to both.

    Args:
        root_sum_of_squares: Of the samples' scores.
        exact: Whether one gradient serves every step. Otherwise Simpson's rule meets the kinks of ReLUs and pools.
    """
    drift = min(answer.drift or 0.0, MAX_DRIFT)
    values = answer.timeline.measured
    travelled = float(np.abs(np.diff(values)).sum()) + abs(answer.unattributed)
    shared = ((0.01 if exact else 0.05) + drift) * travelled
    single = (2**-8 + drift) * root_sum_of_squares
    float32 = 1e-5 * float(np.abs(values).max()) + RESIDUAL_FLOOR
    return shared + single + float32


@dataclass(frozen=True)
class _Source:
    """Where the answers come from."""

    run: Run
    history: History
    experience: Experience | None
    samples: Samples

    def clock(self, optimiser_steps: Any) -> np.ndarray:
        """In the unit of the coverage."""
        steps = np.asarray(optimiser_steps)
        return steps if self.experience is None else self.experience.env_steps(steps)

    def coverage(self, question: Question) -> Coverage:
        history = self.history
        covered = history.edges[0], history.edges[-1]
        first, last = covered if self.experience is None else self.experience.collected(*covered)
        unit = "optimiser steps" if self.experience is None else "environment steps"
        initial = history.initial() or _first_agent(self.run)
        share = _share(question.weights, initial, history.weights(0), history.weights(len(history.edges) - 1))
        return Coverage(first, last, int(self.clock(history.total)), unit, share, covered)

    def actions(self) -> tuple[str, ...]:
        env = self.experience and self.experience.env
        return tuple(action_names(env.actions, env)) if env else ()


def _samples_of(history: Recorded | Replayed, experience: Experience | None) -> Samples:
    if experience is not None:
        return TapedSamples(experience)
    assert isinstance(history, Recorded)
    return RecordedSamples(history.indexes[0], begins_late=history.edges[0] > 0)


def _tallies(
    source: _Source, questions: Sequence[Question], top: int, tables: bool, maps: bool, credit: bool | None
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


def _answers(source: _Source, tally: Tally) -> Iterator[Attribution]:
    scorer = tally.scorer
    totals = tally.totals
    question = scorer.question
    bases = scorer.base(source.history.momenta())
    coverage = source.coverage(question)
    actions = source.actions()
    asked = fingerprint_of(question)
    credits = None if tally.credit.refusal else tally.credit.spool
    for query, (label, timeline) in enumerate(zip(question.labels, _timelines(source, tally), strict=True)):
        scores = Scores(tally.spool, credits, source.samples, totals.by_sample, asked, query)
        output = float(timeline.measured[-1])
        base = float(bases[query])
        attributed = float(totals.sums["layer"][query].sum())
        unattributed = float(scorer.unattributed[query])
        count, size, squares = totals.sums["samples"][query, :3].tolist()
        supporting, opposing, attended = (_described(totals.ranked(name, query), source.samples) for name in _RANKINGS)
        answer = Attribution(
            label=label,
            output=output,
            base=base,
            attributed=attributed,
            residual=_residual(output - base, attributed + unattributed),
            cancellation=size / abs(attributed) if attributed else math.nan,
            shown=sum(abs(sample.score) for sample in supporting + opposing) / size if size else 0.0,
            samples=int(count),
            coverage=coverage,
            drift=source.history.drift,
            supporting=supporting,
            opposing=opposing,
            attended=attended,
            totals=_totals(tally, scores),
            timeline=timeline,
            actions=actions,
            inputs=input_names(question.model),
            attention_map=totals.attention_map(query, actions),
            geometry=geometry_of(question.model),
            unattributed=unattributed,
            causes=_causes(scorer),
            sources=_sources(source, tally.credit.sources(query), attributed),
            no_credit=tally.credit.refusal,
            _scores=scores,
        )
        _check_sum(answer, allowed_miss(answer, math.sqrt(squares), question.fixed))
        yield answer


def _sources(source: _Source, named: dict[str, float] | None, attributed: float) -> dict[str, float] | None:
    """A subclass's extra loss has what the others leave."""
    if named is None or source.experience is None or not source.experience.settings.own_loss:
        return named
    return named | {"extra_loss": attributed - sum(named.values())}


def _with_statistics(source: _Source, tally: Tally, answers: Iterable[Attribution]) -> list[Attribution]:
    """Scores are taken with the network's buffers at their final values. What their own change did is no sample's."""
    history = source.history
    question = tally.scorer.question
    final = question.statistics()
    is_of_all_training = (history.edges[0], history.edges[-1]) == (0, history.total)
    first = (history.initial() if final and is_of_all_training else None) or {}
    if not final.keys() <= first.keys():
        return [replace(each, label=f"{each.label}, with the final values of its buffers") for each in answers]
    changed = [name for name, buffer in final.items() if not buffer.cpu().equal(first[name].to(buffer.dtype))]
    if not changed:
        return list(answers)

    weights = history.weights(0)
    moves = question.value(weights) - question.value_with(weights, first)
    cause = f"the buffer {changed[0]} changed during training, as running statistics do"
    whole = []
    for answer, move in zip(answers, moves.tolist(), strict=True):
        base = answer.base - move
        unattributed = answer.unattributed + move
        residual = _residual(answer.output - base, answer.attributed + unattributed)
        causes = (*answer.causes, cause)
        whole.append(replace(answer, base=base, unattributed=unattributed, residual=residual, causes=causes))
    return whole


def _residual(change: float, explained: float) -> float:
    return abs(change - explained) / max(abs(change), RESIDUAL_FLOOR)


def _timelines(source: _Source, tally: Tally) -> Iterator[Timeline]:
    """One for each query."""
    steps, spans = tally.totals.steps, tally.totals.spans
    edges = source.clock(steps.start - (-np.arange(spans + 1) * len(steps) // spans))
    measured_at = source.clock(source.history.edges)
    measured = torch.stack(tally.measured[::-1], dim=1).numpy()
    for sums, values in zip(tally.totals.sums["time"].numpy(), measured, strict=True):
        score, attention, records, squares = sums.T
        mean = spread = None
        if records.any():
            mean = attention / np.maximum(records, 1)
            spread = np.sqrt(np.maximum(squares / np.maximum(records, 1) - mean**2, 0))
        yield Timeline(edges, score, mean, spread, measured_at, values)


def _totals(tally: Tally, scores: Scores) -> dict[str, dict[Any, float]]:
    sums = {name: tally.totals.sums[name][scores.query].tolist() for name in ("layer", "action", "advantage")}
    layers = [layer.name for layer in tally.scorer.question.layers]
    totals: dict[str, dict[Any, float]] = {"layer": dict(zip(layers, sums["layer"], strict=True))}
    if isinstance(scores.samples, TapedSamples):
        totals["action"] = {action: total for action, total in enumerate(sums["action"]) if total}
        totals["advantage"] = dict(zip(("negative", "zero", "positive"), sums["advantage"], strict=True))
    elif scores.samples.columns.empty:
        return totals
    return totals | scores.totals(tally.totals.top)


def _causes(scorer: Scorer) -> tuple[str, ...]:
    causes = []
    for key, (first, last, count) in scorer.causes.items():
        cause, layer = key.split(" ", 1)
        causes.append(f"{layer}, in {count:,} of the optimiser steps {first:,} to {last:,}: {CAUSES[cause]}")
    return tuple(causes)


def _check_sum(answer: Attribution, allowed: float) -> None:
    explained = answer.attributed + answer.unattributed
    change = answer.output - answer.base
    if abs(change - explained) <= allowed:
        return
    cause = "the history does not hold all that changed the weights, or the quantity jumps along the way"
    if answer.drift:
        cause = f"the replay drifted by {answer.drift:.1%} from the run, so ask on the kind of machine that trained it"
    raise InputError(
        f"the scores of {answer.label} add up to {explained:+.4g}, but it changed by {change:+.4g}, and rounding "
        f"explains a miss of only {allowed:.2g}: {cause}"
    )


def _warn_of_unattributed(answers: list[Attribution]) -> None:
    for answer in answers:
        if abs(answer.unattributed) > _NOTABLE * abs(answer.output - answer.base):
            words = f"{answer.unattributed:+.3g} of {answer.label} is no sample's: {answer.causes[0]}"
            warnings.warn(words, stacklevel=4)
            return


def _first_agent(run: Run) -> Weights:
    file = run.saved_agents().get(0)
    return {} if file is None else read_tensors(file, "agent file", AGENT_FORMAT)[0]


def _share(final: Weights, initial: Weights, first: Weights, last: Weights) -> float:
    """See `Coverage.share`."""
    if not final.keys() <= initial.keys():
        return math.nan
    whole = torch.cat([(final[name].double() - initial[name]).flatten() for name in final])
    part = torch.cat([(last[name].double() - first[name]).flatten() for name in final])
    return float(part @ whole / (whole @ whole)) if whole.any() else 1.0


def _described(ranked: list[Sample], samples: Samples) -> tuple[Sample, ...]:
    """With what is known of each."""
    about = samples.describe(np.array([sample.id for sample in ranked], int))
    details = {field: about[column].tolist() for column, field in _DETAILS.items() if column in about}
    return tuple(
        replace(sample, **{field: values[row] for field, values in details.items()})
        for row, sample in enumerate(ranked)
    )


def _with_frames(answers: list[Attribution], samples: Samples) -> list[Attribution]:
    views = samples.views({sample.id for answer in answers for name in _RANKINGS for sample in getattr(answer, name)})

    def with_frames(ranked: Sequence[Sample]) -> Any:
        return tuple(replace(sample, **views.get(sample.id, View())._asdict()) for sample in ranked)

    return [replace(answer, **{name: with_frames(getattr(answer, name)) for name in _RANKINGS}) for answer in answers]
